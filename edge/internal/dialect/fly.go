package dialect

import (
	"cmp"
	"net"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// flyHeaders are the headers that only the edge may set, in the order in which Annotate lists their values.
var flyHeaders = [...]string{
	"Fly-Client-IP", "Fly-Region", "Fly-Request-Id", "Fly-Forwarded-Proto",
	"Fly-Forwarded-Port", "Fly-Forwarded-SSL", "X-Forwarded-Port", "X-Forwarded-SSL",
}

type fly struct{ native }

// locate takes the whole label for a name. Fly has no spelling for a sandbox's
// other ports, so <port>-<id> is the second reading.
func (fly) locate(label string, _ *httpmsg.Request) (Address, bool) {
	a := Address{Name: label}
	if other, ok := portAndName(label); ok {
		a.Else = &other
	}
	return a, isName(label)
}

func (f fly) choice(r *httpmsg.Request) gate.Choice {
	c := f.native.choice(r)
	return gate.Choice{
		PreferRegion:  cmp.Or(routingHeader(r, "Fly-Prefer-Region"), c.PreferRegion),
		ForceRegion:   cmp.Or(routingHeader(r, "Fly-Force-Region"), c.ForceRegion),
		PreferSandbox: cmp.Or(routingHeader(r, "Fly-Prefer-Instance-Id"), c.PreferSandbox),
		ForceSandbox:  cmp.Or(routingHeader(r, "Fly-Force-Instance-Id"), c.ForceSandbox),
	}
}

func (fly) Annotate(h *httpmsg.Header, info RequestInfo) {
	h.DelFunc(func(f httpmsg.Field) bool {
		// Servers in the manner of CGI read an underscore as a hyphen, so a client could forge these with one.
		name := strings.ReplaceAll(f.Name, "_", "-")
		return slices.ContainsFunc(flyHeaders[:], func(own string) bool { return httpmsg.EqualFold(name, own) })
	})
	ssl, port := "off", "80"
	if info.Scheme == "https" {
		ssl, port = "on", "443"
	}
	if _, named, err := net.SplitHostPort(info.Host); err == nil {
		if _, ok := parsePort(named); ok {
			port = named
		}
	}
	for i, value := range [len(flyHeaders)]string{info.Client.String(), info.Gate.Region(), info.RequestID, info.Scheme, port, ssl, port, ssl} {
		h.Add(flyHeaders[i], value)
	}
}
