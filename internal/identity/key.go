// Package identity says who a node is: its key, the certificate that grants its
// roles, the addresses and subkeys derived from them, and what it may sign or unseal.
//
// A node is its Ed25519 key. Certificates never expire and are checked without
// a clock, so neither a dead control node nor a wrong date stops the mesh.
// Removal is recorded in the catalog, and callers check it there.
package identity

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"

	"golang.org/x/crypto/curve25519"
)

// A Key is an Ed25519 public key.
type Key [ed25519.PublicKeySize]byte

func (k Key) String() string { return hex.EncodeToString(k[:]) }

// Verify reports whether sig is k's signature of msg for the given purpose.
func (k Key) Verify(purpose Purpose, msg, sig []byte) bool {
	return ed25519.Verify(k[:], purpose.bind(msg), sig)
}

// A Purpose names what a signature is for, such as "preamble/1", so that a
// signature made for one format is worthless in another. It holds no NUL.
type Purpose string

func (p Purpose) bind(msg []byte) []byte {
	const prefix = "sandmesh "
	bound := make([]byte, 0, len(prefix)+len(p)+1+len(msg))
	bound = append(append(bound, prefix...), p...)
	return append(append(bound, 0), msg...)
}

// A PrivateKey is the secret half of a [Key].
type PrivateKey struct {
	secret ed25519.PrivateKey
}

// NewPrivateKey draws a fresh key.
func NewPrivateKey() PrivateKey {
	seed := randomSecret()
	return PrivateKey{ed25519.NewKeyFromSeed(seed[:])}
}

// Public returns the half that others may know.
func (p PrivateKey) Public() Key { return Key(p.secret[ed25519.SeedSize:]) }

// Sign signs msg for the given purpose.
func (p PrivateKey) Sign(purpose Purpose, msg []byte) []byte {
	return ed25519.Sign(p.secret, purpose.bind(msg))
}

// WireGuard derives the node's WireGuard key pair, so that a node has one secret to keep.
func (p PrivateKey) WireGuard() (private, public [32]byte) {
	private = derive(p.secret.Seed(), "sandmesh wireguard/1")
	private[0] &= 248 // clamped as RFC 7748 asks, which is how devices report it back
	private[31] = private[31]&127 | 64
	curve25519.ScalarBaseMult(&public, &private)
	return private, public
}

func derive(secret []byte, label string) [32]byte {
	key, err := hkdf.Key(sha256.New, secret, nil, label, 32)
	if err != nil {
		panic(err) // only for lengths beyond 255 hashes
	}
	return [32]byte(key)
}

func randomSecret() (secret [32]byte) {
	_, _ = rand.Read(secret[:]) // documented never to fail
	return secret
}
