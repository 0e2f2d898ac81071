package gossip

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/session"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const natMesh = "edge-1 edge-2 edge-3 plain nat-writer nat-ro"

func (n *node) carriers() []string { return n.Status().Carriers }

// place publishes a sandbox on a worker, and fails unless all who route by it confirm in time.
func (n *node) place(id, worker string, limit time.Duration) {
	n.w.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	write := n.exec("INSERT INTO sandboxes (id, worker, target) VALUES (?, ?, '10.8.0.2')", id, worker)
	pending, unreachable := n.Waiter.Await(ctx, write)
	if slices.Contains(pending, worker) || slices.Contains(unreachable, worker) || n.w.node(worker).sandbox(id) == nil {
		n.w.t.Fatalf("%s lacks %s after %v; pending %v, unreachable %v", worker, id, limit, pending, unreachable)
	}
}

func TestOutboundOnlyWorkersTakePartInEverything(t *testing.T) {
	inWorld(t, natMesh, func(w *world) {
		for _, name := range []string{"nat-writer", "nat-ro"} {
			s := w.node(name).Status()
			if len(s.Carriers) != 2 || strings.Count(fmt.Sprint(s.Carriers), "edge") != 2 || s.Problem != "" || s.Blocked != (membership.Blocked{}) || !s.Lag.Known {
				w.t.Fatalf("%s: %+v", name, s)
			}
		}
		// There and back by way of a carrier. Between two such workers each way may take one crossing more.
		w.node("plain").place("direct", "nat-ro", 4*oneWay+time.Millisecond)
		w.node("nat-writer").place("between", "nat-ro", 6*oneWay+time.Millisecond)
		w.node("plain").publish("broadcast")
		w.within(2*oneWay+5*time.Millisecond, "a write that names neither reaches both", w.everywhere("broadcast"))
		w.node("nat-writer").publishMany("synced-", 1000)
		w.converge(15 * time.Second)

		request := bytes.Repeat([]byte("x"), 1<<20)
		for _, from := range w.nodes {
			for _, to := range []string{"nat-writer", "nat-ro"} {
				if from.self.Name == to {
					continue
				}
				reply, err := from.Calls.Call(w.t.Context(), to, "echo", request)
				if err != nil || string(reply) != from.self.Name+string(request) {
					w.t.Errorf("%s called %s, and got %.20q, %v", from.self.Name, to, reply, err)
				}
			}
		}

		w.node("nat-writer").unpublish("direct")
		w.within(2*time.Minute, "the tombstone is collected", w.collected)
	})
}

func TestOutboundOnlyWorkerLosesNothingWithACarrier(t *testing.T) {
	inWorld(t, natMesh, func(w *world) {
		worker, plain := w.node("nat-ro"), w.node("plain")
		dead := w.node(worker.carriers()[0])
		dead.stop()
		for i := range 40 {
			plain.place(fmt.Sprint("web-", i), "nat-ro", 4*oneWay+time.Millisecond)
			for _, n := range w.up() {
				if !n.Live("nat-ro") || !worker.Live(n.self.Name) {
					w.t.Fatalf("%s and the worker lost each other, %d writes after the carrier died", n.self.Name, i)
				}
			}
			if i == 0 {
				_, err := plain.Calls.Call(w.t.Context(), "nat-ro", "echo", nil)
				w.check(err)
			}
			time.Sleep(300 * time.Millisecond)
		}
		if now := worker.carriers(); len(now) != 2 || slices.Contains(now, dead.self.Name) || worker.Live(dead.self.Name) {
			w.t.Fatalf("after the death of %s its carriers are %v", dead.self.Name, now)
		}
		dead.start()
		w.within(40*time.Second, "the worker returns to its carrier, and leaves the stand-in", func() bool {
			return len(worker.carriers()) == 2 && slices.Contains(worker.carriers(), dead.self.Name)
		})
	})
}

func TestDeadOutboundOnlyWorkerIsGivenUp(t *testing.T) {
	inWorld(t, natMesh, func(w *world) {
		worker := w.node("nat-ro")
		isDown := func() bool { return !slices.ContainsFunc(w.up(), func(n *node) bool { return n.Live("nat-ro") }) }
		worker.stop()
		w.t.Log("alone, it is down after", w.within(10*time.Second, "all give it up", isDown))
		if _, err := w.node("plain").Calls.Call(w.t.Context(), "nat-ro", "echo", nil); !errors.Is(err, session.ErrNoSession) {
			w.t.Errorf("a call to it got %v", err)
		}
		worker.addr = w.freshAddr()
		worker.start()
		w.within(5*time.Second, "it is back, from another address", func() bool { return w.allLive() && len(worker.carriers()) == 2 })

		time.Sleep(10 * time.Second)
		died := time.Now()
		victims := append(worker.carriers(), "nat-ro")
		for _, name := range victims {
			w.net.Host(w.node(name).addr).Kill()
		}
		for _, name := range victims {
			w.node(name).stop()
		}
		w.within(15*time.Second-time.Since(died), "all give it up though its carriers died with it", isDown)
	})
}

