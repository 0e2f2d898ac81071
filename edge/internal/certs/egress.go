package certs

import (
	"bytes"
	"crypto"
	"crypto/tls"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// EgressAuthority is the CA that sandboxes trust for the hosts of their secrets. It signs for
// other people's names, so it is kept apart from [Authority], which browsers trust.
const EgressAuthority sealed.Rotating[[]byte] = "egress-ca"

// maxEgressLeaves bounds the cache. Under a secret for *.example.com a sandbox can ask for any number of names.
const maxEgressLeaves = 1024

// NewEgressAuthority makes such a CA.
func NewEgressAuthority(mesh identity.MeshID, now time.Time) (der []byte, _ crypto.Signer, _ error) {
	return newAuthority("sandmesh egress CA", mesh, now)
}

// An EgressIssuer signs leaves with the [EgressAuthority] that is in use. It is safe for concurrent use.
type EgressIssuer struct {
	records sealed.Reader
	ring    *vault.Keyring
	now     func() time.Time
	signer  atomic.Pointer[egressSigner]
}

// An egressSigner is one CA, with its leaves and the one key that they share.
type egressSigner struct {
	ca     *authority
	key    crypto.Signer
	leaves *lru.Cache[string, *tls.Certificate]
}

// NewEgressIssuer returns an issuer, which reads nothing until it is asked.
func NewEgressIssuer(records sealed.Reader, ring *vault.Keyring, now func() time.Time) *EgressIssuer {
	return &EgressIssuer{records: records, ring: ring, now: now}
}

// Leaf returns a certificate for a host. The caller has checked that a secret covers it.
func (i *EgressIssuer) Leaf(host string) (*tls.Certificate, error) {
	now := i.now()
	s, err := i.current(now)
	if err != nil {
		return nil, err
	}
	if leaf, ok := s.leaves.Get(host); ok && leaf.Leaf.NotAfter.Sub(now) > leafLife/2 {
		return leaf, nil
	}
	leaf, err := s.ca.issue(s.key, []string{host}, nil, now)
	if err == nil {
		s.leaves.Add(host, leaf)
	}
	return leaf, err
}

func (i *EgressIssuer) current(now time.Time) (*egressSigner, error) {
	good, _, err := EgressAuthority.Good(i.records, now)
	if err != nil {
		return nil, err
	}
	if s := i.signer.Load(); s != nil && bytes.Equal(s.ca.cert.Raw, good[0].Public) {
		return s, nil
	}
	s := new(egressSigner)
	if s.ca, err = openVersion(good[0], i.ring, time.Time{}); err != nil {
		return nil, err
	}
	if s.key, err = NewKey(); err != nil {
		return nil, err
	}
	s.leaves, _ = lru.New[string, *tls.Certificate](maxEgressLeaves) // fails only for a size below 1
	i.signer.Store(s)
	return s, nil
}
