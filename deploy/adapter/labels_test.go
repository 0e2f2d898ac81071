package adapter

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// labels takes pairs of a column and a value, over sandmesh.ports=80.
func labels(pairs ...string) map[string]string {
	all := map[string]string{"sandmesh.ports": "80", "maintainer": "someone else's label"}
	for i := 0; i < len(pairs); i += 2 {
		all[Prefix+pairs[i]] = pairs[i+1]
	}
	return all
}

func TestLabelsBecomeColumns(t *testing.T) {
	web := []client.Port{{Port: 80}}
	for _, c := range []struct {
		labels map[string]string
		want   Settings
	}{
		{labels(), Settings{Ports: web}},
		{labels("ports", "\ufeff3000, 8080\r\n"), Settings{Ports: []client.Port{{Port: 3000}, {Port: 8080}}}},
		{labels("ports", `[80, {"port": 22, "protocol": "ssh"}]`), Settings{Ports: []client.Port{{Port: 80}, {Port: 22, Protocol: "ssh"}}}},
		{labels("access", "Public", "app", "shop", "network", "back"), Settings{Ports: web, Access: "public", App: "shop", Network: "back"}},
		{labels("idle_timeout", "300"), Settings{Ports: web, IdleTimeout: 300, Wake: true}},
		{labels("idle_timeout", "5m", "wake", "false"), Settings{Ports: web, IdleTimeout: 300}},
		{labels("wake", "1", "rate_limit", "20"), Settings{Ports: web, Wake: true, RateLimit: 20}},
		{labels("allow_from", "198.51.100.0/24, 2001:db8::1"), Settings{Ports: web, AllowFrom: []string{"198.51.100.0/24", "2001:db8::1"}}},
		{labels("allow_from", `["198.51.100.0/24"]`), Settings{Ports: web, AllowFrom: []string{"198.51.100.0/24"}}},
		{labels("egress", `{"default": "deny"}`), Settings{Ports: web, Egress: json.RawMessage(`{"default":"deny"}`)}},
		{labels("own", "the caller's"), Settings{Ports: web}},
	} {
		if got, err := Parse(c.labels, Prefix+"own"); err != nil || !reflect.DeepEqual(got, c.want) {
			t.Errorf("%v:\n got %+v, %v\nwant %+v", c.labels, got, err, c.want)
		}
	}
}

func TestWrongLabelIsNamed(t *testing.T) {
	for want, given := range map[string]map[string]string{
		"sandmesh.ports: must name a port":                       {"sandmesh.access": "public"},
		`sandmesh.ports: "80/tcp" is no port`:                    labels("ports", "80/tcp"),
		`sandmesh.ports: "0" is no port`:                         labels("ports", "0"),
		"sandmesh.ports: is not valid JSON":                      labels("ports", "[80"),
		`sandmesh.ports: entry 1: json: unknown field "private"`: labels("ports", `[{"port": 80, "private": true}]`),
		`sandmesh.ports: entry 2: has "Access" twice`:            labels("ports", `[1, {"port": 80, "access": "private", "Access": "public"}]`),
		"sandmesh.ports: is longer than":                         labels("ports", strings.Repeat("1,", maxLabel)),
		"sandmesh.ports: may name at most 256":                   labels("ports", strings.Repeat("1,", maxItems)+"1"),
		"sandmesh.allow_from: may name at most 256":              labels("allow_from", strings.Repeat("::1,", maxItems)+"::1"),
		`"sandmesh.allow-from": is unknown; use sandmesh.access`: labels("allow-from", "198.51.100.1"),
		`"Sandmesh.egress": is unknown`:                          {"sandmesh.ports": "80", "Sandmesh.egress": "{}"},
		`"sandmesh.target": is unknown`:                          labels("target", "10.0.0.1"),
		`"sandmesh.project": is unknown`:                         labels("project", "acme"),
		"sandmesh.egress: is empty":                              labels("egress", " "),
		"sandmesh.egress: must be a JSON object":                 labels("egress", "null"),
		"sandmesh.access: must be public or private":             labels("access", "open"),
		"sandmesh.idle_timeout: must be whole seconds":           labels("idle_timeout", "500ms"),
		"sandmesh.wake: must be true or false":                   labels("wake", "maybe"),
		`sandmesh.allow_from: "" is no network`:                  labels("allow_from", ","),
		"sandmesh.rate_limit: must be a number":                  labels("rate_limit", "-1"),
	} {
		if _, err := Parse(given); !errors.As(err, new(*LabelError)) || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %.200v, want %s", err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("ports", `[80, {"port": "*", "wake": false}]`)
	f.Add("egress", `{"default": "deny"}`)
	f.Add("allow_from", "198.51.100.0/24,::1")
	f.Add("idle_timeout", "1h")
	f.Fuzz(func(t *testing.T, column, value string) {
		settings, err := Parse(labels(column, value))
		if err != nil {
			if !errors.As(err, new(*LabelError)) {
				t.Fatalf("%v names no label", err)
			}
			return
		}
		body := rowFor(Object{ID: "web", Worker: "mine", Target: "10.8.0.2", Settings: settings}, "owner", nil)
		text, err := json.Marshal(body)
		var row struct{ ID, Project, Worker, Target string }
		if err = errors.Join(err, json.Unmarshal(text, &row)); err != nil || row.ID != "web" || row.Project != "" || row.Worker != "mine" || row.Target != "10.8.0.2" {
			t.Fatalf("the label changed the placement: %s, %v", text, err)
		}
	})
}
