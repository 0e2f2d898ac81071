package catalog

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const year = 365 * 24 * time.Hour

// pair returns two writers that both hold the sandbox web.
func pair(t *testing.T) (ams, sjc *testNode) {
	m := newMesh(t)
	ams = m.writer("ams")
	ams.publish("web")
	ams.take()
	return ams, m.writer("sjc")
}

// collect runs one round of the floor rule among the given members.
func collect(nodes ...*testNode) {
	least, most := nodes[0].Replica().Vector(), vector.Vector{}
	for _, n := range nodes {
		least, most = vector.Intersect(least, n.Replica().Vector()), vector.Union(most, n.Replica().Vector())
	}
	for _, n := range nodes {
		must(n.Replica().Collect(n.t.Context(), least, most))
	}
}

func TestALabelEditDoesNotUndoMakingItPrivate(t *testing.T) {
	ams, sjc := pair(t)
	ams.edit("web", func(c *SandboxRow) { c.Access = "public" })
	sjc.pull(ams)

	ams.edit("web", func(c *SandboxRow) { c.Access = "private" })
	sjc.sql(`UPDATE sandboxes SET labels = '{"team": "a"}', target = '10.0.0.2'`)
	converge(ams, sjc)

	for _, n := range []*testNode{ams, sjc} {
		if c := n.row("web"); c.Access != "private" || c.Labels != `{"team":"a"}` || c.Target != "10.0.0.2" {
			t.Errorf("%s holds %+v", n.cfg.Self.Name, c)
		}
	}
}

func TestTheOldWorkersPauseDoesNotUndoAFailover(t *testing.T) {
	ams, sjc := pair(t)
	sjc.edit("web", func(c *SandboxRow) { c.Worker, c.Target = "w2", "10.0.0.2" })
	ams.skew = year
	ams.sql(`UPDATE sandboxes SET state = 'paused', worker = NULL, target = NULL`)
	ams.sql(`UPDATE sandboxes SET state = 'running', worker = 'w1', target = '10.0.0.9'`)
	converge(ams, sjc)

	if c := ams.row("web"); c.Worker != "w2" || c.Target != "10.0.0.2" || c.Generation != 2 || c.ETag != sjc.row("web").ETag {
		t.Errorf("got %+v", c)
	}
}

func TestAGenerationMayRiseButNeverFall(t *testing.T) {
	ams := newMesh(t).writer("ams")
	ams.publish("web")
	ams.sql(`UPDATE sandboxes SET generation = 7`)
	ams.sql(`REPLACE INTO sandboxes (id, worker, target) VALUES ('web', 'w2', '10.0.0.1')`)
	if got := fmt.Sprint(ams.sql(`SELECT generation FROM sandboxes`)); got != "[[8]]" {
		t.Errorf("after a REPLACE onto a new worker, the generation is %s", got)
	}
	c := ams.row("web")
	c.Generation = 3
	wantError(t, ams.tryPut(c), ErrGenerationLowered)
	for _, sql := range []string{
		`UPDATE sandboxes SET generation = 1`,
		`REPLACE INTO sandboxes (id, worker, target, generation) VALUES ('web', 'w2', '10.0.0.1', 3)`,
	} {
		_, err := ams.trySQL(sql)
		wantError(t, err, ErrGenerationLowered)
	}
}

func TestReplaceKeepsALifeAndDeleteThenInsertEndsIt(t *testing.T) {
	ams := newMesh(t).writer("ams")
	ams.publish("web")
	first := ams.sandbox("web").Life
	ams.sql(`REPLACE INTO sandboxes (id, worker, target) VALUES ('web', 'w1', '10.0.0.2')`)
	if ams.sandbox("web").Life != first {
		t.Error("REPLACE began a new life")
	}
	ams.sql(`DELETE FROM sandboxes; INSERT INTO sandboxes (id, worker, target) VALUES ('web', 'w1', '10.0.0.2')`)
	if !ams.sandbox("web").Life.After(first) {
		t.Error("DELETE and INSERT kept the life")
	}
	ams.sql(`UPDATE sandboxes SET id = 'app'`)
	ams.wantIDs("app")
}

