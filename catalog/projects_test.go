package catalog

import (
	"fmt"
	"testing"
	"testing/synctest"
)

const twoProjects = `INSERT INTO projects (name, prefix, workers, hosts) VALUES
	('acme', 'acme-', '["acme-*", "gpu1"]', '["acme.example"]'), ('bare', NULL, '[]', '[]')`

func withProjects(t testing.TB) (*testMesh, *testNode) {
	m := newMesh(t)
	ams := m.writer("ams")
	ams.ok(ams.RaiseLevel(t.Context()))
	ams.sql(twoProjects)
	return m, ams
}

func inProject(project, id, app string) SandboxRow {
	c := sample(id)
	c.Project, c.App = project, app
	return c
}

func TestProjectsCannotOverlapOrLeaveAnythingBehind(t *testing.T) {
	_, ams := withProjects(t)
	ams.publish("old-web")
	ams.ok(ams.tryPut(inProject("bare", "mine", "")))
	ams.sql(`INSERT INTO hosts (name, sandbox, port) VALUES ('www.old.example', 'old-web', 80)`)
	for statement, field := range map[string]string{
		`INSERT INTO projects (name, prefix) VALUES ('x', 'acme')`:                    "prefix",
		`INSERT INTO projects (name, prefix) VALUES ('x', 'acme-eu-')`:                "prefix",
		`INSERT INTO projects (name, prefix) VALUES ('x', 'old-')`:                    "prefix",
		`UPDATE projects SET prefix = 'bare-' WHERE name = 'bare'`:                    "prefix",
		`INSERT INTO projects (name, workers) VALUES ('x', '["*"]')`:                  "workers",
		`INSERT INTO projects (name, workers) VALUES ('x', '["acme-7"]')`:             "workers",
		`INSERT INTO projects (name, hosts) VALUES ('x', '["eu.acme.example"]')`:      "hosts",
		`INSERT INTO projects (name, hosts) VALUES ('x', '["a.example.test"]')`:       "hosts",
		`INSERT INTO projects (name, hosts) VALUES ('x', '["old.example"]')`:          "hosts",
		`INSERT INTO domains (name) VALUES ('run.acme.example')`:                      "name",
		`INSERT INTO hosts (name, sandbox, port) VALUES ('acme.example', 'mine', 80)`: "name",
		`UPDATE domains SET project = 'acme'`:                                         "project",
		`UPDATE sandboxes SET project = 'bare' WHERE id = 'old-web'`:                  "project",
		`DELETE FROM projects WHERE name = 'bare'`:                                    "name",
	} {
		_, err := ams.trySQL(statement)
		t.Run(statement, func(t *testing.T) { wantConflict(t, err, field) })
	}
	ams.sql(`INSERT INTO projects (name, prefix, workers, hosts) VALUES ('x', 'acmex-', '["gpu10"]', '["notacme.example"]');
		DELETE FROM projects WHERE name = 'acme'; INSERT INTO projects (name, prefix) VALUES ('y', 'acme-')`)
}

func TestNoNameOrTargetPassesBetweenProjects(t *testing.T) {
	_, ams := withProjects(t)
	ams.ok(ams.tryPut(inProject("bare", "web", "shop")))
	wantConflict(t, ams.tryPut(sample("acme-web")), "id")
	wantConflict(t, ams.tryPut(inProject("", "other", "acme-shop")), "app")
	wantConflict(t, ams.tryPut(inProject("", "other", "shop")), "app")
	wantField(t, ams.tryPut(inProject("acme", "other", "")), "id")
	wantField(t, ams.tryPut(inProject("missing", "other", "")), "project")
	neighbour := sample("web")
	neighbour.ID = "other"
	wantConflict(t, ams.tryPut(neighbour), "target")

	ams.sql(`UPDATE projects SET max_sandboxes = 1 WHERE name = 'bare'`)
	wantError(t, ams.tryPut(inProject("bare", "second", "")), ErrQuota)
	ams.edit("web", func(c *SandboxRow) { c.State = "paused" })
}

