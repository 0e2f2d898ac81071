package forwarder

import (
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

const idleTimeout = time.Minute

// sleeper opens a tunnel to a sandbox that can idle and wake.
func (w *world) sleeper() *client {
	tunnel := w.openWeb()
	w.change(`UPDATE sandboxes SET wake = 1, idle_timeout = ?`, int64(idleTimeout/time.Second))
	return tunnel
}

// declareIdle does what the worker's node does after enough silence.
func (w *world) declareIdle() {
	check(w.seen.SetIdle(w.t.Context(), []catalog.Idleness{{Sandbox: must(w.seen.Reader().Sandbox("web")), Since: time.Now()}}))
}

func (w *world) becomeIdle() {
	time.Sleep(idleTimeout)
	w.declareIdle()
	time.Sleep(time.Second)
}

func (w *world) setState(state string) { w.change(`UPDATE sandboxes SET state = ?`, state) }

func TestARequestThatRacesThePauseIsWoken(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		racer := w.sleeper()
		silent := w.open(w.route("web", 3000))
		w.becomeIdle()
		racer.wantEcho()
		w.setState("paused")
		silent.wantCut()

		time.Sleep(2500 * time.Millisecond)
		paused := w.route("web", 3000)
		want := catalog.WakeRequest{Sandbox: "web", Life: paused.Life, Placement: paused.Placement}
		if wakes := w.takeWakeRequests(); len(wakes) != 3 || wakes[0] != want {
			t.Fatalf("the wakes are %v, want %v each second", wakes, want)
		}

		w.setState("running")
		time.Sleep(2 * wakeTimeout)
		racer.wantEcho()
		if wakes := w.takeWakeRequests(); len(wakes) > 0 {
			t.Errorf("%d wakes after the wake", len(wakes))
		}
	})
}

func TestWhichPausesSpareATunnel(t *testing.T) {
	for name, c := range map[string]struct {
		spared bool
		before func(*world, *client) *client // the pause
	}{
		"its bytes came too late to prevent the idle": {true, func(w *world, c *client) *client {
			time.Sleep(idleTimeout)
			c.wantEcho()
			time.Sleep(time.Second)
			w.declareIdle()
			return c
		}},
		"it has just opened": {true, func(w *world, _ *client) *client {
			w.becomeIdle()
			return w.open(w.route("web", 3000))
		}},
		"it stayed silent": {false, func(w *world, c *client) *client {
			w.becomeIdle()
			return c
		}},
		"the sandbox was never idle": {false, func(w *world, c *client) *client {
			time.Sleep(idleTimeout) // as if touched through the API
			c.wantEcho()
			return c
		}},
		"the idle ended long ago": {false, func(w *world, c *client) *client {
			w.becomeIdle()
			c.wantEcho()
			time.Sleep(raceWindow + time.Second)
			c.wantEcho()
			return c
		}},
		"the idle was answered by an earlier pause": {false, func(w *world, _ *client) *client {
			w.becomeIdle()
			w.setState("paused")
			w.setState("running")
			c := w.open(w.route("web", 3000))
			c.wantEcho()
			return c
		}},
		"the row does not wake": {false, func(w *world, c *client) *client {
			w.becomeIdle()
			c.wantEcho()
			w.change(`UPDATE sandboxes SET wake = 0`)
			return c
		}},
	} {
		t.Run(name, func(t *testing.T) {
			virtually(t, func(t *testing.T, w *world) {
				tunnel := c.before(w, w.sleeper())
				w.setState("paused")
				if open, woke := tunnel.Quiet(), len(w.takeWakeRequests()) > 0; open != c.spared || woke != c.spared {
					t.Fatalf("open: %t, asked for a wake: %t", open, woke)
				}
				time.Sleep(wakeTimeout) // nobody wakes it
				tunnel.wantCut()
			})
		})
	}
}
