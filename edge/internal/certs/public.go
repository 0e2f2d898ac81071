package certs

import (
	"cmp"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// PublicPrefix starts the key of a public certificate's record. One name follows:
// a host, or a wildcard such as "*.example.com". A certificate with several
// names has a record for each, so that a handshake finds it by key.
const PublicPrefix = "public/"

// RSAPrefix is [PublicPrefix] for an RSA certificate that was imported beside one
// of another kind. It is served to the clients that cannot use that one.
const RSAPrefix = "rsa/"

// A Source is where a certificate came from.
type Source string

// The sources. Their values are stored.
const (
	Imported Source = "import"
	ACME     Source = "acme"
	MeshCA   Source = "mesh"
)

// A Public is the readable half of a certificate from outside the mesh.
type Public struct {
	Source Source   `json:"source"`
	Chain  [][]byte `json:"chain"`          // DER, leaf first
	Root   []byte   `json:"root,omitempty"` // DER, if it was imported too; it is not served
}

// NewPublic describes a chain, leaf first.
func NewPublic(source Source, chain []*x509.Certificate) Public {
	p := Public{Source: source}
	for _, cert := range chain {
		p.Chain = append(p.Chain, cert.Raw)
	}
	return p
}

// Parse parses the chain, which is not empty.
func (p Public) Parse() ([]*x509.Certificate, error) {
	if len(p.Chain) == 0 {
		return nil, fmt.Errorf("a certificate record from %s has no chain", p.Source)
	}
	return x509.ParseCertificates(slices.Concat(p.Chain...))
}

// Leaf parses the first certificate of the chain.
func (p Public) Leaf() (*x509.Certificate, error) {
	if len(p.Chain) == 0 {
		return nil, fmt.Errorf("a certificate record from %s has no chain", p.Source)
	}
	return x509.ParseCertificate(p.Chain[0])
}

// Record seals the certificate and its key for one of its names.
func (p Public) Record(ring *vault.Keyring, name string, key crypto.PrivateKey) (catalog.Record, error) {
	return sealed.Seal(ring, catalog.CertRecord, PublicPrefix+name, p, key)
}

// ReadPublic returns the certificate that is stored for a name, or [catalog.ErrNotFound].
func ReadPublic(records sealed.Reader, name string) (Public, *x509.Certificate, error) {
	record, err := records.Record(catalog.CertRecord, PublicPrefix+name)
	if err != nil {
		return Public{}, nil, err
	}
	public, err := sealed.Public[Public](record)
	if err != nil {
		return Public{}, nil, err
	}
	leaf, err := public.Leaf()
	return public, leaf, err
}

// Stored returns the records of all public certificates.
func Stored(records sealed.Reader) ([]catalog.Record, error) {
	main, errMain := records.Records(catalog.CertRecord, PublicPrefix)
	rsa, errRSA := records.Records(catalog.CertRecord, RSAPrefix)
	if err := cmp.Or(errMain, errRSA); err != nil {
		return nil, fmt.Errorf("read the certificates: %w", err)
	}
	return append(main, rsa...), nil
}

func openPublic(ring *vault.Keyring, record catalog.Record) (*tls.Certificate, error) {
	public, key, err := sealed.Open[Public](ring, record)
	if err != nil {
		return nil, err
	}
	leaf, err := public.Leaf()
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: public.Chain, PrivateKey: key, Leaf: leaf}, nil
}

// RenewAt is when two thirds of a certificate's life have passed.
func RenewAt(leaf *x509.Certificate) time.Time { return leaf.NotAfter.Add(-life(leaf) / 3) }

// LatestRenewal is as late as a CA's advice is followed.
func LatestRenewal(leaf *x509.Certificate) time.Time { return leaf.NotAfter.Add(-life(leaf) / 4) }

// maxNotice is how long before its expiry a long-lived certificate is overdue.
const maxNotice = 14 * 24 * time.Hour

// OverdueAt is when someone should hear that a certificate has not been replaced.
// That is well after any renewal, however short its life.
func OverdueAt(leaf *x509.Certificate) time.Time {
	return leaf.NotAfter.Add(-min(life(leaf)/6, maxNotice))
}

func life(leaf *x509.Certificate) time.Duration { return leaf.NotAfter.Sub(leaf.NotBefore) }
