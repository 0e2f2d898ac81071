package egress

import (
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/forwarder/egress/internal/answers"
	"github.com/sandmesh/sandmesh/forwarder/egress/internal/capture"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// securePort is the one on which secrets are added, and on which QUIC would pass by both them and the rules by name.
const securePort = secrets.Port

// A sandbox is one life of a row, for as long as it is placed on this worker.
type sandbox struct {
	id, project string
	life        catalog.Stamp
	answers     *answers.Store
	lookups     *rate.Limiter  // of those that the service makes on its behalf
	rereads     *rate.Limiter  // of its openings that come in many pieces
	crowded     rate.Sometimes // logs that it has no room for a connection

	// grant is nil while the sandbox gets nothing. A connection is listed before it reads the
	// grant, and a new grant is stored before the list is read, so none escapes a change.
	grant atomic.Pointer[grant]

	mu    sync.Mutex // guards conns
	conns map[*conn]bool
}

// A grant is all that decides what a running sandbox may do. It is replaced, never changed.
type grant struct {
	row     *catalog.Sandbox
	judge   policy.Judge
	secrets []secrets.Secret // without their values
	since   time.Time
}

func (g *grant) address() netip.Addr { return g.row.Placement.Target.Unmap() }

// hasSecretFor reports whether connections to a host go by way of an edge.
func (g *grant) hasSecretFor(host string) bool {
	return slices.ContainsFunc(g.secrets, func(s secrets.Secret) bool { return s.Covers(host) })
}

// forKernel returns the part of a grant that the tables enforce.
func (g *grant) forKernel() *capture.Sandbox {
	open, except := g.judge.UDP()
	s := attachment(g.row.Placement)
	s.Tenant, s.UDP = fmt.Sprintf("%s.%x", g.row.ID, g.row.Life.Clock), open
	for _, rule := range except {
		for _, network := range policy.Forms(rule.Network) {
			if network.Addr().Is4() == g.address().Is4() {
				s.Except = append(s.Except, capture.Exception{Network: network, Port: rule.Port})
			}
		}
	}
	if g.closesQUIC() {
		s.Except = append(s.Except, capture.Exception{Port: securePort}) // clients then use TCP
	}
	return s
}

// closesQUIC reports whether UDP is open but for the port on which it would pass by a secret or a denied name.
func (g *grant) closesQUIC() bool {
	open, _ := g.judge.UDP()
	return open && (len(g.secrets) > 0 || deniesNames(g.judge.Row) || deniesNames(g.judge.Ceiling))
}

// attachment says where a row is plugged in.
func attachment(p catalog.Placement) *capture.Sandbox {
	mac, _ := net.ParseMAC(p.MAC) // nil if the row gives none
	return &capture.Sandbox{Device: p.Device, MAC: mac, Paused: p.Paused}
}

// reserved returns what the tables keep of an address whose one row is paused, or nil. Without
// it a neighbour could answer ARP for a sleeping sandbox, and so get the visitor who wakes it.
func reserved(claims []*catalog.Sandbox) *capture.Sandbox {
	if len(claims) != 1 || !claims[0].Placement.Paused || claims[0].Placement.Device == "" {
		return nil
	}
	return attachment(claims[0].Placement)
}

func deniesNames(p *policy.Policy) bool {
	return p != nil && !p.Report && slices.ContainsFunc(p.Deny, func(r policy.Rule) bool { return r.Name != "" && r.HasPort(securePort) })
}

// setGrant returns once the connections that it refuses are cut.
func (box *sandbox) setGrant(g *grant) {
	box.grant.Store(g)
	box.mu.Lock()
	conns := slices.Collect(maps.Keys(box.conns))
	box.mu.Unlock()
	for _, c := range conns {
		c.revalidate()
	}
}

func (box *sandbox) add(c *conn) {
	box.mu.Lock()
	defer box.mu.Unlock()
	if box.conns == nil {
		box.conns = map[*conn]bool{}
	}
	box.conns[c] = true
}

func (box *sandbox) remove(c *conn) {
	box.mu.Lock()
	defer box.mu.Unlock()
	delete(box.conns, c)
}
