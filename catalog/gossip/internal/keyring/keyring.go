// Package keyring holds the key that encrypts gossip, and changes it without an outage.
//
// Members hand each other the key over mTLS, and the highest (epoch, hash) wins.
// A new key is accepted at once, used for sending once it has had time to
// spread, and some time after that it is the only one accepted.
package keyring

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// SpreadTime is how long after a rotation members still send with the old key.
	SpreadTime = 15 * time.Second
	// OverlapTime is how long after that they still accept it.
	OverlapTime = 15 * time.Second

	// maxBarred bounds the removed members that a key names. Older removals have long spread.
	maxBarred   = 64
	secretSize  = 32
	fileVersion = 1

	purpose identity.Purpose = "gossip-key/1"
)

// A Key is one gossip key. Epoch 0 is a stand-in that a node draws for itself
// until it meets a member; all later epochs are signed by the mesh's CA.
type Key struct {
	Epoch  uint32 `json:"epoch"`
	Secret []byte `json:"secret"`
	// Barred members are never handed the key, not even by a node that has yet to hear of their removal.
	Barred    []identity.Key `json:"barred,omitempty"`
	Signature []byte         `json:"signature,omitempty"`
}

// An ID names a key without giving it away. The higher ID wins.
type ID struct {
	Epoch uint32
	Hash  uint64
}

// After reports whether id wins over other.
func (id ID) After(other ID) bool {
	return cmp.Or(cmp.Compare(id.Epoch, other.Epoch), cmp.Compare(id.Hash, other.Hash)) > 0
}

func (k Key) id() ID {
	hash := sha256.Sum256(k.signed())
	return ID{k.Epoch, binary.BigEndian.Uint64(hash[:])}
}

func (k Key) signed() []byte {
	msg := append(binary.BigEndian.AppendUint32(nil, k.Epoch), k.Secret...)
	for _, barred := range k.Barred {
		msg = append(msg, barred[:]...)
	}
	return msg
}

func (k Key) check(mesh identity.Mesh) error {
	if len(k.Secret) != secretSize || len(k.Barred) > maxBarred {
		return errors.New("the gossip key is malformed")
	}
	if k.Epoch > 0 && !mesh.Key.Verify(purpose, k.signed(), k.Signature) {
		return errors.New("the gossip key is not signed by this mesh")
	}
	return nil
}

func newSecret() []byte {
	secret := make([]byte, secretSize)
	_, _ = rand.Read(secret) // documented never to fail
	return secret
}

// An Offer is what one member tells another about the key.
type Offer struct {
	Key   Key
	Old   []byte        // the secret that Key replaces, while it is still accepted
	UseIn time.Duration // until members send with Key; negative once they do
}

// A Ring is a node's gossip keys. It is safe for concurrent use.
type Ring struct {
	path    string
	self    *identity.Self
	keyring *memberlist.Keyring
	saving  chan struct{} // held while the file is written
	changed wait.Signal   // wakes Run

	mu    sync.Mutex // guards what follows, and changes to keyring
	key   Key
	id    ID
	old   []byte    // nil outside a rotation
	useAt time.Time // zero for the key that the ring was opened with
	saved ID
}

type file struct {
	Version int `json:"version"`
	Key
}

// Open loads the key at path. Without a file the ring starts with a stand-in.
func Open(path string, self *identity.Self) (*Ring, error) {
	key, err := load(path, self.Mesh)
	if errors.Is(err, fs.ErrNotExist) {
		key = Key{Secret: newSecret()}
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w; delete it, and the node fetches the key from its peers", path, err)
	}
	keyring, err := memberlist.NewKeyring(nil, key.Secret)
	if err != nil {
		return nil, err
	}
	return &Ring{
		path: path, self: self, keyring: keyring, saving: make(chan struct{}, 1), changed: wait.NewSignal(),
		key: key, id: key.id(), saved: key.id(),
	}, nil
}

func load(path string, mesh identity.Mesh) (Key, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Key{}, err
	}
	var f file
	if err := json.Unmarshal(text, &f); err != nil {
		return Key{}, fmt.Errorf("it is damaged: %w", err)
	}
	if f.Version != fileVersion {
		return Key{}, fmt.Errorf("it has format %d and this build reads %d", f.Version, fileVersion)
	}
	return f.Key, f.check(mesh)
}

