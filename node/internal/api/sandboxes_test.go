package api

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func TestPutFillsInDefaultsAndURLs(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		put := n.want(200, "PUT /v1/sandboxes/web", web)
		get := n.want(200, "GET /v1/sandboxes/web", "")
		for field, want := range map[string]string{
			"id": `"web"`, "state": `"running"`, "generation": "1", "ports": "[3000]", "all_ports": "false",
			"access": `"private"`, "token_sha256": "null", "ssh_keys": "[]", "domain": `"mesh.test"`, "labels": "{}",
			"urls": `{"3000":"https://3000-web.mesh.test"}`, "version": put.at("version"),
		} {
			if put.at(field) != want || get.at(field) != want {
				t.Errorf("%s is %s in the PUT's answer and %s in a GET, want %s", field, put.at(field), get.at(field), want)
			}
		}
		equal(t, get.at("activity.bytes_in"), "0")

		n.want(200, "DELETE /v1/sandboxes/web", "")
		for _, request := range []string{"GET /v1/sandboxes/web", "DELETE /v1/sandboxes/web", "PATCH /v1/sandboxes/web", "POST /v1/sandboxes/web/touch"} {
			equal(t, strings.Contains(n.want(404, request, "{}").at("error.message"), "web"), true)
		}
	})
}

func TestEveryFieldSurvivesTheClient(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		want := client.Sandbox{
			ID: "web", Project: "default", Worker: "w1", Target: "fd00::2", State: client.Paused, Generation: 7,
			Ports: []client.Port{
				{Port: 80},
				{Port: 22, TargetPort: 2222, Protocol: "ssh", User: "dev", Access: client.Private, Wake: new(false), KeepsAwake: new(false)},
				{Port: client.OtherPorts, Host: "localhost:{port}"},
			},
			AllPorts: true, Access: client.Public, TokenSHA256: sha256Hex("secret"), Domain: "mesh.test", App: "shop",
			SSHKeys:     []string{"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f dev"},
			IdleTimeout: 300, Wake: true, MaxConnections: 9,
			Labels: client.Labels{"owner": "<é>", "big": json.Number("9007199254740993"), "nested": map[string]any{"a": true}},
		}
		_, err := n.Put(n.ctx, want)
		check(t, err)
		got, err := n.Get(n.ctx, "web")
		check(t, err)
		want.URLs, want.Version, want.Life, want.AllowFrom = got.URLs, got.Version, got.Life, []string{}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("got  %+v\nwant %+v", got, want)
		}

		// What was read can be sent back, raw or through the client, and that is no write.
		cursor := n.Store.Cursor()
		_, err = n.Put(n.ctx, got)
		check(t, err)
		raw := n.open("GET /v1/sandboxes/web", "")
		var body json.RawMessage
		check(t, json.NewDecoder(raw.Body).Decode(&body))
		equal(t, n.want(200, "PUT /v1/sandboxes/web", string(body), "If-Match: "+raw.Header.Get("ETag")).text("version"), got.Version)
		equal(t, n.Store.Cursor(), cursor)
	})
}

func TestTokenIsKeptUnlessNamed(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		for _, step := range []struct{ request, body, want string }{
			{"PUT", `{"state": "paused", "token": "one"}`, sha256Hex("one")},
			{"PUT", `{"state": "paused"}`, sha256Hex("one")},
			{"PATCH", `{"access": "public"}`, sha256Hex("one")},
			{"PATCH", `{"token": "two"}`, sha256Hex("two")},
			{"PUT", `{"state": "paused", "token": null}`, "null"},
			{"PATCH", `{"token_sha256": "` + sha256Hex("three") + `"}`, sha256Hex("three")},
			{"PATCH", `{"token_sha256": null}`, "null"},
		} {
			got := n.want(200, step.request+" /v1/sandboxes/web", step.body)
			if got.text("token_sha256") != step.want || got["token"] != nil {
				t.Errorf("after %s %s: %v, want the hash %s and no token", step.request, step.body, got, step.want)
			}
		}
	})
}

