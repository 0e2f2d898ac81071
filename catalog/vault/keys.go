// Package vault seals secrets so that they can spread through the catalog and stay
// closed to workers, and to nodes that were removed before they were sealed.
//
// A mesh begins with its founding key, which edge and control nodes receive when
// they join. Every later key lives in the catalog, in records that only control
// nodes may sign:
//
//	key/<id>            the key's predecessors, sealed under it
//	wrap/<id>/<member>  the key, encrypted to one member's own key
//
// So a service needs nothing but the catalog file and its node's key, and a node
// that was down finds the new key among the rows that it catches up on. The keys
// that no other has replaced are the heads. Whoever holds the heads can open all
// that was ever sealed, so nothing is sealed again, and only heads need wraps.
// There is one head, unless two control nodes rotated at once.
//
// The wraps are also the evidence of who holds a key. A head is exposed once one
// of its holders is removed, and nothing is sealed under it from then on. A removal
// does not say what roles a node had, so any removal exposes the founding key.
// Rotation is thus a rule and not an event: a [Rotator] makes a new key whenever
// every head is exposed. That rule also covers a crash between a removal and its
// rotation, removals on both sides of a partition, and those before an upgrade.
package vault

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	keyPrefix  = "key/"
	wrapPrefix = "wrap/"
	keyFormat  = 1
	idSize     = 8
)

// A keyID names a key by a hash of it, in hex. The founding key's is empty.
type keyID string

const founding keyID = ""

func idOf(key *identity.Vault) keyID {
	hash := key.Derive("vault-id/1")
	return keyID(hex.EncodeToString(hash[:idSize]))
}

func wrapsOf(id keyID) string { return wrapPrefix + string(id) + "/" }

func wrapKey(id keyID, member identity.Key) string { return wrapsOf(id) + member.String() }

// A keyRecord is the value of key/<id>. Its format is also that of the key's wraps.
type keyRecord struct {
	Format   int              `json:"format"`
	Replaces map[keyID][]byte `json:"replaces,omitempty"`
	// Removals is how many removals its maker knew of. A control node that knows
	// of fewer might wrap it for a removed member, and so wraps it for nobody.
	Removals int `json:"removals"`
}

// readKeys returns every key but the founding one.
func readKeys(reader *catalog.Reader) (map[keyID]keyRecord, error) {
	records, err := reader.Records(catalog.VaultRecord, keyPrefix)
	if err != nil {
		return nil, fmt.Errorf("read the vault's keys: %w", err)
	}
	keys := make(map[keyID]keyRecord, len(records))
	for _, r := range records {
		var key keyRecord
		if json.Unmarshal(r.Value, &key) != nil || key.Format != keyFormat {
			return nil, fmt.Errorf("vault %s has format %d and this build reads %d: upgrade sandmesh", r.Key, key.Format, keyFormat)
		}
		keys[keyID(strings.TrimPrefix(r.Key, keyPrefix))] = key
	}
	return keys, nil
}

// A head is a key that no other has replaced.
type head struct {
	keyRecord
	id      keyID
	holders []identity.Key // without the removed ones
	exposed bool
}

// readHeads returns the heads in the order of their ids. Until there is a later key, the founding key is the one head.
func readHeads(reader *catalog.Reader) ([]head, error) {
	keys, err := readKeys(reader)
	if err != nil {
		return nil, err
	}
	if len(keys) == 0 {
		removals, err := reader.CountRemoved()
		return []head{{id: founding, exposed: removals > 0}}, err
	}
	current := maps.Clone(keys)
	for _, key := range keys {
		for id := range key.Replaces {
			delete(current, id)
		}
	}
	var heads []head
	for _, id := range slices.Sorted(maps.Keys(current)) {
		h := head{keyRecord: keys[id], id: id}
		if h.holders, h.exposed, err = readHolders(reader, id); err != nil {
			return nil, err
		}
		heads = append(heads, h)
	}
	return heads, nil
}

// readHolders returns the members that a key was wrapped for, and whether any other was, who is removed.
func readHolders(reader *catalog.Reader, id keyID) (holders []identity.Key, exposed bool, err error) {
	wraps, err := reader.Records(catalog.VaultRecord, wrapsOf(id))
	if err != nil {
		return nil, false, fmt.Errorf("read who holds the vault's key: %w", err)
	}
	for _, wrap := range wraps {
		raw, err := hex.DecodeString(strings.TrimPrefix(wrap.Key, wrapsOf(id)))
		if err != nil || len(raw) != len(identity.Key{}) {
			return nil, false, fmt.Errorf("vault %s names no member", wrap.Key)
		}
		switch removed, err := reader.Removed(identity.Key(raw)); {
		case err != nil:
			return nil, false, err
		case removed:
			exposed = true
		default:
			holders = append(holders, identity.Key(raw))
		}
	}
	return holders, exposed, nil
}
