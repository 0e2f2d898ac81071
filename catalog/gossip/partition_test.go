package gossip

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
)

func TestHalvesReuniteAfterTenMinutesSendingOnlyTheChanges(t *testing.T) {
	inWorld(t, "a a-edge b b-edge", func(w *world) {
		a, b := w.node("a"), w.node("b")
		a.publishMany("old", 150) // 150 KB
		a.publish("doomed")
		w.converge(5 * time.Second)

		w.partition("a a-edge", "b b-edge")
		a.publish("left")
		b.publish("right")
		b.unpublish("doomed")
		time.Sleep(10 * time.Minute)
		if a.Live("b") || !a.Live("a-edge") {
			t.Errorf("during the partition a sees %+v", a.Members.List())
		}
		before := w.traffic()
		w.net.Heal()

		w.converge(5 * time.Second)
		if sent := w.traffic() - before; sent > 150_000 {
			t.Errorf("the heal took %d bytes, more than one copy of the catalog", sent)
		}
		w.wantAbsent("doomed")
		w.within(0, "both sides' rows stand", func() bool { return w.everywhere("left")() && w.everywhere("right")() })
		time.Sleep(20 * time.Second)
		w.within(0, "all are live again", w.allLive)
	})
}

func TestNodeReturnsAtANewAddress(t *testing.T) {
	inWorld(t, "a b edge", func(w *world) {
		b := w.node("b")
		b.stop()
		b.addr = w.freshAddr()
		b.start()
		w.converge(2 * time.Second)
		if row := must(w.node("edge").db.Reader().Node("b")); row.Advertise != b.addr {
			t.Errorf("the edge has b at %s", row.Advertise)
		}
		time.Sleep(2 * time.Minute) // its old self is given up meanwhile
		w.within(0, "all are live", w.allLive)
		w.node("a").publish("web")
		w.within(oneWay, "b is pushed to", w.everywhere("web"))
	})
}

func TestRowFromAClockAYearAheadCanStillBeChanged(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		a, b := w.node("a"), w.node("b")
		b.stop()
		b.skew = 365 * 24 * time.Hour
		b.start().publish("web")
		w.converge(5 * time.Second)
		if offset := a.Members.Survey(context.Background())[1].ClockOffset; (offset - b.skew).Abs() > time.Millisecond {
			t.Errorf("a finds b's clock %s ahead", offset)
		}
		a.exec("UPDATE sandboxes SET access = 'private'")
		w.converge(5 * time.Second)
		if b.sandbox("web").Access.Public {
			t.Error("the change lost to the clock")
		}
		a.unpublish("web")
		w.converge(5 * time.Second)
		w.wantAbsent("web")
	})
}

func TestConflictingWritesAcrossAPartition(t *testing.T) {
	inWorld(t, "old new", func(w *world) {
		old, other := w.node("old"), w.node("new")
		for _, id := range []string{"failover", "private", "reused"} {
			old.publish(id)
		}
		w.converge(time.Second)

		w.partition("old", "new")
		other.exec("UPDATE sandboxes SET worker = 'new' WHERE id = 'failover'")
		other.exec("UPDATE sandboxes SET access = 'private' WHERE id = 'private'")
		other.unpublish("reused")
		other.publish("reused")
		time.Sleep(time.Second)
		old.exec("UPDATE sandboxes SET state = 'paused' WHERE id = 'failover'")
		old.exec(`UPDATE sandboxes SET labels = '{"team":"x"}' WHERE id = 'private'`)
		old.exec("INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (lower(hex(zeroblob(32))), 'reused', 80, 4000000000000)")
		w.net.Heal()
		w.converge(10 * time.Second)

		if p := old.sandbox("failover").Placement; p.Worker != "new" || p.Paused {
			t.Errorf("the old worker's pause undid the failover: %+v", p)
		}
		if s := old.sandbox("private"); s.Access.Public || s.Settings.Labels != `{"team":"x"}` {
			t.Errorf("one of two changes was lost: %+v", s)
		}
		for _, n := range w.nodes {
			if links := n.query("SELECT count(*) FROM links"); links != "[[0]]" {
				t.Errorf("%s holds %s links of a life that ended", n.self.Name, links)
			}
		}
	})
}

