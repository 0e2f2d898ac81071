package vault

import (
	"errors"
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Whole nodes rotate in package node's tests. Here all members read one catalog,
// as a removed one would that had stolen a later copy of it.

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type mesh struct {
	t         *testing.T
	authority *identity.Authority
	control   *identity.Self
	store     *catalog.Store
	*Rotator
}

func newMesh(t *testing.T, authority *identity.Authority) *mesh {
	m := &mesh{t: t, authority: authority, control: must(authority.Enrol(identity.Grant{Name: "control", Roles: identity.Control}))}
	m.store = must(catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: m.control, Founder: true, Volatile: true}))
	t.Cleanup(func() { m.store.Close() })
	m.Rotator = NewRotator(m.control, m.store, slog.New(slog.DiscardHandler))
	return m
}

func (m *mesh) ok(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

func (m *mesh) admit(name string) *identity.Self {
	edge := must(m.authority.Enrol(identity.Grant{Name: name, Roles: identity.Edge}))
	m.ok(m.Reconcile(m.t.Context(), edge.Key))
	return edge
}

func (m *mesh) remove(n *identity.Self) { m.ok(m.store.RemoveKey(m.t.Context(), n.Name, n.Key)) }

func (m *mesh) seal() []byte {
	return must(NewKeyring(m.control, m.store.Reader()).Seal("name", []byte("secret")))
}

func (m *mesh) opens(n *identity.Self, sealed []byte) bool {
	secret, _ := NewKeyring(n, m.store.Reader()).Open("name", sealed)
	return string(secret) == "secret"
}

func TestEachRemovalClosesWhatFollowsAndNewcomersOpenAll(t *testing.T) {
	m := newMesh(t, must(identity.NewAuthority()))
	m.ok(m.store.RaiseLevel(t.Context()))
	var history [][]byte
	for range 4 {
		edge := m.admit("edge")
		history = append(history, m.seal())
		for i, sealed := range history {
			if !m.opens(edge, sealed) {
				t.Fatalf("a newcomer cannot open what was sealed after %d rotations", i)
			}
		}
		ring := NewKeyring(m.control, m.store.Reader())
		before := idOf(must(ring.Current()))

		m.remove(edge)
		if _, err := ring.Seal("name", nil); !errors.Is(err, ErrNoKey) {
			t.Fatalf("between a removal and its rotation, sealing gives %v", err)
		}
		m.ok(m.Reconcile(t.Context()))
		if m.opens(edge, m.seal()) || idOf(must(ring.Current())) == before {
			t.Fatal("the removed edge has the new key")
		}
		if !must(ring.Outdated(history[len(history)-1])) || must(ring.Outdated(m.seal())) {
			t.Error("Outdated does not tell the old key from the new")
		}
	}

	worker := must(m.authority.Enrol(identity.Grant{Name: "worker", Roles: identity.Worker}))
	m.remove(worker)
	m.ok(m.Reconcile(t.Context()))
	// A key for each edge, the wraps of the three that had one, and the control node's of the head.
	if records := must(m.store.Reader().Records(catalog.VaultRecord, "")); len(records) != 4+3+1 {
		t.Errorf("%d records are left", len(records))
	}
}

func TestRotationWaitsForTheLevel(t *testing.T) {
	m := newMesh(t, must(identity.NewAuthority()))
	removed, old := m.admit("removed"), m.admit("old")
	m.remove(removed)
	if err := m.Reconcile(t.Context()); !errors.As(err, new(*catalog.LevelError)) {
		t.Fatalf("below the level: %v", err)
	}
	if _, err := old.Vault.Open("name", m.seal()); err != nil {
		t.Fatalf("an edge that knows only vault.key: %v", err)
	}
	m.ok(m.store.RaiseLevel(t.Context()))
	m.ok(m.Reconcile(t.Context()))
	if m.opens(removed, m.seal()) {
		t.Error("the raise brought no new key")
	}
}

func TestRemovalsOnBothSidesOfAPartitionEndInAKeyThatNeitherHas(t *testing.T) {
	authority := must(identity.NewAuthority())
	east, west := newMesh(t, authority), newMesh(t, authority)
	x, y := east.admit("x"), east.admit("y")
	for side, edges := range map[*mesh][2]*identity.Self{east: {x, y}, west: {y, x}} {
		side.ok(side.store.RaiseLevel(t.Context()))
		side.remove(edges[0])
		side.ok(side.Reconcile(t.Context(), edges[1].Key, east.control.Key))
	}
	during := [][]byte{east.seal(), west.seal()}

	east.remove(y)
	for _, record := range must(west.store.Reader().Records(catalog.VaultRecord, "")) {
		east.ok(east.store.PutRecord(t.Context(), record))
	}
	late := east.admit("late")
	if after := east.seal(); east.opens(x, after) || east.opens(y, after) || !east.opens(west.control, after) {
		t.Error("the key after the partition is not for exactly the members")
	}
	if !east.opens(late, during[0]) || !east.opens(late, during[1]) {
		t.Error("what one side sealed is lost")
	}
}

func FuzzOpen(f *testing.F) {
	self := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "edge", Roles: identity.Edge}))
	store := must(catalog.Open(catalog.Config{Path: filepath.Join(f.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true}))
	f.Cleanup(func() { store.Close() })
	ring := NewKeyring(self, store.Reader())
	f.Add(must(ring.Seal("another name", nil)))
	f.Add([]byte("\x02eight id and then some"))
	f.Fuzz(func(t *testing.T, sealed []byte) {
		if _, err := ring.Open("name", sealed); err == nil {
			t.Errorf("%x was opened", sealed)
		}
	})
}
