package node_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestAProjectSeesNothingOfAnEarlierOneWithItsName(t *testing.T) {
	inMesh(t, "control,edge,worker", func(t *testing.T, _ *mesh, home *member) {
		ctx := t.Context()
		cursor, err := home.Each(ctx, client.Filter{}, func(client.Sandbox) error { return nil })
		check(t, err)
		ports := []client.Port{{Port: 80, TargetPort: home.serve("hello", "127.0.0.1:0")}}
		for _, id := range []string{"earlier", "later"} {
			if id == "later" { // so soon that the usage event of the earlier sandbox is still to come
				_, err = home.DeleteProject(ctx, "acme")
				check(t, err)
			}
			_, err = home.PutProject(ctx, client.Project{Name: "acme"})
			check(t, err)
			_, err = home.Put(ctx, client.Sandbox{ID: id, Project: "acme", Worker: "home", Target: "127.0.0.1", Access: client.Public, Ports: ports}, waiting)
			check(t, err)
			wantText(t, home.visit(id), "200 hello")
			_, err = home.Delete(ctx, id)
			check(t, err)
			time.Sleep(10 * time.Millisecond)
		}
		time.Sleep(5 * time.Minute) // for the byte counts to settle

		history := func(api *client.Client) string {
			var seen []string
			logs, err := api.Logs(ctx, client.LogQuery{Project: "acme"})
			check(t, err)
			for _, e := range logs.Entries {
				seen = append(seen, e.Sandbox+":log")
			}
			usage, err := api.Usage(ctx, "acme", time.Time{})
			check(t, err)
			for _, u := range usage {
				seen = append(seen, fmt.Sprint(u.Sandbox, ":bytes=", u.BytesOut > 0))
			}
			briefly, stop := context.WithTimeout(ctx, time.Second)
			defer stop()
			events, err := api.FilteredEvents(briefly, cursor, client.EventFilter{Project: "acme"})
			check(t, err)
			defer events.Close()
			for e, err := events.Next(); err == nil; e, err = events.Next() {
				seen = append(seen, e.Sandbox+":"+e.Type)
			}
			slices.Sort(seen)
			return fmt.Sprint(slices.Compact(seen))
		}
		key, err := home.CreateScopedAPIKey(ctx, client.APIKey{Name: "acme", Project: "acme"})
		check(t, err)
		const later = "later:bytes=true later:delete later:log later:usage]"
		wantText(t, history(home.remote(home, client.ServerName, key.Key)), "["+later)
		wantText(t, history(home.Client), "[earlier:bytes=true earlier:delete earlier:log earlier:usage "+later)
	}, listening)
}
