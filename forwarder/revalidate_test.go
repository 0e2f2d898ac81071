package forwarder

import (
	"context"
	"io"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

func (w *world) openWeb() *client {
	w.echoAt("10.8.0.2:3000")
	tunnel := w.open(w.publish("web", "10.8.0.2"))
	tunnel.wantEcho()
	return tunnel
}

func TestChangesThatCloseATunnelAtOnce(t *testing.T) {
	for reason, change := range map[string]string{
		"unpublished":      `DELETE FROM sandboxes`,
		"port_unpublished": `UPDATE sandboxes SET ports = '[80]'`,
		"paused":           `UPDATE sandboxes SET state = 'paused', wake = 1`,
	} {
		virtually(t, func(t *testing.T, w *world) {
			tunnel := w.openWeb()
			w.change(change)
			tunnel.wantCut()
			w.wantCounted("closed_total", reason, 1)
			if wakes := w.takeWakeRequests(); len(wakes) > 0 {
				t.Errorf("%s: woke %v", reason, wakes)
			}
		})
	}
}

func TestOtherChangesDisturbNothing(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		tunnel := w.openWeb()
		w.change(`UPDATE sandboxes SET labels = '{"a": 1}', access = 'public', ports = '[80, 3000]', generation = 7`)
		w.publish("other", "10.8.0.3")
		w.change(`DELETE FROM sandboxes WHERE id = 'other'`)
		time.Sleep(24 * time.Hour)
		tunnel.wantEcho()
	})
}

func TestAMoveLeavesFiveSecondsToFinish(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		tunnel := w.openWeb()
		w.change(`UPDATE sandboxes SET worker = 'other'`)
		time.Sleep(preamble.MoveGrace - time.Millisecond)
		w.change(`UPDATE sandboxes SET labels = '{"a": 1}'`) // does not start the time again
		tunnel.wantEcho()
		time.Sleep(time.Millisecond)
		tunnel.wantCut()
		w.wantCounted("closed_total", "moved", 1)
	})
}

func TestANewTenantEndsTheGraceOfAMove(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		tunnel := w.openWeb()
		w.change(`UPDATE sandboxes SET worker = 'other'`)
		w.publish("next", "10.8.0.2")
		tunnel.wantCut()
	})
}

func TestARemovedEdgeLosesItsTunnels(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		kept := w.openWeb()
		route, control := w.route("web", 3000), w.edge
		w.edge = w.enrol("stolen", control.Roles)
		stolen := w.edge
		tunnel, spare := w.open(route), w.handshake(stolen)
		frame := spare.frame(route)
		synctest.Wait() // until the forwarder has ended its side of the handshake

		w.edge = control
		check(w.written.RemoveKey(t.Context(), stolen.Name, stolen.Key))
		w.deliver()
		tunnel.wantCut()
		kept.wantEcho()
		w.wantRefusal("edge_removed", preamble.BadSignature, func() preamble.Status { return spare.ask(frame) })
		w.wantRefusal("edge_removed", 0, func() preamble.Status {
			status, _ := preamble.ReadStatus(w.handshake(stolen))
			return status
		})
	})
}

func TestDrainWaitsForTunnelsAndStillObeysTheCatalog(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		tunnel, spare := w.openWeb(), w.handshake(w.edge)
		drained := make(chan error, 1)
		go func() { drained <- w.forwarder.Drain(context.Background()) }()
		if rest, err := io.ReadAll(spare); len(rest) > 0 || err != nil {
			t.Errorf("a spare connection ended with %q, %v", rest, err)
		}

		hurried, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if err := w.forwarder.Drain(hurried); err == nil || w.forwarder.Status().Ready {
			t.Fatal("the drain ended, or the forwarder is still ready")
		}
		tunnel.wantEcho()
		time.Sleep(2 * time.Second)
		if got := w.usage("web").BytesIn; got != 8 {
			t.Errorf("counted %d bytes", got)
		}

		w.change(`DELETE FROM sandboxes`)
		tunnel.wantCut()
		check(<-drained)
	})
}

