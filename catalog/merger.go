package catalog

import (
	"context"
	"errors"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// A merger judges and stores other nodes' rows, whether a push or a sync has brought them.
type merger struct {
	engine     *engine.Engine
	tables     *tables
	membership *Membership
	self       *identity.Self
	proofs     *ProofCache

	budget       spanBudget
	withheld     engine.Withholding
	withheldMore wait.Broadcast
}

// A remoteRow is a row from another node that has been let in.
type remoteRow struct {
	*row.Row
	data   string
	unheld bool // the transaction has found that no row has its key
}

// admit judges a row by itself and its sender alone. Routes are taken from
// writers only; a read-only member speaks for its own signed rows, and for removals.
func (m *merger) admit(sender identity.Member, a remoteRow) bool {
	d := m.tables.describe(a.Table)
	signed := d != nil && d.signed != nil
	var reason string
	switch {
	case sender.ReadOnly && (!signed || !speaksFor(sender.Key, a.Row)):
		reason = "read_only_sender"
	case signed && m.proofs.verify(m.self.Mesh, d.signed, a.Row, a.data) != nil:
		reason = "bad_signature"
	case a.Table == Everything || a.Table == Events || d != nil && !signed && a.Cert+a.Signature != "":
		reason = "malformed_row"
	default:
		return true
	}
	m.engine.Metrics.Refused(reason)
	return false
}

// receive runs a job that merges rows from another node. If it cannot be stored, what they close is withheld.
func (m *merger) receive(ctx context.Context, sender identity.Member, rows []remoteRow, run func(txn)) error {
	_, err := m.tables.write(ctx, func(t txn) error {
		if isRemoved(&t.View, sender.Key.String()) {
			m.engine.Metrics.Refused("removed_sender")
			return ErrRemoved
		}
		run(t)
		return nil
	})
	if unstorable(ctx, err) {
		if removed, _ := read(m.engine.Readers, func(v *engine.View) (bool, error) { return isRemoved(v, sender.Key.String()), nil }); !removed {
			m.withhold(rows)
		}
	}
	return err
}

// unstorable reports whether a write failed for the file's sake, and not by its sender or the caller.
func unstorable(ctx context.Context, err error) bool {
	return err != nil && ctx.Err() == nil && !errors.Is(err, ErrRemoved) && !errors.Is(err, ErrClosed) && !errors.Is(err, ErrDamaged)
}

// shownBy reports whether has holds every write that a row shows.
func shownBy(r *row.Row, has func(Origin, uint64) bool) bool {
	return !slices.ContainsFunc(r.Stamps(), func(s Stamp) bool { return !has(s.Origin, s.Number) })
}

// merge joins another node's row with the stored one, and reports whether it showed a new write.
func (m *merger) merge(t txn, sender identity.Member, a remoteRow) (fresh bool) {
	seen, isGuarded := shownBy(a.Row, t.Vector.Has), guarded(a.Table, a.Key)
	if seen && !isGuarded {
		return false
	}
	table := a.Table
	if table != Nodes { // only its author outbids a node's row, so a read-only worker needs no say in our clock
		t.Observe(max(a.Newest().Clock, a.Life.Clock))
	}
	var was engine.Stored
	if !a.unheld {
		was = t.Load(table, a.Key)
	}
	now := row.Merge(was.Row, a.Row)
	switch {
	case now == was.Row:
		return !seen
	case isGuarded && table == Records && was.Row == nil && now.Live() && mayBeReplayed(t, sender, now):
		return !seen
	case !isGuarded && now.Live() && (was.Row == nil || was.Life != now.Life) && t.Vector.Has(now.Life.Origin, now.Life.Number):
		return true // this node saw the life begin and no longer holds it: it was deleted
	case table == Nodes && isRemoved(&t.View, a.Key):
		return !seen
	case now != a.Row:
		// Valid parts always fit together, but those of two invalid rows may not.
		a.data = string(now.Append(nil))
		if len(a.data) > row.MaxSize {
			m.engine.Metrics.Refused("oversize_merge")
			return true
		}
	}
	t.Save(was, now, a.data)
	m.engine.Metrics.Merged()
	if table == Nodes && a.Key == m.self.Key.String() {
		m.membership.rival.Store(new(nodeOf(now).NodeInfo))
		if err := m.membership.assertOwnRow(t); err != nil {
			m.engine.Log.Error("this node's own row is out of date", "err", err)
		}
	}
	return true
}
