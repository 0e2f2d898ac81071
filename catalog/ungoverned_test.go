package catalog

import (
	"fmt"
	"testing"
)

func TestACeilingThatNothingWouldEnforceIsRefusedOrNamed(t *testing.T) {
	_, w1 := governing(t)
	wantUngoverned := func(want string) {
		t.Helper()
		for _, worker := range []string{"", "w1"} {
			if got := fmt.Sprint(must(w1.Reader().Ungoverned(worker))); got != want {
				t.Errorf("on %q, %s are ungoverned, want %s", worker, got, want)
			}
		}
	}
	const insert = `INSERT INTO sandboxes (id, project, worker, target) VALUES (?, ?, 'w1', ?)`
	w1.sql(`INSERT INTO projects (name) VALUES ('acme')`)
	w1.sql(insert, "inside", "acme", "10.0.0.1")
	w1.sql(insert, "outside", "acme", "10.0.1.1")
	wantUngoverned("[]")
	w1.sql(`UPDATE projects SET egress = ?`, closedPolicy)
	w1.sql(insert, "free", "default", "10.0.1.2")
	wantUngoverned("[outside]")

	_, err := w1.trySQL(insert, "new", "acme", "10.0.1.3")
	wantField(t, err, "egress")
	_, err = w1.trySQL(`UPDATE sandboxes SET target = '10.0.1.3' WHERE id = 'inside'`)
	wantField(t, err, "egress")
	w1.sql(`UPDATE sandboxes SET access = 'public' WHERE id = 'outside'`)
	w1.sql(`UPDATE sandboxes SET state = 'paused' WHERE id = 'outside'`)
	wantUngoverned("[]")
	_, err = w1.trySQL(`UPDATE sandboxes SET state = 'running'`)
	wantField(t, err, "egress")

	w1.sql(`INSERT INTO sandboxes (id, worker, target, network) VALUES ('peer', 'w1', '10.0.0.2', 'n')`)
	w1.ok(w1.SetNodeInfo(t.Context(), NodeInfo{Level: TopLevel}))
	wantUngoverned("[inside peer]")
	w1.sql(`INSERT INTO projects (name, egress) VALUES ('default', ?)`, closedPolicy)
	wantUngoverned("[free inside peer]")
	if others := must(w1.Reader().Ungoverned("w2")); others != nil {
		t.Errorf("another worker has %s", others)
	}
}

func TestARuleThatWouldSeemToCloseAPrivateNameIsRefused(t *testing.T) {
	_, w1 := governing(t)
	w1.publish("web")
	const deny = `UPDATE sandboxes SET network = ?, egress = json_object('default', 'allow', 'deny', json_array(?))`
	for _, rule := range []string{"db.internal", "DB.internal.:5432", "*.internal"} {
		w1.sql(deny, nil, rule) // with no network it is a name like any other
		_, err := w1.trySQL(deny, "shop", rule)
		wantField(t, err, "egress")
	}
	w1.sql(deny, "shop", "wiki.corp.internal")
}
