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
