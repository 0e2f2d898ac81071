package vault

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Rotator, on a control node, makes the vault's keys and gives them to the members that need them.
type Rotator struct {
	ring    *Keyring
	records *catalog.RecordWriter
	log     *slog.Logger
	turn    chan struct{} // held for the whole of a Reconcile
}

// NewRotator returns the rotator of a control node's store.
func NewRotator(self *identity.Self, store *catalog.Store, log *slog.Logger) *Rotator {
	return &Rotator{ring: NewKeyring(self, store.Reader()), records: store.RecordWriter, log: log, turn: make(chan struct{}, 1)}
}

// Reconcile wraps the heads for every edge and control node that lacks them, and
// makes a new key if all are exposed. Newcomers are such nodes that have no row yet.
// If a new key is needed and the mesh cannot have one, the error is a [*catalog.LevelError].
func (r *Rotator) Reconcile(ctx context.Context, newcomers ...identity.Key) error {
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// Counted first: the members that are read afterwards then hold none of these.
	removals, err := r.ring.reader.CountRemoved()
	if err != nil || removals == 0 {
		return err
	}
	if err := r.ring.reader.RequireLevel(catalog.Level2, "a new vault key"); err != nil {
		return err
	}
	heads, err := readHeads(r.ring.reader)
	if err != nil {
		return err
	}
	members, err := r.members(heads, newcomers)
	switch {
	case err != nil:
		return err
	case slices.ContainsFunc(heads, func(h head) bool { return h.Removals > removals }):
		return errors.New("another control node has made a vault key after a removal that this one has yet to hear of")
	case !slices.ContainsFunc(heads, func(h head) bool { return !h.exposed }):
		return r.rotate(ctx, heads, members, removals)
	}
	for _, h := range heads {
		lacking := slices.DeleteFunc(slices.Clone(members), func(m identity.Key) bool { return slices.Contains(h.holders, m) })
		if len(lacking) == 0 {
			continue
		}
		key, err := r.ring.key(h.id)
		if err == nil {
			err = r.wrap(ctx, key, lacking)
		}
		if err != nil && !errors.Is(err, ErrNoKey) { // its maker has yet to wrap it for this node
			return err
		}
	}
	return nil
}

// members lists who should hold the keys. The holders so far count too, as one may never have run.
func (r *Rotator) members(heads []head, newcomers []identity.Key) ([]identity.Key, error) {
	members := append([]identity.Key{r.ring.self.Key}, newcomers...)
	for _, h := range heads {
		members = append(members, h.holders...)
	}
	nodes, err := r.ring.reader.Nodes()
	for _, n := range nodes {
		if n.Roles.Has(identity.Edge | identity.Control) {
			members = append(members, n.Key)
		}
	}
	slices.SortFunc(members, func(a, b identity.Key) int { return slices.Compare(a[:], b[:]) })
	return slices.Compact(members), err
}

// rotate replaces the heads by a new key. The key's own record is the commit: until
// then its wraps mean nothing, and after it the replaced keys' are not needed. Those
// for removed members stay, so that no order of arrival makes an exposed key look safe.
func (r *Rotator) rotate(ctx context.Context, heads []head, members []identity.Key, removals int) error {
	if removed, err := r.ring.reader.Removed(r.ring.self.Key); removed || err != nil {
		return err // a key that a removed node made would be exposed from the start
	}
	key, record := identity.NewVault(), keyRecord{Format: keyFormat, Replaces: map[keyID][]byte{}, Removals: removals}
	for _, h := range heads {
		old, err := r.ring.key(h.id)
		switch {
		case h.id == founding, errors.Is(err, ErrNoKey): // everyone has the one, and the other stays a head
		case err != nil:
			return err
		default:
			record.Replaces[h.id] = key.SealVault(old)
		}
	}
	if err := r.wrap(ctx, key, members); err != nil {
		return err
	}
	value, _ := json.Marshal(record) // numbers and bytes always marshal
	if err := r.records.PutRecord(ctx, catalog.Record{Kind: catalog.VaultRecord, Key: keyPrefix + string(idOf(key)), Value: value}); err != nil {
		return fmt.Errorf("store the new vault key: %w", err)
	}
	r.log.Info("rotated the vault key", "id", idOf(key), "holders", len(members))
	for _, h := range heads {
		if record.Replaces[h.id] == nil {
			continue
		}
		for _, member := range h.holders {
			_ = r.records.DeleteRecord(ctx, catalog.VaultRecord, wrapKey(h.id, member)) // one that stays only takes space
		}
	}
	return nil
}

func (r *Rotator) wrap(ctx context.Context, key *identity.Vault, members []identity.Key) error {
	for _, member := range members {
		wrapped, err := key.WrapFor(member)
		if err != nil { // one odd key must not keep the vault from the others
			r.log.Warn("cannot give the vault key to a member", "err", err)
			continue
		}
		if err := r.records.PutRecord(ctx, catalog.Record{Kind: catalog.VaultRecord, Key: wrapKey(idOf(key), member), Value: wrapped}); err != nil {
			return fmt.Errorf("give the vault key to a member: %w", err)
		}
	}
	return nil
}