func TestAReplaceThatKnowsNoProjectKeepsIt(t *testing.T) {
	_, ams := withProjects(t)
	const rows = `REPLACE INTO sandboxes (id, state) VALUES ('web', 'paused'); REPLACE INTO domains (name) VALUES ('bare.test');
		REPLACE INTO hosts (name, sandbox, port) VALUES ('www.test', 'web', 80);`
	ams.ok(ams.tryPut(inProject("bare", "web", "")))
	ams.sql(`INSERT INTO domains (name, project) VALUES ('bare.test', 'bare')`)
	ams.sql(rows)
	ams.sql(rows)
	got := ams.sql(`SELECT project FROM sandboxes UNION ALL SELECT project FROM hosts UNION ALL SELECT project FROM domains`)
	if fmt.Sprint(got) != "[[bare] [bare] [bare] [<nil>]]" {
		t.Errorf("the projects are %v", got)
	}
}

func TestARaceGivesANameToItsPrefixOrToNobody(t *testing.T) {
	m, ams := withProjects(t)
	sjc := m.writer("sjc")
	ams.sql(`INSERT INTO projects (name, prefix) VALUES ('late', 'late-')`)
	ams.ok(ams.tryPut(inProject("late", "late-1", "late-shop")))
	ams.ok(ams.tryPut(inProject("bare", "one", "shop")))
	sjc.ok(sjc.tryPut(inProject("", "late-2", "late-shop")))
	sjc.ok(sjc.tryPut(inProject("", "two", "shop")))
	converge(ams, sjc)
	for _, n := range []*testNode{ams, sjc} {
		owned, contested := must(n.Reader().Replicas("late-shop")), must(n.Reader().Replicas("shop"))
		if len(owned) != 1 || owned[0].ID != "late-1" || len(contested) != 0 || !n.sandbox("late-2").Misnamed || n.sandbox("late-1").Misnamed {
			t.Errorf("the apps have %v and %v", owned, contested)
		}
	}
	// An edge that remembers the app as nobody's must hear of the replica that is left.
	cursor := ams.Cursor()
	ams.unpublish("two")
	if changes := must(ams.Changes(cursor, 10)); len(changes) != 2 || changes[1].Key != "one" {
		t.Errorf("the feed has %+v", changes)
	}
}

func TestACeilingThatCannotBeStoredStillHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, ams := withProjects(t)
		full := m.writer("full")
		full.ok(full.outsider().Script(`BEGIN IMMEDIATE`))
		ams.take()
		ams.sql(`INSERT INTO projects (name, allow_public) VALUES ('default', 0)`)
		_, err := full.Replica().Apply(t.Context(), ams.cfg.Self.Member, ams.take())
		wantError(t, err, ErrLocked)
		edge := OpenReader(full.cfg.Path)
		defer edge.Close()
		rows, _ := full.Replica().Withheld()
		edge.Withhold(rows)
		if must(edge.Project(DefaultProject)).AllowPublic {
			t.Error("public ports are still allowed")
		}
	})
}

func TestAProjectsNamesHideNoHostOfAnother(t *testing.T) {
	_, ams := withProjects(t)
	ams.publish("site")
	ams.sql(`INSERT INTO domains (name) VALUES ('shared.test');
		INSERT INTO hosts (name, sandbox, port) VALUES ('acme-docs.shared.test', 'site', 80), ('80-acme-help.shared.test', 'site', 80), ('80-shop-eu.shared.test', 'site', 80)`)
	put := func(project, id, app string) error {
		c := inProject(project, id, app)
		c.Domain = "shared.test"
		return ams.tryPut(c)
	}
	wantConflict(t, put("acme", "acme-docs", ""), "id")
	wantConflict(t, put("acme", "acme-web", "acme-help"), "app")
	wantConflict(t, put("bare", "shop", ""), "id")
	ams.ok(put("acme", "acme-web", "acme-shop"))

	ams.ok(ams.tryPut(inProject("acme", "acme-docs", ""))) // under another domain
	wantConflict(t, put("acme", "acme-docs", ""), "id")
}
