package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

// outsider opens the node's file as another program would.
func (n *testNode) outsider() *sqlite.Conn {
	conn := must(sqlite.Open(n.cfg.Path, sqlite.ReadWrite))
	n.t.Cleanup(conn.Close)
	return conn
}

func (n *testNode) sqlite3(sql string) (string, error) {
	out, err := exec.Command(testenv.Program(n.t, "sqlite3"), "-cmd", ".timeout 30000", n.cfg.Path, sql).CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

func TestABadRowIsRefusedByItsFieldsNameEverywhere(t *testing.T) {
	ams := newMesh(t).writer("ams")
	ams.publish("web")
	ams.take()
	typed := map[string]func(*SandboxRow, string){
		"id": func(c *SandboxRow, v string) { c.ID = v }, "worker": func(c *SandboxRow, v string) { c.Worker = v },
		"target": func(c *SandboxRow, v string) { c.Target = v }, "state": func(c *SandboxRow, v string) { c.State = v },
		"ports": func(c *SandboxRow, v string) { c.Ports = v }, "access": func(c *SandboxRow, v string) { c.Access = v },
		"domain": func(c *SandboxRow, v string) { c.Domain = v }, "app": func(c *SandboxRow, v string) { c.App = v },
		"labels": func(c *SandboxRow, v string) { c.Labels = v }, "token_sha256": func(c *SandboxRow, v string) { c.TokenSHA256 = v },
	}
	for field, values := range map[string][]string{
		"id":     {"", "Web", "-a", "a-", "a.b", strings.Repeat("a", 58)},
		"worker": {"", "a b"},
		"target": {"", "host", "10.0.0.256", "10.0.0.1:80", "010.0.0.1", "fe80::1%eth0", "1::2::3",
			"::ffff:10.0.0.256", "::ffff:10.0.0.01", "::ffff:10..0.1", "::ffff:a.0.0.1", "::ffff:10.0.0.1.1", "::10.0.0.1:1"},
		"state": {"stopped"},
		"ports": {"3000", "[", "[0]", "[65536]", `["80"]`, `["*"]`, "[80.5]", "[80,80]", "[null]", "[{}]", `[{"port":80,"scheme":"tcp"}]`,
			`[{"port":80,"access":"private","access":"public"}]`,
			`[{"port":80,"protocol":"udp"}]`, `[{"port":80,"host":"a\r\nb"}]`, `[{"port":80,"wake":"yes"}]`, `[{"port":"*","target_port":1}]`},
		"access":       {"Public"},
		"token_sha256": {"secret", strings.Repeat("A", 64)},
		"ssh_keys":     {"{}", "[1]", `["a\nb"]`},
		"domain":       {"Example.test", "a..b", "a.test."},
		"app":          {"a_b"},
		"idle_timeout": {"-1", "soon"},
		"wake":         {"2"},
		"labels":       {"[]", `{"a":1,"b":{"c":1,"c":2}}`, `{"a":` + strings.Repeat("[", 1000) + strings.Repeat("]", 1000) + `}`, "{a:1}", `{"a":"` + strings.Repeat("x", check.MaxJSON) + `"}`},
	} {
		for _, value := range values {
			if set := typed[field]; set != nil {
				c := sample("web")
				set(&c, value)
				wantField(t, ams.tryPut(c), field)
			}
			sql := fmt.Sprintf(`UPDATE sandboxes SET %s = '%s'`, field, value)
			_, err := ams.trySQL(sql)
			wantField(t, err, field)
			if out, err := ams.sqlite3(sql); err == nil || !strings.Contains(out, field) {
				t.Errorf("sqlite3 answers %.80s with %q", sql, out)
			}
		}
	}
	for sql, field := range map[string]string{
		`INSERT INTO sandboxes (id, target) VALUES ('a', '::1')`:                                                            "worker",
		`INSERT INTO sandboxes (id, state) VALUES ('web', 'paused')`:                                                        "id",
		`INSERT INTO sandboxes (state) VALUES ('paused')`:                                                                   "id",
		`UPDATE sandboxes SET domain = 'unknown.test'`:                                                                      "domain",
		`UPDATE sandboxes SET ssh_keys = '["not a key"]'`:                                                                   "ssh_keys",
		`INSERT INTO domains (name, dialect) VALUES ('a.test', 'heroku')`:                                                   "dialect",
		`UPDATE domains SET origins = '["https://a.test/"]'`:                                                                "origins",
		`INSERT INTO hosts (name, sandbox, app, port, domain) VALUES ('a.test', 'web', 'app', 80, NULL)`:                    "sandbox",
		`INSERT INTO hosts (name, sandbox, app, port, domain) VALUES ('a.test', 'web', NULL, 0, NULL)`:                      "port",
		`INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (lower(hex(zeroblob(32))), 'missing', 80, 100000)`: "sandbox",
	} {
		_, err := ams.trySQL(`UPDATE sandboxes SET wake = 1; ` + sql)
		wantField(t, err, field)
	}
	if got := fmt.Sprint(ams.sql(`SELECT wake FROM sandboxes`)); got != "[[0]]" || len(ams.take()) > 0 {
		t.Error("a refused write changed something")
	}
}

func TestTheSchemaAndGoAgreeOnAddresses(t *testing.T) {
	ams := newMesh(t).writer("ams")
	ams.publish("web")
	conn := ams.outsider()
	ams.ok(conn.Exec(`BEGIN`))
	random := rand.New(rand.NewPCG(1, 1))
	valid := 0
	for range 1500 {
		words, glue := []string{"0", "1", "25", "255", "199", "249", "256", "01", ""}, "."
		count := 3 + random.IntN(3)
		if random.IntN(3) > 0 {
			words, glue, count = []string{"0", "1", "a", "ffff", "FD00", "abc", "7", "", "", "12345", "1.2.3.4"}, ":", 2+random.IntN(8)
		}
		parts := make([]string, count)
		for i := range parts {
			parts[i] = words[random.IntN(len(words))]
		}
		target := strings.Join(parts, glue)
		_, reason := check.Target(target)
		if err := conn.Exec(`UPDATE sandboxes SET target = ?`, target); (err == nil) != (reason == "") {
			t.Errorf("%q: the schema says %v, and Go %q", target, err, reason)
		} else if err == nil {
			valid++
		}
	}
	if valid < 50 {
		t.Errorf("only %d of the addresses were valid", valid)
	}
}

func TestPortsTakeTheSandboxsDefaults(t *testing.T) {
	ams := newMesh(t).writer("ams")
	hash := strings.Repeat("a", 64)
	ams.sql(`INSERT INTO sandboxes (id, worker, target, all_ports, wake, token_sha256, ports) VALUES ('web', 'w1', '::ffff:10.0.0.1', 1, 1, ?, ?)`, hash,
		`[80, {"port": 22, "target_port": 2222, "protocol": "ssh", "wake": false, "keeps_awake": 0}, {"port": "*", "access": "public", "host": "localhost:{port}"}]`)
	s := must(ams.Reader().ByToken(hash))[0]
	for _, want := range []Port{
		{Port: 80, TargetPort: 80, Protocol: HTTP, User: "root", Wake: true, KeepsAwake: true, Claimed: s.Life},
		{Port: 22, TargetPort: 2222, Protocol: SSH, User: "root", Claimed: s.Life},
		{Port: 9, TargetPort: 9, Public: true, Protocol: HTTP, Host: "localhost:{port}", User: "root", Wake: true, KeepsAwake: true, Claimed: s.Life},
	} {
		if got, _ := s.Port(want.Port); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	if on := must(ams.Reader().OnTarget("w1", s.Placement.Target)); len(on) != 1 || !s.Placement.Target.Is4() {
		t.Errorf("the target is %v, with %d sandboxes", s.Placement.Target, len(on))
	}
}

func TestSqlite3WritesReplicateAlsoWhenTheNodeWasDown(t *testing.T) {
	ams, sjc := pair(t)
	ams.Close()
	if out, err := ams.sqlite3(`DELETE FROM sandboxes; INSERT INTO sandboxes (id, worker, target, ports) VALUES ('a', 'w1', '10.0.0.1', '[80]')`); err != nil {
		t.Fatal(out)
	}
	edge := OpenReader(ams.cfg.Path)
	defer edge.Close()
	if _, err := edge.Sandbox("web"); err != nil {
		t.Errorf("the write took effect with the node down: %v", err)
	}
	ams.start()
	ams.run()
	<-ams.Replica().Written()
	if out, _ := ams.sqlite3(`INSERT INTO sandboxes (id, state) VALUES ('b', 'paused'); SELECT url FROM routes`); out != "https://80-a.example.test" {
		t.Errorf("sqlite3 printed %q", out)
	}
	<-ams.Replica().Written()
	sjc.apply(ams, ams.take()...)
	sjc.wantIDs("a", "b")
}

func TestAnotherProgramsWriteIsNoticedWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams := newMesh(t).writer("ams")
		ams.run()
		time.Sleep(time.Minute + time.Millisecond)
		ams.ok(ams.outsider().Script(`INSERT INTO sandboxes (id, state) VALUES ('web', 'paused')`))
		time.Sleep(600 * time.Millisecond)
		ams.wantIDs("web")
	})
}

