package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// A load is a few clients that each send GETs and POSTs in turn, until stopped.
// Every POST has a body of its own, so that an app can tell a repeat.
type load struct {
	mesh     *mesh
	sent     atomic.Int64
	stopping atomic.Bool
	clients  sync.WaitGroup

	mu       sync.Mutex // guards failures
	failures []string
}

// loadPause keeps the load from starving the processes under test.
const loadPause = 5 * time.Millisecond

func (m *mesh) load(url string, clients ...*http.Client) *load {
	l := &load{mesh: m}
	for _, client := range clients {
		l.clients.Go(func() {
			for !l.stopping.Load() {
				if err := answers(client, url, http.StatusOK, ""); err != nil {
					l.fail(err.Error())
				}
				if answer := post(client, url, strings.NewReader(fmt.Sprint(l.sent.Add(1)))); !strings.HasPrefix(answer, "200 ") {
					l.fail("POST: " + answer)
				}
				time.Sleep(loadPause)
			}
		})
	}
	m.t.Cleanup(func() { l.stop() })
	return l
}

func (l *load) fail(what string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failures = append(l.failures, what)
}

// goOn returns once the load has sent n more POSTs.
func (l *load) goOn(n int64) {
	l.mesh.t.Helper()
	want := l.sent.Load() + n
	eventually(l.mesh.t, func() error { return atLeast("requests", l.sent.Load(), want) })
}

// stop ends the load, and returns its failed requests.
func (l *load) stop() []string {
	l.stopping.Store(true)
	l.clients.Wait()
	return l.failures
}

// wantNoFailure ends the load, and fails the test if any request failed.
func (l *load) wantNoFailure() {
	l.mesh.t.Helper()
	if failures := l.stop(); len(failures) > 0 {
		l.mesh.t.Errorf("%d of %d requests failed; the first: %s", len(failures), 2*l.sent.Load(), failures[0])
	}
}
