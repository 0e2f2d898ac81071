package gossip

import (
	"context"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
)

// blockInbound drops all that is sent to some of a node's ports.
func (n *node) blockInbound(ports ...uint16) {
	n.w.net.SetFilter(func(_ string, _, to netip.AddrPort) bool {
		return to.Addr() != n.addr || !slices.Contains(ports, to.Port())
	})
}

func TestANodeThatNothingReachesCatchesUpAndNamesItsPorts(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		a, edge := w.node("a"), w.node("edge")
		edge.blockInbound(7946, 7947)
		for _, id := range []string{"at-once", "soon", "much-later"} {
			a.publish(id)
			w.within(5*time.Second, "the edge has "+id, w.everywhere(id))
			time.Sleep(30 * time.Second)
			s := edge.Status()
			if s.Blocked != (membership.Blocked{GossipUDP: true, GossipTCP: true, Peer: true}) || !s.Lag.Known || s.Live != 3 {
				t.Errorf("after %s its status is %+v", id, s)
			}
		}
		for _, m := range edge.Members.Survey(context.Background()) {
			if m.Answered || m.Name != "edge" && time.Since(m.RTTAt) < time.Minute {
				t.Errorf("it claims an answer from %+v", m)
			}
		}

		edge.publishMany("bulk", 250) // too many to push, and nobody can fetch them
		w.converge(10 * time.Second)
		w.net.SetFilter(nil)
		w.within(15*time.Second, "the ports are found open", func() bool { return edge.Status().Blocked == membership.Blocked{} })
	})
}

func TestABlockedPeerPortIsFoundThoughGossipWorks(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		edge := w.node("edge")
		edge.blockInbound(7947)
		if blocked := edge.PortCheck.Check(context.Background()); blocked != (membership.Blocked{Peer: true}) {
			t.Errorf("blocked: %+v", blocked)
		}
		if blocked := w.node("a").PortCheck.Check(context.Background()); blocked != (membership.Blocked{}) {
			t.Errorf("another node finds %+v", blocked)
		}
	})
}

func TestANodeThatHoldsMoreWritesButNotItsPeersIsNotCurrent(t *testing.T) {
	inWorld(t, "a edge", func(w *world) {
		a, edge := w.node("a"), w.node("edge")
		w.partition("a", "edge")
		a.publish("theirs")
		edge.publishMany("own", 5)
		time.Sleep(11 * time.Second)
		w.net.SetFilter(func(kind string, _, _ netip.AddrPort) bool { return kind == "udp" }) // so they hear each other, and cannot sync
		w.net.Heal()
		time.Sleep(5 * time.Second)
		if lag := edge.Status().Lag; lag.Known && lag.Writes == 0 {
			t.Errorf("it calls itself current: %+v", lag)
		}
		w.net.SetFilter(nil)
		w.within(30*time.Second, "it is current", func() bool { lag := edge.Status().Lag; return lag.Known && lag.Writes == 0 })
	})
}

func TestACutOffNodeKnowsNeitherItsLagNorOfABlockedPort(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		edge := w.node("edge")
		if lag := edge.Status().Lag; !lag.Known || time.Since(lag.At) > 3*time.Second {
			t.Errorf("at rest its lag is %+v", lag)
		}
		w.partition("a b", "edge")
		time.Sleep(11 * time.Second)
		if s := edge.Status(); s.Lag.Known || s.Blocked != (membership.Blocked{}) || s.Live != 1 {
			t.Errorf("its status is %+v", s)
		}
	})
}
