package api

import (
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func bearer(key string) string { return "Authorization: Bearer " + key }

func (n *node) newKey(name string, readOnly bool) string {
	n.t.Helper()
	key, err := n.CreateAPIKey(n.ctx, name, readOnly)
	check(n.t, err)
	return key.Key
}

func TestOnlyACurrentKeyIsAdmitted(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		key, other := n.newKey("ci", false), n.newKey("other", false)
		n.want(200, "PUT /v1/sandboxes/web", web, bearer(key))
		record, err := n.reader.Record(catalog.APIKeyRecord, "ci")
		check(t, err)
		secret := key[strings.LastIndex(key, "_")+1:]
		equal(t, strings.Contains(string(record.Value)+n.want(200, "GET /v1/apikeys", "").at("apikeys"), secret), false)

		for _, header := range []string{
			"Authorization: ", "Authorization: Basic " + key, bearer(""), bearer("smk_ci_"), bearer(key + "x"),
			bearer(sha256Hex(key)), bearer(strings.Replace(other, "other", "ci", 1)),
		} {
			n.want(401, "GET /v1/sandboxes/web", "", header)
		}

		check(t, n.DeleteAPIKey(n.ctx, "ci"))
		n.want(401, "GET /v1/sandboxes/web", "", bearer(key))
		n.newKey("ci", false)
		n.want(401, "GET /v1/sandboxes/web", "", bearer(key))
		n.want(200, "GET /v1/sandboxes/web", "", bearer(other))
	})
}

func TestReadOnlyKeyChangesNothing(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/web", web)
		key := bearer(n.newKey("billing", true))
		cursor := n.Store.Cursor()
		for _, rt := range n.routes() {
			if rt.method != "GET" {
				path := strings.NewReplacer("{id}", "web", "{name}", "mesh.test", "{token_sha256}", "00").Replace(rt.path)
				got := n.want(403, rt.method+" "+path, statements("SELECT 1", "DELETE FROM sandboxes"), key)
				equal(t, strings.Contains(got.text("error.message"), "billing"), true)
			}
		}
		equal(t, n.Store.Cursor(), cursor)
		n.want(200, "GET /v1/sandboxes/web", "", key)
		n.want(200, "POST /v1/sql", statements("SELECT * FROM activity"), key)
	})
}

func TestRevokingAKeyEndsItsStream(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		remote := client.New(client.Config{URL: "http://remote/", Key: n.newKey("ci", true) + "\n", Dial: n.conns.dial})
		events, err := remote.Events(n.ctx, "")
		check(t, err)
		defer events.Close()
		check(t, n.DeleteAPIKey(n.ctx, "ci"))
		n.want(200, "PUT /v1/sandboxes/web", web)
		_, err = events.Next()
		wantCode(t, err, client.CodeUnauthorized)
	})
}

func TestKeysAreManagedOnAControlNodesSocket(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		key := bearer(n.want(200, "POST /v1/apikeys", `{"name": "ci"}`).text("key"))
		n.want(409, "POST /v1/apikeys", `{"name": "ci"}`)
		n.want(400, "POST /v1/apikeys", `{"name": "c_i"}`)
		n.want(400, "POST /v1/apikeys", `{"name": "ro", "readonly": true}`)
		n.want(404, "DELETE /v1/apikeys/other", "")
		for _, request := range []string{"GET /v1/apikeys", "POST /v1/apikeys", "DELETE /v1/apikeys/ci"} {
			equal(t, n.want(403, request, `{"name": "more"}`, key).text("error.code"), client.CodeForbidden)
		}
	})
	synctest.Test(t, func(t *testing.T) {
		worker := start(t, identity.Grant{Name: "w1", Roles: identity.Worker}, true)
		worker.want(403, "POST /v1/apikeys", `{"name": "ci"}`)
		worker.want(200, "GET /v1/apikeys", "")
	})
}

func TestKeyOfANewerFormatAdmitsNobody(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		value := `{"format": 3, "sha256": "` + sha256Hex("smk_next_secret") + `"}`
		check(t, n.Store.PutRecord(n.ctx, catalog.Record{Kind: catalog.APIKeyRecord, Key: "next", Value: []byte(value)}))
		equal(t, strings.Contains(n.want(500, "GET /v1/sandboxes", "", bearer("smk_next_secret")).text("error.message"), "upgrade"), true)
		check(t, n.DeleteAPIKey(n.ctx, "next"))
	})
}

func TestOnlyOneOfRivalKeysGetsAName(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		made := make(chan string, 8)
		var rivals sync.WaitGroup
		for range cap(made) {
			rivals.Go(func() {
				key, err := n.CreateAPIKey(n.ctx, "ci", false)
				if err != nil {
					wantCode(t, err, client.CodeConflict)
					return
				}
				made <- key.Key
			})
		}
		rivals.Wait()
		if len(made) != 1 {
			t.Fatalf("%d keys were made, want 1", len(made))
		}
		n.want(200, "GET /v1/sandboxes", "", bearer(<-made))
	})
}
