package e2e

import (
	"maps"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// An outbound is a mesh in namespaces, with a stand-in for the internet.
type outbound struct {
	*mesh
	internet *rig.Outside
}

func withInternet(t *testing.T) *outbound {
	testenv.Program(t, "nft")
	m := inNamespaces(t)
	internet, err := m.AddOutside(t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, internet.Close()) })
	return &outbound{m, internet}
}

// setUpOnline sets up a node that reaches the stand-in. If governs, it has the egress service, and a log in egress.log.
func (o *outbound) setUpOnline(spec rig.NodeSpec, governs bool) *member {
	o.t.Helper()
	set := map[string]string{"egress.resolvers": rig.Resolver}
	if governs {
		set["egress.networks"], set["egress.log"] = rig.GuestNetworks, "egress.log"
	}
	maps.Copy(set, spec.Set)
	spec.Set = set
	n := o.setUp(spec)
	check(o.t, o.internet.Connect(o.t.Context(), n.Host))
	return n
}

// guest adds a sandbox on a veth of its own, without a row.
func (o *outbound) guest(worker *member, name string) *rig.Guest {
	o.t.Helper()
	g, err := worker.AddGuest(o.t.Context(), name)
	check(o.t, err)
	return g
}

// govern publishes a guest by its IPv4 address, and waits until its policy is in force.
func (o *outbound) govern(worker *member, g *rig.Guest, policy string, flags ...string) {
	o.t.Helper()
	o.sandmesh(worker, append([]string{"publish", g.Name, "--target", g.Addr.String(), "--port", "80", "--egress", policy, "--wait", "60s"}, flags...)...)
}
