package gossip

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

func TestWriteReachesEdgesInOneHopAndTheRestDownTheTree(t *testing.T) {
	names := "a edge"
	for i := range 17 { // one more than the origin sends to itself
		names += fmt.Sprint(" w", i)
	}
	inWorld(t, names, func(w *world) {
		syncs := w.counted("syncs_total")
		w.node("w3").publish("web")
		w.within(oneWay, "the edge has the row", func() bool { return w.node("edge").sandbox("web") != nil })
		w.within(oneWay, "all have the row", w.everywhere("web"))
		time.Sleep(5 * time.Second)
		if more := w.counted("syncs_total") - syncs + w.counted("resends_total"); more > 0 {
			t.Errorf("%d syncs and resends, though nothing was lost", more)
		}
	})
}

func TestRowLargerThanAPacketSpreadsAsFastAsAnyOther(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		labels := fmt.Sprintf(`{"note": %q}`, strings.Repeat("x", 8000))
		w.node("a").exec("INSERT INTO sandboxes (id, worker, target, labels) VALUES ('big', 'a', '10.8.0.2', ?)", labels)
		w.within(oneWay, "all have the row", w.everywhere("big"))
	})
}

func dropUDP(kind string, _, _ netip.AddrPort) bool { return kind != "udp" }

func TestLostPushIsAskedForAgainWithoutASync(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		syncs := w.counted("syncs_total")
		w.net.SetFilter(dropUDP)
		w.node("a").publish("web")
		time.Sleep(time.Millisecond)
		w.net.SetFilter(nil)
		w.within(200*time.Millisecond, "the edge has the row", func() bool { return w.node("edge").sandbox("web") != nil })
		w.within(300*time.Millisecond, "all have the row", w.everywhere("web"))
		time.Sleep(5 * time.Second)
		if w.counted("syncs_total") > syncs || w.node("a").counted("resends_total") == 0 {
			t.Error("the row came by a sync")
		}
	})
}

func TestDigestsFindAWriteWhoseOriginHasDied(t *testing.T) {
	inWorld(t, "a b c d-ro", func(w *world) {
		w.net.Cut(w.addrs("a"), w.addrs("c d-ro"))
		w.node("a").publish("web")
		time.Sleep(2 * oneWay)
		w.node("a").stop()
		w.within(20*time.Second, "the survivors have the row", w.everywhere("web"))
	})
}

func TestInsertDeleteAndInsertOutOfOrderLeaveTheLastInsert(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		a := w.node("a")
		for i, write := range []func(){
			func() { a.publish("web") },
			func() { a.unpublish("web") },
			func() { a.exec("INSERT INTO sandboxes (id, worker, target) VALUES ('web', 'b', '10.8.0.9')") },
		} {
			w.net.SetLink(vnet.Link{Delay: time.Duration(3-i) * 5 * time.Millisecond, Repeat: 0.5})
			write()
			time.Sleep(time.Millisecond)
		}
		w.converge(time.Second)
		if s := w.node("edge").sandbox("web"); s == nil || s.Placement.Worker != "b" {
			t.Errorf("the edge holds %+v", s)
		}
	})
}

func TestBusyLossyMeshLosesNothingAndRarelySyncs(t *testing.T) {
	inWorld(t, "a b c edge", func(w *world) {
		w.net.SetLink(vnet.Link{Delay: oneWay, Jitter: oneWay, Loss: 0.05, Repeat: 0.05, Reorder: 0.05})
		syncs := w.counted("syncs_total")
		const writes = 100
		for i := range writes {
			w.nodes[i%3].publish(fmt.Sprint("s", i))
			time.Sleep(100 * time.Millisecond)
		}
		w.converge(20 * time.Second)
		if got := w.node("edge").query("SELECT count(*) FROM sandboxes"); got != fmt.Sprintf("[[%d]]", writes) {
			t.Errorf("the edge holds %s rows", got)
		}
		if more := w.counted("syncs_total") - syncs; more > 20 { // one for each digest would be over 60
			t.Errorf("%d syncs in ten busy seconds", more)
		}
	})
}

func TestWritesThatOutrunGossipAreSyncedAndNobodyIsDeclaredDead(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		since := w.node("edge").Members.List()
		w.node("a").publishMany("bulk", 250)
		w.node("a").publish("after")
		w.converge(time.Second)
		time.Sleep(10 * time.Second)
		if w.node("a").counted("dropped_total", "not_pushed") == 0 {
			t.Error("the burst was pushed whole")
		}
		if !slices.EqualFunc(since, w.node("edge").Members.List(), func(a, b membership.Member) bool { return b.Live && a.Since.Equal(b.Since) }) {
			t.Errorf("liveness changed: %+v", w.node("edge").Members.List())
		}
	})
}

