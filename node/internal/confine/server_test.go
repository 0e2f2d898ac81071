package confine

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
)

var confined = identity.Member{Grant: identity.Grant{Name: "w1", Roles: identity.Worker, ReadOnly: true, Confined: true}}

// A writer is a server on a catalog in which own is on w1, and theirs, with a link, is on w2.
type writer struct {
	*Server
	t        testing.TB
	catchUps int
}

func newWriter(t testing.TB) *writer {
	authority, err := identity.NewAuthority()
	check(t, err)
	self, err := authority.Enrol(identity.Grant{Name: "home", Roles: identity.Control})
	check(t, err)
	store, err := catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true})
	check(t, err)
	t.Cleanup(func() { check(t, store.Close()) })
	w := &writer{t: t}
	w.Server = NewServer(ServerConfig{Store: store, Log: slog.New(slog.DiscardHandler), CatchUp: func(context.Context, []catalog.Ref) error {
		w.catchUps++
		return nil
	}})
	w.query(`INSERT INTO sandboxes (id, worker, target, labels) VALUES ('own', 'w1', '10.8.0.2', '{"a":1}'), ('theirs', 'w2', '10.8.0.2', '{}');
		INSERT INTO links (token_sha256, sandbox, port, expires) VALUES ('` + hash("link") + `', 'theirs', 80, 1)`)
	return w
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (w *writer) query(sql string) string {
	result, err := w.Store.Exec(context.Background(), catalog.Statement{SQL: sql})
	check(w.t, err)
	return fmt.Sprint(result.Answers)
}

// propose fills in each @ID with that sandbox's version.
func (w *writer) propose(from identity.Member, request string) (out outcome) {
	for _, id := range []string{"own", "theirs"} {
		row, _ := w.reader.Row(id) // own may be gone
		request = strings.ReplaceAll(request, "@"+id, row.ETag)
	}
	check(w.t, json.Unmarshal(w.Serve(context.Background(), from, []byte(request)), &out))
	return out
}

// firstFormat is a proposal as this format's first workers send it. Every later writer must take it.
const firstFormat = `{"edits": [
	{"table": 1, "key": "new", "named": ["wake"], "sandbox": {"ID": "new", "Worker": "w1", "Target": "10.8.0.3", "State": "running", "Generation": 1,
		"Ports": "[80]", "AllPorts": false, "Access": "private", "TokenSHA256": "", "SSHKeys": null, "Domain": "", "App": "",
		"IdleTimeout": 60, "Wake": true, "MaxConnections": 0, "Labels": "{}", "ETag": ""}},
	{"table": 4, "key": "0000000000000000000000000000000000000000000000000000000000000000", "link": {"sandbox": "new", "port": 80, "expires": 5}},
	{"table": 1, "key": "own", "existed": true, "base": "@own"}]}`

func TestTheFirstFormatIsTaken(t *testing.T) {
	w := newWriter(t)
	if out := w.propose(confined, firstFormat); out.Error != nil || out.Stale || out.Versions["new"] == "" {
		t.Fatalf("got %+v and %v", out, out.Error)
	}
	got := w.query(`SELECT id, idle_timeout, (SELECT expires FROM links WHERE sandbox = id) FROM sandboxes WHERE worker = 'w1'`)
	if !strings.Contains(got, "[[new 60 5]]") {
		t.Errorf("got %s", got)
	}
}

func TestColumnsThatAWorkerOmitsStayAndOnlyAPauseSkipsTheEdges(t *testing.T) {
	w := newWriter(t)
	for _, step := range []struct {
		columns  string
		catchUps int
	}{{`"State": "paused"`, 0}, {`"State": "running"`, 0}, {`"Access": "public"`, 1}, {`"Target": "10.8.0.9"`, 2}} {
		out := w.propose(confined, `{"edits": [{"table": 1, "key": "own", "base": "@own", "sandbox": {`+step.columns+`}}]}`)
		row, err := w.reader.Row("own")
		if err != nil || out.Versions["own"] != row.ETag || row.Labels != `{"a":1}` || w.catchUps != step.catchUps {
			t.Errorf("%s: got %+v and %v, after asking the edges %d times", step.columns, row, out.Error, w.catchUps)
		}
	}
}