func TestAnUnchangedWriteSendsNothingUnlessItsPartIsNamed(t *testing.T) {
	ams, _ := pair(t)
	was, cursor := ams.sandbox("web"), ams.Cursor()
	result := ams.update(func(tx *Tx) error { _, err := tx.PutSandbox(sample("web")); return err })
	ams.sql(`REPLACE INTO sandboxes (id, worker, target, ports) VALUES ('web', 'w1', '10.0.0.1', '[ 3000 ]'); UPDATE sandboxes SET wake = wake`)
	if writes := ams.take(); len(writes) != 0 || ams.Cursor() != cursor {
		t.Fatalf("%d writes were sent", len(writes))
	}
	if !slices.Equal(result.Stamps, []Stamp{was.Life}) || !slices.Equal(result.Workers, []string{"w1"}) {
		t.Errorf("a repeated PUT would wait for %+v", result)
	}
	if got := fmt.Sprint(ams.sql(`SELECT domain, ports FROM sandboxes`)); got != "[[example.test [3000]]]" {
		t.Errorf("the public row was left as %s", got)
	}

	ams.ok(ams.tryPut(sample("web"), "access"))
	if now := ams.sandbox("web"); !now.Access.Stamp.After(was.Access.Stamp) || now.Placement != was.Placement {
		t.Errorf("naming access gave %+v", now)
	}
}

func TestAClaimDatesFromTheWriteThatTookTheTarget(t *testing.T) {
	ams, _ := pair(t)
	ams.edit("web", func(c *SandboxRow) { c.State, c.Ports = "paused", `[3000,{"port":80,"target_port":8080}]` })
	s := ams.sandbox("web")
	if s.Placement.Claimed != s.Life || s.Access.Ports[0].Claimed != s.Life || s.Access.Ports[1].Claimed != s.Access.Stamp {
		t.Errorf("after a pause and a new port: %+v", s)
	}
	ams.edit("web", func(c *SandboxRow) { c.Target, c.Ports, c.AllPorts = "10.0.0.2", `[8080]`, true })
	now := ams.sandbox("web")
	if now.Placement.Claimed != now.Placement.Version.Stamp || now.Access.Ports[0].Claimed != s.Access.Stamp || now.Access.Others.Claimed != now.Access.Stamp {
		t.Errorf("after a new target and all_ports: %+v", now)
	}
}

func TestInsertDeleteInsertInAnyOrder(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	for i, order := range []string{"012", "021", "102", "120", "201", "210"} {
		id := fmt.Sprint("s", i)
		ams.publish(id)
		ams.unpublish(id)
		ams.publish(id)
		writes := ams.take()
		for _, digit := range order {
			sjc.apply(ams, writes[digit-'0'])
		}
		if sjc.sandbox(id).Life != ams.sandbox(id).Life {
			t.Errorf("in the order %s, the last insert does not stand", order)
		}
	}
}

func TestARowFromTheFutureCanStillBeChanged(t *testing.T) {
	ams, sjc := pair(t)
	ams.skew = year
	ams.publish("ahead")
	ams.unpublish("web")
	sjc.pull(ams)
	sjc.restart() // the clock is stored
	sjc.edit("ahead", func(c *SandboxRow) { c.Access = "public" })
	collect(ams, sjc)
	sjc.publish("web")
	ams.pull(sjc)
	if ams.row("ahead").Access != "public" {
		t.Error("the later write lost to the fast clock")
	}
	ams.wantIDs("ahead", "web")
}

func TestAClockAtItsBoundFreezesNoOtherRow(t *testing.T) {
	ams, sjc := pair(t)
	ams.publish("late")
	r := must(row.Parse(string(ams.take()[0])))
	r.Parts[settingsPart].Stamp.Clock = row.MaxClock
	sjc.apply(ams, r.Append(nil))
	sjc.edit("web", func(c *SandboxRow) { c.Wake = true })
	ams.apply(sjc, sjc.take()...)
	if !ams.row("web").Wake {
		t.Error("the next write did not spread")
	}
}

func TestACutSyncSkipsNothing(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	var ids []string
	ams.update(func(tx *Tx) error {
		for i := range 40 {
			c := sample(fmt.Sprintf("s%02d", i))
			c.Labels = `{"pad":"` + strings.Repeat("x", 10_000) + `"}`
			ids = append(ids, must(tx.PutSandbox(c)).ID)
		}
		return nil
	})
	frames := ams.answer(sjc.Replica().Request())
	if _, err := sjc.receive(ams, frames[:2]); err == nil {
		t.Fatal("a cut sync passed for a whole one")
	}
	if got := must(sjc.Reader().Count(Query{})); got == 0 || got == 40 {
		t.Fatalf("the cut left %d rows", got)
	}
	ams.unpublish("s00")
	sjc.pull(ams)
	sjc.wantIDs(ids[1:]...)
	if frames := ams.answer(sjc.Replica().Request()); len(frames) != 2 {
		t.Errorf("a sync with nothing to tell takes %d frames", len(frames))
	}
}

