package catalog

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
)

// A lock stands in for a full disk here: either fails every commit.
func TestAChangeThatCannotBeStoredStillClosesWhatItCloses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, ctx := newMesh(t), t.Context()
		ams := m.writer("ams")
		for i, id := range []string{"deleted", "labelled", "private", "pushed"} {
			c := sample(id)
			c.Access, c.Target = "public", fmt.Sprint("10.0.0.", i+1)
			ams.ok(ams.tryPut(c))
		}
		ams.ok(ams.PutRecord(ctx, Record{Kind: APIKeyRecord, Key: "revoked"}))
		full, gone := m.writer("full"), m.writer("gone")
		edge := OpenReader(full.cfg.Path)
		defer edge.Close()
		served := func() (ids []string) {
			rows, _ := full.Replica().Withheld()
			edge.Withhold(rows)
			for _, s := range must(edge.OnWorker("w1")) {
				ids = append(ids, must(edge.Sandbox(s.ID)).ID)
			}
			slices.Sort(ids)
			return ids
		}
		locker := full.outsider()
		full.ok(locker.Script(`BEGIN IMMEDIATE`))

		ams.take()
		ams.edit("pushed", func(c *SandboxRow) { c.Access = "private" })
		_, err := full.Replica().Apply(ctx, ams.cfg.Self.Member, ams.take())
		wantError(t, err, ErrLocked)
		if got := fmt.Sprint(served()); got != "[deleted labelled private]" {
			t.Errorf("after the push the edge serves %s", got)
		}
		life := ams.sandbox("pushed").Life
		for id, want := range map[string]bool{"pushed": false, "labelled": true, "missing": true} {
			if got := must(edge.HasEnded(id, life)); got != want {
				t.Errorf("under the id %s, that life has ended: %v", id, got)
			}
		}
		ams.edit("private", func(c *SandboxRow) { c.Access = "private" })
		ams.edit("labelled", func(c *SandboxRow) { c.Labels = `{"a":1}` })
		ams.unpublish("deleted")
		ams.ok(ams.DeleteRecord(ctx, APIKeyRecord, "revoked"))
		ams.ok(ams.RemoveKey(ctx, "gone", gone.cfg.Self.Key))
		_, err = full.receive(ams, ams.answer(full.Replica().Request()))
		wantError(t, err, ErrLocked)
		if got := fmt.Sprint(served()); got != "[labelled]" {
			t.Errorf("after the sync the edge serves %s", got)
		}
		_, err = edge.Sandbox("private")
		wantError(t, err, ErrNotFound)
		if full.hasRecord(APIKeyRecord, "revoked") || !must(full.Reader().Removed(gone.cfg.Self.Key)) {
			t.Error("the node still honours the API key or the removed member")
		}
		// What it withholds it still passes on, as it has it.
		late := m.unsynced(gone.cfg.Self.Grant)
		late.pull(full)
		if !late.hasRecord(APIKeyRecord, "revoked") {
			t.Error("a sync left out a row that its vector claims")
		}

		full.ok(locker.Script(`ROLLBACK`))
		full.pull(ams)
		if got := fmt.Sprint(served()); got != "[labelled private pushed]" || must(edge.Sandbox("private")).Access.Public {
			t.Errorf("in the end the edge serves %s", got)
		}
		if rows, _ := full.Replica().Withheld(); rows != nil {
			t.Errorf("still withheld: %v", rows)
		}
	})
}

func TestPastTheLimitAWholeTableIsWithheld(t *testing.T) {
	ams, _ := pair(t)
	edge := OpenReader(ams.cfg.Path)
	defer edge.Close()
	next := ams.Replica().Head()
	next.Number++
	for i := range engine.MaxWithheld + 1 {
		must(edge.Sandbox("web"))
		edge.Withhold([]Withheld{{Table: Sandboxes, Key: fmt.Sprint("other", i), Write: next}})
	}
	_, err := edge.Sandbox("web")
	wantError(t, err, ErrNotFound)
	ams.edit("web", func(c *SandboxRow) { c.Wake = true })
	must(edge.Sandbox("web"))
}

func TestADisplacementClosesTheRowThatLostItsTarget(t *testing.T) {
	ams, _ := pair(t)
	web := func() engine.Stored {
		return must(read(ams.engine.Readers, func(v *engine.View) (engine.Stored, error) { return v.Load(Sandboxes, "web"), nil }))
	}
	ams.ok(ams.RaiseLevel(t.Context()))
	was, rival := web(), ams.row("web")
	rival.ID = "rival"
	ams.ok(ams.tryPut(rival))
	if !closes(was, web().Row) {
		t.Error("the displaced row would be served on")
	}
}