func TestOutboundOnlyWorkerIsRemovedAndTheOtherGetsTheKey(t *testing.T) {
	inWorld(t, natMesh, func(w *world) {
		control, removed, other := w.nodes[0], w.node("nat-writer"), w.node("nat-ro")
		w.check(control.db.RemoveKey(w.t.Context(), "nat-writer", removed.self.Key))
		w.check(control.RotateKey(removed.self.Key))
		ctx, cancel := context.WithTimeout(w.t.Context(), 5*time.Second)
		defer cancel()
		if unconfirmed := must(control.Removals.Deliver(ctx, removed.self.Key)); len(unconfirmed) > 0 {
			w.t.Errorf("%v did not confirm the removal", unconfirmed)
		}
		w.within(5*time.Second, "the removed worker knows, and has no session", func() bool { return removed.Removed() && len(removed.carriers()) == 0 })
		time.Sleep(keyring.SpreadTime + keyring.OverlapTime)
		if got, kept := other.Status().KeyEpoch, removed.Status().KeyEpoch; got != 2 || kept != 1 {
			w.t.Errorf("the member has key %d and the removed worker %d", got, kept)
		}
		w.node("plain").place("after", "nat-ro", time.Second)
		if removed.sandbox("after") != nil {
			w.t.Error("the removed worker still gets writes")
		}
	})
}

func TestCopyOfAnOutboundOnlyWorkerStops(t *testing.T) {
	for _, writers := range []string{"edge", "edge edge-2 edge-3", "edge edge-dead"} {
		inWorld(t, writers+" nat-ro", func(w *world) {
			if strings.HasSuffix(writers, "dead") {
				w.node("edge-dead").stop()
			}
			original := w.node("nat-ro")
			twin := &node{w: w, self: original.self, dir: w.t.TempDir(), addr: w.freshAddr(), ended: make(chan error, 1)}
			w.check(os.CopyFS(twin.dir, os.DirFS(original.dir)))
			defer twin.start().stop()
			select {
			case err := <-twin.ended:
				if !errors.Is(err, membership.ErrCopy) {
					w.t.Fatal(err)
				}
			case <-time.After(15 * time.Second):
				w.t.Fatalf("both copies run beside %s", writers)
			}
			time.Sleep(3 * time.Second)
			w.nodes[0].place("web", "nat-ro", time.Second)
		})
	}
}

// open makes a call that stays open until the test ends.
func (n *node) open(to, name string, request []byte) (*peer.Conn, error) {
	member, _ := n.roster.Named(to)
	conn := must(n.port.DialMember(n.w.t.Context(), member.Peer))
	return conn, conn.Call(name, request)
}

func TestOneCarriersWordDoesNotStopAWorker(t *testing.T) {
	inWorld(t, "edge-1 edge-2 nat-ro", func(w *world) {
		worker := w.node("nat-ro") // if it stops, the harness fails the test
		// Only edge-1 is shown an older process, so it says what a carrier that lies would.
		_, err := worker.open("edge-1", "session", wire.Marshal(wire.Hello{Boot: 1, For: time.Hour}))
		w.check(err)
		time.Sleep(10 * time.Second)
		w.node("edge-2").place("web", "nat-ro", time.Second)
	})
}

func TestOneWorkerCannotTakeAllOfACarriersCalls(t *testing.T) {
	inWorld(t, "edge plain greedy-ro nat-ro", func(w *world) {
		w.node("plain").stop() // which leaves one carrier
		time.Sleep(10 * time.Second)
		var (
			calls sync.WaitGroup
			taken atomic.Int32
		)
		for range 300 { // more than the worker serves at once
			calls.Go(func() {
				if _, err := w.node("greedy-ro").open("edge", "splice", wire.Marshal(roster.IDOf(w.node("nat-ro").self.Key))); err == nil {
					taken.Add(1)
				} else if !errors.Is(err, peer.ErrBusy) {
					w.t.Error(err)
				}
			})
		}
		calls.Wait()
		time.Sleep(time.Second)
		ctx, cancel := context.WithTimeout(w.t.Context(), 2*time.Second)
		defer cancel()
		if _, err := w.node("edge").Calls.Call(ctx, "nat-ro", "echo", nil); err != nil || taken.Load() != 32 {
			w.t.Errorf("with %d calls held, another got %v", taken.Load(), err)
		}
		time.Sleep(10 * time.Second) // the worker hangs up on those that never shake hands
		_, err := w.node("greedy-ro").Calls.Call(w.t.Context(), "nat-ro", "echo", nil)
		w.check(err)
	})
}

