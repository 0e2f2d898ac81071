package catalog

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/policy"
)

func TestAReadOnlyMemberChangesNoRoute(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	ams.publish("web")
	worker := m.member(identity.Grant{Name: "worker", Roles: identity.Worker, ReadOnly: true})
	worker.wantIDs("web")

	wantError(t, worker.tryPut(sample("x")), ErrReadOnly)
	_, err := worker.trySQL(`DELETE FROM sandboxes`)
	wantError(t, err, ErrReadOnly)
	wantError(t, statementError(worker.outsider().Script(`DELETE FROM sandboxes`)), ErrReadOnly)

	// Its own row is taken, but not a route, whether pushed or in a sync that a writer would send.
	worker.skew = year
	worker.ok(worker.SetNodeInfo(t.Context(), NodeInfo{Region: "eu"}))
	if applied := sjc.apply(worker, ams.take()...); applied.Refused != 1 {
		t.Errorf("a push of a route gave %+v", applied)
	}
	must(sjc.receive(worker, ams.answer(sjc.Replica().Request())))
	sjc.pull(worker)
	sjc.wantIDs()
	must(sjc.Reader().Node("worker"))
	if sjc.engine.State().Clock >= worker.Replica().Head().Clock {
		t.Error("it moved a writer's clock")
	}

	sjc.pull(ams) // nor could it claim that the route had been seen
	sjc.wantIDs("web")
}

func TestASignedRowNeedsItsAuthorsSignatureAndRole(t *testing.T) {
	m := newMesh(t)
	ams := m.writer("ams")
	edge := m.member(identity.Grant{Name: "edge", Roles: identity.Edge})
	wantError(t, edge.PutRecord(t.Context(), Record{Kind: APIKeyRecord, Key: "k"}), ErrReadOnly)
	edge.ok(edge.PutRecord(t.Context(), Record{Kind: CertRecord, Key: "a.test", Value: []byte("pem")}))
	edge.ok(edge.SetNodeInfo(t.Context(), NodeInfo{}))
	writes := edge.take()

	for name, test := range map[string]struct {
		write  int
		change func(*row.Row)
		resign bool
	}{
		"an altered value":      {0, func(r *row.Row) { r.Parts[0].Value = "other" }, false},
		"an API key":            {0, func(r *row.Row) { r.Key = "apikey/k" }, true},
		"a role of its own":     {1, func(r *row.Row) { setField(r, 0, nodeRoles, "\x07") }, true},
		"another node's row":    {1, func(r *row.Row) { r.Key = ams.cfg.Self.Key.String() }, true},
		"a removal":             {1, func(r *row.Row) { r.Table, r.Key = removals, ams.cfg.Self.Key.String() }, true},
		"another node's number": {0, func(r *row.Row) { r.Life.Origin = ams.engine.Origin; r.Parts[0].Stamp = r.Life }, true},
	} {
		r := must(row.Parse(string(writes[test.write])))
		test.change(r)
		if test.resign {
			r.Signature = string(edge.cfg.Self.Sign(rowPurpose, r.AppendUnsigned(nil)))
		}
		if applied := ams.apply(edge, r.Append(nil)); applied.Refused != 1 {
			t.Errorf("%s was taken", name)
		}
	}

	ams.apply(edge, writes...)
	if records := must(ams.Reader().Records(CertRecord, "a.")); len(records) != 1 || string(records[0].Value) != "pem" {
		t.Errorf("got %+v", records)
	}
	ams.ok(ams.DeleteRecord(t.Context(), CertRecord, "a.test"))
	edge.pull(ams)
	_, err := edge.Reader().Record(CertRecord, "a.test")
	wantError(t, err, ErrNotFound)
}

func TestARemovedKeyStaysOutAndItsNameIsFree(t *testing.T) {
	m := newMesh(t)
	ams, sjc, old := m.writer("ams"), m.writer("sjc"), m.writer("w1")
	old.ok(old.SetNodeInfo(t.Context(), NodeInfo{Region: "old"}))
	old.publish("web")
	ams.pull(old)
	ams.ok(ams.SetDraining(t.Context(), "w1", true))
	if !must(ams.Reader().Node("w1")).Draining {
		t.Error("the drain does not show")
	}

	ams.ok(ams.RemoveKey(t.Context(), "w1", old.cfg.Self.Key))
	old.ok(old.SetNodeInfo(t.Context(), NodeInfo{Region: "still here"}))
	sjc.pull(old)
	_, err := ams.Replica().Apply(t.Context(), old.cfg.Self.Member, old.take())
	wantError(t, err, ErrRemoved)

	fresh := m.writer("w1")
	ip := netip.MustParseAddr("2001:db8::1")
	info := NodeInfo{"new", ip, 1, 2, "tun", 3, [32]byte{4}, 5, []netip.Addr{ip}, 6, true, "v1", Level2, true, []netip.Addr{ip}, 7445, policy.Worker{}, false}
	fresh.ok(fresh.SetNodeInfo(t.Context(), info))
	converge(ams, sjc, fresh)
	for _, n := range []*testNode{ams, sjc} {
		if got := must(n.Reader().Nodes()); !reflect.DeepEqual(got, []Node{{fresh.cfg.Self.Member, info, false}}) {
			t.Errorf("the members are %+v", got)
		}
		if got := fmt.Sprint(n.sql(`SELECT name, region, state FROM nodes, sandboxes`)); got != "[[w1 new paused]]" {
			t.Errorf("SQL shows %s", got)
		}
		if !must(n.Reader().Removed(old.cfg.Self.Key)) {
			t.Error("the key is not removed")
		}
	}
}