// Save writes the newest key to disk unless it is there.
func (r *Ring) Save() error {
	r.saving <- struct{}{}
	defer func() { <-r.saving }()
	r.mu.Lock()
	key, id, saved := r.key, r.id, r.saved
	r.mu.Unlock()
	if id == saved {
		return nil
	}
	text, err := json.Marshal(file{fileVersion, key})
	if err == nil {
		err = durable.WriteFile(r.path, text, 0o600)
	}
	if err != nil {
		return fmt.Errorf("save the gossip key: %w", err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.saved = id
	return nil
}

// Keyring returns the keys in the form that memberlist reads.
func (r *Ring) Keyring() *memberlist.Keyring { return r.keyring }

// ID names the newest key.
func (r *Ring) ID() ID {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.id
}

// Bars reports whether the newest key must be kept from a member.
func (r *Ring) Bars(member identity.Key) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Contains(r.key.Barred, member)
}

// Offer returns what to tell a member about the key.
func (r *Ring) Offer(to identity.Key, now time.Time) (Offer, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.Contains(r.key.Barred, to) {
		return Offer{}, errors.New("the gossip key is barred to that member")
	}
	return Offer{Key: r.key, Old: r.old, UseIn: max(r.useAt.Sub(now), -OverlapTime)}, nil
}

// Take adopts an offered key if it wins over the ring's own, and reports whether it did.
func (r *Ring) Take(offer Offer, now time.Time) (bool, error) {
	if len(offer.Old) != secretSize {
		offer.Old = nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	// The file holds only the newest key, so a node that restarts during a rotation must learn the old one again.
	resumes := offer.Key.id() == r.id && r.useAt.IsZero() && offer.Old != nil
	if !resumes && !offer.Key.id().After(r.id) {
		return false, nil
	}
	if err := offer.Key.check(r.self.Mesh); err != nil {
		return false, err
	}
	barred := r.key.Barred
	if err := r.install(offer.Key, offer.Old, now.Add(min(offer.UseIn, SpreadTime)), now); err != nil {
		return true, err
	}
	// When two control nodes each remove a member, the winning key may have reached the other's.
	if last := len(barred) - 1; last >= 0 && r.self.Authority != nil && !slices.Contains(r.key.Barred, barred[last]) {
		return true, r.rotate(barred, now)
	}
	return true, nil
}

// Rotate draws the next epoch's key, to be kept from the members named. It needs a control node.
func (r *Ring) Rotate(barred []identity.Key, now time.Time) error {
	if r.self.Authority == nil {
		return errors.New("only a control node can rotate the gossip key")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.rotate(barred, now)
}

func (r *Ring) rotate(barred []identity.Key, now time.Time) error {
	earlier := slices.DeleteFunc(slices.Clone(r.key.Barred), func(k identity.Key) bool { return slices.Contains(barred, k) })
	barred = append(earlier, barred...)
	key := Key{Epoch: r.key.Epoch + 1, Secret: newSecret(), Barred: barred[max(0, len(barred)-maxBarred):]}
	key.Signature = r.self.Authority.Sign(purpose, key.signed())
	if r.key.Epoch == 0 {
		return r.install(key, nil, now, now)
	}
	return r.install(key, r.keyring.GetPrimaryKey(), now.Add(SpreadTime), now)
}

func (r *Ring) install(key Key, old []byte, useAt, now time.Time) error {
	r.key, r.id, r.old, r.useAt = key, key.id(), old, useAt
	r.changed.Raise()
	_, err := r.advance(now)
	return err
}

// Advance moves a rotation along. It returns how soon to call it again, or 0 if none is under way.
func (r *Ring) Advance(now time.Time) (time.Duration, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.advance(now)
}

func (r *Ring) advance(now time.Time) (time.Duration, error) {
	send, next := r.key.Secret, r.useAt.Add(OverlapTime).Sub(now)
	if r.old != nil && now.Before(r.useAt) {
		send, next = r.old, r.useAt.Sub(now)
	}
	err := errors.Join(r.keyring.AddKey(r.key.Secret), r.keyring.AddKey(send), r.keyring.UseKey(send))
	if r.old != nil && next > 0 {
		return next, errors.Join(err, r.keyring.AddKey(r.old))
	}
	r.old = nil
	// Last first: RemoveKey shifts the later keys within a slice that memberlist reads without a lock.
	for _, secret := range slices.Backward(r.keyring.GetKeys()) {
		if !bytes.Equal(secret, send) {
			err = errors.Join(err, r.keyring.RemoveKey(secret))
		}
	}
	return 0, err
}