func TestPatchChangesOnlyWhatItNames(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/web", `{"worker": "w1", "target": "10.8.0.2", "ports": [3000], "app": "shop", "labels": {"a": 1}}`)
		moved := n.want(200, "PATCH /v1/sandboxes/web", `{"worker": "w2", "app": null}`)
		equal(t, moved.at("generation")+moved.at("target")+moved.at("ports")+moved.at("app")+moved.at("labels"), `2"10.8.0.2"[3000]null{"a":1}`)

		equal(t, n.want(409, "PATCH /v1/sandboxes/web", `{"generation": 1}`).text("error.code"), client.CodeConflict)
		equal(t, n.want(200, "PATCH /v1/sandboxes/web", `{"generation": 9}`).at("generation"), "9")
		equal(t, n.want(200, "PUT /v1/sandboxes/web", web).at("generation"), "10")

		// A PATCH is a write even when this node already agrees: another may not.
		before, err := n.reader.Sandbox("web")
		check(t, err)
		n.want(200, "PATCH /v1/sandboxes/web", `{"access": "private"}`)
		after, err := n.reader.Sandbox("web")
		check(t, err)
		equal(t, after.Access.Stamp.After(before.Access.Stamp), true)
		equal(t, after.Placement.Version, before.Placement.Version)
		equal(t, after.Settings.Stamp, before.Settings.Stamp)
	})
}

func TestBadRowsAreRefusedByField(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/web", web)
		cursor := n.Store.Cursor()
		for _, tc := range []struct{ body, field string }{
			{`{"id": "other"}`, "id"},
			{`{"worker": null}`, "worker"},
			{`{"worker": 7}`, "worker"},
			{`{"target": "10.8.0"}`, "target"},
			{`{"target": "example.com"}`, "target"},
			{`{"state": "asleep"}`, "state"},
			{`{"generation": 0}`, "generation"},
			{`{"generation": -1}`, "generation"},
			{`{"generation": 1e30}`, "generation"},
			{`{"ports": "[3000]"}`, "ports"},
			{`{"ports": [0]}`, "ports"},
			{`{"ports": [65536]}`, "ports"},
			{`{"ports": [80, 80]}`, "ports"},
			{`{"ports": [{"port": 80, "protocol": "gopher"}]}`, "ports"},
			{`{"all_ports": 1}`, "all_ports"},
			{`{"access": "open"}`, "access"},
			{`{"token": "pasted\n"}`, "token"},
			{`{"token": "a", "token_sha256": "` + sha256Hex("b") + `"}`, "token"},
			{`{"token_sha256": "abc"}`, "token_sha256"},
			{`{"ssh_keys": "ssh-ed25519"}`, "ssh_keys"},
			{`{"domain": "elsewhere.test"}`, "domain"},
			{`{"app": "No Spaces"}`, "app"},
			{`{"idle_timeout": "5m"}`, "idle_timeout"},
			{`{"idle_timeout": -1}`, "idle_timeout"},
			{`{"max_connections": 1.5}`, "max_connections"},
			{`{"labels": []}`, "labels"},
			{`{"acess": "public"}`, "acess"},
			{``, "body"},
			{`[]`, "body"},
			{`{"wake": true`, "body"},
			{`{} {}`, "body"},
			{"{\"app\": \"\xff\"}", "body"},
		} {
			got := n.want(400, "PATCH /v1/sandboxes/web", tc.body)
			if !strings.HasPrefix(got.text("error.field"), tc.field) || !strings.Contains(got.text("error.message"), tc.field) {
				t.Errorf("%s: %v, want it blamed on %s", tc.body, got, tc.field)
			}
		}
		for _, id := range []string{"Web", "-web", "a_b", "a%2Fb", "a%00", strings.Repeat("a", 58)} {
			equal(t, n.want(400, "PUT /v1/sandboxes/"+id, web).text("error.field"), "id")
		}
		n.want(413, "PATCH /v1/sandboxes/web", `{"labels": {"a": "`+strings.Repeat("x", maxBody)+`"}}`)
		equal(t, n.want(400, "DELETE /v1/sandboxes/web?wait=5", "").text("error.field"), "wait")
		equal(t, n.want(400, "DELETE /v1/sandboxes/web?wiat=5s", "").text("error.message"), "wiat: no such query parameter; did you mean wait?")
		n.want(405, "POST /v1/sandboxes/web", web)
		n.want(404, "GET /v2/sandboxes", "")
		equal(t, n.Store.Cursor(), cursor)
		equal(t, n.counted("sandmesh_api_refusals_total", client.CodeTooLarge), 1)
	})
}

