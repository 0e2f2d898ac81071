package egress

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/internal/policy"
)

const (
	// lookupWait is how long a connection waits for the names in its policy to be looked up. Late answers are cached for its next try.
	lookupWait = 400 * time.Millisecond
	// helloLookupWait is the same for an allowed name that the client has asked for, where a refusal is unlikely.
	helloLookupWait = 5 * time.Second

	// Each refused connection may cause a look-up for every name in the policy, so those are limited apart.
	lookupsPerSecond, lookupBurst = 200, 1024
)

// findName gives a connection that no known answer allows a second look. The sandbox may
// have its address from another process of this service, or from the worker on which it ran before.
func (c *conn) findName(ctx context.Context, g *grant) *failure {
	c.box.answers.Refresh()
	c.opening.await(c.client, briefOpeningWait)
	refusal := c.judge()
	if refusal != nil && refusal.rule == policy.DefaultRule && c.opening.hello() == "" {
		c.lookUp(ctx, g.judge.Candidates(c.to.Port()), lookupWait)
		refusal = c.judge()
	}
	if refusal == nil {
		return nil
	}
	c.opening.await(c.client, openingWait)
	if name, ok := policy.Name(c.opening.Name); ok && refusal.rule != policy.InternalRule && g.judge.Host(name, c.to.Port()).Allowed {
		c.lookUp(ctx, []string{name}, helloLookupWait)
	}
	return c.judge()
}

// lookUp returns once one of the names is known to resolve to the destination, or none does, or patience ends.
func (c *conn) lookUp(ctx context.Context, names []string, patience time.Duration) {
	s, addr, qtype := c.service, c.to.Addr(), addressType(c.to.Addr())
	found, pending := make(chan bool, len(names)), 0
	for _, name := range names {
		if !c.box.lookups.Allow() || !s.querySlots.take(c.box) {
			break
		}
		pending++
		s.work.Go(func() {
			defer s.querySlots.release(c.box)
			addrs, _, _ := s.config.Resolver.Addresses(ctx, name, qtype) // a failure proves nothing
			resolves := slices.Contains(addrs, addr)
			if resolves {
				s.remember(c.box, name, []netip.Addr{addr})
			}
			found <- resolves
		})
	}
	for expired := time.After(patience); pending > 0; pending-- {
		select {
		case resolves := <-found:
			if resolves {
				return
			}
		case <-expired:
			return
		}
	}
}

func addressType(addr netip.Addr) uint16 {
	if addr.Is4() {
		return dns.TypeA
	}
	return dns.TypeAAAA
}

func (s *Service) remember(box *sandbox, name string, addrs []netip.Addr) {
	if err := box.answers.Add(name, addrs, s.config.Now()); err != nil {
		s.config.Log.Debug("a DNS answer will not outlast this process", "sandbox", box.id, "err", err)
	}
}
