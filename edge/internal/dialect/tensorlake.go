package dialect

import (
	"net/url"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

const (
	// tensorlakeDaemonPort is where Tensorlake's management API listens.
	tensorlakeDaemonPort = 9501
	// tensorlakeTunnelPath is the one route of that API which the edge serves itself.
	tensorlakeTunnelPath = "/api/v1/tunnels/tcp"
)

type tensorlake struct{ native }

func (tensorlake) locate(label string, r *httpmsg.Request) (Address, bool) {
	a, ok := portAndName(label)
	if !ok {
		a = Address{Name: label, Port: tensorlakeDaemonPort}
		if label == "" {
			a.Name, a.Shared = routingHeader(r, "X-Tensorlake-Sandbox-Id"), true
		}
		ok = isName(a.Name)
	}
	if ok && a.Port == tensorlakeDaemonPort && r.Path() == tensorlakeTunnelPath {
		_, text, _ := strings.Cut(r.Target, "?")
		query, _ := url.ParseQuery(text) // the pairs that it can read are enough
		a.Port, ok = parsePort(query.Get("port"))
		a.Tunnel, a.Private = true, true
	}
	return a, ok
}

func (tensorlake) Port(p catalog.Port) gate.PortPolicy {
	if p.Port == tensorlakeDaemonPort {
		p.Public = false
	}
	return gate.PortPolicy{Port: p}
}
