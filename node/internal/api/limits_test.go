package api

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// insertLabelled adds sandboxes that have 15 KB of labels each.
func (n *node) insertLabelled(count int) {
	n.sql(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
		INSERT INTO sandboxes (id, state, labels) SELECT 'box' || i, 'paused', json_object('note', hex(zeroblob(7500))) FROM n`, count)
}

func TestAPageIsBoundedInBytes(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		const count = 400
		n.insertLabelled(count)
		resp := n.open("GET /v1/sandboxes?limit=10000", "")
		resp.Body.Close()
		if resp.ContentLength > maxPageBytes+64<<10 {
			t.Errorf("the page has %d bytes", resp.ContentLength)
		}
		var ids []string
		_, err := n.Each(n.ctx, client.Filter{}, func(s client.Sandbox) error {
			if len(ids) > 0 && s.ID <= ids[len(ids)-1] {
				return fmt.Errorf("%s comes after %s", s.ID, ids[len(ids)-1])
			}
			ids = append(ids, s.ID)
			return nil
		})
		check(t, err)
		equal(t, len(ids), count)
	})
}

func TestPagesOfProjectsAndSecretsAreBoundedInBytes(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		const count = 300
		check(t, n.Store.RaiseLevel(n.ctx))
		var names []string
		for i := range 32 {
			names = append(names, fmt.Sprintf(`"%sh%d.example"`, strings.Repeat(strings.Repeat("a", 56)+".", 4), i))
		}
		hosts := strings.Join(names, ",")
		for i := range count {
			n.want(200, fmt.Sprint("PUT /v1/projects/p", i), `{"egress": {"default": "deny", "allow": [`+hosts+`], "deny": [`+hosts+`]}}`)
			n.want(200, fmt.Sprint("PUT /v1/secrets/s", i), `{"header": "X-Key", "value": "v", "hosts": [`+hosts+`]}`)
		}
		for _, list := range []string{"projects", "secrets"} {
			if n.want(200, "GET /v1/"+list+"?limit=10000", "").text("next") == "" {
				t.Errorf("one page has all the %s", list)
			}
		}
		projects, err := n.Projects(n.ctx)
		check(t, err)
		equal(t, len(projects), count)
		secrets, err := n.Secrets(n.ctx, "")
		check(t, err)
		equal(t, len(secrets), count)
	})
}

func TestUnreadPagesAreFewAndDoNotLast(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.insertLabelled(4)
		for range maxPages {
			resp := n.open("GET /v1/sandboxes", "")
			defer resp.Body.Close()
		}
		equal(t, n.want(503, "GET /v1/links", "").text("error.code"), client.CodeBusy)
		n.want(503, "GET /v1/domains", "")
		n.want(200, "GET /v1/sandboxes/box1", "")

		time.Sleep(answerTimeout)
		synctest.Wait()
		n.want(200, "GET /v1/sandboxes", "")
	})
}

func TestSQLPastItsCountsIsRefused(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		args := `{"statements": [{"sql": "SELECT ?", "args": [` + strings.Repeat("0,", maxArguments) + `0]}]}`
		equal(t, n.want(413, "POST /v1/sql", args).text("error.message"), "one request may have 500000 arguments: send fewer at once")
		many := `{"statements": [` + strings.Repeat(`{"sql":"x"},`, maxStatements) + `{"sql":"x"}]}`
		equal(t, n.want(413, "POST /v1/sql", many).text("error.message"), "one request may have 100000 statements: send fewer at once")
	})
}

func TestMakingAKeyIsLoggedWithoutItsSecret(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		var log strings.Builder
		n.keys.log = slog.New(slog.NewTextHandler(&log, nil))
		key, err := n.CreateAPIKey(n.ctx, "ci", false)
		check(t, err)
		if text := log.String(); !strings.Contains(text, `msg="made an API key" name=ci`) || strings.Contains(text, key.Key) {
			t.Errorf("the log has %q", text)
		}
	})
}