func TestNewEdgeIsNotReadyUntilItHasSynced(t *testing.T) {
	inWorld(t, "a", func(w *world) {
		w.node("a").publish("web")
		edge := w.enrol("edge")
		w.partition("a", "edge")
		edge.start()
		time.Sleep(time.Minute)
		if s := edge.Status(); s.Ready || s.Problem == "" {
			t.Errorf("cut off, its status is %+v", s)
		}
		w.net.Heal()
		w.within(5*time.Second, "it is ready", func() bool { return edge.Status().Ready })
		if s := edge.Status(); edge.sandbox("web") == nil || s.Problem != "" {
			t.Errorf("ready without the row, or with a problem: %+v", s)
		}
		w.converge(time.Second)
	})
}

func TestSyncThatIsCutWhileRowsChangeSkipsNothing(t *testing.T) {
	inWorld(t, "a", func(w *world) {
		a := w.node("a")
		a.publishMany("s", 400)
		b := w.enrol("b")
		b.tune = func(cfg *Config) { cfg.Network = &cutting{Network: cfg.Network, after: 300_000} }
		b.start()
		w.within(5*time.Second, "the sync is cut", func() bool { return b.counted("syncs_total", "failed") > 0 })
		if b.Status().Ready {
			t.Error("half a sync made it ready")
		}
		a.exec("DELETE FROM sandboxes WHERE id IN ('s1', 's400')")
		a.exec("UPDATE sandboxes SET access = 'public' WHERE id IN ('s2', 's399')")
		w.converge(10 * time.Second)
	})
}

func TestLostCatalogIsRefilledFromRememberedPeers(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		a := w.node("a")
		a.publish("web")
		w.converge(time.Second)
		a.stop()
		a.loseCatalog()
		w.check(os.Remove(a.dir + "/" + KeyFile))
		a.start()
		w.converge(5 * time.Second)
		a.publish("more")
		w.within(5*time.Second, "its writes spread", w.everywhere("more"))
	})
}

func TestTombstonesWaitForAMemberThatIsDown(t *testing.T) {
	inWorld(t, "a b away c-ro", func(w *world) {
		a, away := w.node("a"), w.node("away")
		a.publish("web")
		w.converge(time.Second)
		away.stop()
		a.unpublish("web")
		time.Sleep(3 * time.Minute)
		for _, n := range w.up() {
			if held := n.Status().HeldUpBy; !n.hasTombstones() || !slices.Equal(held, []string{"away"}) {
				t.Errorf("%s: tombstones %t, held up by %v", n.self.Name, n.hasTombstones(), held)
			}
		}
		away.start()
		w.converge(5 * time.Second)
		w.within(2*time.Minute, "tombstones are collected", w.collected)
		w.wantAbsent("web")
		if held := a.Status().HeldUpBy; held != nil {
			t.Errorf("still held up by %v", held)
		}
	})
}

func TestUpdateDelayedPastCollectionLeavesTheRowDeleted(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		a, b := w.node("a"), w.node("b")
		a.publish("web")
		w.converge(time.Second)
		w.partition("a", "b")
		run, delayed := b.writeUnsent("UPDATE sandboxes SET access = 'private'")
		b.start()
		a.unpublish("web")
		w.net.Heal()
		w.converge(10 * time.Second)
		w.within(2*time.Minute, "tombstones are collected", w.collected)

		sendPieces(b, []wire.Piece{{Run: run, Count: 1, Data: wire.Marshal(delayed)}}, a)
		time.Sleep(5 * time.Second)
		w.wantAbsent("web")
	})
}

func TestRestoredNodeWritesAgainAndRevivesNothing(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		a, b := w.node("a"), w.node("b")
		b.publish("deleted")
		w.converge(time.Second)
		backup := t.TempDir() + "/backup.db"
		w.check(catalog.Backup(b.dbPath(), backup))
		b.publish("later")
		a.unpublish("deleted")
		w.within(2*time.Minute, "tombstones are collected", w.collected)

		b.stop()
		b.restore(backup)
		w.net.SetFilter(func(string, netip.AddrPort, netip.AddrPort) bool { return false })
		b.start()
		time.Sleep(10 * time.Second)
		if b.Status().Ready {
			t.Error("a restored node is ready before it has synced")
		}
		w.net.SetFilter(nil)
		w.converge(10 * time.Second)
		b.publish("new")
		w.within(time.Second, "its write spreads", w.everywhere("new"))
		w.within(0, "its own later write came back", w.everywhere("later"))
		w.wantAbsent("deleted")
	})
}