func TestABurstIsSyncedFromTheEdgesAndNotOnlyFromItsOrigin(t *testing.T) {
	const workers = 16
	names := "a edge other-edge"
	for i := range workers {
		names += fmt.Sprint(" w", i, "-ro")
	}
	inWorld(t, names, func(w *world) {
		a := w.node("a")
		syncs, sent := w.counted("syncs_total", "ok"), a.counted("bytes_total", "sent")
		a.exec(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 60)
			INSERT INTO sandboxes (id, state, labels) SELECT 's' || i, 'paused', json_object('pad', hex(zeroblob(1750))) FROM n`)
		w.converge(10 * time.Second)
		// Digests send some of the workers to the origin too.
		copies := (a.counted("bytes_total", "sent") - sent) / (60 * 3500)
		syncs = w.counted("syncs_total", "ok") - syncs
		if syncs < workers || copies >= workers {
			t.Errorf("the origin sent %d copies, in %d syncs", copies, syncs)
		}
	})
}

func TestNodesWithDifferentFloorsSync(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		a, b := w.node("a"), w.node("b")
		w.check(a.db.RaiseLevel(w.t.Context()))
		w.converge(time.Second)
		all := b.replica.Vector()
		must(b.replica.Collect(w.t.Context(), all, all))
		w.net.SetFilter(func(kind string, _, _ netip.AddrPort) bool { return kind != "udp" })
		a.publish("web")
		w.check(b.Sync.CatchUp(w.t.Context(), "a"))
		if b.sandbox("web") == nil {
			t.Error("the sync did not bring the row")
		}
	})
}

func TestUnchangedRewritesSendNothing(t *testing.T) {
	inWorld(t, "a edge", func(w *world) {
		a := w.node("a")
		a.publish("web")
		w.converge(time.Second)
		pushed, held := a.counted("pushed_writes_total"), a.replica.Count()
		for range 10 {
			a.publish("web")
			time.Sleep(time.Second)
		}
		if a.counted("pushed_writes_total") != pushed || w.node("edge").replica.Count() != held {
			t.Error("an unchanged row was sent")
		}
	})
}

func TestTrafficAtRestDoesNotDependOnTheRoutes(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		w.node("a").publishMany("s", 100)
		w.converge(5 * time.Second)
		before := w.traffic()
		time.Sleep(time.Minute)
		if rate := (w.traffic() - before) / 60 / 3; rate > 1000 {
			t.Errorf("a node sends %d bytes a second at rest", rate)
		}
	})
}

func TestAwaitNamesThePendingAndTheUnreachable(t *testing.T) {
	inWorld(t, "a b idle edge slow-edge", func(w *world) {
		slow, release := w.node("slow-edge"), make(chan struct{})
		slow.stop()
		slow.tune = func(cfg *Config) {
			cfg.Acted = func(ctx context.Context, _ int64) error {
				select {
				case <-release:
					return nil
				case <-ctx.Done():
					return ctx.Err()
				}
			}
		}
		slow.start()
		w.node("idle").stop() // no write concerns it
		w.within(30*time.Second, "the edge is back", func() bool { return slow.Live("a") && w.node("a").Live("slow-edge") })
		publish := func(id string) string {
			ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
			defer cancel()
			a, start := w.node("a"), time.Now()
			pending, unreachable := a.Waiter.Await(ctx, a.exec("INSERT INTO sandboxes (id, worker, target) VALUES (?, 'b', '10.8.0.2')", id))
			if w.node("edge").sandbox(id) == nil {
				t.Errorf("Await returned before the edge had %s", id)
			}
			return fmt.Sprint(pending, unreachable, time.Since(start))
		}
		want := func(got, want string) {
			t.Helper()
			if got != want {
				t.Errorf("pending, unreachable and time are %s, want %s", got, want)
			}
		}
		want(publish("one"), "[slow-edge] [] 5s")
		close(release)
		want(publish("two"), "[] [] 80ms")

		time.Sleep(time.Second) // so that the repeat is timed from this question
		w.net.SetFilter(dropUDP)
		time.AfterFunc(time.Millisecond, func() { w.net.SetFilter(nil) })
		want(publish("three"), "[] [] 380ms")

		w.node("b").stop()
		w.within(time.Minute, "b is given up", func() bool { return !w.node("a").Live("b") })
		want(publish("four"), "[] [b] 80ms")
	})
}

func TestTenThousandWaitsAtOnceAllEndAndCostFewDatagrams(t *testing.T) {
	inWorld(t, "a edge", func(w *world) {
		a := w.node("a")
		written := a.publish("web")
		w.converge(time.Second)
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		before := w.traffic()
		var callers sync.WaitGroup
		for range 10_000 {
			callers.Go(func() {
				if pending, unreachable := a.Waiter.Await(ctx, written); len(pending)+len(unreachable) > 0 {
					t.Errorf("pending %v, unreachable %v", pending, unreachable)
				}
			})
		}
		callers.Wait()
		if sent := w.traffic() - before; sent > 20_000 {
			t.Errorf("the questions and answers took %d bytes", sent)
		}
	})
}

func TestCatchUpBringsWhatWasNeverPushed(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		a, b := w.node("a"), w.node("b")
		w.net.SetFilter(dropUDP)
		a.publish("web")
		w.check(b.Sync.CatchUp(context.Background(), "a"))
		if b.sandbox("web") == nil {
			t.Error("it caught up without the row")
		}
		w.net.SetFilter(nil)
		if pending, _ := a.Waiter.AwaitWriters(context.Background(), catalog.Result{Stamps: a.publish("more").Stamps}); pending != nil || b.sandbox("more") == nil {
			t.Errorf("the wait ended before the other writer had the row, with %v pending", pending)
		}
	})
}
