package e2e

import (
	"cmp"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// handOver has a service's current process pass its place to a successor.
func (m *mesh) handOver(n *member, service string) {
	m.t.Helper()
	lock, err := os.ReadFile(filepath.Join(n.Dir, cmp.Or(service, "node")+".lock"))
	check(m.t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(lock)))
	check(m.t, err)
	handovers := func() int64 { return int64(strings.Count(n.process[service].Log(), "handed over")) } // successors share the log
	want := handovers() + 1
	check(m.t, syscall.Kill(pid, syscall.SIGHUP))
	eventually(m.t, func() error { return atLeast("handovers", handovers(), want) })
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

func TestHandoverFailsNoDNSQuery(t *testing.T) {
	m := onLoopback(t)
	edge := m.addSplit(m.acmeEdge("edge", nil))
	ask := func() error {
		reply, _, err := (&dns.Client{Timeout: patience}).Exchange(new(dns.Msg).SetQuestion(anySandbox+".", dns.TypeA), edge.ListenAddr("edge.dns"))
		if err == nil && len(reply.Answer) != 1 {
			err = errors.New(reply.String())
		}
		return err
	}
	eventually(t, ask)

	var done atomic.Bool
	var resolvers sync.WaitGroup
	defer resolvers.Wait()
	defer done.Store(true)
	for range 4 {
		resolvers.Go(func() {
			for !done.Load() {
				if err := ask(); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	for range 10 { // a successor that is not yet ready is so for a millisecond
		m.handOver(edge, "edge")
	}
}