func TestAGapOfADeadOriginDoesNotKeepDigestsApart(t *testing.T) {
	m := newMesh(t)
	ams, sjc, gone := m.writer("ams"), m.writer("sjc"), m.writer("gone")
	gone.publish("lost")
	gone.publish("web")
	ams.apply(gone, gone.take()[1])
	ams.unpublish("web")
	converge(ams, sjc)
	if ams.Replica().Digest() != sjc.Replica().Digest() || ams.Replica().Count() != sjc.Replica().Count() {
		t.Error("the nodes would sync for ever")
	}
}

func TestAnUpdateDelayedBeyondCollectionLeavesTheRowDeleted(t *testing.T) {
	ams, sjc := pair(t)
	sjc.edit("web", func(c *SandboxRow) { c.Wake = true })
	delayed := sjc.take()
	if must(ams.Replica().Tombstones(t.Context())) {
		t.Fatal("there is a tombstone before any delete")
	}
	ams.unpublish("web")
	sjc.pull(ams)

	collect(ams, sjc)
	if !must(ams.Replica().Tombstones(t.Context())) {
		t.Fatal("the tombstone went while an update was on its way")
	}
	ams.pull(sjc)
	collect(ams, sjc)
	if left := ams.count(`SELECT (SELECT count(*) FROM _writes) + (SELECT count(*) FROM _rows WHERE tbl = 1)`); left != 0 {
		t.Fatalf("%d entries are left after the collection", left)
	}
	ams.apply(sjc, delayed...)
	ams.wantIDs()
}

func TestARestoredNodeDropsWhatWasDeletedAndCollected(t *testing.T) {
	ams, sjc := pair(t)
	sjc.publish("unsent")
	backup, feed := t.TempDir()+"/backup.db", sjc.FeedID()
	sjc.ok(Backup(sjc.cfg.Path, backup))
	sjc.Close()
	ams.unpublish("web")
	ams.publish("new")
	collect(ams)

	must(Restore(sjc.cfg.Path, backup, sjc.cfg.Self, false))
	sjc.start()
	wantError(t, sjc.tryPut(sample("early")), ErrNotReady)
	if sjc.FeedID() == feed {
		t.Error("the feed kept its name")
	}
	ams.pull(sjc)
	sjc.pull(ams)
	sjc.publish("after")
	ams.apply(sjc, sjc.take()...)
	ams.wantIDs("after", "new")
	sjc.wantIDs("after", "new")
}

func TestOnlyAReadyWriterMakesANodeReady(t *testing.T) {
	m := newMesh(t)
	ams := m.writer("ams")
	ams.publish("web")
	reader := m.member(identity.Grant{Name: "reader", Roles: identity.Worker, ReadOnly: true})
	a, b := m.unsynced(identity.Grant{Name: "a", Roles: identity.Edge}), m.unsynced(identity.Grant{Name: "b", Roles: identity.Edge})
	a.ok(a.SetNodeInfo(t.Context(), NodeInfo{Region: "eu"}))
	a.pull(b)
	a.pull(reader)
	if a.Ready() || must(a.Reader().Ready()) {
		t.Fatal("the node is ready with an empty catalog")
	}
	a.pull(ams)
	a.restart()
	if !a.Ready() {
		t.Fatal("the node is not ready after a sync")
	}
	a.wantIDs("web")
}

func TestWhatALaterVersionWritesIsKeptAndRelayed(t *testing.T) {
	m := newMesh(t)
	later, ams, sjc := m.writer("later"), m.writer("ams"), m.writer("sjc")
	for _, id := range []string{"field", "state", "table"} {
		later.publish(id)
	}
	rows := later.take()
	field, state, table := must(row.Parse(string(rows[0]))), must(row.Parse(string(rows[1]))), must(row.Parse(string(rows[2])))
	setField(field, accessPart, 12, "new field")
	field.Parts = append(field.Parts, row.Part{Stamp: field.Life, Value: "new part"})
	setField(state, placementPart, fieldState, "hibernating")
	table.Table = 200

	ams.apply(later, field.Append(nil), state.Append(nil), table.Append(nil))
	ams.sql(`UPDATE sandboxes SET access = 'public'`)
	sjc.pull(ams)
	sjc.restart()
	sjc.wantIDs("field")
	if got := sjc.Status().Unserved; got != 2 {
		t.Errorf("status counts %d unserved rows, want 2", got)
	}
	r := must(read(sjc.reader.pool, func(v *engine.View) (engine.Stored, error) { return v.Load(Sandboxes, "field"), nil }))
	if r.Fields(accessPart).At[12] != "new field" || r.Parts[3].Value != "new part" || sjc.row("field").Access != "public" {
		t.Errorf("the edited row is %+v", r.Row)
	}
	sjc.publish("state")
	sjc.wantIDs("field", "state")
}

func setField(r *row.Row, part, field int, value string) {
	f := r.Fields(part)
	f.At[field] = value
	r.Parts[part].Value = f.Encode()
}
