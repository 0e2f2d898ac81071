package catalog

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A testMesh is stores whose messages the test carries by hand.
type testMesh struct {
	t         testing.TB
	authority *identity.Authority
	proofs    *ProofCache
	first     *testNode
}

type testNode struct {
	*Store
	t    testing.TB
	cfg  Config
	skew time.Duration
}

func newMesh(t testing.TB) *testMesh {
	t.Helper()
	return &testMesh{t: t, authority: must(identity.NewAuthority()), proofs: NewProofCache()}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// writer adds a ready node with every role. The first founds the mesh, with the domain example.test.
func (m *testMesh) writer(name string) *testNode {
	m.t.Helper()
	return m.member(identity.Grant{Name: name, Roles: identity.Control | identity.Edge | identity.Worker})
}

func (m *testMesh) member(grant identity.Grant) *testNode {
	m.t.Helper()
	n := m.unsynced(grant)
	if m.first == nil {
		m.first = n
		n.update(func(tx *Tx) error { return tx.PutDomain(Domain{Name: "example.test"}) })
	} else {
		n.pull(m.first)
	}
	n.Replica().Take()
	return n
}

func (m *testMesh) unsynced(grant identity.Grant) *testNode {
	m.t.Helper()
	n := &testNode{t: m.t}
	n.cfg = Config{
		Path: filepath.Join(m.t.TempDir(), "catalog.db"), Self: must(m.authority.Enrol(grant)),
		Founder: m.first == nil, Volatile: true, Proofs: m.proofs,
		Now: func() time.Time { return time.Now().Add(n.skew) },
	}
	n.start()
	n.cfg.Founder = false
	m.t.Cleanup(func() { n.Close() })
	return n
}

func (n *testNode) start() {
	n.t.Helper()
	var err error
	n.Store, err = Open(n.cfg)
	n.ok(err)
}

func (n *testNode) restart() {
	n.t.Helper()
	n.Close()
	n.start()
}

// run calls Run until the test ends, and returns where its outcome goes.
func (n *testNode) run() <-chan error {
	ctx, cancel := context.WithCancel(context.Background())
	outcome, ended := make(chan error, 1), make(chan struct{})
	store := n.Store
	go func() {
		defer close(ended)
		outcome <- store.Run(ctx)
	}()
	n.t.Cleanup(func() { cancel(); <-ended })
	return outcome
}

func (n *testNode) ok(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatalf("%s: %v", n.cfg.Self.Name, err)
	}
}

func (n *testNode) update(fn func(*Tx) error) Result {
	n.t.Helper()
	result, err := n.Update(context.Background(), fn)
	n.ok(err)
	return result
}

func (n *testNode) tryPut(c SandboxRow, named ...string) error {
	_, err := n.Update(context.Background(), func(tx *Tx) error {
		_, err := tx.PutSandbox(c, named...)
		return err
	})
	return err
}

func sample(id string) SandboxRow {
	target := netip.MustParseAddr("10.0.0.1")
	if sum := sha256.Sum256([]byte(id)); id != "web" {
		target = netip.AddrFrom4([4]byte{10, 1 | sum[0], sum[1], sum[2]})
	}
	return SandboxRow{ID: id, Worker: "w1", Target: target.String(), Ports: "[3000]"}
}

func (n *testNode) publish(id string) {
	n.t.Helper()
	n.ok(n.tryPut(sample(id)))
}

func (n *testNode) unpublish(id string) {
	n.t.Helper()
	n.update(func(tx *Tx) error { return tx.DeleteSandbox(id) })
}

func (n *testNode) edit(id string, change func(*SandboxRow)) {
	n.t.Helper()
	c := n.row(id)
	change(&c)
	n.ok(n.tryPut(c))
}

func (n *testNode) row(id string) SandboxRow {
	n.t.Helper()
	c, err := n.Reader().Row(id)
	n.ok(err)
	return c
}

func (n *testNode) sandbox(id string) *Sandbox {
	n.t.Helper()
	s, err := n.Reader().Sandbox(id)
	n.ok(err)
	return s
}

func (n *testNode) trySQL(sql string, args ...any) (Result, error) {
	return n.Exec(context.Background(), Statement{SQL: sql, Args: args})
}

// sql returns the rows of the last statement.
func (n *testNode) sql(sql string, args ...any) [][]any {
	n.t.Helper()
	result, err := n.trySQL(sql, args...)
	n.ok(err)
	return result.Answers[len(result.Answers)-1].Rows
}

// wantIDs checks what the Reader serves and what the public table shows.
func (n *testNode) wantIDs(want ...string) {
	n.t.Helper()
	var public []string
	for _, r := range n.sql(`SELECT id FROM sandboxes ORDER BY id`) {
		public = append(public, r[0].(string))
	}
	if served := must(n.Reader().SandboxIDs()); !slices.Equal(served, want) || !slices.Equal(public, want) {
		n.t.Fatalf("%s serves %q and shows %q, want %q", n.cfg.Self.Name, served, public, want)
	}
}

// count runs a query on the internal tables.
func (n *testNode) count(query string) int64 {
	return must(read(n.reader.pool, func(v *engine.View) (int64, error) { return v.Number(query), nil }))
}

// take returns the node's new writes, as it would push them.
func (n *testNode) take() (writes [][]byte) {
	for _, w := range n.Replica().Take() {
		writes = append(writes, w.Data)
	}
	return writes
}

func (n *testNode) apply(from *testNode, writes ...[]byte) Applied {
	n.t.Helper()
	applied, err := n.Replica().Apply(context.Background(), from.cfg.Self.Member, writes)
	n.ok(err)
	return applied
}

// answer returns the frames with which n answers a request.
func (n *testNode) answer(request []byte) (frames [][]byte) {
	n.t.Helper()
	n.ok(n.Replica().Send(context.Background(), request, func(frame []byte) error {
		frames = append(frames, slices.Clone(frame))
		return nil
	}))
	return frames
}

func (n *testNode) receive(from *testNode, frames [][]byte) (Applied, error) {
	return n.Replica().Receive(context.Background(), from.cfg.Self.Member, func() (frame []byte, _ error) {
		if len(frames) == 0 {
			return nil, io.ErrUnexpectedEOF
		}
		frame, frames = frames[0], frames[1:]
		return frame, nil
	})
}

func (n *testNode) pull(from *testNode) Applied {
	n.t.Helper()
	applied, err := n.receive(from, from.answer(n.Replica().Request()))
	n.ok(err)
	return applied
}

// converge syncs all nodes through the first.
func converge(nodes ...*testNode) {
	nodes[0].t.Helper()
	for _, n := range nodes[1:] {
		nodes[0].pull(n)
	}
	for _, n := range nodes[1:] {
		n.pull(nodes[0])
	}
}

func wantError(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got the error %v, want %v", err, want)
	}
}

func wantField(t testing.TB, err error, field string) {
	t.Helper()
	if e, ok := errors.AsType[*FieldError](err); !ok || e.Field != field {
		t.Errorf("got the error %v, want one that names %s", err, field)
	}
}