func TestStoppingCutsTunnels(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		tunnel := w.openWeb()
		w.handshake(w.edge)
		w.connect()
		start := time.Now()
		w.stop()
		tunnel.wantCut()
		if reports := w.takeReports(); time.Since(start) > 0 || len(reports) != 1 || !reports[0].Final || reports[0].Usage[0].BytesOut != 4 {
			t.Errorf("stopped after %s with the reports %+v", time.Since(start), reports)
		}
	})
}

func TestBytesAreReportedWhileTheyFlow(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		w.echoAt("10.8.0.2:9100")
		w.change(insert, "web", "10.8.0.2", `[3000, {"port": 9100, "keeps_awake": false}]`)
		app, scraper := w.open(w.route("web", 3000)), w.open(w.route("web", 9100))
		app.wantEcho()
		active := time.Now()
		time.Sleep(time.Minute)
		scraper.wantEcho()
		time.Sleep(2 * time.Second)
		if got := w.usage("web"); got.BytesIn != 8 || got.BytesOut != 8 || !got.LastActive.Equal(active) {
			t.Errorf("usage is %+v, want 8 bytes each way and last active at %s", got, active)
		}
	})
}

func TestSilenceIsReportedOnlyWhileARowCanIdle(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.publish("web", "10.8.0.2")
		reportsInAMinute := func() []catalog.UsageReport {
			w.takeReports()
			time.Sleep(time.Minute)
			synctest.Wait()
			return w.takeReports()
		}
		if reports := reportsInAMinute(); len(reports) > 0 {
			t.Errorf("%d reports at rest", len(reports))
		}
		w.change(`UPDATE sandboxes SET idle_timeout = 300`)
		w.restart()
		if reports := reportsInAMinute(); len(reports) != 60 || !reports[59].AsOf.Equal(time.Now()) {
			t.Errorf("%d reports with a row that can idle", len(reports))
		}
		w.change(`UPDATE sandboxes SET state = 'paused'`)
		if reports := reportsInAMinute(); len(reports) > 0 {
			t.Errorf("%d reports with that row paused", len(reports))
		}
	})
}

func TestTotalsOutliveAMoveAnAbsentNodeAndARestart(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.openWeb().Close()
		w.change(`UPDATE sandboxes SET worker = 'other'`)
		time.Sleep(time.Minute)
		w.change(`UPDATE sandboxes SET worker = 'worker'`)

		w.nodeDown.Store(true)
		w.open(w.route("web", 3000)).wantEcho()
		time.Sleep(time.Minute)
		w.nodeDown.Store(false)
		time.Sleep(2 * time.Second)
		if got := w.usage("web").BytesIn; got != 8 {
			t.Fatalf("after the node's return, %d bytes", got)
		}

		w.nodeDown.Store(true)
		w.open(w.route("web", 3000)).wantEcho()
		w.restart()
		w.open(w.route("web", 3000)).wantEcho()
		time.Sleep(time.Minute)
		w.nodeDown.Store(false)
		time.Sleep(2 * time.Second)
		if got := w.usage("web").BytesIn; got != 16 {
			t.Fatalf("after a restart while the node was down, %d bytes", got)
		}
	})
}

func TestTotalsOutliveACrashWhileTheNodeIsDown(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.nodeDown.Store(true)
		tunnel := w.openWeb()
		time.Sleep(time.Minute)
		tunnel.wantEcho()
		time.Sleep(1500 * time.Millisecond)

		afterCrash := t.TempDir() // what a forwarder that is killed now would leave
		check(os.CopyFS(afterCrash, os.DirFS(w.config.Dir)))
		w.config.Dir = afterCrash
		w.restart()
		if files := must(os.ReadDir(afterCrash)); len(files) != 1 {
			t.Errorf("the spool has %d files", len(files))
		}
		w.nodeDown.Store(false)
		time.Sleep(2 * time.Second)
		if got := w.usage("web").BytesIn; got != 8 {
			t.Errorf("%d bytes were reported", got)
		}
	})
}

func TestAnEndedLifeIsReportedAtOnceAndForgotten(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.openWeb()
		w.change(`DELETE FROM sandboxes`)
		if got := w.usage("web").BytesOut; got != 4 {
			t.Errorf("%d bytes were reported", got)
		}
		time.Sleep(5 * time.Second)
		if left := w.forwarder.ledger.Sandboxes(); len(left) > 0 {
			t.Errorf("meters are left for %v", left)
		}
	})
}
