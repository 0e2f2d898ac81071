package certs

import (
	"bytes"
	"crypto/x509"
	"errors"
	"fmt"
	"time"
)

// ErrUnknownRoot means that a chain is sound as far as it goes, and ends at an issuer that this machine
// does not know. That may be a private CA which the clients trust, or an intermediate that was left out.
var ErrUnknownRoot = errors.New("neither a root that this machine trusts nor one that was imported")

// Verify judges a chain, leaf first, as a client does that trusts the system's roots and the given one, which may be nil.
func Verify(chain []*x509.Certificate, root *x509.Certificate, now time.Time) error {
	leaf, last := chain[0], chain[len(chain)-1]
	against := func(roots *x509.CertPool) error {
		_, err := leaf.Verify(x509.VerifyOptions{Roots: roots, Intermediates: poolOf(chain[1:]...), CurrentTime: now})
		return err
	}
	if against(nil) == nil {
		return nil
	}
	anchor := last
	if root != nil {
		anchor = root
	}
	for _, cert := range append([]*x509.Certificate{anchor}, chain...) { // package x509 would not say which
		if now.After(cert.NotAfter) {
			return fmt.Errorf("the chain's certificate %q expired on %s", cert.Subject, cert.NotAfter.Format(time.DateOnly))
		}
	}
	switch err := against(poolOf(anchor)); {
	case err != nil:
		return fmt.Errorf("clients would refuse the chain: %w", err)
	case isRoot(anchor):
		return nil
	case len(chain) == 1 && len(leaf.IssuingCertificateURL) > 0: // as every public CA's leaves have
		return fmt.Errorf("the chain lacks the certificate of its issuer %q, which is at %q", leaf.Issuer, leaf.IssuingCertificateURL[0])
	}
	return fmt.Errorf("the chain ends at %q, which is %w", last.Issuer, ErrUnknownRoot)
}

func poolOf(certs ...*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range certs {
		pool.AddCert(cert)
	}
	return pool
}

func isRoot(c *x509.Certificate) bool { return bytes.Equal(c.RawSubject, c.RawIssuer) }

func signs(issuer, c *x509.Certificate) bool {
	return bytes.Equal(issuer.RawSubject, c.RawIssuer) && c.CheckSignatureFrom(issuer) == nil
}

// SameRoot reports whether two chains end at one issuer, so that a client which takes one takes the other.
func SameRoot(a, b []*x509.Certificate) bool {
	x, y := a[len(a)-1], b[len(b)-1]
	return bytes.Equal(x.RawIssuer, y.RawIssuer) && bytes.Equal(x.AuthorityKeyId, y.AuthorityKeyId)
}
