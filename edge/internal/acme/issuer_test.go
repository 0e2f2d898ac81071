package acme

import (
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Orders that succeed are tested against Pebble, in sim/e2e. Here the CA is out of reach and time is virtual.

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A mesh is edges that share one catalog, and a CA that only notes who called.
type mesh struct {
	t     *testing.T
	self  *identity.Self
	store *catalog.Store
	start time.Time
	ca    http.RoundTripper // takes the place of that CA, unless it is nil

	mu      sync.Mutex
	healthy []string
	calls   []call
}

type call struct {
	edge string
	at   time.Duration
}

func newMesh(t *testing.T, healthy ...string) *mesh {
	m := &mesh{t: t, healthy: healthy, start: time.Now()}
	m.self = must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "store", Roles: identity.Edge}))
	m.store = must(catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: m.self, Founder: true, Volatile: true}))
	t.Cleanup(func() { m.store.Close() })
	return m
}

func (m *mesh) sql(statement string) {
	must(m.store.Exec(m.t.Context(), catalog.Statement{SQL: statement}))
}

func (m *mesh) run(edge string) {
	self := *m.self
	self.Name = edge
	issuer := must(New(Config{
		Directory: "https://" + m.t.Name() + ".test/dir", Self: &self, Keyring: vault.NewKeyring(&self, m.store.Reader()), Catalog: m.store.Reader(), Records: m.store, Now: time.Now, Log: slog.New(slog.DiscardHandler),
		Dial: func(context.Context, string, string) (net.Conn, error) {
			m.mu.Lock()
			defer m.mu.Unlock()
			// The client library tries a few times in a row; that is one order.
			if at := time.Since(m.start); len(m.calls) == 0 || at-m.calls[len(m.calls)-1].at > 5*time.Second || m.calls[len(m.calls)-1].edge != edge {
				m.calls = append(m.calls, call{edge, at})
			}
			return nil, errors.New("no route to the CA")
		},
		Healthy: func() []string {
			m.mu.Lock()
			defer m.mu.Unlock()
			return m.healthy
		},
	}))
	if m.ca != nil {
		issuer.client.HTTPClient.Transport = retryAfterReader{m.ca, time.Now}
	}
	var running sync.WaitGroup
	m.t.Cleanup(running.Wait)
	running.Go(func() { _ = m.store.Reader().Follow(m.t.Context(), m.store.Wait, issuer.Apply) })
	running.Go(func() { _ = issuer.Run(m.t.Context()) })
}

// after lets time pass, and returns the orders made so far.
func (m *mesh) after(d time.Duration) []call {
	time.Sleep(d)
	synctest.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.calls)
}

func TestFailuresBackOffAcrossEdges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMesh(t, "a", "b", "c")
		m.run("b") // "a" is first in line, and has no ACME settings
		m.run("c")
		if calls := m.after(time.Hour); len(calls) != 0 {
			t.Fatalf("orders with no rows: %v", calls)
		}
		m.sql("INSERT INTO domains (name) VALUES ('mesh.test')")
		if calls := m.after(time.Hour); len(calls) != 3 || slices.ContainsFunc(calls, func(c call) bool { return c.edge != "b" }) {
			t.Fatalf("in the first hour: %v, want 3 orders by b", calls)
		}
		state := must(ReadState(m.store.Reader(), "*.mesh.test"))
		if !strings.Contains(state.Attempt.Error, "no route to the CA") || Ordering(m.store.Reader()) {
			t.Errorf("between orders: %+v, lease held: %v", state.Attempt, Ordering(m.store.Reader()))
		}

		if err := m.store.PutRecord(t.Context(), must(Request("*.mesh.test", "now"))); err != nil {
			t.Fatal(err)
		}
		if calls := m.after(time.Minute); len(calls) != 4 || !must(ReadState(m.store.Reader(), "*.mesh.test")).Answered("now") {
			t.Errorf("after a request to renew: %v", calls)
		}

		m.sql("DELETE FROM domains")
		if calls, left := m.after(24*time.Hour), must(m.store.Reader().Records(catalog.CertRecord, "")); len(calls) != 4 || len(left) != 0 {
			t.Errorf("after the row has gone: %v, and %d records", calls, len(left))
		}
	})
}

func TestAnotherEdgeTakesOverFromOneThatDiedWhileOrdering(t *testing.T) {
	for story, c := range map[string]struct {
		healthy       []string
		after, before time.Duration
	}{
		"gossip knows":         {[]string{"b"}, 0, 5 * time.Second},
		"it still looks alive": {[]string{"a", "b"}, leaseTime, leaseTime + 10*time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			m := newMesh(t, c.healthy...)
			m.sql("INSERT INTO domains (name) VALUES ('mesh.test')")
			dead := Issuer{cfg: Config{Self: &identity.Self{Member: identity.Member{Grant: identity.Grant{Name: "a"}}}, Records: m.store, Now: time.Now}}
			challenge := catalog.Record{Kind: catalog.ChallengeRecord, Key: "dns-01/mesh.test/token", Value: []byte(`{"format":1,"public":"old"}`)}
			if err := errors.Join(dead.claim(t.Context()), m.store.PutRecord(t.Context(), challenge)); err != nil {
				t.Fatal(err)
			}
			m.run("b")
			if calls := m.after(c.before); len(calls) == 0 || calls[0].at < c.after {
				t.Errorf("%s: orders %v, want the first between %v and %v", story, calls, c.after, c.before)
			}
			if left := must(TXT(m.store.Reader())); len(left) > 0 {
				t.Errorf("%s: its challenge is still served: %v", story, left)
			}
		})
	}
}

func TestDue(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	day := 24 * time.Hour
	young := &x509.Certificate{NotBefore: now, NotAfter: now.Add(90 * day)}
	for story, c := range map[string]struct {
		state State
		want  time.Time
	}{
		"no certificate":           {State{}, time.Time{}},
		"a third of its life left": {State{Leaf: young}, now.Add(60 * day)},
		"a failed early renewal":   {State{Leaf: young, Attempt: Attempt{At: now, Failures: 1}}, now.Add(60 * day)},
		"many failures":            {State{Attempt: Attempt{At: now, Failures: 1000}}, now.Add(maxBackoff)},
		"a failure from next year": {State{Attempt: Attempt{At: now.Add(365 * day), Failures: 1}}, time.Time{}},
		"asked for":                {State{Leaf: young, request: "x"}, time.Time{}},
		"asked for and answered":   {State{Leaf: young, request: "x", Attempt: Attempt{Request: "x"}}, now.Add(60 * day)},
	} {
		if got := c.state.Due(now); !got.Equal(c.want) {
			t.Errorf("%s: due %v, want %v", story, got, c.want)
		}
	}
}
