package node_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

func TestAConfinedWorkerClosesAgainWhatEveryWriterHasLost(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		doomed := m.newMember("doomed")
		doomed.skew = time.Hour // so its writes win over those that make them again
		check(t, doomed.join(home.invite(node.InviteOptions{Roles: "worker", Writer: true})))
		doomed.up()
		for _, id := range []string{"deleted", "renewed", "private", "opened", "displaced", "moved", "labelled", "login", "narrowed"} {
			worker.publish(id)
		}
		home.query(`UPDATE sandboxes SET access = 'private' WHERE id = 'opened'`)
		time.Sleep(5 * time.Second)

		home.cutOff(doomed, worker)
		_, err := doomed.SQL(t.Context(), []client.Statement{{Args: []any{hashOf("secret")}, SQL: `
			DELETE FROM sandboxes WHERE id IN ('deleted', 'renewed');
			INSERT INTO sandboxes (id, worker, state) VALUES ('renewed', 'worker', 'paused');
			INSERT INTO sandboxes (id, worker, target, ports) SELECT 'tenant', worker, target, ports FROM sandboxes WHERE id = 'displaced';
			UPDATE sandboxes SET access = 'private', app = 'shop' WHERE id = 'private';
			UPDATE sandboxes SET access = 'public' WHERE id = 'opened';
			UPDATE sandboxes SET worker = 'doomed' WHERE id = 'moved';
			UPDATE sandboxes SET labels = '{"a": "b"}' WHERE id = 'labelled';
			UPDATE sandboxes SET ports = '[9]' WHERE id = 'narrowed';
			UPDATE sandboxes SET token_sha256 = ?, ports = json_set(ports, '$[0].protocol', 'ssh') WHERE id = 'login'`}})
		check(t, err)
		within(t, time.Minute, "the worker has the writes", func() bool { return worker.holds("tenant") })
		doomed.down()
		for _, suffix := range []string{"", "-wal", "-shm"} {
			check(t, os.RemoveAll(doomed.path("catalog.db"+suffix)))
		}
		// The worker may not give its sandbox a token that a link has.
		_, err = home.SQL(t.Context(), []client.Statement{{
			SQL: `INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'labelled', 80, 99999999999999)`, Args: []any{hashOf("secret")},
		}})
		check(t, err)
		m.net.Heal()
		doomed.up()

		const all = `SELECT id, worker, access, app, labels, json_array_length(ports) FROM sandboxes ORDER BY id`
		const want = "[[displaced worker public <nil> {} 1] [labelled worker public <nil> {} 1] [moved worker public <nil> {} 1] " +
			"[narrowed worker public <nil> {} 0] [opened worker private <nil> {} 1] [private worker private <nil> {} 1]]"
		time.Sleep(time.Minute)
		for _, n := range []*member{home, doomed, worker} {
			wantText(t, n.query(all), want)
			for _, id := range []string{"displaced", "moved", "private", "narrowed"} {
				wantText(t, n.row(id).Version, home.row(id).Version)
			}
		}
		wantText(t, home.visit("labelled"), "200 labelled")
		wantText(t, home.visit("private"), "401")
		wantText(t, home.visit("displaced"), "target_taken")
		wantText(t, home.visit("moved"), "target_taken")
		if warnings := worker.status(0).Warnings; len(warnings) != 1 || !strings.Contains(warnings[0], "sandbox labelled") {
			t.Errorf("want one copy that names the lost rows: %q", warnings)
		}

		_, err = worker.Patch(t.Context(), "moved", client.Patch{Target: new("127.0.0.1")}, waiting)
		check(t, err)
		wantText(t, home.visit("moved"), "200 moved")
	})
}
