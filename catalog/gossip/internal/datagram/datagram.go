// Package datagram sends and receives gossip's datagrams. They ride on
// memberlist, which encrypts them, and whose verdicts on members go to the roster.
//
// A datagram is addressed by a member's gossip address. It leaves by UDP, unless
// [Socket.Divert] hands it to the session of an outbound-only worker.
package datagram

import (
	"encoding/base64"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/transport"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	probeInterval = time.Second
	// probeTimeout is above the longest round trip on Earth.
	probeTimeout = 600 * time.Millisecond
	// streamTimeout bounds an exchange over TCP.
	streamTimeout = 5 * time.Second
	// largeMesh is the size from which rumours are repeated half as often. memberlist
	// scales repeats with the size, and a starting node repeats one for every member.
	largeMesh = 100
	// labelSize is how many hex digits of the mesh's ID label its packets.
	labelSize = 16
)

// Config is what a [Socket] needs.
type Config struct {
	Self      *identity.Self
	Transport *transport.Transport // nil on an outbound-only worker, which runs no memberlist
	Keys      *keyring.Ring
	Roster    *roster.Roster
	Metrics   *metrics.Set
}

// Probes lets memberlist's own probes measure distance and lag.
type Probes interface {
	// Ack returns the payload with which this node acknowledges a probe.
	Ack() []byte
	// Acked is told of a member's acknowledgement over UDP.
	Acked(from roster.ID, rtt time.Duration, payload []byte)
}

// A Socket is a node's gossip port. It is safe for concurrent use once it is started.
type Socket struct {
	cfg      Config
	id       roster.ID
	handlers map[wire.Kind]func(from roster.ID, body []byte) error // filled before Start, and then only read
	list     atomic.Pointer[memberlist.Memberlist]                 // nil until Start
	divert   func(wire.Datagram, netip.AddrPort) bool              // set before Start
	turn     chan struct{}                                         // held while a datagram is delivered
}

// New returns a socket that neither sends nor receives until it is started.
func New(cfg Config) *Socket {
	return &Socket{cfg: cfg, id: roster.IDOf(cfg.Self.Key), handlers: map[wire.Kind]func(roster.ID, []byte) error{}, turn: make(chan struct{}, 1)}
}

// Divert offers f every datagram that is sent. Those that it takes do not go out by UDP.
func (s *Socket) Divert(f func(d wire.Datagram, to netip.AddrPort) (taken bool)) { s.divert = f }

// Start starts memberlist.
func (s *Socket) Start(probes Probes) error {
	if s.cfg.Transport == nil {
		return nil
	}
	c := memberlist.DefaultLANConfig()
	c.Name = listName(s.id, s.Addr())
	c.Transport = s.cfg.Transport
	c.Label = s.cfg.Self.Mesh.ID.String()[:labelSize]
	c.Keyring = s.cfg.Keys.Keyring()
	c.ProbeInterval, c.ProbeTimeout = probeInterval, probeTimeout
	c.AwarenessMaxMultiplier = 4
	if s.cfg.Roster.Count(roster.Any) >= largeMesh {
		c.RetransmitMult = 2
	}
	c.PushPullInterval = time.Minute // memberlist stretches it to six at 1,000 nodes
	c.TCPTimeout = streamTimeout
	c.QueueCheckInterval = time.Hour // it only feeds metrics that nothing reads
	c.EnableCompression = false      // it costs far more CPU than it saves bytes
	hooks := hooks{s, probes}
	c.Delegate, c.Events, c.Ping, c.Logger = hooks, hooks, hooks, log.New(hooks, "", 0)
	list, err := memberlist.Create(c)
	if err != nil {
		return fmt.Errorf("start memberlist: %w", err)
	}
	s.list.Store(list)
	return nil
}

// Close stops memberlist and releases the port. It may be called again.
func (s *Socket) Close() error {
	if list := s.list.Load(); list != nil {
		return list.Shutdown()
	}
	if s.cfg.Transport == nil {
		return nil
	}
	return s.cfg.Transport.Shutdown()
}

// Linger is how long the last probe of a closed socket may take to time out.
// memberlist offers no way to wait for that.
func (s *Socket) Linger() time.Duration {
	if s.cfg.Transport == nil {
		return 0
	}
	return time.Duration(s.list.Load().GetHealthScore()+1) * probeInterval
}

// Addr is where other members reach the socket.
func (s *Socket) Addr() netip.AddrPort { return s.cfg.Transport.Addr() }

// Join trades memberlist's lists with the member at a gossip address, over TCP.
// It does nothing if either of the two is outbound-only.
func (s *Socket) Join(addr netip.AddrPort) error {
	if _, outbound := roster.SessionID(addr); outbound || s.cfg.Transport == nil {
		return nil
	}
	if _, err := s.list.Load().Join([]string{addr.String()}); err != nil {
		return fmt.Errorf("a member's gossip port does not answer over TCP: %w", errors.Unwrap(err))
	}
	return nil
}

