package catalog

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

func wantConflict(t *testing.T, err error, field string) {
	t.Helper()
	if e, ok := errors.AsType[*ConflictError](err); !ok || e.Field != field {
		t.Errorf("got the error %v, want a conflict of %s", err, field)
	}
}

func replica(id, app, domain string) SandboxRow {
	return SandboxRow{ID: id, App: app, Domain: domain, State: "paused"}
}

func TestAnIDAndAnAppCannotTakeEachOthersName(t *testing.T) {
	ams, sjc := pair(t)
	ams.ok(ams.tryPut(replica("shop-1", "shop", "")))
	wantConflict(t, ams.tryPut(replica("shop", "", "")), "id")
	wantConflict(t, ams.tryPut(replica("x", "web", "")), "app")
	for sql, field := range map[string]string{
		`INSERT INTO sandboxes (id, state) VALUES ('shop', 'paused')`: "id",
		`UPDATE sandboxes SET id = 'shop' WHERE id = 'web'`:           "id",
		`UPDATE sandboxes SET app = 'web' WHERE id = 'shop-1'`:        "app",
	} {
		_, err := ams.trySQL(sql)
		wantConflict(t, err, field)
	}
	ams.ok(ams.tryPut(replica("blog", "blog", "")))
	ams.sql(`INSERT INTO sandboxes (id, app, state) VALUES ('blog-2', 'blog', 'paused')`)

	sjc.ok(sjc.tryPut(replica("shop", "", "")))
	sjc.pull(ams)
	if !sjc.sandbox("shop").Shadowed || sjc.sandbox("blog").Shadowed {
		t.Error("after a race, the name must stay with the app")
	}
	sjc.sql(`REPLACE INTO sandboxes (id, state, wake) VALUES ('shop', 'paused', 1)`)
	before := sjc.Cursor()
	sjc.unpublish("shop-1")
	if changes := must(sjc.Changes(before, 0)); sjc.sandbox("shop").Shadowed || changes[len(changes)-1].Key != "shop" {
		t.Errorf("the app has gone, and the feed says %+v", changes)
	}
}

func TestUnderFlyNoNameTakesTheURLOfAnothersPort(t *testing.T) {
	ams := newMesh(t).writer("ams")
	ams.sql(`INSERT INTO domains (name, dialect) VALUES ('fly.test', 'fly')`)
	ams.ok(ams.tryPut(replica("web", "shop", "fly.test")))
	wantConflict(t, ams.tryPut(replica("3000-web", "", "fly.test")), "id")
	wantConflict(t, ams.tryPut(replica("3000-shop", "", "fly.test")), "id")
	wantConflict(t, ams.tryPut(replica("x", "3000-web", "fly.test")), "app")
	ams.ok(ams.tryPut(replica("3000-web", "", "")))
	_, err := ams.trySQL(`UPDATE sandboxes SET domain = 'fly.test' WHERE id = '3000-web'`)
	wantConflict(t, err, "id")

	// The longer name may come first. It then stays, and only that one port is refused.
	ams.ok(ams.tryPut(replica("2048-game", "", "fly.test")))
	ams.sql(`INSERT INTO sandboxes (id, state, domain, ports) VALUES ('game', 'paused', 'fly.test', '[80, 81]')`)
	ams.sql(`UPDATE sandboxes SET ports = '[80]' WHERE id = '2048-game'`)
	_, err = ams.trySQL(`UPDATE sandboxes SET ports = '[80, 2048]' WHERE id = 'game'`)
	wantConflict(t, err, "ports")
}

func TestAHostStaysWithItsDomain(t *testing.T) {
	ams, _ := pair(t)
	putHost := func(h Host) { ams.update(func(tx *Tx) error { return tx.PutHost(h) }) }
	wantDomain := func(name, want string) {
		t.Helper()
		if got := must(ams.Reader().Host(name)).Domain; got != want {
			t.Errorf("%s has the domain %q, want %q", name, got, want)
		}
	}
	ams.sql(`INSERT INTO domains (name) VALUES ('a.test'), ('b.test')`)
	putHost(Host{Name: "early.example", App: "shop", Port: 80})
	ams.ok(ams.tryPut(replica("z", "shop", "a.test")))
	ams.ok(ams.tryPut(replica("y", "shop", "b.test")))
	putHost(Host{Name: "shop.example", App: "shop", Port: 80})
	wantDomain("early.example", "a.test")
	ams.ok(bindHosts(t.Context(), ams.tables))

	ams.unpublish("z")
	putHost(Host{Name: "shop.example", App: "shop", Port: 81})
	ams.sql(`REPLACE INTO hosts (name, app, port) VALUES ('early.example', 'shop', 81)`)
	if got := fmt.Sprint(ams.sql(`SELECT domain FROM hosts`)); got != "[[a.test] [a.test]]" {
		t.Errorf("SQL shows %s", got)
	}
	ams.sql(`UPDATE hosts SET domain = 'b.test' WHERE name = 'early.example'; UPDATE hosts SET app = NULL, sandbox = 'web' WHERE name = 'shop.example'`)
	wantDomain("early.example", "b.test")
	wantDomain("shop.example", "example.test")
}

