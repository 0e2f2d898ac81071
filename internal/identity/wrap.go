package identity

import (
	"crypto/ecdh"
	"crypto/hpke"
	"crypto/sha512"
	"errors"
	"fmt"

	"filippo.io/edwards25519"
)

// wrapInfo binds a wrapped key to this use and this format.
const wrapInfo = "sandmesh vault-wrap/1"

// NewVault draws a vault key.
func NewVault() *Vault { return &Vault{randomSecret()} }

// WrapFor encrypts the vault's key so that one member alone can read it, by HPKE.
//
// It encrypts to the X25519 form of the member's own key, and not to a key that the
// member announces, so that it works for a node that was admitted and has never run.
func (v *Vault) WrapFor(member Key) ([]byte, error) {
	point, err := new(edwards25519.Point).SetBytes(member[:])
	if err != nil {
		return nil, fmt.Errorf("the key %s: %w", member, err)
	}
	recipient, err := hpke.DHKEM(ecdh.X25519()).NewPublicKey(point.BytesMontgomery())
	if err != nil {
		return nil, fmt.Errorf("the key %s: %w", member, err)
	}
	return hpke.Seal(recipient, hpke.HKDFSHA256(), hpke.ChaCha20Poly1305(), []byte(wrapInfo), v.key[:])
}

// Unwrap reverses [Vault.WrapFor].
func (p PrivateKey) Unwrap(wrapped []byte) (*Vault, error) {
	scalar := sha512.Sum512(p.secret.Seed()) // as Ed25519 expands its seed
	recipient, err := hpke.DHKEM(ecdh.X25519()).NewPrivateKey(scalar[:32])
	if err != nil {
		return nil, err
	}
	return vaultOf(hpke.Open(recipient, hpke.HKDFSHA256(), hpke.ChaCha20Poly1305(), []byte(wrapInfo), wrapped))
}

// SealVault is [Vault.Seal] for another vault's key.
func (v *Vault) SealVault(other *Vault) []byte { return v.Seal(wrapInfo, other.key[:]) }

// OpenVault reverses [Vault.SealVault].
func (v *Vault) OpenVault(sealed []byte) (*Vault, error) { return vaultOf(v.Open(wrapInfo, sealed)) }

func vaultOf(key []byte, err error) (*Vault, error) {
	if err != nil {
		return nil, err
	}
	if len(key) != vaultKeySize {
		return nil, errors.New("a vault key has the wrong size")
	}
	return &Vault{[vaultKeySize]byte(key)}, nil
}
