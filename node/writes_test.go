package node_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestAPutThroughANodeThatLacksTheRowKeepsItsTokenAndLinks(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		ctx := t.Context()
		worker, behind := home.admit("worker", "worker").up(), home.admit("behind", "control").up()
		for i, opts := range [][]client.Option{nil, {client.IfNew()}} {
			row := client.Sandbox{ID: fmt.Sprint("web", i), Worker: "worker", Target: fmt.Sprint("127.0.0.", i+1), Ports: []client.Port{{Port: 80}}, Token: "secret"}
			behind.cutOff(home, worker)
			_, err := home.Put(ctx, row)
			check(t, err)
			_, err = home.CreateLink(ctx, row.ID, 80, time.Hour)
			check(t, err)
			time.Sleep(time.Second) // the pushes are lost
			m.net.Heal()

			row.Token, row.Wake = "", true
			written, err := behind.Put(ctx, row, opts...)
			if opts != nil {
				wantCode(t, err, client.CodePreconditionFailed, "exists")
				continue
			}
			check(t, err)
			wantText(t, written.TokenSHA256, hashOf("secret"))
		}
		time.Sleep(10 * time.Second)
		wantText(t, home.query(`SELECT wake, token_sha256 IS NOT NULL, (SELECT count(*) FROM links WHERE sandbox = id) FROM sandboxes`), "[[1 1 1] [0 1 1]]")
	})
}

func TestANodeThatIsCutOffCreatesOnlyWhenToldTo(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		ctx, edge := t.Context(), home.admit("edge", "edge").up()
		edge.cutOff(home)
		row := client.Sandbox{ID: "web", State: client.Paused}
		for range 2 { // while it still takes the other for live, and afterwards
			_, err := edge.Put(ctx, row)
			wantCode(t, err, client.CodeCutOff, "cannot ask home")
			time.Sleep(time.Minute)
		}
		_, err := edge.Put(ctx, row, client.IfAbsent())
		check(t, err)
		edge.query(`INSERT INTO sandboxes (id, state) VALUES ('db', 'paused')`)

		row.Wake = true
		_, err = edge.Put(ctx, row) // it holds the row, so it asks nobody
		check(t, err)
	})
}

func TestAWaitNamesWhyAStoredRowCannotBeServed(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		ctx, worker := t.Context(), home.admit("worker", "worker").up()
		for i, tc := range []struct {
			through              *member
			worker, target, code string
		}{
			{home, "wroker", "127.0.0.1", client.CodeUnknownWorker},
			{home, "home", "127.0.0.1", client.CodeUnknownWorker},
			{home, "worker", "10.1.2.3", client.CodeTargetNotAllowed},
			{worker, "worker", "10.1.2.4", client.CodeTargetNotAllowed},
		} {
			row := client.Sandbox{ID: fmt.Sprint("web", i), Worker: tc.worker, Target: tc.target, Ports: []client.Port{{Port: 80}}}
			for range 2 { // repeating the write does not make it good
				_, err := tc.through.Put(ctx, row, waiting)
				wantCode(t, err, tc.code, "is stored, but cannot be served")
				if refusal, _ := errors.AsType[*client.Error](err); refusal == nil || refusal.Row == nil || refusal.Row.Version != home.row(row.ID).Version {
					t.Fatalf("the error does not carry the stored row: %+v", refusal)
				}
			}
			_, err := tc.through.Put(ctx, row)
			check(t, err)
			_, err = tc.through.Patch(ctx, row.ID, client.Patch{State: new(client.Paused)}, waiting)
			check(t, err)
		}
		_, err := home.trySQL(`INSERT INTO sandboxes (id, worker, target, ports) VALUES ('db', 'worker', '10.1.2.5', '[80]')`)
		wantCode(t, err, client.CodeTargetNotAllowed, "forwarder.networks")

		for _, id := range []string{"old", "new"} {
			_, err = home.Put(ctx, client.Sandbox{ID: id, Worker: "worker", Target: "127.0.0.9", Ports: []client.Port{{Port: 80}}}, waiting)
			check(t, err)
		}
		_, err = home.Patch(ctx, "old", client.Patch{Wake: new(true)}, waiting)
		wantCode(t, err, client.CodeTargetTaken, "new")

		// A worker that is down is no cause: it gets the row when it returns.
		worker.down()
		time.Sleep(time.Minute)
		written, err := home.Put(ctx, client.Sandbox{ID: "later", Worker: "worker", Target: "127.0.0.10"}, waiting)
		check(t, err)
		wantText(t, written.Spread, "{Pending:[] Unreachable:[worker]}")
	})
}
