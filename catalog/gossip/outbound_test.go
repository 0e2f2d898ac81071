package gossip

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/session"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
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
	inWorld(t, "edge nat-ro", func(w *world) {
		original := w.node("nat-ro")
		twin := &node{w: w, self: original.self, dir: w.t.TempDir(), addr: w.freshAddr(), ended: make(chan error, 1)}
		w.check(os.CopyFS(twin.dir, os.DirFS(original.dir)))
		defer twin.start().stop()
		select {
		case err := <-twin.ended:
			if !errors.Is(err, membership.ErrCopy) {
				w.t.Fatal(err)
			}
		case <-time.After(10 * time.Second):
			w.t.Fatal("both copies run")
		}
		time.Sleep(3 * time.Second)
		w.nodes[0].place("web", "nat-ro", time.Second)
	})
}

func echo(_ context.Context, from identity.Member, request []byte) []byte {
	return append([]byte(from.Name), request...)
}
