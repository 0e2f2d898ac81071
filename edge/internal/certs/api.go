package certs

import (
	"crypto"
	"time"

	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// publicHalf stands for a key that another process holds. It cannot sign.
type publicHalf struct {
	crypto.Signer
	key crypto.PublicKey
}

func (h publicHalf) Public() crypto.PublicKey { return h.key }

// Certify signs a leaf for a public key with the mesh's CA, and returns it in DER.
func Certify(records sealed.Reader, ring *vault.Keyring, key crypto.PublicKey, names []string, now time.Time) ([]byte, error) {
	ca, err := openAuthority(records, ring, now)
	if err != nil {
		return nil, err
	}
	leaf, err := ca.issue(publicHalf{key: key}, names, nil, now)
	if err != nil {
		return nil, err
	}
	return leaf.Certificate[0], nil
}