func TestADomainInUseIsDeletedOnlyByForce(t *testing.T) {
	ams, _ := pair(t)
	_, err := ams.Update(t.Context(), func(tx *Tx) error { return tx.DeleteDomain("example.test") })
	wantConflict(t, err, "name")
	for _, sql := range []string{`DELETE FROM domains`, `UPDATE domains SET name = 'other.test'`} {
		_, err = ams.trySQL(sql)
		wantConflict(t, err, "name")
	}
	ams.sql(`REPLACE INTO domains (name) VALUES ('example.test'), ('unused.test'); DELETE FROM domains WHERE name = 'unused.test'`)
	ams.update(func(tx *Tx) error { return tx.ForceDeleteDomain("example.test") })
	ams.wantIDs("web")
}

func TestGoAndSQLiteReadAlikeWhatTheFirstReleaseTook(t *testing.T) {
	ams, sjc := pair(t)
	const ports = `[{"port":80,"access":"private","access":"public"},{"port":81,"port":82,"access":"public"}]`
	labels := `{"a":1,"a":2,"deep":` + strings.Repeat("[", 1001) + strings.Repeat("]", 1001) + `}`
	ams.publish("odd")
	r := must(row.Parse(string(ams.take()[0])))
	setField(r, accessPart, fieldPorts, ports)
	setField(r, settingsPart, fieldLabels, labels)
	sjc.apply(ams, r.Append(nil))
	wantAlike := func() {
		t.Helper()
		shown := fmt.Sprint(sjc.sql(`SELECT port, r.access, labels ->> 'a' FROM routes r, sandboxes WHERE sandbox = 'odd' AND id = 'odd'`))
		s := sjc.sandbox("odd")
		if p := s.Access.Ports; shown != "[[80 private 2] [82 public 2]]" || p[0].Public || p[1].Port != 82 || !HasLabel(s.Settings.Labels, "a=2") {
			t.Errorf("SQL shows %s, and Go reads %+v", shown, s.Access)
		}
	}
	wantAlike()

	// The first release has written these into the public table, which the migration repairs.
	must(sjc.engine.Write(t.Context(), func(t *engine.Txn) error {
		t.Exec(`UPDATE sandboxes SET ports = ?, labels = ? WHERE id = 'odd'`, ports, labels)
		sjc.tables.Migrate(&t.View, 1)
		return nil
	}))
	wantAlike()
	sjc.sql(`UPDATE sandboxes SET wake = 1, labels = labels`)
	wantAlike()
}

func TestPortsMayBeSpelledLoosely(t *testing.T) {
	ams, _ := pair(t)
	const want = `[3000,{"port":22,"protocol":"ssh"}]`
	ams.edit("web", func(c *SandboxRow) { c.Ports = `[3000.0, {"p\u006frt": 22, "protocol": "SSH"}]` })
	typed := ams.row("web").Ports
	ams.sql(`UPDATE sandboxes SET ports = '[3000, {"port": 22, "protocol": "SSH"}]', idle_timeout = 300.0`)
	if shown := fmt.Sprint(ams.sql(`SELECT ports, idle_timeout FROM sandboxes`)); typed != want || shown != "[["+want+" 300]]" {
		t.Errorf("the ports are %s, and then %s", typed, shown)
	}
}

func TestAPortsOriginWaitsForTheLevel(t *testing.T) {
	ams, _ := pair(t)
	const set = `UPDATE sandboxes SET ports = '[{"port": 80, "origin": "http://localhost:{port}"}]'`
	_, err := ams.trySQL(set)
	wantHeldUpBy(t, err)
	ams.ok(ams.RaiseLevel(t.Context()))
	ams.sql(set)
	if ams.sandbox("web").Access.Ports[0].Origin != "http://localhost:{port}" {
		t.Error("the origin was lost")
	}
}

func TestAnSSHKeyThatWouldAdmitNobodyIsRefusedWithTheReason(t *testing.T) {
	ams, _ := pair(t)
	const key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
	const begin = "---- BEGIN SSH2 PUBLIC KEY ----"
	ams.edit("web", func(c *SandboxRow) { c.SSHKeys = []string{key + " me@home"} })
	for line, want := range map[string]string{`no-pty,from="10.*" ` + key: "no-pty", begin: "ssh-keygen -i", begin + "\nAAAA\n": "ssh-keygen -i"} {
		c := sample("web")
		c.SSHKeys = []string{line}
		if err := ams.tryPut(c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gives %v", line, err)
		}
	}
}
