package api

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestLinkIsMadeExtendedAndRevoked(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/web", web)
		link, err := n.CreateLink(n.ctx, "web", 3000, 0)
		check(t, err)
		equal(t, link.TokenSHA256, sha256Hex(link.Token))
		equal(t, link.URL, "https://3000-web.mesh.test/?sandmesh_token="+link.Token)
		equal(t, link.HostURL, "https://3000-"+link.Token+".mesh.test")
		equal(t, time.Until(time.UnixMilli(link.Expires)).Round(time.Second), time.Hour)

		_, err = n.ExtendLink(n.ctx, link.TokenSHA256, 48*time.Hour)
		check(t, err)
		links, err := n.Links(n.ctx, "web")
		check(t, err)
		equal(t, len(links), 1)
		equal(t, time.Until(time.UnixMilli(links[0].Expires)).Round(time.Second), 48*time.Hour)
		equal(t, n.want(200, "GET /v1/links/"+link.TokenSHA256, "").at("token"), "null")
		equal(t, n.want(200, "GET /v1/links?sandbox=other", "").at("links"), "[]")

		_, err = n.DeleteLink(n.ctx, link.TokenSHA256)
		check(t, err)
		n.want(404, "PATCH /v1/links/"+link.TokenSHA256, `{"ttl": 60}`)
	})
}

func TestLinksEndWithTheirSandbox(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/web", web)
		hash := n.want(200, "POST /v1/links", `{"sandbox": "web", "port": 3000}`).text("token_sha256")
		n.want(200, "DELETE /v1/sandboxes/web", "")
		n.want(200, "PUT /v1/sandboxes/web", web)
		n.want(404, "GET /v1/links/"+hash, "")
		n.want(404, "PATCH /v1/links/"+hash, "{}")
		equal(t, n.want(200, "GET /v1/links", "").at("links"), "[]")
	})
}

func TestLinksThatCouldNotWorkAreRefused(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/web", web)
		n.want(404, "POST /v1/links", `{"sandbox": "other", "port": 3000}`)
		for body, field := range map[string]string{
			`{"port": 3000}`:                                               "sandbox",
			`{"sandbox": "web"}`:                                           "port",
			`{"sandbox": "web", "port": 3001}`:                             "port",
			`{"sandbox": "web", "port": 3000, "ttl": 0}`:                   "ttl",
			`{"sandbox": "web", "port": 3000, "ttl": 9223372036854775807}`: "ttl",
			`{"sandbox": "web", "port": 3000, "ttl": 60, "expires": 1}`:    "ttl",
			`{"sandbox": "web", "port": 3000, "expires": 1900000000}`:      "expires", // in seconds
		} {
			equal(t, n.want(400, "POST /v1/links", body).text("error.field"), field)
		}
	})
}

func TestLinksFollowDaytonasRules(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/domains/daytona.test", `{"dialect": "daytona"}`)
		n.want(200, "PUT /v1/sandboxes/web", `{"state": "paused", "domain": "daytona.test", "all_ports": true}`)
		link, err := n.CreateLink(n.ctx, "web", 3000, 0)
		check(t, err)
		equal(t, regexp.MustCompile(`^https://3000-[a-z0-9]{16}\.daytona\.test$`).MatchString(link.HostURL), true)
		equal(t, time.Until(time.UnixMilli(link.Expires)).Round(time.Second), time.Minute)

		for _, write := range []struct{ route, fields string }{
			{"POST /v1/links", `"sandbox": "web", "port": 3000, `},
			{"PATCH /v1/links/" + link.TokenSHA256, ""},
		} {
			ask := func(status int, field string, value int64) {
				t.Helper()
				n.want(status, write.route, fmt.Sprintf(`{%s%q: %d}`, write.fields, field, value))
			}
			ask(400, "ttl", 0)
			ask(200, "ttl", 1)
			ask(200, "ttl", 86400)
			ask(400, "ttl", 86401)
			ask(200, "expires", time.Now().Add(24*time.Hour).UnixMilli())
			ask(400, "expires", time.Now().Add(25*time.Hour).UnixMilli())
		}
		for _, reserved := range []int{2280, 22222, 33333} {
			_, err = n.CreateLink(n.ctx, "web", reserved, time.Minute)
			wantCode(t, err, client.CodeInvalid)
		}
	})
}