func TestVouchesForNobodyDoNotCrowdOutAWorker(t *testing.T) {
	inWorld(t, "edge-1 edge-2 plain-ro nat-ro", func(w *world) {
		worker, plain := w.node("nat-ro"), w.node("plain-ro")
		worker.stop()
		w.within(15*time.Second, "it is given up", func() bool { return !plain.Live("nat-ro") })
		for i := range 200 {
			ids := make([]roster.ID, wire.MaxVouched)
			for j := range ids {
				ids[j] = roster.ID{byte(i), byte(j)}
			}
			vouch := wire.Vouch{Carrier: roster.IDOf(w.nodes[0].self.Key), Workers: wire.JoinIDs(ids)}
			plain.socket.Deliver(wire.Datagram{Kind: wire.KindVouch, Body: wire.Marshal(vouch)}.Bytes())
		}
		worker.start()
		w.within(3*time.Second, "it is vouched for", func() bool { return plain.roster.Listed(roster.IDOf(worker.self.Key)) })
	})
}

// WireGuard's part of these times is held in the package backhaul.
func TestEdgeThatStartsReachesOutboundOnlyWorkersWithin5s(t *testing.T) {
	inWorld(t, natMesh, func(w *world) {
		reaches := func(edge *node, began time.Time) {
			w.t.Helper()
			w.within(5*time.Second, "it has the members", func() bool { return edge.Status().Ready && edge.Live("nat-ro") && edge.Live("nat-writer") })
			for _, worker := range []string{"nat-ro", "nat-writer"} {
				w.within(5*time.Second, "the worker knows the edge", func() bool { return w.node(worker).Live(edge.self.Name) })
				w.within(5*time.Second, "it answers a call", func() bool { return edge.Members.Answers(w.t.Context(), worker) })
			}
			if took := time.Since(began); took > 5*time.Second {
				w.t.Errorf("%s reached both after %v", edge.self.Name, took)
			}
			for range 20 {
				time.Sleep(time.Second)
				if !edge.Live("nat-ro") || !edge.Live("nat-writer") {
					w.t.Fatalf("%s lost a worker again after %v", edge.self.Name, time.Since(began))
				}
			}
		}
		carrier := w.node(w.node("nat-ro").carriers()[0])
		for _, away := range []time.Duration{0, 4 * time.Second, time.Minute} {
			carrier.stop()
			time.Sleep(away)
			began := time.Now()
			reaches(carrier.start(), began)
		}
		began := time.Now()
		reaches(w.enrol("edge-late").start(), began)
	})
}

func TestOutboundOnlyWorkerReturnsToTheOnlyWriterWithin5s(t *testing.T) {
	inWorld(t, "edge nat-ro", func(w *world) {
		edge := w.node("edge")
		for away := time.Duration(0); away < 20*time.Second; away += 1300 * time.Millisecond {
			edge.stop()
			time.Sleep(away)
			edge.start()
			w.within(5*time.Second, fmt.Sprint("it has a session, after an absence of ", away), func() bool { return edge.carrier.Sessions() == 1 })
			time.Sleep(10 * time.Second)
		}
	})
}

func echo(_ context.Context, from identity.Member, request []byte) []byte {
	return append([]byte(from.Name), request...)
}

// The control node cannot call the worker, and the one other member is not enough to tell it of removals.
func TestRestoredOutboundOnlyWorkerFindsAControlNodeThatHasMoved(t *testing.T) {
	inWorld(t, "control edge nat-ro", func(w *world) {
		control, worker := w.node("control"), w.node("nat-ro")
		backup := t.TempDir() + "/backup.db"
		w.check(catalog.Backup(worker.dbPath(), backup))
		worker.stop()
		control.stop()
		control.addr = w.freshAddr()
		control.start().publish("web")
		w.converge(10 * time.Second)

		worker.restore(backup)
		worker.start()
		w.converge(30 * time.Second)
		w.within(30*time.Second, "the control node carries it again", func() bool { return slices.Contains(worker.carriers(), "control") && w.allLive() })
		control.place("placed", "nat-ro", 5*time.Second)
	})
}

// The control node must hear of removals from two members, and the second has no session with it.
func TestRestoredControlNodeThatHasMovedCallsAnOutboundOnlyWorker(t *testing.T) {
	inWorld(t, "control edge nat-ro", func(w *world) {
		control, edge := w.node("control"), w.node("edge")
		backup := t.TempDir() + "/backup.db"
		w.check(catalog.Backup(control.dbPath(), backup))
		edge.publish("web")
		w.converge(10 * time.Second)
		control.stop()
		edge.stop()
		control.restore(backup)
		control.addr = w.freshAddr()
		control.start()
		time.Sleep(time.Minute)

		edge.start()
		w.converge(time.Minute)
		w.within(time.Second, "the row is back", w.everywhere("web"))
	})
}
