package catalog

import (
	"fmt"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
)

func TestWritesBeyondTheOutboxArePulled(t *testing.T) {
	ams, sjc := pair(t)
	const rows = engine.MaxOutbox + 100
	ams.fill(rows)
	pushed := ams.take()
	if len(pushed) != engine.MaxOutbox {
		t.Fatalf("the outbox held %d writes", len(pushed))
	}
	sjc.apply(ams, pushed...)
	head := ams.Replica().Head()
	if sjc.Replica().Covers(head.Origin, head.Number) {
		t.Fatal("the head shows no gap")
	}
	if applied := sjc.pull(ams); applied.Fresh != 100 || must(sjc.Reader().Count(Query{})) != rows+1 {
		t.Errorf("the pull gave %+v", applied)
	}
}

func TestARowWrittenOnOneNodeIsServedByAnother(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	ams.ok(ams.SetNodeInfo(t.Context(), NodeInfo{Region: "eu", HTTPSPort: 8443}))
	ams.sql(`INSERT INTO sandboxes (id, worker, target, ports, access) VALUES ('web', 'ams', '10.8.0.2', '[3000]', 'public')`)
	sjc.apply(ams, ams.take()...)

	edge := OpenReader(sjc.cfg.Path)
	defer edge.Close()
	s := must(edge.Sandbox("web"))
	if p, ok := s.Port(3000); !ok || !p.Public || s.Placement.Target.String() != "10.8.0.2" || s.Access.Domain != "example.test" {
		t.Errorf("the edge reads %+v", s)
	}
	want := "[[web 3000 https://3000-web.example.test:8443 ams eu public running]]"
	if got := fmt.Sprint(sjc.sql(`SELECT * FROM routes`)); got != want {
		t.Errorf("routes shows %s, want %s", got, want)
	}
	if n := must(edge.Node("ams")); n.Key != ams.cfg.Self.Key || n.Region != "eu" {
		t.Errorf("the edge reads the node %+v", n)
	}

	ams.sql(`DELETE FROM sandboxes`)
	sjc.pull(ams)
	sjc.wantIDs()
	if e := must(edge.Lookup("web", s.Life)); e.Sandbox != nil || e.Ended != s.Life || !e.Covered {
		t.Errorf("after the delete, the entry is %+v", e)
	}
	if ams.Replica().Digest() != sjc.Replica().Digest() {
		t.Error("the nodes have seen the same writes, and their digests differ")
	}
}