func TestDialectRefusesAnIDThatItCannotSpell(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/domains/e2b.test", `{"dialect": "e2b"}`)
		got := n.want(400, "PUT /v1/sandboxes/my-box", `{"state": "paused", "domain": "e2b.test"}`)
		equal(t, got.text("error.field"), "id")
		equal(t, strings.Contains(got.text("error.message"), "hyphen"), true)

		n.want(200, "PUT /v1/domains/fly.test", `{"dialect": "fly"}`)
		got = n.want(200, "PUT /v1/sandboxes/my-box", `{"state": "paused", "domain": "fly.test", "ports": [8080, 81]}`)
		equal(t, got.at("urls"), `{"8080":"https://my-box.fly.test","81":"https://81-my-box.fly.test"}`)
	})
}

func TestIfMatchLosesNoUpdate(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(412, "PUT /v1/sandboxes/web", web, "If-Match: *")
		first := n.want(200, "PUT /v1/sandboxes/web", web, "If-None-Match: *")
		n.want(412, "PUT /v1/sandboxes/web", web, "If-None-Match: *")

		const writers, each = 8, 4
		var wg sync.WaitGroup
		for range writers {
			wg.Go(func() {
				for done := 0; done < each; {
					s, err := n.Get(n.ctx, "web")
					if err == nil {
						_, err = n.Patch(n.ctx, "web", client.Patch{MaxConnections: new(s.MaxConnections + 1)}, client.IfMatch(s.Version))
					}
					if err == nil {
						done++
					} else if !client.HasCode(err, client.CodePreconditionFailed) {
						t.Error(err)
						return
					}
				}
			})
		}
		wg.Wait()
		last := n.want(200, "GET /v1/sandboxes/web", "")
		equal(t, last.at("max_connections"), fmt.Sprint(writers*each))

		n.want(412, "DELETE /v1/sandboxes/web", "", "If-Match: "+first.at("version"))
		n.want(412, "DELETE /v1/sandboxes/web", "", "If-Match: ")
		n.want(200, "DELETE /v1/sandboxes/web", "", `If-Match: "other", `+last.at("version"))
		n.want(200, "PUT /v1/sandboxes/web", web)
		n.want(412, "PATCH /v1/sandboxes/web", "{}", "If-Match: "+first.at("version")) // the same columns, in another life
	})
}

func TestWaitReportsWhoIsBehind(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.publisher.await = func(ctx context.Context, write catalog.Result) (pending, unreachable []string) {
			if len(write.Stamps) == 0 || !slices.Contains(write.Workers, "w1") {
				t.Errorf("asked to wait for %+v, want a write that concerns w1", write)
			}
			select {
			case <-time.After(2 * time.Second):
				return nil, []string{"dead"}
			case <-ctx.Done():
				return []string{"slow"}, []string{"dead"}
			}
		}
		began := time.Now()
		got := n.want(202, "PUT /v1/sandboxes/web?wait=1s", web)
		equal(t, got.at("pending")+got.at("unreachable"), `["slow"]["dead"]`)
		equal(t, time.Since(began).Round(time.Second), time.Second)

		// Asking again changes nothing, and still waits for the first write.
		got = n.want(200, "PUT /v1/sandboxes/web?wait=1m", web)
		equal(t, got.at("pending")+got.at("unreachable"), `[]["dead"]`)

		spread, err := n.Delete(n.ctx, "web", client.Wait(time.Second))
		check(t, err)
		equal(t, fmt.Sprint(spread), "{[slow] [dead]}")
		equal(t, n.want(200, "PUT /v1/sandboxes/web", web).at("pending"), "null")
	})
}

