package node_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

func TestAdminListenerNamesSandboxesOnlyToThoseWhoSignedIn(t *testing.T) {
	inMesh(t, "control,edge,worker", func(t *testing.T, _ *mesh, home *member) {
		home.publish("tenant")
		wantText(t, home.visit("tenant"), "200 tenant")
		within(t, 10*time.Second, "the edge has read its own row", func() bool { return strings.HasPrefix(home.admin("/readyz"), "200 ") })
		for _, path := range []string{"/", "/metrics", "/healthz", "/readyz"} {
			if page := home.admin(path); !strings.HasPrefix(page, "200 ") || strings.Contains(page, "tenant") {
				t.Errorf("%s, with no sign-in, is %s", path, page)
			}
		}
		wantText(t, home.admin("/dashboard/overview"), "401 ")

		list := func(bearer string) any {
			page := client.New(client.Config{URL: "http://127.0.0.1:7900", Key: bearer, Dial: home.host.DialContext})
			defer page.Close()
			var answer struct{ Sandboxes []struct{ ID string } }
			if err := page.Do(t.Context(), http.MethodGet, "/dashboard/sandboxes", nil, &answer); err != nil {
				return err
			}
			return answer
		}
		wantText(t, list(""), "sandmesh dashboard")

		key, err := home.CreateAPIKey(t.Context(), "viewer", true)
		check(t, err)
		wantText(t, list(key.Key), "ID:tenant")
		check(t, home.DeleteAPIKey(t.Context(), "viewer"))
		wantText(t, list(key.Key), "wrong or revoked")

		signIn, err := node.SignInToDashboard(t.Context(), home.Client)
		check(t, err)
		wantText(t, signIn.URL, "http://127.0.0.1:7900/#token="+signIn.Token)
		home.down()
		home.up()
		wantText(t, list(signIn.Token), "ID:tenant")
		home.down()
		home.skew = 25 * time.Hour
		home.up()
		wantText(t, list(signIn.Token), "sandmesh dashboard")
	})
}