func TestProposalsThatAreRefusedWhole(t *testing.T) {
	w := newWriter(t)
	readOnly := confined
	readOnly.Confined = false
	const pause = `{"table": 1, "key": "own", "base": "@own", "sandbox": {"State": "paused"}}`
	for _, tc := range []struct {
		from        identity.Member
		edits, code string
	}{
		{readOnly, pause, client.CodeReadOnly},
		{confined, pause + "," + pause, client.CodeInvalid},
		{confined, pause + `, {"table": 1, "key": "theirs", "base": "@theirs"}`, client.CodeForbidden},
		{confined, pause + `, {"table": 1, "key": "new", "sandbox": {"Worker": "w1", "Generation": 1, "Target": "nowhere"}}`, client.CodeInvalid},
		{confined, pause + `, {"table": 1, "key": "new", "sandbox": {"LaterColumn": "deny"}}`, client.CodeNoWriter},
		{confined, pause + `, {"table": 1, "key": "` + strings.Repeat("x", 300) + `"}`, client.CodeInvalid},
		{confined, pause + strings.Repeat(",{}", maxEdits), client.CodeTooLarge},
		{confined, pause + strings.Repeat(" ", maxProposal), client.CodeTooLarge},
	} {
		out := w.propose(tc.from, `{"edits": [`+tc.edits+`]}`)
		if row, _ := w.reader.Row("own"); out.Error == nil || out.Error.Code != tc.code || row.State != "running" {
			t.Errorf("%.200s: got %+v, want %s; the first row is %s", tc.edits, out.Error, tc.code, row.State)
		}
	}
}

func FuzzNoProposalChangesAnotherWorkersRows(f *testing.F) {
	f.Add(firstFormat)
	f.Add(`{"edits": [{"table": 1, "key": "theirs", "base": "@theirs", "sandbox": {"Worker": "w1"}}]}`)
	f.Add(`{"edits": [{"table": 1, "key": "x", "sandbox": {"ID": "theirs", "Worker": "w1", "Generation": 1, "Target": "10.8.0.2"}}]}`)
	f.Add(`{"edits": [{"table": 4, "key": "` + hash("link") + `", "existed": true, "link": {"sandbox": "own", "port": 80, "expires": 5}}]}`)
	w := newWriter(f)
	const others = `SELECT * FROM sandboxes WHERE worker IS NOT 'w1' OR app IS NOT NULL OR generation > 1;
		SELECT * FROM links WHERE sandbox = 'theirs'; SELECT * FROM hosts; SELECT * FROM domains`
	before := w.query(others)
	f.Fuzz(func(t *testing.T, request string) {
		w.t = t
		w.propose(confined, request)
		if after := w.query(others); after != before {
			t.Errorf("%s became %s", before, after)
		}
	})
}

func TestANewRowIsJudgedByTheLatestHostsWithoutReadingThemAll(t *testing.T) {
	w := newWriter(t)
	w.query(`INSERT INTO domains (name) VALUES ('mesh.test')`)
	made := 0
	create := func(id string) *client.Error {
		made++
		return w.propose(confined, fmt.Sprintf(`{"edits": [{"table": 1, "key": %q, "sandbox": {"Worker": "w1", "Target": "10.9.0.%d", "Generation": 1}}]}`, id, made)).Error
	}
	allocations := func() float64 {
		return testing.AllocsPerRun(5, func() {
			if err := create(fmt.Sprint("box", made)); err != nil {
				t.Fatal(err)
			}
		})
	}
	few := allocations()
	w.query(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
		INSERT INTO hosts (name, sandbox, port) SELECT 'h' || i || '.other.test', 'theirs', 80 FROM n`)
	if many := allocations(); many > 2*few {
		t.Errorf("a new row takes %v allocations, and %v beside 1,000 hosts", few, many)
	}
	for id, change := range map[string]string{
		"www": `INSERT INTO hosts (name, sandbox, port) VALUES ('www.mesh.test', 'theirs', 80)`,
		"h7":  `INSERT INTO domains (name) VALUES ('other.test')`,
	} {
		w.query(change)
		if err := create(id); err == nil || !strings.Contains(err.Message, "the custom host "+id) {
			t.Errorf("%s got %v", id, err)
		}
	}
}