func TestReadOnlyMemberGivesUpWritesThatEveryWriterHasLost(t *testing.T) {
	inWorld(t, "a b c-ro", func(w *world) {
		a, b, c := w.node("a"), w.node("b"), w.node("c-ro")
		for i, id := range []string{"deleted", "updated"} {
			a.exec("INSERT INTO sandboxes (id, worker, target) VALUES (?, 'a', ?)", id, fmt.Sprint("10.8.1.", i+1))
		}
		a.exec("INSERT INTO sandboxes (id, worker, target) VALUES ('own', 'c-ro', '10.8.1.9')")
		w.converge(time.Second)
		c.report(1, 100, c.sandbox("own"))
		w.partition("a", "b c-ro")
		b.publish("inserted")
		b.unpublish("deleted")
		b.exec("UPDATE sandboxes SET access = 'public' WHERE id = 'updated'")
		time.Sleep(time.Second)
		b.stop()
		w.net.Heal()
		time.Sleep(time.Minute)
		if c.sandbox("inserted") == nil {
			t.Fatal("it gave up a write while a writer was away")
		}
		b.loseCatalog()
		b.start()
		w.converge(40 * time.Second)
		if aside := c.db.Status().SetAside; len(aside) != 1 || fmt.Sprint(aside[0].Rows) != "[sandbox inserted sandbox updated]" {
			t.Errorf("set aside: %+v", aside)
		}
		if got := c.query("SELECT sum(bytes_out) FROM activity"); got != "[[100]]" {
			t.Errorf("its byte counts are %s", got)
		}
	})
}

func TestAWorkerKeepsItsOwnSandboxClosedThoughEveryWriterHasLostTheChange(t *testing.T) {
	inWorld(t, "a b c-ro", func(w *world) {
		b, c := w.node("b"), w.node("c-ro")
		b.exec("INSERT INTO sandboxes (id, worker, target, access) VALUES ('own', 'c-ro', '10.8.1.9', 'public')")
		w.converge(time.Second)
		w.partition("a", "b c-ro")
		b.exec("UPDATE sandboxes SET access = 'private'")
		time.Sleep(time.Second)
		b.stop()
		b.loseCatalog()
		w.net.Heal()
		b.start()
		w.within(time.Minute, "the write is forgotten", func() bool { return b.db.Ready() && c.replica.Digest() == b.replica.Digest() })
		if c.sandbox("own").Access.Public {
			t.Error("the worker would serve it openly")
		}
		b.unpublish("own")
		w.converge(5 * time.Second)
	})
}

func TestEdgeNoticesADeadMemberWithinSevenSeconds(t *testing.T) {
	inWorld(t, "a b edge other-edge", func(w *world) {
		edge := w.node("edge")
		if rtt, ok := edge.Members.RTT("b"); !ok || rtt != 2*oneWay {
			t.Errorf("round trip %s, %t", rtt, ok)
		}
		changed := edge.Members.Changed()
		w.net.Host(w.node("other-edge").addr).Kill()
		w.net.Cut(w.addrs("edge"), w.addrs("b")) // one way, while others still reach b
		w.within(7500*time.Millisecond, "both are given up", func() bool { return !edge.Live("other-edge") && !edge.Live("b") })
		select {
		case <-changed:
		default:
			t.Error("Changed did not fire")
		}
		if !edge.Live("a") || !edge.Live("edge") {
			t.Errorf("the edge sees %+v", edge.Members.List())
		}
		w.net.Heal()
		w.within(2*time.Second, "b is live again", func() bool { return edge.Live("b") })
	})
}

func TestSurveyShowsWhoIsBehind(t *testing.T) {
	inWorld(t, "a b c", func(w *world) {
		w.net.SetFilter(func(kind string, _, to netip.AddrPort) bool { return kind == "udp" || to.Addr() == w.node("c").addr })
		w.node("a").publishMany("s", 250) // too many to push, and nobody can sync from a
		w.node("a").stop()
		w.node("a").start()
		time.Sleep(3 * time.Second)
		members := w.node("a").Members.Survey(context.Background())
		if b := members[1]; members[0].Lag != 0 || b.Lag < 250 || b.RTT != 2*oneWay || !b.Live {
			t.Errorf("a sees %+v", members)
		}
		time.Sleep(oneWay)
		if lag := w.node("b").Status().Lag.Writes; lag < 250 {
			t.Errorf("b thinks that it is %d writes behind", lag)
		}
	})
}
