package dialect

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
)

type fly struct{ native }

// locate takes the whole label for a name. Fly has no spelling for a sandbox's
// other ports, so <port>-<id> is the second reading.
func (fly) locate(label string, _ *http.Request) (Address, bool) {
	a := Address{Name: label}
	if other, ok := portAndName(label); ok {
		a.Else = &other
	}
	return a, isName(label)
}

func (f fly) choice(r *http.Request) gate.Choice {
	c := f.native.choice(r)
	return gate.Choice{
		PreferRegion:  cmp.Or(routingHeader(r, "Fly-Prefer-Region"), c.PreferRegion),
		ForceRegion:   cmp.Or(routingHeader(r, "Fly-Force-Region"), c.ForceRegion),
		PreferSandbox: cmp.Or(routingHeader(r, "Fly-Prefer-Instance-Id"), c.PreferSandbox),
		ForceSandbox:  cmp.Or(routingHeader(r, "Fly-Force-Instance-Id"), c.ForceSandbox),
	}
}

func (fly) Annotate(h http.Header, v Visit) {
	// Servers in the manner of CGI read an underscore as a hyphen, so a client could forge these with one.
	for name := range h {
		if strings.Contains(name, "_") {
			switch strings.ToLower(strings.ReplaceAll(name, "_", "-")) {
			case "fly-client-ip", "fly-region", "fly-request-id":
				delete(h, name)
			}
		}
	}
	h.Set("Fly-Client-Ip", v.Client.String())
	h.Set("Fly-Region", v.Region)
	h.Set("Fly-Request-Id", v.RequestID)
}
