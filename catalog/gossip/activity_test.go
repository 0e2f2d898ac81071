package gossip

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

// report hands a node what its forwarder process has counted of some sandboxes so far.
func (n *node) report(counter, bytesOut uint64, sandboxes ...*catalog.Sandbox) {
	n.w.t.Helper()
	report := catalog.UsageReport{Counter: counter << 1, AsOf: time.Now()}
	for _, s := range sandboxes {
		report.Usage = append(report.Usage, catalog.Usage{Sandbox: s.ID, Life: s.Life, BytesIn: 1, BytesOut: bytesOut, LastActive: time.Now()})
	}
	n.w.check(n.db.RecordUsage(context.Background(), report))
}

// shows returns a condition: on every running node, an expression over the activity table has one value.
func (w *world) shows(expression, want string) func() bool {
	return func() bool {
		return !slices.ContainsFunc(w.up(), func(n *node) bool { return n.query("SELECT "+expression+" FROM activity") != "[["+want+"]]" })
	}
}

var lifeField = regexp.MustCompile(`"life":"[^"]+",`)

// wantEvents checks the activity events in every running node's feed, but for their lives.
func (w *world) wantEvents(want string) {
	w.t.Helper()
	for _, n := range w.up() {
		var events []string
		for _, c := range must(n.db.Changes(0, 0)) {
			if c.Event == catalog.IdleEvent || c.Event == catalog.WakeEvent || c.Event == catalog.UsageEvent {
				if c.Event != catalog.UsageEvent {
					c.Payload = ""
				}
				events = append(events, c.Event+lifeField.ReplaceAllString(c.Payload, ""))
			}
		}
		if got := strings.Join(events, " "); got != want {
			w.t.Errorf("%s has the events %q, want %q", n.self.Name, got, want)
		}
	}
}

func (w *world) published(on *node, id string) *catalog.Sandbox {
	on.publish(id)
	w.within(5*time.Second, "the row spreads", w.everywhere(id))
	return on.sandbox(id)
}

func TestTotalsAreExactDespiteLossPartitionsAndRestarts(t *testing.T) {
	inWorld(t, "edge w1 w2-ro", func(w *world) {
		w1, w2 := w.node("w1"), w.node("w2-ro")
		web := w.published(w1, "web")
		w1.report(1, 100, web)
		w.within(time.Second, "the first total spreads", w.shows("bytes_out", "100"))

		w.net.SetLink(vnet.Link{Delay: oneWay, Loss: 0.2, Repeat: 0.2, Reorder: 0.2})
		w.partition("edge", "w1 w2-ro")
		w1.report(1, 150, web)
		w1.report(1, 200, web) // not yet signed when the node dies
		w1.stop()
		w1.start()
		w1.report(1, 200, web) // the same forwarder repeats itself to the new boot
		w1.report(2, 30, web)  // and has a successor
		w1.exec("UPDATE sandboxes SET worker = 'w2-ro'")
		w2.report(3, 4, web)
		time.Sleep(time.Minute)
		w.net.Heal()
		w.within(2*time.Minute, "all have the sum", w.shows("bytes_in, bytes_out", "3 234"))

		w.net.SetLink(vnet.Link{Delay: oneWay})
		w1.stop()
		w.enrol("late").start()
		w.converge(time.Minute)
		w.within(time.Minute, "a newcomer learns a dead worker's totals", w.shows("bytes_out", "234"))
	})
}

func TestUsageEventHasTheLastBytesAndActivityEndsWithItsLife(t *testing.T) {
	inWorld(t, "edge w1", func(w *world) {
		worker := w.node("w1")
		web := w.published(worker, "web")
		worker.report(1, 100, web)
		w.node("edge").unpublish("web")
		time.Sleep(time.Second)
		worker.report(1, 120, web)
		w.published(worker, "web")
		time.Sleep(10 * time.Second)
		w.wantEvents(`usage{"bytes_in":1,"bytes_out":120}`)
		w.within(0, "the new life starts from nothing", w.shows("bytes_out", "0"))

		time.Sleep(31 * time.Minute)
		w.wantEvents(`usage{"bytes_in":1,"bytes_out":120}`)
		for _, n := range w.nodes {
			if must(n.replica.Activity().Digest()).Sum() != 0 {
				t.Errorf("%s still holds pages", n.self.Name)
			}
		}
	})
}

