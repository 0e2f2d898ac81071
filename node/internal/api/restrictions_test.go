package api

import "testing"

func TestAPutThatKnowsNoRestrictionKeepsIt(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		check(t, n.Store.RaiseLevel(n.ctx))
		first := n.want(200, "PUT /v1/sandboxes/web", `{"state": "paused", "allow_from": ["198.51.100.0/24"], "rate_limit": 5}`)
		kept := n.want(200, "PUT /v1/sandboxes/web", web)
		equal(t, kept.at("allow_from")+kept.at("rate_limit")+kept.text("life"), `["198.51.100.0/24"]5`+first.text("life"))
		equal(t, n.want(400, "PATCH /v1/sandboxes/web", `{"allow_from": ["example.com"]}`).text("error.field"), "allow_from")
		lifted := n.want(200, "PATCH /v1/sandboxes/web", `{"allow_from": null, "rate_limit": null}`)
		equal(t, lifted.at("allow_from")+lifted.at("rate_limit"), "[]0")

		link := n.want(200, "POST /v1/links", `{"sandbox": "web", "port": 0, "label": "for Ann"}`).text("token_sha256")
		extended := n.want(200, "PATCH /v1/links/"+link, `{"ttl": 60}`)
		equal(t, extended.text("label")+extended.at("port"), "for Ann0")
	})
}

func TestAPutThatKnowsNoEgressKeepsIt(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		const path, placed = " /v1/sandboxes/web", `"state": "paused", "worker": "w1", "target": "10.8.0.2"`
		check(t, n.Store.RaiseLevel(n.ctx))
		n.want(200, "PUT"+path, `{`+placed+`, "egress": {"default": "deny"}, "network": "n", "device": "tap0"}`)
		columns := func(method, body string) string {
			row := n.want(200, method+path, body)
			return row.at("egress") + row.at("network") + row.at("device")
		}
		equal(t, columns("PUT", `{`+placed+`}`), `{"default":"deny"}"n""tap0"`)
		equal(t, columns("PATCH", `{"access": "public"}`), `{"default":"deny"}"n""tap0"`)
		equal(t, columns("PATCH", `{"worker": "w2"}`), `{"default":"deny"}"n"null`)
		equal(t, n.want(400, "PATCH"+path, `{"state": "running"}`).text("error.field"), "egress")
		equal(t, n.want(400, "PATCH"+path, `{"egress": {}}`).text("error.field"), "egress")
		equal(t, columns("PATCH", `{"egress": null, "network": null}`), "nullnullnull")

		// A move keeps the device's name only if it cannot have been copied from a GET.
		equal(t, columns("PUT", `{"state": "paused", "worker": "w1", "device": "tap1"}`), `nullnull"tap1"`)
		equal(t, columns("PATCH", `{"worker": "w2", "device": "tap1"}`), `nullnull"tap1"`)
		equal(t, columns("PUT", `{"state": "paused", "worker": "w1", "device": "tap1"}`), "nullnullnull")
	})
}
