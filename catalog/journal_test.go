package catalog

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/internal/identity"
)

func TestADryRunReturnsItsEditsAndChangesNothing(t *testing.T) {
	m := newMesh(t)
	home := m.writer("home")
	for _, id := range []string{"gone", "same", "web"} {
		home.publish(id)
	}
	home.sql(`INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'gone', 3000, 1)`, strings.Repeat("a", 64))
	worker := m.member(identity.Grant{Name: "w1", Roles: identity.Worker, Confined: true})
	before := worker.row("web")

	result, edits, err := worker.DryExec(t.Context(), Statement{SQL: `
		DELETE FROM sandboxes WHERE id = 'gone';
		UPDATE sandboxes SET state = iif(id = 'web', 'paused', state);
		INSERT INTO sandboxes (id, state) VALUES ('new', 'paused');
		SELECT count(*) FROM sandboxes WHERE state = 'paused'`})
	worker.ok(err)
	var got []string
	for _, e := range edits {
		got = append(got, fmt.Sprint(e.Key, " existed=", e.Existed, " put=", e.Sandbox != nil))
	}
	if want := "[gone existed=true put=false new existed=false put=true web existed=true put=true]"; fmt.Sprint(got) != want {
		t.Fatalf("got the edits %v, want %v", got, want)
	}
	if e := edits[2]; e.Base != before.ETag || e.Sandbox.State != "paused" || result.Answers[3].Rows[0][0] != int64(2) {
		t.Errorf("got %+v and %+v", e, result.Answers)
	}

	worker.wantIDs("gone", "same", "web")
	if worker.row("web").ETag != before.ETag || len(worker.take()) > 0 {
		t.Error("the dry run left a write behind")
	}
	_, err = worker.trySQL(`DELETE FROM sandboxes`)
	wantError(t, err, ErrReadOnly)
}

func TestAResultSaysWhetherASandboxLeftItsWorker(t *testing.T) {
	n := newMesh(t).writer("home")
	for _, step := range []struct {
		what   string
		change func(*SandboxRow)
		moved  bool
	}{
		{"an insert", func(*SandboxRow) {}, false},
		{"its repeat", func(*SandboxRow) {}, false},
		{"a move", func(c *SandboxRow) { c.Worker = "w2" }, true},
		{"its repeat", func(c *SandboxRow) { c.Worker = "w2" }, true},
		{"a pause", func(c *SandboxRow) { c.Worker, c.State = "w2", "paused" }, false},
		{"no worker", func(c *SandboxRow) { c.Worker, c.State = "", "paused" }, true},
	} {
		c := sample("web")
		step.change(&c)
		result := n.update(func(tx *Tx) error {
			_, err := tx.PutSandbox(c)
			return err
		})
		if result.Moved != step.moved || result.Versions["web"] != n.row("web").ETag {
			t.Errorf("%s: got %+v", step.what, result)
		}
	}
}
