package node_test

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

func TestARequestIDLeadsToItsEntryFromAnyOfThreeEdges(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		ctx := t.Context()
		e2, e3 := home.admit("e2", "edge").up(), home.admit("e3", "edge").up()
		worker := home.admit("w1", "worker").up()
		worker.publish("open")
		check(t, home.Do(ctx, http.MethodPut, "/v1/projects/acme", map[string]string{}, nil))
		_, err := home.Put(ctx, client.Sandbox{
			ID: "broken", Project: "acme", Worker: "w1", Target: "127.0.0.2", Access: client.Public, Ports: []client.Port{{Port: 80}},
		}, client.IfNew())
		check(t, err)
		var page string
		within(t, 20*time.Second, "the app is found to be down", func() bool {
			page = e3.visit("broken")
			return regexp.MustCompile("^502.*port_closed").MatchString(page)
		})
		id := regexp.MustCompile(`"request_id":"(\w+)"`).FindStringSubmatch(page)[1]
		for _, edge := range []*member{home, e2, e3} {
			within(t, 20*time.Second, "each edge serves", func() bool { return edge.visit("open") == "200 open" })
		}
		time.Sleep(time.Second) // virtual; a request is logged once it has ended
		read := func(from *client.Client, q client.LogQuery) client.Logs {
			t.Helper()
			logs, err := from.Logs(ctx, q)
			check(t, err)
			return logs
		}
		nodesIn := func(logs client.Logs) string {
			var nodes []string
			for _, e := range logs.Entries {
				nodes = append(nodes, e.Node)
			}
			return fmt.Sprint(slices.Compact(nodes), logs.Unreachable)
		}

		for _, asked := range []*member{home, e2, e3} {
			logs := read(asked.Client, client.LogQuery{RequestID: id})
			wantText(t, nodesIn(logs), "[e3] []")
			e := logs.Entries[0]
			wantText(t, []string{e.Sandbox, e.Project, e.Worker, e.Error, e.Hop}, "[broken acme w1 port_closed app]")
			if e.FirstByteMillis < 20 || e.DurationMillis < e.FirstByteMillis { // the worker is 20 ms of virtual time away
				t.Errorf("the timings are %+v", e)
			}
		}
		open := read(home.Client, client.LogQuery{Sandbox: "open", Limit: 3})
		wantText(t, nodesIn(open), "[e3 e2 home] []")

		// A cursor gives what is new, and nothing twice.
		wantText(t, e2.visit("open"), "200 open")
		time.Sleep(time.Second)
		news := read(e3.Client, client.LogQuery{Sandbox: "open", After: open.Cursor})
		wantText(t, fmt.Sprint(len(news.Entries), nodesIn(news)), "1[e2] []")
		wantText(t, nodesIn(read(home.Client, client.LogQuery{Sandbox: "open", After: news.Cursor})), "[] []")

		// A project's key sees its own, and no more.
		key, err := home.CreateScopedAPIKey(ctx, client.APIKey{Name: "acme", Project: "acme"})
		check(t, err)
		acme := home.remote(home, client.ServerName, key.Key)
		wantText(t, nodesIn(read(acme, client.LogQuery{})), "[e3] []")
		wantText(t, nodesIn(read(acme, client.LogQuery{Sandbox: "open"})), "[] []")
		wantText(t, nodesIn(read(acme, client.LogQuery{RequestID: open.Entries[0].RequestID})), "[] []")
		_, err = acme.Logs(ctx, client.LogQuery{Project: "default"})
		wantText(t, err, "for acme alone")

		// A confined worker is told nothing.
		refused := read(worker.Client, client.LogQuery{})
		wantText(t, nodesIn(refused), "[] [e2 e3 home]")
		wantText(t, refused.Reasons["e2"], "only to nodes that may write")

		// The dashboard of any node counts the failures of every edge.
		signIn, err := node.SignInToDashboard(ctx, home.Client)
		check(t, err)
		dashboard := client.New(client.Config{URL: "http://127.0.0.1:7900", Key: signIn.Token, Dial: home.host.DialContext})
		defer dashboard.Close()
		var failures struct {
			Tallies []struct {
				Sandbox, Error string
				Edges          []string
			}
		}
		check(t, dashboard.Do(ctx, http.MethodGet, "/dashboard/failures", nil, &failures))
		wantText(t, failures, "{Sandbox:broken Error:port_closed Edges:[e3]}")

		// It shows every project, so it is closed to a project's key.
		acmesPage := client.New(client.Config{URL: "http://127.0.0.1:7900", Key: key.Key, Dial: home.host.DialContext})
		defer acmesPage.Close()
		for _, route := range []string{"overview", "sandboxes", "sandbox?id=open", "logs", "failures"} {
			if refusal, ok := errors.AsType[*client.Error](acmesPage.Do(ctx, http.MethodGet, "/dashboard/"+route, nil, nil)); !ok || refusal.Code != client.CodeForbidden {
				t.Errorf("%s: got %v", route, refusal)
			}
		}

		// Those that do not answer are named, and the rest is still there.
		e2.down()
		wantText(t, nodesIn(read(home.Client, client.LogQuery{Sandbox: "open", Limit: 2})), "[e3 home] [e2]")
		e2.start("node")
		within(t, time.Minute, "the node answers for its edge", func() bool {
			return read(home.Client, client.LogQuery{}).Reasons["e2"] == "its edge service does not answer"
		})

		for query, want := range map[string]string{"kind=other": "kind", "errors=maybe": "errors", "limit=1001": "limit", "after=x": "after"} {
			wantText(t, home.Do(ctx, http.MethodGet, "/v1/logs?"+query, nil, nil), want+": ")
		}
	}, "api.listen=:7901")
}
