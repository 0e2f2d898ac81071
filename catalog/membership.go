package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Membership writes this node's own row, and the drains and removals of others.
type Membership struct {
	tables *tables
	info   *NodeInfo // what the own row should say; used only inside transactions
	rival  atomic.Pointer[NodeInfo]
}

// SetNodeInfo writes this node's own row, if it differs. The store need not be ready.
func (m *Membership) SetNodeInfo(ctx context.Context, info NodeInfo) error {
	info.PublicIPs = slices.Clone(info.PublicIPs)
	_, err := m.tables.write(ctx, func(t txn) error {
		m.info = &info
		return m.assertOwnRow(t)
	})
	return err
}

// assertOwnRow also runs after a merge: a row from an earlier boot, whose clock was ahead, can beat this boot's.
func (m *Membership) assertOwnRow(t txn) error {
	self := m.tables.self
	switch {
	case m.info == nil:
		return nil
	case isRemoved(&t.View, self.Key.String()):
		return ErrRemoved
	}
	grant := encodeGrant(self.Member)
	parts := []string{grant.Encode(), encodeInfo(*m.info)}
	if len(m.info.Egress.Networks) > 0 {
		parts = append(parts, encodeGoverned(m.info.Egress))
	}
	return putSigned(t, Nodes, self.Key.String(), parts...)
}

// TakeRival returns what another origin has last written into this node's own row, once.
// That is an earlier boot's word, or that of a copy of this node which is running.
func (m *Membership) TakeRival() (NodeInfo, bool) {
	if info := m.rival.Swap(nil); info != nil {
		return *info, true
	}
	return NodeInfo{}, false
}

// SetDraining takes a member out of service, or puts it back. Any writer may.
func (m *Membership) SetDraining(ctx context.Context, name string, draining bool) error {
	_, err := m.tables.write(ctx, func(t txn) error {
		if err := mayWriteRoutes(t); err != nil {
			return err
		}
		if _, err := readNode(&t.View, name); err != nil {
			return fmt.Errorf("node %s: %w", name, err)
		}
		return setDraining(t, name, draining)
	})
	return err
}

func setDraining(t txn, name string, draining bool) error {
	if draining {
		e := beginEdit(t, drains, name)
		e.fields = []row.Fields{e.was.LiveRow().Fields(0)}
		return e.apply(t)
	}
	if err := deleteRow(t, drains, name); !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

// RemoveKey revokes a member's key for good, even if its row has never arrived, and pauses
// its sandboxes. Only a control node may.
func (m *Membership) RemoveKey(ctx context.Context, name string, key identity.Key) error {
	switch self := m.tables.self; {
	case self.Authority == nil:
		return errors.New("only a control node can remove a node; run this on one")
	case key == self.Key:
		return errors.New("a node cannot remove itself; run this on another control node")
	}
	_, err := m.tables.write(ctx, func(t txn) error {
		if err := mayWriteRoutes(t); err != nil {
			return err
		}
		return removeNode(t, name, key)
	})
	return err
}

func removeNode(t txn, name string, key identity.Key) error {
	var value row.Fields
	value.At[nodeName] = name
	if err := putSigned(t, removals, key.String(), value.Encode()); err != nil {
		return err
	}
	if _, err := readNode(&t.View, name); err == nil {
		return nil // another key has the name, and its sandboxes
	}
	for _, r := range onWorker(&t.View, name) {
		c := columnsOf(r)
		c.State = "paused"
		e := edit{table: Sandboxes, key: r.Key, was: engine.Stored{Row: r}, stamp: t.NextStamp(r)}
		if err := sandboxEdit(t, e, c).apply(t); err != nil {
			return err
		}
	}
	return setDraining(t, name, false)
}