// listName is a member's name in memberlist. It includes the address, so a node
// that moves is a newcomer there, and need not wait for its old self to be given up.
func listName(id roster.ID, addr netip.AddrPort) string {
	where, _ := addr.MarshalBinary() // never fails
	return base64.RawStdEncoding.EncodeToString(append(id[:], where...))
}

func listedID(node *memberlist.Node) (id roster.ID) {
	name, _ := base64.RawStdEncoding.DecodeString(node.Name) // any other name gives an ID that is nobody's
	copy(id[:], name)
	return id
}

// HandleRaw is [Handle] for a body that is not msgpack. An error counts it as malformed.
func HandleRaw(s *Socket, kind wire.Kind, f func(from roster.ID, body []byte) error) {
	s.handlers[kind] = f
}

// Handle makes f the receiver of one kind of datagram. Receivers run
// one at a time, so it must not block. The sender may be unknown to the roster, and
// only the gossip key vouches for it.
func Handle[T any](s *Socket, kind wire.Kind, f func(from roster.ID, msg T)) {
	s.handlers[kind] = func(from roster.ID, body []byte) error {
		msg, err := wire.Unmarshal[T](body)
		if err == nil {
			f(from, msg)
		}
		return err
	}
}

// HandleMember is [Handle] for datagrams that only current members may send.
func HandleMember[T any](s *Socket, kind wire.Kind, f func(from roster.Member, msg T)) {
	Handle(s, kind, func(from roster.ID, msg T) {
		if member, ok := s.cfg.Roster.Get(from); ok {
			f(member, msg)
		} else {
			s.cfg.Metrics.Drop(metrics.UnknownSender)
		}
	})
}

// Send sends one datagram to each address. Like the network, it may lose them.
func Send[T any](s *Socket, kind wire.Kind, msg T, to ...netip.AddrPort) {
	if len(to) == 0 {
		return
	}
	d := wire.Datagram{Kind: kind, From: s.id, Body: wire.Marshal(msg)}
	encoded := d.Bytes()
	for _, addr := range to {
		if s.divert == nil || !s.divert(d, addr) {
			s.write(encoded, addr)
		}
	}
	s.cfg.Metrics.Sent.Add(float64(len(to) * len(encoded)))
}

// SendUDP sends a datagram that may be another member's.
func (s *Socket) SendUDP(d wire.Datagram, to netip.AddrPort) { s.write(d.Bytes(), to) }

func (s *Socket) write(datagram []byte, to netip.AddrPort) {
	switch list := s.list.Load(); {
	case list == nil:
	case len(datagram) > wire.MaxDatagram:
		s.cfg.Metrics.Drop(metrics.Oversize)
	case list.SendToAddress(memberlist.Address{Addr: to.String()}, datagram) != nil:
		s.cfg.Metrics.Drop(metrics.SendFailed)
	}
}

// Deliver hands one decrypted datagram to its receiver.
func (s *Socket) Deliver(buf []byte) {
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	s.cfg.Metrics.Received.Add(float64(len(buf)))
	datagram, err := wire.ParseDatagram(buf)
	receiver, known := s.handlers[datagram.Kind]
	if err == nil && known {
		err = receiver(datagram.From, datagram.Body)
	}
	switch {
	case errors.Is(err, wire.ErrVersion):
		s.cfg.Metrics.Drop(metrics.OtherVersion)
	case err != nil:
		s.cfg.Metrics.Drop(metrics.Malformed)
	case !known:
		s.cfg.Metrics.Drop(metrics.UnknownKind)
	}
}

// hooks is what memberlist calls back.
type hooks struct {
	socket *Socket
	probes Probes
}

func (h hooks) NotifyMsg(buf []byte)              { h.socket.Deliver(buf) }
func (h hooks) NotifyJoin(node *memberlist.Node)  { h.socket.cfg.Roster.List(listedID(node), true) }
func (h hooks) NotifyLeave(node *memberlist.Node) { h.socket.cfg.Roster.List(listedID(node), false) }
func (h hooks) AckPayload() []byte                { return h.probes.Ack() }

func (h hooks) NotifyPingComplete(node *memberlist.Node, rtt time.Duration, payload []byte) {
	h.probes.Acked(listedID(node), rtt, payload)
}

// memberlist's broadcasts and state exchange are too small and too slow for a catalog.
func (hooks) NotifyUpdate(*memberlist.Node)   {}
func (hooks) NodeMeta(int) []byte             { return nil }
func (hooks) GetBroadcasts(int, int) [][]byte { return nil }
func (hooks) LocalState(bool) []byte          { return nil }
func (hooks) MergeRemoteState([]byte, bool)   {}

// Write takes memberlist's log, which is the only place where it tells of the packets that it drops.
func (h hooks) Write(text []byte) (int, error) {
	line, counts := strings.TrimSpace(string(text)), h.socket.cfg.Metrics
	switch {
	case strings.Contains(line, "unacceptable label"):
		counts.Drop(metrics.OtherMesh)
	case strings.Contains(line, "Decrypt packet failed"):
		counts.Drop(metrics.OtherKey)
	case strings.Contains(line, "handler queue full"):
		counts.Drop(metrics.QueueFull)
	}
	counts.Log.Debug(line)
	return len(text), nil
}
