package egress

import (
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/internal/network"
)

const (
	dnsPort = 53
	// maxQuery is the most of a datagram that is read. A question has at most 259 bytes.
	maxQuery = 1232
	// maxReply is the largest datagram that is sent, whatever the client offers to take.
	maxReply = 1232
	// controlRoom holds the control message that says where a query arrived.
	controlRoom = 64
	// queryIdle is how long a TCP connection may take over its next query.
	queryIdle = 10 * time.Second
)

func (s *Service) readQueries(ctx context.Context) error {
	buffer, control := make([]byte, maxQuery), make([]byte, controlRoom)
	for {
		n, from, send, err := receive(s.config.Queries, buffer, control)
		if err != nil {
			return fmt.Errorf("read DNS queries: %w", err)
		}
		source := network.AddrOf(from)
		box := s.roster.at(source)
		if box == nil || !s.querySlots.take(box) {
			reason := codeOverloaded
			if box == nil {
				reason = codeNoRow
			}
			s.metrics.queries.WithLabelValues(reason).Inc()
			continue
		}
		packed := slices.Clone(buffer[:n])
		s.work.Go(func() {
			defer s.querySlots.release(box)
			query := new(dns.Msg)
			if query.Unpack(packed) != nil || query.Response {
				s.metrics.queries.WithLabelValues(outcomeMalformed).Inc()
				return
			}
			reply, size := s.answer(ctx, box, query), dns.MinMsgSize
			if options := query.IsEdns0(); options != nil {
				size = min(int(options.UDPSize()), maxReply)
			}
			reply.Truncate(size)
			if packed, err := reply.Pack(); err == nil {
				send(packed)
			}
		})
	}
}

// receive reads a datagram, and returns the way to reply from the address at which it arrived. A reply that is lost is asked for again.
func receive(conn net.PacketConn, buffer, control []byte) (n int, from net.Addr, send func([]byte), err error) {
	kernel, ok := conn.(*net.UDPConn)
	if !ok {
		n, from, err = conn.ReadFrom(buffer)
		return n, from, func(reply []byte) { _, _ = conn.WriteTo(reply, from) }, err
	}
	n, size, _, peer, err := kernel.ReadMsgUDP(buffer, control)
	arrival := slices.Clone(control[:max(size, 0)])
	return n, peer, func(reply []byte) { _, _, _ = kernel.WriteMsgUDP(reply, arrival, peer) }, err
}

// serveQueries answers DNS over TCP, whichever server the sandbox meant to ask.
func (c *conn) serveQueries(ctx context.Context) {
	defer c.client.Close()
	s, stream := c.service, &dns.Conn{Conn: c.client}
	for {
		_ = c.client.SetDeadline(time.Now().Add(queryIdle)) // fails only once closed, and so does the read
		query, err := stream.ReadMsg()
		if err != nil || !s.querySlots.take(c.box) {
			return
		}
		reply := s.answer(ctx, c.box, query)
		s.querySlots.release(c.box)
		// The kernel limits the rate of datagrams, and cannot see the queries in a stream.
		if stream.WriteMsg(reply) != nil || c.box.lookups.Wait(s.intake.Context()) != nil {
			return
		}
	}
}
