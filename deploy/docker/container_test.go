package docker

import (
	"fmt"
	"strings"
	"testing"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/sandmesh/sandmesh/deploy/adapter"
)

func TestNamesBecomeIds(t *testing.T) {
	long := strings.Repeat("a", 70)
	for name, want := range map[string]string{"web": "acme-web", "happy_turing": "acme-happy-turing", "Shop.v2_": "acme-shop-v2"} {
		if got := (site{prefix: "acme-"}).identify(name, "").ID; got != want {
			t.Errorf("%s is %s, want %s", name, got, want)
		}
	}
	if a, b := (site{}).identify(long+"1", "").ID, (site{}).identify(long+"2", "").ID; a == b || len(a) != maxID {
		t.Errorf("two long names are %s and %s", a, b)
	}
	if got := ownName([]string{"/app/db", "/db"}); got != "db" {
		t.Errorf("a linked container is called %s", got)
	}
}

func TestWhatIsRefused(t *testing.T) {
	type inspected = container.InspectResponse
	hash := strings.Repeat("aB", 32)
	describe := func(change func(*inspected), imageLabels map[string]string) adapter.Object {
		c := inspected{
			ID: "1234", Name: "/web", State: &container.State{Status: container.StatePaused}, HostConfig: &container.HostConfig{NetworkMode: "bridge"},
			Config:          &container.Config{Labels: map[string]string{"sandmesh.ports": "80", tokenLabel: hash + "  -\n"}},
			NetworkSettings: &container.NetworkSettings{Networks: map[string]*network.EndpointSettings{"front": {}, "back": {}}},
		}
		change(&c)
		return site{worker: "w", project: "acme"}.describe(c, inherited(imageLabels))
	}
	asItIs := func(*inspected) {}
	if o := describe(asItIs, map[string]string{"maintainer": "x"}); o.Err != nil || o.State != adapter.Paused || o.TokenSHA256 != strings.ToLower(hash) || o.Project != "acme" {
		t.Errorf("got %+v", o)
	}
	for want, o := range map[string]adapter.Object{
		`its image has the label "sandmesh.app"`: describe(asItIs, map[string]string{"sandmesh.app": "shop"}),
		"the host's network":                     describe(func(c *inspected) { c.HostConfig.NetworkMode = "host" }, nil),
		"another container's network":            describe(func(c *inspected) { c.HostConfig.NetworkMode = "container:db" }, nil),
		"sandmesh.token_sha256: must be 64 hex":  describe(func(c *inspected) { c.Config.Labels[tokenLabel] = "the token itself" }, nil),
		"sandmesh.egress: governs one address":   describe(func(c *inspected) { c.Config.Labels["sandmesh.egress"] = `{"default": "deny"}` }, nil),
	} {
		if !strings.Contains(fmt.Sprint(o.Err), want) || o.ID != "web" {
			t.Errorf("%s: got %v, want %s", o.ID, o.Err, want)
		}
	}
}
