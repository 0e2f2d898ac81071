package wg

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"sync/atomic"

	"golang.zx2c4.com/wireguard/tun"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
)

const (
	nic = 1
	// linkQueue is how many packets may wait for encryption. TCP sends again what does not fit.
	linkQueue = 1024
)

// A stackLink is a gVisor TCP stack that wireguard-go takes for a TUN device.
// The one that comes with wireguard-go can panic when it is closed under traffic.
type stackLink struct {
	stack  *stack.Stack
	queue  *channel.Endpoint
	events chan tun.Event // only ever closed

	maxSegment atomic.Uint32 // see clamp
}

func newStackLink(addr netip.Addr, mtu int) (*stackLink, error) {
	l := &stackLink{
		stack: stack.New(stack.Options{
			NetworkProtocols:   []stack.NetworkProtocolFactory{ipv6.NewProtocol},
			TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol},
			HandleLocal:        true, // a node that is edge and worker dials itself
		}),
		queue:  channel.New(linkQueue, uint32(mtu), ""),
		events: make(chan tun.Event),
	}
	l.maxSegment.Store(uint32(mtu - tcpHeaders))
	// WireGuard has authenticated every packet that arrives.
	l.queue.LinkEPCapabilities = stack.CapabilityRXChecksumOffload
	own := tcpip.ProtocolAddress{Protocol: ipv6.ProtocolNumber, AddressWithPrefix: tcpip.AddrFrom16(addr.As16()).WithPrefix()}
	for _, err := range []tcpip.Error{
		l.stack.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPSACKEnabled(true))),
		l.stack.CreateNIC(nic, l.queue),
		l.stack.AddProtocolAddress(nic, own, stack.AddressProperties{}),
	} {
		if err != nil {
			l.Close()
			return nil, fmt.Errorf("set up the TCP stack: %s", err)
		}
	}
	l.stack.AddRoute(tcpip.Route{Destination: header.IPv6EmptySubnet, NIC: nic})
	return l, nil
}

func (l *stackLink) Read(packets [][]byte, sizes []int, offset int) (int, error) {
	packet := l.queue.ReadContext(context.Background())
	if packet == nil {
		return 0, os.ErrClosed
	}
	defer packet.DecRef()
	sizes[0] = 0
	for _, piece := range packet.AsSlices() {
		sizes[0] += copy(packets[0][offset+sizes[0]:], piece)
	}
	l.clamp(packets[0][offset : offset+sizes[0]])
	return 1, nil
}

// clamp lowers the segment size that a SYN announces, as a router does before a narrow link.
// It sees those of both ends. Linux and gVisor both put that option first.
func (l *stackLink) clamp(packet header.IPv6) {
	if len(packet) < tcpHeaders+header.TCPOptionMSSLength || packet.TransportProtocol() != tcp.ProtocolNumber {
		return
	}
	segment, option := header.TCP(packet[header.IPv6MinimumSize:]), packet[tcpHeaders:]
	if !segment.Flags().Contains(header.TCPFlagSyn) || segment.DataOffset() == header.TCPMinimumSize || option[0] != header.TCPOptionMSS {
		return
	}
	if announced, most := binary.BigEndian.Uint16(option[2:]), uint16(l.maxSegment.Load()); announced > most {
		binary.BigEndian.PutUint16(option[2:], most)
		segment.SetChecksum(^checksum.Combine(checksum.Combine(^segment.Checksum(), ^announced), most)) // RFC 1624
	}
}

func (l *stackLink) Write(packets [][]byte, offset int) (int, error) {
	for _, p := range packets {
		l.clamp(p[offset:])
		packet := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: buffer.MakeWithData(p[offset:])})
		l.queue.InjectInbound(ipv6.ProtocolNumber, packet)
		packet.DecRef()
	}
	return len(packets), nil
}

func (l *stackLink) Close() error {
	l.stack.Close()
	l.queue.Close()
	close(l.events)
	l.stack.Wait()
	return nil
}

func (l *stackLink) File() *os.File           { return nil }
func (l *stackLink) Name() (string, error)    { return "netstack", nil }
func (l *stackLink) MTU() (int, error)        { return int(l.queue.MTU()), nil }
func (l *stackLink) Events() <-chan tun.Event { return l.events }
func (l *stackLink) BatchSize() int           { return 1 }
