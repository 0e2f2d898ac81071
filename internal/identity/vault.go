package identity

import (
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"

	"golang.org/x/crypto/chacha20poly1305"
)

const (
	vaultKeySize = chacha20poly1305.KeySize
	sealVersion  = 1
	sealHeader   = 1 + chacha20poly1305.NonceSizeX // version, nonce
)

// A Vault seals private keys so that they can spread through the catalog and
// still be unreadable to workers. Edge and control nodes share its key, which
// they receive when they join; so a later edge can open what was sealed before.
type Vault struct {
	key [vaultKeySize]byte
}

// Seal encrypts a secret. The name must be given again to open it, so one
// sealed value cannot stand in for another.
func (v *Vault) Seal(name string, secret []byte) []byte {
	header := make([]byte, sealHeader, sealHeader+len(secret)+chacha20poly1305.Overhead)
	header[0] = sealVersion
	_, _ = rand.Read(header[1:]) // documented never to fail
	return v.aead().Seal(header, header[1:], secret, []byte(name))
}

// Open reverses [Vault.Seal].
func (v *Vault) Open(name string, sealed []byte) ([]byte, error) {
	if len(sealed) < sealHeader {
		return nil, errors.New("sealed value is cut short")
	}
	if sealed[0] != sealVersion {
		return nil, fmt.Errorf("sealed value has format %d and this build reads %d: upgrade sandmesh", sealed[0], sealVersion)
	}
	secret, err := v.aead().Open(nil, sealed[1:sealHeader], sealed[sealHeader:], []byte(name))
	if err != nil {
		return nil, fmt.Errorf("unseal %s: %w", name, err)
	}
	return secret, nil
}

// Derive returns a key that every holder of the vault has for a purpose, and that tells nothing of any other.
func (v *Vault) Derive(purpose string) [32]byte {
	key, err := hkdf.Key(sha256.New, v.key[:], nil, "sandmesh "+purpose, 32)
	if err != nil {
		panic(err) // only for a key of another size
	}
	return [32]byte(key)
}

func (v *Vault) aead() cipher.AEAD {
	aead, err := chacha20poly1305.NewX(v.key[:])
	if err != nil {
		panic(err) // only for a key of another size
	}
	return aead
}
