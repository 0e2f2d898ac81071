package gossip

import (
	"encoding/base64"
	"errors"
	"log"
	"net/netip"
	"strings"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
)

const (
	probeInterval = time.Second
	// probeTimeout is above the longest round trip on Earth.
	probeTimeout = 600 * time.Millisecond
	// largeMesh is the size from which rumours are repeated half as often. memberlist
	// scales repeats with the size, and a starting node repeats one for every member.
	largeMesh = 100
	// labelSize is how many hex digits of the mesh's ID label its packets.
	labelSize = 16
)

func (m *Mesh) memberlistConfig() *memberlist.Config {
	c := memberlist.DefaultLANConfig()
	c.Name = listName(m.id, m.transport.Addr())
	c.Transport = m.transport
	c.Label = m.cfg.Self.Mesh.ID.String()[:labelSize]
	c.Keyring = m.ring.Keyring()
	c.ProbeInterval, c.ProbeTimeout = probeInterval, probeTimeout
	c.AwarenessMaxMultiplier = 4
	if m.roster.Count(roster.Any) >= largeMesh {
		c.RetransmitMult = 2
	}
	c.PushPullInterval = time.Minute // memberlist stretches it to six at 1,000 nodes
	c.TCPTimeout = connectTimeout
	c.QueueCheckInterval = time.Hour // it only feeds metrics that nothing reads
	c.EnableCompression = false      // it costs far more CPU than it saves bytes
	hooks := hooks{m}
	c.Delegate, c.Events, c.Ping, c.Logger = hooks, hooks, hooks, log.New(hooks, "", 0)
	return c
}

// outwait sleeps until a stopped memberlist's last probe has timed out, since it
// offers no way to wait for that. The probe touches nothing any more, but a
// synctest bubble may not end under it; on a real network the wait would only be downtime.
func outwait(list *memberlist.Memberlist) {
	time.Sleep(time.Duration(list.GetHealthScore()+1) * probeInterval)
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

// handle makes f the receiver of one kind of datagram. It runs on memberlist's
// goroutine, so it must not block. The sender may be unknown to the roster, and
// only the gossip key vouches for it.
func handle[T any](m *Mesh, kind wire.Kind, f func(from roster.ID, msg T)) {
	m.handlers[kind] = func(from roster.ID, body []byte) error {
		msg, err := wire.Unmarshal[T](body)
		if err == nil {
			f(from, msg)
		}
		return err
	}
}

// handleMember is [handle] for datagrams that only current members may send.
func handleMember[T any](m *Mesh, kind wire.Kind, f func(from roster.Member, msg T)) {
	handle(m, kind, func(from roster.ID, msg T) {
		if member, ok := m.roster.Get(from); ok {
			f(member, msg)
		} else {
			m.metrics.drop(dropUnknownSender)
		}
	})
}

// send sends one datagram to each address. Like the network, it may lose them.
func send[T any](m *Mesh, kind wire.Kind, msg T, to ...netip.AddrPort) {
	list := m.list.Load()
	if list == nil || len(to) == 0 {
		return
	}
	datagram := wire.Datagram{Kind: kind, From: m.id, Body: wire.Marshal(msg)}.Bytes()
	if len(datagram) > wire.MaxDatagram {
		m.metrics.drop(dropOversize)
		return
	}
	for _, addr := range to {
		if err := list.SendToAddress(memberlist.Address{Addr: addr.String()}, datagram); err != nil {
			m.metrics.drop(dropSendFailed)
		}
	}
	m.metrics.sent.Add(float64(len(to) * len(datagram)))
}

func gossipAddrs(members []roster.Member) []netip.AddrPort {
	addrs := make([]netip.AddrPort, len(members))
	for i, member := range members {
		addrs[i] = member.GossipAddr()
	}
	return addrs
}

// hooks is what memberlist calls back.
type hooks struct{ m *Mesh }

func (h hooks) NotifyMsg(buf []byte) {
	h.m.metrics.received.Add(float64(len(buf)))
	datagram, err := wire.ParseDatagram(buf)
	receiver, known := h.m.handlers[datagram.Kind]
	switch {
	case errors.Is(err, wire.ErrVersion):
		h.m.metrics.drop(dropVersion)
	case err == nil && !known:
		h.m.metrics.drop(dropUnknownKind)
	case err != nil || receiver(datagram.From, datagram.Body) != nil:
		h.m.metrics.drop(dropMalformed)
	}
}

func (h hooks) NotifyJoin(node *memberlist.Node)  { h.m.roster.List(listedID(node), true) }
func (h hooks) NotifyLeave(node *memberlist.Node) { h.m.roster.List(listedID(node), false) }

// AckPayload and NotifyPingComplete let memberlist's own probes measure distance and lag.
func (h hooks) AckPayload() []byte { return wire.Marshal(h.m.replica.Count()) }

func (h hooks) NotifyPingComplete(node *memberlist.Node, rtt time.Duration, payload []byte) {
	id := listedID(node)
	h.m.roster.Answered(id, max(rtt, 1))
	if count, err := wire.Unmarshal[uint64](payload); err == nil {
		h.m.noteCount(id, count)
	}
}

// memberlist's broadcasts and state exchange are too small and too slow for a catalog.
func (hooks) NotifyUpdate(*memberlist.Node)   {}
func (hooks) NodeMeta(int) []byte             { return nil }
func (hooks) GetBroadcasts(int, int) [][]byte { return nil }
func (hooks) LocalState(bool) []byte          { return nil }
func (hooks) MergeRemoteState([]byte, bool)   {}

// Write takes memberlist's log, which is the only place where it tells of the packets that it drops.
func (h hooks) Write(text []byte) (int, error) {
	line := strings.TrimSpace(string(text))
	switch {
	case strings.Contains(line, "unacceptable label"):
		h.m.metrics.drop(dropOtherMesh)
	case strings.Contains(line, "Decrypt packet failed"):
		h.m.metrics.drop(dropOtherKey)
	case strings.Contains(line, "handler queue full"):
		h.m.metrics.drop(dropQueueFull)
	}
	h.m.log.Debug(line)
	return len(text), nil
}
