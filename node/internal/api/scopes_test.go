package api

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// withProjects raises the level and adds acme and zed, which each have a sandbox on the shared worker w1.
func (n *node) withProjects() {
	check(n.t, n.Store.RaiseLevel(n.ctx))
	n.want(200, "PUT /v1/projects/acme", `{"prefix": "acme-", "workers": ["acme-*"], "hosts": ["acme.example"]}`)
	n.want(200, "PUT /v1/projects/zed", `{"prefix": "zed-"}`)
	n.want(200, "PUT /v1/sandboxes/acme-web", `{"project": "acme", "worker": "w1", "target": "10.8.0.2", "ports": [3000], "token": "t", "labels": {"sandmesh.by": "x"}}`)
	n.want(200, "PUT /v1/sandboxes/zed-web", `{"project": "zed", "worker": "w1", "target": "10.8.0.3", "ports": [3000]}`)
}

// bearer makes a key, and returns its header.
func (n *node) bearer(key client.APIKey) string {
	n.t.Helper()
	key, err := n.CreateScopedAPIKey(n.ctx, key)
	check(n.t, err)
	return "Authorization: Bearer " + key.Key
}

func TestEveryRouteInOpenAPIIsOpenedByItsScopesAlone(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.withProjects()
		// The guard is in front of the routes of package daemon too, so it is tried with nothing behind it.
		guard := n.RequireKey(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) }))
		for _, scope := range []client.Scopes{client.ScopeRead, client.ScopeShare, client.ScopePlace} {
			_, credential, _ := strings.Cut(n.bearer(client.APIKey{Name: scope.String(), Project: "acme", Scopes: scope}), ": ")
			for path := range spec().get("paths") {
				for method := range spec().get("paths", path) {
					if method == "parameters" {
						continue
					}
					listed, ok := spec().get("paths", path, method)["x-scopes"].([]any)
					if !ok {
						t.Fatalf("%s %s has no x-scopes", method, path)
					}
					want := http.StatusForbidden
					for _, name := range listed {
						if name == scope.String() {
							want = http.StatusTeapot
						}
					}
					r, w := httptest.NewRequest(strings.ToUpper(method), regexp.MustCompile(`\{\w+\}`).ReplaceAllString(path, "x"), nil), httptest.NewRecorder()
					r.Header.Set("Authorization", credential)
					guard.ServeHTTP(w, r)
					if w.Code != want {
						t.Errorf("%s %s with the scope %s = %d, want %d", method, path, scope, w.Code, want)
					}
				}
			}
		}
	})
}

func TestAProjectsKeyReadsAndSharesWhatIsItsOwn(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.withProjects()
		key := n.bearer(client.APIKey{Name: "acme", Project: "acme"})
		theirs := n.want(200, "POST /v1/links", `{"sandbox": "zed-web", "port": 3000}`).text("token_sha256")
		for request, body := range map[string]string{
			"GET /v1/sandboxes/zed-web": "", "PATCH /v1/sandboxes/zed-web": `{"access": "public"}`, "POST /v1/sandboxes/zed-web/touch": "",
			"POST /v1/links":          `{"sandbox": "zed-web", "port": 3000}`,
			"GET /v1/links/" + theirs: "", "PATCH /v1/links/" + theirs: "{}", "DELETE /v1/links/" + theirs: "",
		} {
			n.want(404, request, body, key)
		}
		n.want(403, "GET /v1/sandboxes?project=zed", "", key)
		equal(t, n.want(200, "GET /v1/links", "", key).at("links"), "[]")
		if page := n.want(200, "GET /v1/sandboxes", "", key).at("sandboxes"); !strings.Contains(page, "acme-web") || strings.Contains(page, "zed") || strings.Contains(page, "token") {
			t.Errorf("the key reads %s", page)
		}

		equal(t, n.want(200, "PATCH /v1/sandboxes/acme-web", `{"labels": {"a": 1}, "token": "new"}`, key).at("labels"), `{"a":1,"sandmesh.by":"x"}`)
		n.want(403, "PATCH /v1/sandboxes/acme-web", `{"labels": {"sandmesh.by": "me"}}`, key)
		n.want(403, "PATCH /v1/sandboxes/acme-web", `{"access": "public", "ports": [22]}`, key)
		n.want(200, "POST /v1/links", `{"sandbox": "acme-web", "port": 3000}`, key)

		n.want(200, "DELETE /v1/sandboxes/acme-web", "")
		wantText := `the API key acme is in this project`
		if got := n.want(409, "DELETE /v1/projects/acme", "").text("error.message"); !strings.Contains(got, wantText) {
			t.Errorf("got %q, want %q", got, wantText)
		}
	})
}

