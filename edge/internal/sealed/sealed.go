// Package sealed is the format of the records that hold a private key. Any member
// can read a record's public half; only edges and control nodes can open the key.
package sealed

import (
	"context"
	"crypto"
	"crypto/x509"
	"encoding/json"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
)

// format is the version of every record value that the edges write.
const format = 1

// A Reader reads records. A missing one is [catalog.ErrNotFound].
type Reader interface {
	Record(kind catalog.RecordKind, key string) (catalog.Record, error)
	Records(kind catalog.RecordKind, prefix string) ([]catalog.Record, error)
}

// A Writer writes records through the node.
type Writer interface {
	PutRecord(ctx context.Context, r catalog.Record) error
	DeleteRecord(ctx context.Context, kind catalog.RecordKind, key string) error
}

type envelope[T any] struct {
	Format int    `json:"format"`
	Public T      `json:"public"`
	Key    []byte `json:"key,omitempty"` // PKCS #8, sealed under the record's kind and key
}

// Plain makes a record that holds no key.
func Plain[T any](kind catalog.RecordKind, name string, public T) (catalog.Record, error) {
	return encode(kind, name, envelope[T]{Public: public})
}

// Seal makes a record of a private key and what may be known about it.
func Seal[T any](ring *vault.Keyring, kind catalog.RecordKind, name string, public T, key crypto.PrivateKey) (catalog.Record, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return catalog.Record{}, fmt.Errorf("encode the key of %s: %w", name, err)
	}
	sealed, err := ring.Seal(string(kind)+"/"+name, der)
	if err != nil {
		return catalog.Record{}, err
	}
	return encode(kind, name, envelope[T]{Public: public, Key: sealed})
}

func encode[T any](kind catalog.RecordKind, name string, e envelope[T]) (catalog.Record, error) {
	e.Format = format
	value, err := json.Marshal(e)
	if err != nil {
		return catalog.Record{}, fmt.Errorf("encode record %s: %w", name, err)
	}
	return catalog.Record{Kind: kind, Key: name, Value: value}, nil
}

// Public returns the half of a record that is not sealed.
func Public[T any](r catalog.Record) (T, error) {
	e, err := decode[T](r)
	return e.Public, err
}

// Open returns both halves of a record.
func Open[T any](ring *vault.Keyring, r catalog.Record) (public T, key crypto.Signer, err error) {
	if public, err = Public[T](r); err == nil {
		key, err = openKey(ring, r)
	}
	return public, key, err
}

func openKey(ring *vault.Keyring, r catalog.Record) (crypto.Signer, error) {
	e, err := decode[json.RawMessage](r)
	if err != nil {
		return nil, err
	}
	der, err := ring.Open(string(r.Kind)+"/"+r.Key, e.Key)
	if err != nil {
		return nil, err
	}
	parsed, err := x509.ParsePKCS8PrivateKey(der)
	if err != nil {
		return nil, fmt.Errorf("read the key of %s: %w", r.Key, err)
	}
	key, ok := parsed.(crypto.Signer)
	if !ok {
		return nil, fmt.Errorf("the key of %s cannot sign", r.Key)
	}
	return key, nil
}

// Outdated reports whether a record's key was sealed before the vault's last rotation, so that a removed node may know it.
func Outdated(ring *vault.Keyring, r catalog.Record) (bool, error) {
	e, err := decode[json.RawMessage](r)
	if err != nil {
		return false, err
	}
	return ring.Outdated(e.Key)
}

func decode[T any](r catalog.Record) (envelope[T], error) {
	var e envelope[T]
	err := json.Unmarshal(r.Value, &e) // fills Format even if a newer Public does not fit
	switch {
	case e.Format > format:
		return envelope[T]{}, fmt.Errorf("record %s has format %d and this build reads %d: upgrade sandmesh", r.Key, e.Format, format)
	case err != nil:
		return envelope[T]{}, fmt.Errorf("read record %s: %w", r.Key, err)
	case e.Format != format:
		return envelope[T]{}, fmt.Errorf("record %s names no format", r.Key)
	}
	return e, nil
}
