package outbound

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// Flooder is the sandbox that floods. It is one of the active ones, and the others are honest.
const Flooder = Active - 1

// maxHeld is more connections than the service lets one sandbox have.
const maxHeld = 4200

// FloodConnections opens them as fast as it can, and holds them, until ctx ends.
func (w *Way) FloodConnections(ctx context.Context) {
	held := make([]net.Conn, maxHeld)
	for i := 0; ctx.Err() == nil; i = (i + 1) % maxHeld {
		if held[i] != nil {
			held[i].Close()
		}
		brief, cancel := context.WithTimeout(ctx, time.Millisecond) // it does not wait for what is dropped
		held[i], _ = w.Dial(brief, Flooder)
		cancel()
	}
	for _, conn := range held {
		if conn != nil {
			conn.Close()
		}
	}
}

// FloodQueries sends them as fast as it can until ctx ends, each for a new name that it may look up.
func (w *Way) FloodQueries(ctx context.Context) {
	conn, err := w.guest.ListenPacket(ctx, "udp", source(Flooder).String()+":0")
	if err != nil {
		return // ctx has ended
	}
	defer conn.Close()
	for i := 0; ctx.Err() == nil; i++ {
		query, _ := new(dns.Msg).SetQuestion(fmt.Sprintf("n%d.github.com.", i), dns.TypeA).Pack() // the name is sound
		_, _ = conn.WriteTo(query, resolver())                                                    // most are meant to be lost
	}
}

func resolver() net.Addr {
	return net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(rig.Resolver), 53))
}

// LookUp asks for the stand-in's name once, as a sandbox.
func (w *Way) LookUp(ctx context.Context, sandbox int, timeout time.Duration) error {
	conn, err := w.guest.ListenPacket(ctx, "udp", source(sandbox).String()+":0")
	if err != nil {
		return err
	}
	defer conn.Close()
	query, _ := new(dns.Msg).SetQuestion(name+".", dns.TypeA).Pack() // the name is sound
	_ = conn.SetDeadline(time.Now().Add(timeout))                    // fails only once closed
	if _, err := conn.WriteTo(query, resolver()); err != nil {
		return err
	}
	buffer, reply := make([]byte, dns.MinMsgSize), new(dns.Msg)
	n, _, err := conn.ReadFrom(buffer)
	if err == nil && (reply.Unpack(buffer[:n]) != nil || len(reply.Answer) == 0) {
		return fmt.Errorf("no address in %s", reply)
	}
	return err
}
