package certadmin

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// A File is the content of a file, and its name for errors.
type File struct {
	Name    string
	Content []byte
}

// Import stores one certificate for all the DNS names in it. Between them the
// files hold its key and its chain, in PEM or DER and in any order.
func (c Certificates) Import(ctx context.Context, files ...File) ([]Certificate, error) {
	var bundle certs.Bundle
	for _, f := range files {
		if err := bundle.Add(f.Content); err != nil {
			return nil, fmt.Errorf("%s %w", f.Name, err)
		}
	}
	now := time.Now()
	key, chain, err := bundle.Pair(now)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, name := range chain[0].DNSNames {
		names = append(names, certName(name))
	}
	slices.Sort(names)
	names = slices.Compact(names)

	public, root := certs.NewPublic(certs.Imported, chain), bundle.RootOf(chain)
	if root != nil {
		public.Root = root.Raw
	}
	err = certs.Verify(chain, root, now)
	if errors.Is(err, certs.ErrUnknownRoot) && !bundle.HasStrayIssuer(chain) && c.replacesNoOtherRoot(names, chain, now) {
		err = nil
	}
	if err != nil {
		return nil, fmt.Errorf("%w: give every intermediate, and for a private CA its root too", err)
	}
	for _, name := range names {
		if err := c.store(ctx, name, public, chain[0], key); err != nil {
			return nil, fmt.Errorf("store the certificate for %s: %w", name, err)
		}
	}
	return c.describe(names)
}

// replacesNoOtherRoot decides about a chain whose root is unknown here. It may be the first
// for its names, or renew one that ends where it does. It must not displace one that works.
func (c Certificates) replacesNoOtherRoot(names []string, chain []*x509.Certificate, now time.Time) bool {
	for _, name := range names {
		var serving [][]*x509.Certificate
		for _, key := range []string{certs.PublicPrefix + name, certs.RSAPrefix + name} {
			if _, old, err := c.stored(key); err == nil && now.Before(old[0].NotAfter) {
				serving = append(serving, old)
			}
		}
		if len(serving) > 0 && !slices.ContainsFunc(serving, func(old []*x509.Certificate) bool { return certs.SameRoot(old, chain) }) {
			return false
		}
	}
	return true
}

func (c Certificates) stored(key string) (certs.Public, []*x509.Certificate, error) {
	record, err := c.Reader.Record(catalog.CertRecord, key)
	if err != nil {
		return certs.Public{}, nil, err
	}
	public, err := sealed.Public[certs.Public](record)
	if err != nil {
		return public, nil, err
	}
	chain, err := public.Parse()
	return public, chain, err
}

// store replaces a name's certificate, but keeps an imported one that is still good
// if just one of the two is RSA. That one then goes beside the other.
func (c Certificates) store(ctx context.Context, name string, public certs.Public, leaf *x509.Certificate, key crypto.Signer) error {
	ring, main, beside := c.keyring(), certs.PublicPrefix+name, certs.RSAPrefix+name
	put := func(at string, public certs.Public, key crypto.Signer) error {
		record, err := sealed.Seal(ring, catalog.CertRecord, at, public, key)
		if err != nil {
			return err
		}
		return c.Node.PutRecord(ctx, record)
	}
	old, oldChain, err := c.stored(main)
	keepsOld := err == nil && old.Source == certs.Imported && time.Now().Before(oldChain[0].NotAfter) && isRSA(oldChain[0]) != isRSA(leaf)
	switch {
	case keepsOld && isRSA(leaf):
		return put(beside, public, key)
	case keepsOld:
		oldKey, err := c.keyOf(ring, main)
		if err == nil {
			err = put(beside, old, oldKey)
		}
		if err != nil {
			return err
		}
	}
	if err := put(main, public, key); err != nil || !isRSA(leaf) {
		return err
	}
	return c.Node.DeleteRecord(ctx, catalog.CertRecord, beside)
}

func (c Certificates) keyOf(ring *vault.Keyring, at string) (crypto.Signer, error) {
	record, err := c.Reader.Record(catalog.CertRecord, at)
	if err != nil {
		return nil, err
	}
	_, key, err := sealed.Open[certs.Public](ring, record)
	return key, err
}

func isRSA(leaf *x509.Certificate) bool { return leaf.PublicKeyAlgorithm == x509.RSA }

// Remove deletes the public certificates of a name, as List shows it, or with onlyRSA just the RSA one beside another.
func (c Certificates) Remove(ctx context.Context, name string, onlyRSA bool) error {
	if c.Self.Vault == nil {
		return vault.ErrNoVault
	}
	name = certName(name)
	keys, what := []string{certs.RSAPrefix + name}, "second, RSA certificate"
	if !onlyRSA {
		keys, what = append(keys, certs.PublicPrefix+name), "certificate"
		if base, ok := strings.CutPrefix(name, "*."); ok && c.isOrdered(name) && c.isOrdered(base) {
			keys = append(keys, certs.PublicPrefix+base) // the name that List leaves out
		}
	}
	keys = slices.DeleteFunc(keys, func(key string) bool {
		_, err := c.Reader.Record(catalog.CertRecord, key)
		return errors.Is(err, catalog.ErrNotFound)
	})
	if len(keys) == 0 {
		return fmt.Errorf("no %s is stored for %s: `sandmesh cert ls` lists them", what, name)
	}
	for _, key := range keys {
		if err := c.Node.DeleteRecord(ctx, catalog.CertRecord, key); err != nil {
			return fmt.Errorf("delete the certificate for %s: %w", name, err)
		}
	}
	return nil
}