func TestPagesCoverEveryRowOnce(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.sql(`WITH RECURSIVE n(i) AS (VALUES (10) UNION ALL SELECT i + 1 FROM n WHERE i < 21)
			INSERT INTO sandboxes (id, worker, target, labels)
			SELECT 's' || i, 'w' || (i % 2), '10.8.0.' || i, iif(i % 3, '{}', json_object('team', 't' || (i % 2))) FROM n`)
		for filter, want := range map[client.Filter]string{
			{Limit: 5}:                       "s10 s11 s12 s13 s14 s15 s16 s17 s18 s19 s20 s21",
			{Limit: 3, Worker: "w1"}:         "s11 s13 s15 s17 s19 s21",
			{Limit: 1, Label: "team"}:        "s12 s15 s18 s21",
			{Label: "team=t0"}:               "s12 s18",
			{Label: "team=t0", Worker: "w1"}: "",
			{After: "s19"}:                   "s20 s21",
		} {
			var ids []string
			_, err := n.Each(n.ctx, filter, func(s client.Sandbox) error {
				ids = append(ids, s.ID)
				return nil
			})
			check(t, err)
			equal(t, strings.Join(ids, " "), want)
		}
		equal(t, n.want(200, "GET /v1/sandboxes?worker=&label=&after=&limit=2", "").text("next"), "s11")
		equal(t, n.want(200, "GET /v1/sandboxes?worker=none", "").at("sandboxes"), "[]")
		for _, limit := range []string{"0", "-1", "ten", "10001"} {
			equal(t, n.want(400, "GET /v1/sandboxes?limit="+limit, "").text("error.field"), "limit")
		}
	})
}

func TestReadOnlyNodeRefusesEveryWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := start(t, identity.Grant{Name: "w1", Roles: identity.Worker, ReadOnly: true}, true)
		for request, body := range map[string]string{
			"PUT /v1/sandboxes/web":     web,
			"DELETE /v1/sandboxes/web":  "",
			"PUT /v1/domains/mesh.test": "{}",
			"PUT /v1/hosts/example.com": `{"sandbox": "web", "port": 80}`,
			"POST /v1/sql":              `{"statements": [{"sql": "INSERT INTO domains (name) VALUES ('mesh.test')"}]}`,
		} {
			equal(t, n.want(403, request, body).text("error.code"), client.CodeReadOnly)
		}
		n.want(200, "GET /v1/sandboxes", "")
		n.sql("SELECT * FROM routes")
	})
}

func TestNodeThatHasNotSyncedCallsNothingMissing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := start(t, identity.Grant{Name: "w1", Roles: identity.Worker}, false)
		for request, body := range map[string]string{
			"GET /v1/sandboxes": "", "GET /v1/sandboxes/web": "", "PUT /v1/sandboxes/web": web, "DELETE /v1/sandboxes/web": "",
			"GET /v1/events": "", "POST /v1/links": `{"sandbox": "web", "port": 80}`, "POST /v1/sandboxes/web/touch": "",
			"POST /v1/sql": `{"statements": [{"sql": "SELECT * FROM sandboxes"}]}`,
		} {
			equal(t, n.want(503, request, body).text("error.code"), client.CodeNotReady)
		}
	})
}

// BenchmarkPut covers the handler and the catalog's shared commit, without sockets or fsync.
func BenchmarkPut(b *testing.B) {
	n := found(b)
	var serial atomic.Int64
	b.ReportAllocs()
	b.SetParallelism(32)
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			req, _ := http.NewRequest(http.MethodPut, fmt.Sprint("/v1/sandboxes/s", serial.Add(1)), strings.NewReader(web))
			w := httptest.NewRecorder()
			n.ServeHTTP(w, req)
			if w.Code != http.StatusOK {
				b.Error(w.Body)
			}
		}
	})
}

func FuzzSandboxBody(f *testing.F) {
	for _, seed := range []string{web, `{"token": "a", "token_sha256": null}`, `{"labels": {"a": [1e9]}, "ports": null}`, `{"": 0}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		var fields object
		if json.Unmarshal(body, &fields) != nil {
			return
		}
		r := row{ID: "web"}
		err := hashToken(fields)
		if err == nil {
			err = sandboxSchema.apply(&r, fields)
		}
		if err != nil {
			wantCode(t, err, client.CodeInvalid)
			return
		}
		for _, column := range []string{r.Ports, r.Labels} {
			if column != "" && !json.Valid([]byte(column)) {
				t.Errorf("%q was let through as JSON", column)
			}
		}
	})
}
