package api

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/policy"
)

func TestExplainNamesTheRuleThatDecidesAConnection(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		governed := policy.Worker{Networks: []netip.Prefix{netip.MustParsePrefix("10.9.0.0/24")}}
		check(t, n.Store.SetNodeInfo(n.ctx, catalog.NodeInfo{Level: catalog.TopLevel, Egress: governed}))
		n.withProjects()
		n.want(200, "PATCH /v1/projects/acme", `{"egress": {"default": "allow", "deny": ["bad.example"]}}`)
		n.want(200, "PUT /v1/secrets/api?project=acme", hush)
		n.want(200, "PUT /v1/sandboxes/acme-agent", `{"project": "acme", "worker": "n1", "target": "10.9.0.2", "network": "n",
			"egress": {"default": "deny", "allow": ["*.example"], "secrets": ["api"]}}`)
		n.want(200, "PUT /v1/sandboxes/acme-db", `{"project": "acme", "state": "paused", "network": "n", "ports": [{"port": 5432, "access": "internal"}]}`)
		n.want(200, "PUT /v1/sandboxes/zed-db", `{"project": "zed", "state": "paused", "network": "n", "ports": [5432]}`)

		for _, c := range []struct {
			id, to, want string
			allowed      bool
		}{
			{"acme-agent", "API.example:443", `allowed by the rule "*.example" of the sandbox's policy; an edge sets Authorization from the secret api`, true},
			{"acme-agent", "api.example:22", `add "api.example:22" to the sandbox's egress.allow`, false},
			{"acme-agent", "bad.example:443", `refused by the rule "bad.example" of the project's policy`, false},
			{"acme-agent", "10.0.0.1:80", "the address is internal", false},
			{"acme-agent", "acme-db.internal:5432", "allowed by the network n", true},
			{"acme-agent", "acme-db.internal:22", "does not publish port 22", false},
			{"acme-agent", "zed-db.internal:5432", "has no sandbox or app zed-db", false},
			{"acme-db", "[2001:db8::1]:22", "once it runs, allowed by the worker's egress.default", true},
			{"acme-web", "bad.example:443", "not governed", true},
		} {
			v, err := n.ExplainEgress(n.ctx, c.id, c.to)
			if err != nil || v.Allowed != c.allowed || !strings.Contains(v.Detail, c.want) {
				t.Errorf("%s to %s: %+v, %v", c.id, c.to, v, err)
			}
		}
		key := n.bearer(client.APIKey{Name: "zed", Project: "zed"})
		n.want(404, "GET /v1/sandboxes/acme-agent/egress?to=a.example:443", "", key)
		n.want(200, "GET /v1/sandboxes/zed-db/egress?to=a.example:443", "", key)
		equal(t, n.want(400, "GET /v1/sandboxes/zed-db/egress?to=a.example", "").text("error.field"), "to")
	})
}
