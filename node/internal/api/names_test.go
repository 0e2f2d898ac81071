package api

import (
	"fmt"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestDomains(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		_, err := n.PutDomain(n.ctx, client.Domain{Name: "Boxes.Test.", Dialect: "e2b"})
		check(t, err)
		got := n.want(200, "PATCH /v1/domains/boxes.test", `{"origins": ["https://ide.example.com"]}`)
		equal(t, got.text("dialect")+got.at("origins"), `e2b["https://ide.example.com"]`)
		domains, err := n.Domains(n.ctx)
		check(t, err)
		equal(t, fmt.Sprint(domains), "[{mesh.test native [] } {boxes.test e2b [https://ide.example.com] }]")

		equal(t, n.want(400, "PUT /v1/domains/boxes.test", `{"dialect": "heroku"}`).text("error.field"), "dialect")
		equal(t, n.want(400, "PUT /v1/domains/boxes.test", `{"origins": "*"}`).text("error.field"), "origins")
		equal(t, n.want(400, "PUT /v1/domains/no_good", `{}`).text("error.field"), "name")
		n.want(200, "PUT /v1/domains/boxes.test", `{}`)
		equal(t, n.want(200, "GET /v1/domains/boxes.test", "").text("dialect"), "native")

		_, err = n.DeleteDomain(n.ctx, "boxes.test")
		check(t, err)
		for _, method := range []string{"GET", "PATCH", "DELETE"} {
			n.want(404, method+" /v1/domains/boxes.test", "{}")
		}
		n.want(200, "GET /v1/domains", "")
	})
}

func TestHosts(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		_, err := n.PutHost(n.ctx, client.Host{Name: "b.example.com", App: "shop", Port: 80})
		check(t, err)
		n.want(200, "PUT /v1/hosts/a.example.com", `{"sandbox": "web", "port": 3000}`)
		n.want(200, "PATCH /v1/hosts/a.example.com", `{"port": 3001}`)
		equal(t, n.want(200, "GET /v1/hosts/A.example.com", "").at("port"), "3001")
		hosts, err := n.Hosts(n.ctx)
		check(t, err)
		equal(t, fmt.Sprint(hosts), "[{a.example.com web  3001  default} {b.example.com  shop 80  default}]")
		equal(t, n.want(200, "GET /v1/hosts?limit=1", "").text("next"), "a.example.com")
		equal(t, n.want(200, "GET /v1/hosts?limit=1&after=a.example.com", "").text("next"), "")

		n.want(400, "PATCH /v1/hosts/a.example.com", `{"app": "shop"}`) // it has a sandbox
		for _, port := range []string{"0", "65536", `"80"`} {
			equal(t, n.want(400, "PATCH /v1/hosts/a.example.com", `{"port": `+port+`}`).text("error.field"), "port")
		}
		_, err = n.DeleteHost(n.ctx, "a.example.com")
		check(t, err)
		n.want(404, "GET /v1/hosts/a.example.com", "")
	})
}

func TestNamesThatAreInUseAreConflicts(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/shop-1", `{"state": "paused", "app": "shop"}`)
		equal(t, n.want(409, "PUT /v1/sandboxes/shop", `{"state": "paused"}`).text("error.field"), "id")
		equal(t, n.want(200, "PUT /v1/hosts/shop.example.com", `{"app": "shop", "port": 80}`).text("domain"), "mesh.test")

		equal(t, n.want(409, "DELETE /v1/domains/mesh.test", "").text("error.code"), client.CodeConflict)
		n.want(400, "DELETE /v1/domains/mesh.test?force=yes", "")
		_, err := n.DeleteDomain(n.ctx, "mesh.test", client.Force())
		check(t, err)
	})
}

func TestABodyMayBeLooseButNotAmbiguous(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		got := n.want(200, "PUT /v1/sandboxes/web", `{"state": "paused", "idle_timeout": 300.0, "ports": [{"port": 22, "protocol": "SSH"}]}`)
		equal(t, got.at("idle_timeout")+got.at("ports"), `300[{"port":22,"protocol":"ssh"}]`)
		got = n.want(200, "PATCH /v1/sandboxes/web", `{"idle_timeout": 6e2, "ports": [3.0E+3], "labels": {"size": 1e3}}`)
		equal(t, got.at("idle_timeout")+got.at("ports"), `600[3000]`)
		equal(t, n.want(200, "POST /v1/sql", `{"statements": [{"sql": "SELECT labels AS l FROM sandboxes"}]}`).at("results"),
			`[{"columns":["l"],"rows":[["{\"size\":1e3}"]],"rows_affected":0}]`)
		check(t, n.Store.RaiseLevel(n.ctx))
		n.want(200, "POST /v1/apikeys", `{"name": "ci", "expires": 4.1e12}`)
		for _, body := range []string{
			`{"idle_timeout": 3e-2}`, `{"idle_timeout": 3e99}`,
			`{"access": "private", "access": "public"}`, `{"ports": [{"port": 1, "access": "private", "access": "public"}]}`, `{"idle_timeout": 300.5}`,
		} {
			n.want(400, "PATCH /v1/sandboxes/web", body)
		}
	})
}
