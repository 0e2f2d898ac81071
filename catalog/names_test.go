package catalog

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

var someHash = strings.Repeat("a", 64)

func (n *testNode) link(hash string, ttl time.Duration) {
	n.t.Helper()
	n.update(func(tx *Tx) error {
		return tx.PutLink(Link{TokenSHA256: hash, Sandbox: "web", Port: 3000, Expires: n.cfg.Now().Add(ttl)})
	})
}

// servedLinks counts the links that an edge would honour.
func (n *testNode) servedLinks() (served int) {
	for _, r := range must(read(n.reader.pool, func(v *engine.View) ([]*row.Row, error) { return v.All(Links), nil })) {
		if _, err := n.Reader().Link(r.Key); err == nil {
			served++
		}
	}
	return served
}

func (n *testNode) wantLinks(want int) {
	n.t.Helper()
	if served, shown := n.servedLinks(), len(n.sql(`SELECT * FROM links`)); served != want || shown != want {
		n.t.Fatalf("%s serves %d links and shows %d, want %d", n.cfg.Self.Name, served, shown, want)
	}
}

func TestALinkMadeWhileItsSandboxIsDeletedOpensNothing(t *testing.T) {
	ams, sjc := pair(t)
	sjc.link(someHash, time.Hour)
	ams.unpublish("web")
	ams.publish("web")
	converge(ams, sjc)
	for _, n := range []*testNode{ams, sjc} {
		_, err := n.Reader().Link(someHash)
		wantError(t, err, ErrNotFound)
		n.wantLinks(0)
	}
}

func TestALinkMayArriveBeforeItsSandbox(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	ams.publish("web")
	ams.link(someHash, time.Hour)
	writes := ams.take()
	sjc.apply(ams, writes[1])
	sjc.wantLinks(0)
	sjc.apply(ams, writes[0])
	sjc.wantLinks(1)
}

func TestLinksEndWithTheirLifeUnderSQLToo(t *testing.T) {
	ams, _ := pair(t)
	const insert = `INSERT INTO sandboxes (id, state) VALUES ('web', 'paused');`
	ams.link(someHash, time.Hour)
	ams.sql(`REPLACE INTO sandboxes (id, state) VALUES ('web', 'paused')`)
	ams.wantLinks(1)
	ams.sql(`DELETE FROM sandboxes;`+insert+`INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'web', 80, 5)`, someHash)
	ams.wantLinks(1)
	ams.sql(`DELETE FROM sandboxes;` + insert)
	ams.wantLinks(0)
}

func TestAnExpiredLinkIsDeletedByItsAuthorOrItsHeir(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, sjc := pair(t)
		ams.ok(ams.SetNodeInfo(t.Context(), NodeInfo{}))
		sjc.ok(sjc.SetNodeInfo(t.Context(), NodeInfo{}))
		sjc.link(someHash, 5*time.Minute-linkGrace)
		ams.link(strings.Repeat("b", 64), 10*time.Minute-linkGrace)
		converge(ams, sjc)

		ams.run()
		time.Sleep(9 * time.Minute)
		ams.wantLinks(2)
		time.Sleep(3 * time.Minute)
		ams.wantLinks(1) // the other is for sjc, and its clock, to judge

		ams.ok(ams.RemoveKey(t.Context(), "sjc", sjc.cfg.Self.Key))
		time.Sleep(2 * time.Minute)
		ams.wantLinks(0)
	})
}

func TestURLsAndIDsFollowTheDialect(t *testing.T) {
	m := newMesh(t)
	ams, sjc := m.writer("ams"), m.writer("sjc")
	ams.sql(`INSERT INTO domains (name, dialect) VALUES ('e2b.test', 'e2b'), ('fly.test', 'fly'), ('tl.test', 'tensorlake');
		INSERT INTO sandboxes (id, state, domain, ports) VALUES
			('a', 'paused', 'fly.test', '[{"port": "*"}, {"port": 80}, 81]'), ('b', 'paused', 'e2b.test', '[80]'),
			('c', 'paused', NULL, '[80]'), ('12345678-ab', 'paused', 'tl.test', '[80]')`)
	var spelled []string
	for _, c := range must(ams.Reader().List(Query{})).Rows {
		for _, r := range must(ams.Reader().Routes(c)) {
			spelled = append(spelled, "["+r.URL+"]")
		}
	}
	const want = "[[https://80-12345678-ab.tl.test] [https://a.fly.test] [https://81-a.fly.test] [https://80-b.e2b.test] [https://80-c.example.test]]"
	if view := fmt.Sprint(ams.sql(`SELECT url FROM routes ORDER BY sandbox, port`)); view != want || fmt.Sprint(spelled) != want {
		t.Errorf("the view has %s\nand the Reader %s", view, spelled)
	}

	conn := ams.outsider()
	for id, domain := range map[string]string{"a-b": "e2b.test", "3000-web": "tl.test"} {
		wantField(t, ams.tryPut(SandboxRow{ID: id, State: "paused", Domain: domain}), "id")
		wantField(t, ams.tryPut(SandboxRow{ID: "x", App: id, State: "paused", Domain: domain}), "app")
		wantField(t, statementError(conn.Exec(`INSERT INTO sandboxes (id, state, domain) VALUES (?, 'paused', ?)`, id, domain)), "id")
	}

	// A row does not turn invalid because its domain changes dialect elsewhere.
	sjc.publish("a-b")
	_, err := sjc.trySQL(`UPDATE domains SET dialect = 'e2b'`)
	wantField(t, err, "dialect")
	ams.sql(`UPDATE domains SET dialect = 'e2b' WHERE name = 'example.test'`)
	ams.pull(sjc)
	ams.sql(`UPDATE sandboxes SET wake = 1 WHERE id = 'a-b'`)
	if !ams.row("a-b").Wake {
		t.Error("the row can no longer be changed")
	}
}
