package vault

import (
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A value under the founding key is what [identity.Vault.Seal] makes, which begins with
// the byte 1. Under a later key, this byte and the key's id come before that.
const underLaterKey = 2

var (
	// ErrNoVault means that a node without the edge or control role met a secret.
	ErrNoVault = errors.New("only edge and control nodes can use private keys: run this on one of them")
	// ErrNoKey means that a key is needed which no control node has given to this one.
	ErrNoKey = errors.New("this node has not been given the mesh's newest vault key: check that a control node is running, and try again")
)

// A Keyring is one node's view of the vault. It is safe for concurrent use.
type Keyring struct {
	self   *identity.Self
	reader *catalog.Reader // nil for a mesh that is being founded

	mu   sync.Mutex
	keys map[keyID]*identity.Vault // at most one for each rotation there has been
}

// NewKeyring returns a node's keyring. A worker's fails every call with [ErrNoVault].
func NewKeyring(self *identity.Self, reader *catalog.Reader) *Keyring {
	return &Keyring{self: self, reader: reader, keys: map[keyID]*identity.Vault{founding: self.Vault}}
}

// Founding returns the keyring of a mesh that has no catalog yet.
func Founding(self *identity.Self) *Keyring { return NewKeyring(self, nil) }

// Seal encrypts a secret under a key that no removed member holds. The name must be
// given again to open it, so one sealed value cannot stand in for another.
func (k *Keyring) Seal(name string, secret []byte) ([]byte, error) {
	id, key, err := k.current()
	if err != nil {
		return nil, err
	}
	if id == founding {
		return key.Seal(name, secret), nil
	}
	raw, err := hex.DecodeString(string(id))
	return slices.Concat([]byte{underLaterKey}, raw, key.Seal(name, secret)), err
}

// Open reverses [Keyring.Seal].
func (k *Keyring) Open(name string, sealed []byte) ([]byte, error) {
	id, rest := split(sealed)
	key, err := k.key(id)
	if err != nil {
		return nil, fmt.Errorf("unseal %s: %w", name, err)
	}
	return key.Open(name, rest)
}

func split(sealed []byte) (id keyID, rest []byte) {
	if len(sealed) <= idSize || sealed[0] != underLaterKey {
		return founding, sealed
	}
	return keyID(hex.EncodeToString(sealed[1 : 1+idSize])), sealed[1+idSize:]
}

// Outdated reports whether a value was sealed before the last rotation, so that a removed member may know it.
func (k *Keyring) Outdated(sealed []byte) (bool, error) {
	usable, err := k.usable()
	id, _ := split(sealed)
	return !slices.Contains(usable, id), err
}

// Current returns the key that seals now, to derive others from. Each rotation replaces it.
func (k *Keyring) Current() (*identity.Vault, error) {
	_, key, err := k.current()
	return key, err
}

// usable lists the keys that may seal. Below the level that has rotation, the
// founding key may although it is exposed, as old edges could open no other.
func (k *Keyring) usable() (ids []keyID, err error) {
	if k.reader == nil {
		return []keyID{founding}, nil
	}
	if level, err := k.reader.Level(); err != nil || level < catalog.Level2 {
		return []keyID{founding}, err
	}
	heads, err := readHeads(k.reader)
	for _, h := range heads {
		if !h.exposed {
			ids = append(ids, h.id)
		}
	}
	return ids, err
}

// current returns the key to seal with.
func (k *Keyring) current() (keyID, *identity.Vault, error) {
	if k.self.Vault == nil {
		return "", nil, ErrNoVault
	}
	usable, err := k.usable()
	if err != nil {
		return "", nil, err
	}
	for _, id := range usable {
		if key, err := k.key(id); !errors.Is(err, ErrNoKey) {
			return id, key, err
		}
	}
	return "", nil, ErrNoKey
}

func (k *Keyring) key(id keyID) (*identity.Vault, error) {
	if k.self.Vault == nil {
		return nil, ErrNoVault
	}
	k.mu.Lock()
	key := k.keys[id]
	k.mu.Unlock()
	if key != nil {
		return key, nil
	}
	found, err := k.unwrapAll()
	if err != nil {
		return nil, err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for id, key := range found {
		k.keys[id] = key
	}
	if found[id] == nil {
		return nil, ErrNoKey
	}
	return found[id], nil
}

// unwrapAll returns the keys that were wrapped for this node, and all that those replaced.
func (k *Keyring) unwrapAll() (map[keyID]*identity.Vault, error) {
	records, err := readKeys(k.reader)
	if err != nil {
		return nil, err
	}
	found := map[keyID]*identity.Vault{}
	var queue []keyID
	take := func(id keyID, key *identity.Vault, err error) {
		if err == nil && idOf(key) == id && found[id] == nil { // a damaged record must not close the other keys
			found[id], queue = key, append(queue, id)
		}
	}
	for id := range records {
		wrap, err := k.reader.Record(catalog.VaultRecord, wrapKey(id, k.self.Key))
		if errors.Is(err, catalog.ErrNotFound) {
			continue
		} else if err != nil {
			return nil, fmt.Errorf("read the vault's key: %w", err)
		}
		key, err := k.self.Unwrap(wrap.Value)
		take(id, key, err)
	}
	for ; len(queue) > 0; queue = queue[1:] {
		for id, sealed := range records[queue[0]].Replaces {
			key, err := found[queue[0]].OpenVault(sealed)
			take(id, key, err)
		}
	}
	return found, nil
}
