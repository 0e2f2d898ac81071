package sealed

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
)

// A Rotating is the name of a secret record whose key can be replaced with a time in
// which both are good. T is the type of the key's public half.
//
// The successor waits in a second record, with the time from which it alone is good.
// Nobody writes at that time: each reader compares it with its own clock, so the change
// needs no node to be running. The next rotation moves it to the first record.
type Rotating[T any] string

const nextSuffix = "/next"

// successor is the public half of the second record.
type successor[T any] struct {
	Public T         `json:"public"`
	From   time.Time `json:"from"`
}

// A Version is one of the keys that a [Rotating] has had.
type Version[T any] struct {
	Public T
	record catalog.Record
}

// Key opens the private half.
func (v Version[T]) Key(ring *vault.Keyring) (crypto.Signer, error) { return openKey(ring, v.record) }

// Good returns the key that is in use, and then its successor if it has one. Until is
// when that takes over, and zero without one. Any member can read this much.
func (r Rotating[T]) Good(records Reader, now time.Time) (good []Version[T], until time.Time, err error) {
	next, err := records.Record(catalog.SecretRecord, string(r)+nextSuffix)
	if err == nil {
		s, err := Public[successor[T]](next)
		good = []Version[T]{{s.Public, next}}
		if err != nil || !now.Before(s.From) {
			return good, time.Time{}, err
		}
		until = s.From
	} else if !errors.Is(err, catalog.ErrNotFound) {
		return nil, until, fmt.Errorf("read the %s key: %w", r, err)
	}
	first, err := records.Record(catalog.SecretRecord, string(r))
	if err != nil {
		return nil, until, fmt.Errorf("read the %s key: %w", r, err)
	}
	public, err := Public[T](first)
	return append([]Version[T]{{public, first}}, good...), until, err
}

// Found makes the record of a new mesh's key.
func (r Rotating[T]) Found(ring *vault.Keyring, public T, key crypto.Signer) (catalog.Record, error) {
	return Seal(ring, catalog.SecretRecord, string(r), public, key)
}

// A Rotation says when a new key takes over, and what it takes to store one.
type Rotation struct {
	Ring     *vault.Keyring
	Reader   Reader
	Writer   Writer
	Now      time.Time
	From     time.Time // at or before Now, it takes over at once
	KeepTime bool      // a successor that is waiting already keeps its own From
}

// Rotate stores a successor, and returns it with the time from which it alone is good.
// Clients may have taken one that is waiting already, so that stays the successor,
// unless a node that knows it may have been removed since.
func (r Rotating[T]) Rotate(ctx context.Context, how Rotation, draw func() (T, crypto.Signer, error)) (public T, from time.Time, err error) {
	good, until, err := r.Good(how.Reader, how.Now)
	if err != nil {
		return public, from, err
	}
	public, key, err := r.waiting(how.Ring, good)
	if key != nil && (how.KeepTime || how.From.Equal(until)) {
		return public, until, nil
	}
	if err == nil && key == nil {
		public, key, err = draw()
	}
	if err != nil {
		return public, from, err
	}
	from = how.From
	if !from.After(how.Now) { // no edge's clock is asked, as one may be behind
		if err := put(ctx, how, string(r), public, key); err != nil {
			return public, from, err
		}
		return public, from, how.Writer.DeleteRecord(ctx, catalog.SecretRecord, string(r)+nextSuffix)
	}
	if inUse := good[0]; inUse.record.Key != string(r) {
		old, err := inUse.Key(how.Ring)
		if err == nil {
			err = put(ctx, how, string(r), inUse.Public, old)
		}
		if err != nil {
			return public, from, err
		}
	}
	return public, from, put(ctx, how, string(r)+nextSuffix, successor[T]{public, from}, key)
}

// waiting returns the successor that can be kept, or a nil key.
func (Rotating[T]) waiting(ring *vault.Keyring, good []Version[T]) (public T, key crypto.Signer, err error) {
	if len(good) == 1 {
		return public, nil, nil
	}
	if outdated, err := Outdated(ring, good[1].record); outdated || err != nil {
		return public, nil, err
	}
	key, err = good[1].Key(ring)
	return good[1].Public, key, err
}

func put[T any](ctx context.Context, how Rotation, name string, public T, key crypto.Signer) error {
	record, err := Seal(how.Ring, catalog.SecretRecord, name, public, key)
	if err != nil {
		return err
	}
	return how.Writer.PutRecord(ctx, record)
}