func TestAFullCopyCannotTakeBackARemoval(t *testing.T) {
	m := newMesh(t)
	ams, sjc, old := m.writer("ams"), m.writer("sjc"), m.writer("old")
	ams.ok(ams.SetNodeInfo(t.Context(), NodeInfo{}))
	ams.ok(ams.RemoveKey(t.Context(), "old", old.cfg.Self.Key))
	empty := syncHeader{flags: flagFull, seen: ams.Replica().Vector()}
	must(ams.receive(sjc, [][]byte{empty.encode(), {frameEnd}}))
	if !must(ams.Reader().Removed(old.cfg.Self.Key)) || len(must(ams.Reader().Nodes())) != 1 {
		t.Error("a writer's word changed who is a member")
	}
}

func TestANodeCorrectsItsOwnRowFromAnEarlierBoot(t *testing.T) {
	ams, sjc := pair(t)
	sjc.skew = year
	sjc.ok(sjc.SetNodeInfo(t.Context(), NodeInfo{Region: "old"}))
	ams.pull(sjc)
	sjc.skew = 0
	sjc.loseFile()
	sjc.start()
	sjc.ok(sjc.SetNodeInfo(t.Context(), NodeInfo{Region: "new"}))
	converge(sjc, ams)
	if got := must(ams.Reader().Node("sjc")).Region; got != "new" {
		t.Errorf("its region is %s", got)
	}
}

// writeEveryTable returns a node with writes to each table waiting in its outbox.
func writeEveryTable(m *testMesh) *testNode {
	ams := m.writer("ams")
	ams.ok(ams.SetNodeInfo(m.t.Context(), NodeInfo{}))
	ams.sql(`INSERT INTO sandboxes (id, worker, target, ports, app) VALUES ('web', 'w1', '::1', '[{"port":80}]', 'app');
		INSERT INTO hosts (name, sandbox, app, port, domain) VALUES ('a.test', 'web', NULL, 80, NULL); INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'web', 80, 5);
		INSERT INTO domains (name, dialect, origins) VALUES ('b.test', 'fly', '["https://a.test"]')`, someHash)
	ams.edit("web", func(c *SandboxRow) { c.Worker, c.Ports = "w2", "[81]" })
	ams.sql(`DELETE FROM hosts`)
	return ams
}

// useEveryRow reads all that a node holds, and writes over some of it.
func (n *testNode) useEveryRow() {
	for _, c := range must(n.Reader().List(Query{})).Rows {
		must(n.Reader().Routes(c))
		n.sandbox(c.ID)
	}
	n.servedLinks()
	must(n.Reader().Nodes())
	n.sql(`SELECT * FROM routes`)
	n.answer([]byte{syncVersion, 0})
	_ = n.tryPut(sample("web")) // a row stamped at the end of time refuses
	n.ok(n.Status().Fault)
}

func TestNoRowCrashesTheNodeThatReceivesIt(t *testing.T) {
	m := newMesh(t)
	ams := writeEveryTable(m)
	sjc := m.writer("sjc")
	writes, random := ams.take(), rand.New(rand.NewPCG(1, 1))
	for i := range uint64(1000) {
		r := must(row.Parse(string(writes[random.IntN(len(writes))])))
		r.Life.Number = 1000 + i
		if random.IntN(2) == 0 {
			r.Life.Clock += i << 16
		}
		for j := range r.Parts {
			r.Parts[j].Stamp = r.Life
		}
		r.Parts = r.Parts[:max(0, len(r.Parts)-random.IntN(8)/7)]
		data := r.Append(nil)
		data[len(data)-1-random.IntN(len(data)-1)/(1+random.IntN(2))] ^= 1 << random.IntN(8)
		sjc.apply(ams, data)
		if i%20 == 0 {
			sjc.useEveryRow()
		}
	}
	if sjc.Status().Unserved == 0 {
		t.Error("no damaged row got as far as the checks")
	}
}

// FuzzReceive sends a node any bytes as a push, a sync and a request. Run it with -fuzzminimizetime 0.
func FuzzSyncHeader(f *testing.F) {
	f.Add(writeEveryTable(newMesh(f)).answer([]byte{syncVersion, flagFull})[0])
	f.Fuzz(func(t *testing.T, frame []byte) {
		header, err := parseSyncHeader(frame)
		if err != nil {
			return
		}
		if again, err := parseSyncHeader(header.encode()); err != nil || !reflect.DeepEqual(again, header) {
			t.Errorf("%+v came back as %+v, %v", header, again, err)
		}
	})
}

// FuzzReceive makes a catalog for each input, so it is slow. The parsers under it have quick targets of their own.
func FuzzReceive(f *testing.F) {
	m := newMesh(f)
	ams := writeEveryTable(m)
	frames := ams.answer([]byte{syncVersion, flagFull})
	for _, write := range ams.take() {
		f.Add(write, frames[0], frames[1])
	}
	self := must(m.authority.Enrol(identity.Grant{Name: "sjc", Roles: identity.Edge}))
	f.Fuzz(func(t *testing.T, write, header, rows []byte) {
		n := &testNode{t: t, cfg: Config{Path: t.TempDir() + "/catalog.db", Self: self, Founder: true, Volatile: true}}
		n.start()
		defer n.Close()
		n.apply(ams, write)
		_, _ = n.receive(ams, [][]byte{header, rows, {frameEnd}})
		_ = n.Replica().Send(t.Context(), header, func([]byte) error { return nil })
		_ = n.Replica().SendSigned(t.Context(), header, func([]byte) error { return nil })
		_, _ = n.Replica().ReceiveSigned(t.Context(), ams.cfg.Self.Member, AllSigned, replay([][]byte{rows, {frameEnd}}))
		_ = n.Replica().TakeRemoval(t.Context(), write)
		n.useEveryRow()
	})
}