func TestAnUndrainedWriteIsNotLostToARemoteOne(t *testing.T) {
	ams, sjc := pair(t)
	ams.ok(ams.outsider().Script(`UPDATE sandboxes SET access = 'public'`))
	sjc.edit("web", func(c *SandboxRow) { c.Wake = true })
	ams.apply(sjc, sjc.take()...)
	if c := ams.row("web"); c.Access != "public" || !c.Wake || len(ams.take()) != 1 {
		t.Errorf("got %+v", c)
	}
}

func TestARowThatEvadedTheConstraintsIsUndone(t *testing.T) {
	ams, _ := pair(t)
	ams.ok(ams.outsider().Script(`PRAGMA ignore_check_constraints = ON; UPDATE sandboxes SET target = 'nowhere';
		INSERT INTO sandboxes (id, state) VALUES ('BAD', 'paused'), ('good', 'paused')`))
	ams.publish("next")
	ams.wantIDs("good", "next", "web")
	if got := fmt.Sprint(ams.sql(`SELECT target FROM sandboxes WHERE id = 'web'`)); got != "[[10.0.0.1]]" {
		t.Errorf("the target shows as %s", got)
	}
}

func TestSQLReachesOnlyThePublicTables(t *testing.T) {
	ams, _ := pair(t)
	other := filepath.Join(t.TempDir(), "other.db")
	for _, sql := range []string{
		`SELECT * FROM _rows`, `SELECT count(*) FROM _ROWS`, `SELECT * FROM _meta`, `DELETE FROM _writes`, `INSERT INTO _log VALUES (1, 'web', 1)`,
		`WITH routes AS (SELECT data FROM _rows) SELECT * FROM routes`, `UPDATE sandboxes SET app = (SELECT key FROM _feed)`,
		`DELETE FROM nodes`, `DELETE FROM routes`, `SELECT * FROM sqlite_dbpage`, `SELECT * FROM dbstat`, `SELECT * FROM pragma_database_list`,
		`DROP TABLE sandboxes`, `DROP TRIGGER _sandboxes_insert`, `CREATE TABLE t (a)`, `CREATE TEMP TABLE t (a)`, `ALTER TABLE hosts ADD x TEXT`,
		`PRAGMA ignore_check_constraints = ON`, `ANALYZE`, `REINDEX`, `COMMIT`, `UPDATE sandboxes SET wake = 1; COMMIT`, `SAVEPOINT job`,
		`ATTACH '` + other + `' AS other`, `VACUUM INTO '` + other + `'`, `SELECT load_extension('` + other + `')`,
		`SELEKT 1`, `SELECT ?`, "SELECT 1\x00; DELETE FROM sandboxes",
	} {
		if _, err := ams.trySQL(sql); !errors.As(err, new(*SQLError)) {
			t.Errorf("%s: got %v", sql, err)
		}
	}
	if _, err := os.Stat(other); err == nil || ams.row("web").Wake {
		t.Error("a refused statement had an effect")
	}
	_, err := ams.Query(t.Context(), Statement{SQL: `SELECT 1`}, Statement{SQL: `DELETE FROM sandboxes`})
	wantError(t, err, ErrReadOnly)

	result := must(ams.trySQL(`UPDATE sandboxes SET idle_timeout = ? RETURNING id; -- two statements
		SELECT idle_timeout, ?, NULL FROM sandboxes`, json.Number("60"), 0.5))
	if got := fmt.Sprint(result.Answers); got != "[{[id] [[web]] 1} {[idle_timeout ? NULL] [[60 0.5 <nil>]] 0}]" {
		t.Errorf("got %s", got)
	}
}

func TestSQLHasLimits(t *testing.T) {
	ams, _ := pair(t)
	const forever = `WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) `
	for _, sql := range []string{`SELECT zeroblob(2000000)`, forever + `SELECT zeroblob(1000000) FROM n`, strings.Repeat(" ", maxSQLText+1)} {
		_, err := ams.trySQL(sql)
		wantError(t, err, ErrTooLarge)
	}
	for _, sql := range []string{forever + `SELECT count(*) FROM n`, `DELETE FROM sandboxes; UPDATE domains SET dialect = (` + forever + `SELECT max(i) FROM n)`} {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		_, err := ams.Exec(ctx, Statement{SQL: sql})
		cancel()
		wantError(t, err, context.DeadlineExceeded)

		ams.timeLimit = 50 * time.Millisecond
		_, err = ams.trySQL(sql)
		wantError(t, err, ErrTimeLimit)
		ams.timeLimit = maxSQLTime
	}
	_, err := ams.trySQL(`DELETE FROM sandboxes; INSERT OR ROLLBACK INTO sandboxes (id) VALUES ('x')`)
	wantField(t, err, "worker")
	ams.publish("next")
	ams.wantIDs("next", "web")
}
