package acme

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// The right to order is one record that names an edge. Its holder rewrites it
// while it works. Others judge it by how long they have seen it unchanged, so no
// two clocks are compared. In a partition each side may order; the later
// certificate wins, and both are valid.
const (
	leaseTime  = 30 * time.Second
	leaseRenew = leaseTime / 6
	// stagger is how much longer each edge waits than the one before it by name, so
	// that claims seldom meet and an edge without ACME settings holds nobody up.
	stagger = 2 * time.Second
	maxRank = 5
	// settleTime is how long a write gets to reach the other edges.
	settleTime = time.Second
	// releaseTimeout bounds the last write of an edge that is stopping.
	releaseTimeout = 2 * time.Second
)

var errLeaseLost = errors.New("another edge has taken over the orders")

// A turn tracks the lease from one edge while there is work to do. The zero value has seen nothing.
type turn struct {
	stamp     catalog.Stamp // of the lease when last seen
	seenSince time.Time
	freeSince time.Time
}

// mayClaim decides whether self should claim the lease now. The holder is empty
// when there is none, and healthy lists the healthy edges in order.
func (t *turn) mayClaim(self, holder string, stamp catalog.Stamp, healthy []string, now time.Time) bool {
	if t.seenSince.IsZero() || stamp != t.stamp {
		*t = turn{stamp: stamp, seenSince: now}
	}
	rank := slices.Index(healthy, self)
	switch {
	case rank < 0, holder != self && slices.Contains(healthy, holder) && now.Sub(t.seenSince) < leaseTime:
		t.freeSince = time.Time{}
		return false
	case holder == self: // left by this edge's previous process
		return true
	case t.freeSince.IsZero():
		t.freeSince = now
	}
	return now.Sub(t.freeSince) >= time.Duration(min(rank, maxRank))*stagger
}

func (i *Issuer) holder() (string, catalog.Stamp, error) {
	record, err := i.cfg.Catalog.Record(catalog.CertRecord, leaseKey)
	if err != nil {
		return "", catalog.Stamp{}, ignoreMissing(err)
	}
	l, err := sealed.Public[lease](record)
	return l.Edge, record.Stamp, err
}

type lease struct {
	Edge    string    `json:"edge"`
	Renewed time.Time `json:"renewed"` // makes each write differ from the last
}

func (i *Issuer) claim(ctx context.Context) error {
	record, err := sealed.Plain(catalog.CertRecord, leaseKey, lease{Edge: i.cfg.Self.Name, Renewed: i.cfg.Now()})
	if err != nil {
		return err
	}
	return i.cfg.Records.PutRecord(ctx, record)
}

func (i *Issuer) holds() bool {
	holder, _, err := i.holder()
	return err == nil && holder == i.cfg.Self.Name
}

// withLease claims the lease and, if no later claim has beaten it, runs work.
// The work is cancelled if the lease is lost or this edge stops being healthy.
func (i *Issuer) withLease(ctx context.Context, work func(context.Context) error) error {
	if err := i.claim(ctx); err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
		defer cancel()
		if i.holds() {
			_ = i.cfg.Records.DeleteRecord(ctx, catalog.CertRecord, leaseKey) // else it lapses
		}
	}()
	if !wait.Sleep(ctx, settleTime) || !i.holds() {
		return context.Cause(ctx)
	}

	ctx, cancel := context.WithCancelCause(ctx)
	kept := make(chan struct{})
	go func() {
		defer close(kept)
		for wait.Sleep(ctx, leaseRenew) {
			if !i.holds() || !slices.Contains(i.cfg.Healthy(), i.cfg.Self.Name) {
				cancel(errLeaseLost)
				return
			}
			_ = i.claim(ctx) // the lease outlasts several failures, as while the node restarts
		}
	}()
	err := work(ctx)
	cancel(nil)
	<-kept
	return err
}
