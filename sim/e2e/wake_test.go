package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// hook writes a worker.hook that pauses on idle and resumes on wake, and
// returns its path and a function that lists its runs so far.
func (m *mesh) hook() (path string, runs func() string) {
	m.t.Helper()
	sandmesh, err := binary()
	check(m.t, err)
	path, log := filepath.Join(m.Dir, "hook"), filepath.Join(m.Dir, "hook.log")
	script := fmt.Sprintf(`#!/bin/sh
echo "$1 $2" >>%s
if [ "$1" = idle ]; then state=paused; else state=running; fi
exec %s sql "UPDATE sandboxes SET state = '$state' WHERE id = '$2'"
`, log, sandmesh)
	check(m.t, os.WriteFile(log, nil, 0o600))
	check(m.t, os.WriteFile(path, []byte(script), 0o700))
	return path, func() string {
		text, err := os.ReadFile(log)
		check(m.t, err)
		return strings.Join(strings.Split(strings.TrimSpace(string(text)), "\n"), ", ")
	}
}

// sees waits until a node's row of a sandbox meets an SQL condition.
func (m *mesh) sees(n *member, id, condition string) {
	m.t.Helper()
	eventually(m.t, func() error {
		return holds(m.sandmesh(n, "sql", "--json", "SELECT id FROM sandboxes WHERE id = '"+id+"' AND "+condition), id)
	})
}

func TestCrowdWakesASandboxOnce(t *testing.T) {
	m := onLoopback(t)
	hook, runs := m.hook()
	edges := []*member{
		m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"}),
		m.add(rig.NodeSpec{Name: "sjc-edge", Region: "sjc", Roles: "edge"}),
	}
	worker := m.add(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker", InviteFlags: []string{}, Set: map[string]string{"worker.hook": hook}})
	url := m.publish(worker, "web", says("awake"), "--wake")
	m.publish(worker, "secret", says("awake"), "--wake")
	m.sandmesh(worker, "sql", "UPDATE sandboxes SET state = 'paused', access = iif(id = 'web', 'public', 'private')")
	clients := make([]*http.Client, len(edges))
	for i, edge := range edges {
		m.sees(edge, "web", "state = 'paused'")
		m.sees(edge, "secret", "state = 'paused'")
		clients[i] = m.client(edge)
		eventually(t, func() error {
			return answers(clients[i], rig.URL("secret", 80), http.StatusUnauthorized, "token_required")
		})
	}

	var crowd sync.WaitGroup
	for i := range 200 {
		crowd.Go(func() {
			if err := answers(clients[i%len(clients)], url, http.StatusOK, "awake"); err != nil {
				t.Error(err)
			}
		})
	}
	crowd.Wait()
	if got := runs(); got != "wake web" {
		t.Errorf("hook runs: %q, want one wake of web", got)
	}
}

func TestSandboxSleepsAndWakesAgainAndAgain(t *testing.T) {
	m := onLoopback(t)
	hook, runs := m.hook()
	edge := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker", InviteFlags: []string{}, Set: map[string]string{"worker.hook": hook}})
	events, err := edge.StartCommand(edge.Command(t.Context(), "watch", "--json"))
	check(t, err)
	url, client := m.publish(worker, "web", says("awake"), "--wake", "--idle-timeout", "1s"), m.client(edge)

	for range 2 {
		m.sees(edge, "web", "state = 'paused'")
		check(t, holds(post(client, url, strings.NewReader("upload")), "200 OK awake"))
	}
	check(t, holds(runs(), "idle web, wake web, idle web, wake web"))
	m.sandmesh(worker, "unpublish", "web")
	for _, event := range []string{"idle", "wake", "usage"} {
		eventually(t, func() error { return holds(strings.ReplaceAll(events.Log(), " ", ""), `"type":"`+event+`"`) })
	}
}

func TestMovesFailNoRequestAndRepeatNoPost(t *testing.T) {
	m := onLoopback(t)
	edge := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	workers := []*member{
		m.add(rig.NodeSpec{Name: "ams-worker", Region: "ams", Roles: "worker"}),
		m.add(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"}),
	}
	var delivered sync.Map
	served, ports := make([]chan struct{}, len(workers)), make([]int, len(workers))
	for i, worker := range workers {
		served[i] = make(chan struct{}, 1)
		_, ports[i] = m.app(worker, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			if body, err := io.ReadAll(r.Body); err == nil && len(body) > 0 {
				if _, twice := delivered.LoadOrStore(string(body), true); twice {
					t.Errorf("POST %s was delivered twice", body)
				}
			}
			select {
			case served[i] <- struct{}{}:
			default:
			}
		}))
	}
	moveTo := func(i int) {
		// Written on the worker that it leaves, which so hears of it before the edge does.
		m.sandmesh(workers[1-i], "publish", "web", "--public", "--worker", workers[i].Name, "--target", "127.0.0.1", "--port", "80:"+strconv.Itoa(ports[i]))
	}
	moveTo(0)
	traffic := m.load(rig.URL("web", 80), m.client(edge), m.client(edge), m.client(edge), m.client(edge))

	for move := 1; move <= 100; move++ {
		select {
		case <-served[move%2]:
		default:
		}
		moveTo(move % 2)
		eventually(t, func() error { return atLeast("requests at the new worker", int64(len(served[move%2])), 1) })
	}
	traffic.wantNoFailure()
}