func TestALateCountAddsToTotalsThatWereLongAtRest(t *testing.T) {
	inWorld(t, "w1", func(w *world) {
		worker := w.node("w1")
		web := w.published(worker, "web")
		worker.report(1, 1000, web)
		time.Sleep(31 * time.Minute)
		worker.unpublish("web")
		time.Sleep(time.Minute)
		worker.report(2, 5, web) // what a later forwarder left on disk
		time.Sleep(10 * time.Second)
		w.wantEvents(`usage{"bytes_in":1,"bytes_out":1000} usage{"bytes_in":2,"bytes_out":1005}`)

		time.Sleep(time.Hour)
		worker.report(3, 7, web) // all else is forgotten by now
		time.Sleep(10 * time.Second)
		w.wantEvents(`usage{"bytes_in":1,"bytes_out":1000} usage{"bytes_in":2,"bytes_out":1005} usage{"bytes_in":1,"bytes_out":7}`)
	})
}

func TestUsageEventsTellTheLivesOfOneIDApart(t *testing.T) {
	inWorld(t, "edge w1", func(w *world) {
		worker := w.node("w1")
		for range 2 {
			worker.report(1, 100, w.published(worker, "web"))
			worker.unpublish("web")
			time.Sleep(10 * time.Second)
		}
		lives := func(n *node) (all []string) {
			for _, c := range must(n.db.Changes(0, 0)) {
				if c.Event == catalog.UsageEvent {
					all = append(all, lifeField.FindString(c.Payload))
				}
			}
			return all
		}
		if here, there := lives(worker), lives(w.node("edge")); len(here) != 2 || here[0] == here[1] || !slices.Equal(here, there) {
			t.Errorf("the lives are %q and %q, want the same two on both nodes", here, there)
		}
	})
}

func TestManyRequestsMakeOneWakeForEachPause(t *testing.T) {
	inWorld(t, "edge1 edge2 w1", func(w *world) {
		worker := w.node("w1")
		w.published(worker, "web")
		for pause := 1; pause <= 2; pause++ {
			worker.exec("UPDATE sandboxes SET state = 'paused'")
			time.Sleep(time.Second)
			web := worker.sandbox("web")
			for range 3 {
				for _, edge := range []string{"edge1", "edge2"} {
					w.check(w.node(edge).db.RequestWake(context.Background(), catalog.WakeRequest{Sandbox: "web", Life: web.Life, Placement: web.Placement.Version}))
				}
				time.Sleep(oneWay + time.Millisecond)
				w.within(0, "the wake request takes one trip", w.shows("wake_since NOTNULL", "1"))
			}
			worker.exec("UPDATE sandboxes SET state = 'running'")
			w.within(time.Second, "running ends the wake request", w.shows("wake_since NOTNULL", "0"))
			w.wantEvents(strings.TrimSpace(strings.Repeat("wake ", pause)))
		}
	})
}

func TestATouchOnAnyNodeReachesTheOwnerAlone(t *testing.T) {
	inWorld(t, "edge w1 w2", func(w *world) {
		w.published(w.node("w1"), "web")
		w.check(w.node("edge").db.Touch(context.Background(), "web"))
		w.within(time.Second, "the touch spreads", w.shows("last_active NOTNULL", "1"))
		for _, n := range w.nodes {
			told := slices.ContainsFunc(must(n.db.Changes(0, 0)), func(c catalog.Change) bool { return c.Event == catalog.TouchEvent })
			if told != (n.self.Name == "w1") {
				t.Errorf("%s is told of the touch: %t", n.self.Name, told)
			}
		}
	})
}

func TestOnlyTheOwnerDeclaresIdle(t *testing.T) {
	inWorld(t, "edge w1 w2-ro", func(w *world) {
		web := w.published(w.node("w1"), "web")
		idle := catalog.Idleness{Sandbox: web, Since: time.Now()}
		declare := func(name string) {
			w.check(w.node(name).db.SetIdle(context.Background(), []catalog.Idleness{idle}))
			time.Sleep(time.Second)
		}
		declare("w2-ro")
		w.wantEvents("")
		declare("w1")
		w.within(0, "it is idle", w.shows("idle_since", fmt.Sprint(idle.Since.UnixMilli())))
		for _, n := range w.nodes {
			if _, err := n.db.Unhandled("web"); (err == nil) != (n.self.Name == "w1") {
				t.Errorf("the hook's call on %s: %v, want one on the owner alone", n.self.Name, err)
			}
		}
		idle.Ended = true
		declare("w1")
		w.within(0, "it is busy again", w.shows("idle_since NOTNULL", "0"))
		w.wantEvents("idle")
	})
}
