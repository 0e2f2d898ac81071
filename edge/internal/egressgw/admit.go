package egressgw

import (
	"context"
	"crypto/sha256"
	"errors"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// recheckEvery is how often a check is repeated that the catalog could not answer.
const recheckEvery = 250 * time.Millisecond

var (
	errBehind     = gate.NotReady.At(gate.Edge, "the edge has not learnt the latest version of the calling sandbox's row: try again")
	errUnreadable = gate.NotReady.At(gate.Edge, "the edge cannot read its catalog: try again")
	errNotPlaced  = gate.EgressRefused.At(gate.Edge, "the calling sandbox is not running on the worker that speaks for it")
	errNotMember  = gate.EgressRefused.At(gate.Edge, "the calling sandbox's worker is not a member of the mesh")
	errNoProject  = gate.EgressRefused.At(gate.Edge, "the calling sandbox's project is unknown")
)

// A check judges the row of a verified caller. It may be called from any goroutine, and again after each change.
type check func(caller *catalog.Sandbox) *gate.Error

// checkClaim judges what a worker says of its sandbox against this edge's version of the caller's row.
//
// The versions that the worker names can only have the edge wait. They never admit anything.
func checkClaim(o *preamble.Outbound, worker string, row *catalog.Sandbox) *gate.Error {
	switch {
	case o.Life != row.Life, o.Placement.After(row.Placement.Version), o.Egress.After(row.Egress.Stamp):
		return errBehind
	case row.Placement.Worker != worker, row.Placement.Paused:
		return errNotPlaced
	case row.Misnamed:
		return errNoProject
	}
	return nil
}

// lookupError names the failure of a look-up, which is ifMissing for a row that does not exist.
func lookupError(err error, ifMissing *gate.Error) *gate.Error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, catalog.ErrNotFound):
		return ifMissing
	}
	return errUnreadable
}

func (g *Gateway) checkMember(m identity.Member) *gate.Error {
	node, err := g.cfg.Routes.Node(m.Name)
	if err == nil && node.Key != m.Key {
		return errNotMember
	}
	return lookupError(err, errNotMember)
}

// judge is the one rule for a caller, at the start and after each change.
func (g *Gateway) judge(t *tunnel) *gate.Error {
	if refusal := g.checkMember(t.worker); refusal != nil {
		return refusal
	}
	row, err := g.cfg.Routes.Sandbox(t.Sandbox)
	if err != nil {
		return lookupError(err, errBehind)
	}
	if refusal := checkClaim(&t.Outbound, t.worker.Name, row); refusal != nil {
		return refusal
	}
	if _, err := g.cfg.Routes.Project(row.Project); err != nil {
		return lookupError(err, errNoProject)
	}
	return t.check(row)
}

// admit judges a new tunnel. From then until it is removed, Apply cuts it if it fails the same rule.
func (g *Gateway) admit(ctx context.Context, t *tunnel, c check) *gate.Error {
	t.check = c
	var applied <-chan struct{}
	refusal := g.retryWhileBehind(ctx, t, func() *gate.Error {
		applied = g.applied.Next()
		return g.judge(t)
	})
	if refusal != nil {
		return refusal
	}
	if !g.callers.add(t, g.cfg.MaxTunnels) {
		return gate.TooManyConnections.At(gate.Edge, "the calling sandbox has its limit of %d connections by way of this edge", g.cfg.MaxTunnels)
	}
	t.hold.SetClient(clientOf(t.Sandbox))
	t.hold.SetWorker(t.worker.Name)
	t.hold.Admit(t.Sandbox)
	select {
	case <-applied: // a change that was applied before the tunnel was listed has missed it
		g.revalidate(t)
	default:
	}
	return nil
}

// clientOf is the address by which the budget knows a verified caller. The client that holds the most gives way,
// and that must be one sandbox, not all of a worker's. Until then a tunnel counts against its worker, which could name anyone.
//
// The caller's private address would not do: a tenant can easily find an id that shares it with another's.
func clientOf(id string) netip.Addr {
	sum := sha256.Sum256([]byte(id))
	sum[0] = 0xfd // unique-local, and so no visitor's; the budget reads seven bytes more
	return netip.AddrFrom16([16]byte(sum[:]))
}

// revalidate cuts a tunnel whose caller is no longer allowed it. A check may keep what it has read, such as
// a secret's value, and one that began before a change could end after the next. So it is repeated if it has crossed one.
func (g *Gateway) revalidate(t *tunnel) {
	for {
		applied := g.applied.Next()
		switch refusal := g.judge(t); {
		case refusal == errBehind: // the row was here, so it has been deleted
			t.cut(errNotPlaced)
		case refusal != nil && refusal.Code == gate.NotReady:
			g.recheck.Raise()
		case refusal != nil:
			t.cut(refusal)
		}
		select {
		case <-applied:
		default:
			return
		}
	}
}

// Apply acts on a batch of the change feed, once the caches of the gate and of the secrets have.
func (g *Gateway) Apply(changes []catalog.Change) {
	g.applied.Raise()
	var tunnels []*tunnel
	for _, c := range changes {
		if c.Table == catalog.Everything || c.Table == catalog.Nodes || c.Table == catalog.Projects || secrets.Changed(c) {
			tunnels = g.callers.all()
			break
		}
		if c.Table == catalog.Sandboxes {
			tunnels = append(tunnels, g.callers.of(c.Key)...)
		}
	}
	for _, t := range tunnels {
		g.revalidate(t)
	}
}

// Run repeats the checks that the catalog could not answer, until ctx ends.
func (g *Gateway) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-g.recheck:
		}
		if !wait.Sleep(ctx, recheckEvery) {
			return
		}
		for _, t := range g.callers.all() {
			g.revalidate(t)
		}
	}
}