func TestAProjectsKeyPlacesOnlyOnItsWorkersAndUnderItsHosts(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.withProjects()
		key := n.bearer(client.APIKey{Name: "acme", Project: "acme", Scopes: client.ScopePlace})
		const own = `{"worker": "acme-1", "target": "10.8.0.2", "ports": [3000]}`
		equal(t, n.want(200, "PUT /v1/sandboxes/acme-new", own, key).text("project"), "acme")
		n.want(403, "PUT /v1/sandboxes/acme-new", web, key)
		n.want(403, "PUT /v1/sandboxes/acme-web", own, key)
		n.want(403, "DELETE /v1/sandboxes/acme-web", "", key)
		n.want(200, "PATCH /v1/sandboxes/acme-web", `{"state": "paused", "worker": null}`)
		n.want(403, "PATCH /v1/sandboxes/acme-web", `{"target": "10.8.0.3"}`, key)
		n.want(403, "DELETE /v1/sandboxes/acme-web", "", key)
		n.want(409, "PUT /v1/sandboxes/zed-web", own, key)
		n.want(400, "PUT /v1/sandboxes/web", own, key)
		n.want(200, "PUT /v1/hosts/www.acme.example", `{"sandbox": "acme-web", "port": 3000}`, key)
		n.want(409, "PATCH /v1/hosts/www.acme.example", `{"sandbox": "zed-web"}`, key)
		n.want(403, "PUT /v1/hosts/www.example", `{"sandbox": "acme-web", "port": 3000}`, key)
		n.want(200, "PATCH /v1/projects/acme", `{"max_sandboxes": 2}`)
		equal(t, n.want(403, "PUT /v1/sandboxes/acme-third", `{"state": "paused"}`, key).text("error.code"), client.CodeQuotaExceeded)
	})
}

func TestAProjectsStreamHasItsOwnEventsUntilItsKeyExpires(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.withProjects()
		key := n.bearer(client.APIKey{Name: "acme", Project: "acme", Expires: time.Now().Add(time.Hour).UnixMilli()})
		stream := n.open("GET /v1/events", "", key)
		defer stream.Body.Close()
		read := make(chan []byte)
		go func() {
			lines, _ := io.ReadAll(stream.Body) // a short stream fails the comparison
			read <- lines
		}()
		for _, id := range []string{"zed-web", "acme-web"} {
			n.want(200, "PATCH /v1/sandboxes/"+id, `{"wake": true}`)
			time.Sleep(time.Second)
			n.want(200, "DELETE /v1/sandboxes/"+id, "")
		}
		time.Sleep(time.Hour)
		n.want(401, "GET /v1/sandboxes", "", key)
		n.want(200, "PUT /v1/sandboxes/acme-late", `{"project": "acme", "state": "paused"}`)
		if got := string(<-read); !regexp.MustCompile(`"put".*\n.*"delete"`).MatchString(got) || regexp.MustCompile(`zed-|acme-late|token`).MatchString(got) {
			t.Errorf("the stream has %s", got)
		}
	})
}

func TestAQuietStreamsHeartbeatsMoveItsCursor(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(400, "GET /v1/events?type=delet", "")
		stream := n.open("GET /v1/events?type=delete&heartbeat=15s", "")
		defer stream.Body.Close()
		lines, began := json.NewDecoder(stream.Body), time.Now()
		var beat client.Event
		check(t, lines.Decode(&beat))
		n.want(200, "PUT /v1/sandboxes/web", web)
		check(t, lines.Decode(&beat))
		equal(t, beat, client.Event{Type: client.EventHeartbeat, Cursor: n.feed.Cursor()})
		equal(t, time.Since(began), 15*time.Second)
	})
}
