package e2e

import (
	"errors"
	"net/http"
	"syscall"
	"testing"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// handOver has a service's first process pass its place to a successor.
func (m *mesh) handOver(n *member, service string) {
	m.t.Helper()
	check(m.t, syscall.Kill(n.process[service].PID, syscall.SIGHUP))
	eventually(m.t, func() error { return holds(n.process[service].Log(), "handed over") })
}

func wantClosed(t *testing.T, term terminal) {
	t.Helper()
	eventually(t, func() error {
		if term.echoes("anyone there?") == nil {
			return errors.New("the stream is still open")
		}
		return nil
	})
}

func TestOldProcessObeysRevocationsAndItsLimit(t *testing.T) {
	m := onLoopback(t)
	edge := m.addSplit(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker", Set: map[string]string{"stop.handover_timeout": "1s"}})
	revoked := m.webSocket(m.client(edge), m.publish(worker, "revoked", http.HandlerFunc(echoSocket)))
	url := m.publish(worker, "kept", http.HandlerFunc(echoSocket))
	kept := m.webSocket(m.client(edge), url)

	m.handOver(edge, "edge")
	check(t, revoked.echoes("through the old edge"))
	m.sandmesh(worker, "sql", "UPDATE sandboxes SET access = 'private' WHERE id = 'revoked'") // which only an edge enforces
	wantClosed(t, revoked)
	check(t, kept.echoes("undisturbed"))

	m.handOver(worker, "forwarder")
	wantClosed(t, kept)
	check(t, worker.process["forwarder"].Wait(t.Context()))
	check(t, edge.process["edge"].Wait(t.Context())) // its last stream has gone
	check(t, m.webSocket(m.client(edge), url).echoes("through the successors"))
}

func TestHandoverOfAWholeNodeInOneProcessKeepsItsStreams(t *testing.T) {
	m := inNamespaces(t)
	edge := m.add(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	worker := m.add(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker"})
	term := m.webSocket(m.client(edge), m.publish(worker, "term", http.HandlerFunc(echoSocket)))
	url := m.publish(worker, "web", says("hello"))

	for _, n := range []*member{edge, worker} {
		m.handOver(n, "")
		check(t, term.echoes("after "+n.Name))
		eventually(t, func() error { return answers(m.client(edge), url, http.StatusOK, "hello") })
	}
}
