package certs

import (
	"bytes"
	"crypto"
	"crypto/rsa"
	"crypto/x509"
	"encoding/asn1"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/internal/typed"
)

const (
	// maxCertificates bounds a bundle, which may hold a whole trust store by mistake.
	maxCertificates = 512
	// maxChain bounds what is sent in each handshake.
	maxChain = 8
	// minRSABits is the least that browsers accept.
	minRSABits = 2048
)

// pemBlock is looser than package pem, which skips without a word a block that
// is indented, or that `cat` joined to a file with no final newline.
var pemBlock = regexp.MustCompile(`(?s)-----BEGIN ([A-Z0-9 #]+)-----(.*?)-----(END|BEGIN)`)

// A Bundle collects certificates and private keys from files, in any order.
type Bundle struct {
	certs []*x509.Certificate
	keys  []crypto.Signer
}

// Add reads the content of one file: PEM, with any text around its blocks, or one
// DER value. An error completes a sentence that starts with the file's name.
func (b *Bundle) Add(file []byte) error {
	if cert, err := x509.ParseCertificate(file); err == nil {
		return b.addCertificate(cert)
	}
	if key, err := parseKey(file); err == nil {
		return b.addKey(key)
	}
	// Escaped line ends come from JSON.
	text := strings.NewReplacer(`\r`, "\n", `\n`, "\n", `\/`, "/").Replace(string(typed.Text(file)))
	blocks := pemBlock.FindAllStringSubmatch(text, -1)
	if len(blocks) < strings.Count(text, "-----BEGIN ") {
		return errors.New("is cut short: a BEGIN line has no END line")
	}
	var others []string
	for _, block := range blocks {
		known, err := b.addBlock(block[1], block[2])
		if err != nil {
			return err
		}
		if !known {
			others = append(others, block[1])
		}
	}
	switch {
	case len(blocks) == 0 && bytes.HasPrefix(file, []byte{0x30, 0x82}):
		return errors.New("is binary and no certificate or key; if it is PKCS #12, convert it: openssl pkcs12 -nodes -in FILE -out FILE.pem")
	case len(blocks) == 0:
		return errors.New("holds no PEM certificate or private key")
	case slices.Contains(others, "PKCS7"): // its certificates would be left out
		return errors.New("holds PKCS #7; convert it: openssl pkcs7 -print_certs -in FILE -out FILE.pem")
	case len(others) == len(blocks):
		return fmt.Errorf("holds only a %s, not a certificate or a private key", others[0])
	}
	return nil
}

func (b *Bundle) addBlock(label, body string) (known bool, err error) {
	isKey := strings.HasSuffix(label, "PRIVATE KEY")
	if !isKey && label != "CERTIFICATE" && label != "X509 CERTIFICATE" && label != "TRUSTED CERTIFICATE" {
		return false, nil
	}
	if strings.HasPrefix(label, "ENCRYPTED") || strings.Contains(body, ",ENCRYPTED") {
		return true, errors.New("holds a key with a passphrase; remove it first: openssl pkey -in FILE -out plain.key")
	}
	der, err := base64.StdEncoding.DecodeString(strings.Join(strings.Fields(body), ""))
	if err != nil {
		return true, fmt.Errorf("holds a damaged %s: %w", label, err)
	}
	if isKey {
		key, err := parseKey(der)
		if err != nil {
			return true, fmt.Errorf("holds an unreadable %s: %w", label, err)
		}
		return true, b.addKey(key)
	}
	if label == "TRUSTED CERTIFICATE" { // OpenSSL's settings of trust follow the certificate
		settings, _ := asn1.Unmarshal(der, new(asn1.RawValue)) // the parser below reports a fault
		der = der[:len(der)-len(settings)]
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return true, fmt.Errorf("holds an unreadable %s: %w", label, err)
	}
	return true, b.addCertificate(cert)
}

func (b *Bundle) addCertificate(cert *x509.Certificate) error {
	if len(b.certs) == maxCertificates {
		return fmt.Errorf("brings the certificates to more than %d: give only the leaf and its intermediates", maxCertificates)
	}
	if !slices.ContainsFunc(b.certs, cert.Equal) {
		b.certs = append(b.certs, cert)
	}
	return nil
}

func (b *Bundle) addKey(key crypto.Signer) error {
	if public, ok := key.Public().(*rsa.PublicKey); ok && public.N.BitLen() < minRSABits {
		return fmt.Errorf("holds an RSA key of %d bits, and clients need %d", public.N.BitLen(), minRSABits)
	}
	if !slices.ContainsFunc(b.keys, func(known crypto.Signer) bool { return isFor(known, key.Public()) }) {
		b.keys = append(b.keys, key)
	}
	return nil
}

// parseKey goes by the content, since tools disagree about the label.
func parseKey(der []byte) (crypto.Signer, error) {
	if key, err := x509.ParsePKCS1PrivateKey(der); err == nil {
		return key, nil
	}
	if key, err := x509.ParseECPrivateKey(der); err == nil {
		return key, nil
	}
	parsed, _ := x509.ParsePKCS8PrivateKey(der)
	if key, ok := parsed.(crypto.Signer); ok {
		return key, nil
	}
	return nil, errors.New("not an RSA, ECDSA or Ed25519 key in PKCS #1, PKCS #8 or SEC 1")
}

func isFor(key crypto.Signer, public crypto.PublicKey) bool {
	own, ok := key.Public().(interface{ Equal(crypto.PublicKey) bool })
	return ok && own.Equal(public)
}

// Pair returns the bundle's one key and its chain, if an edge can serve them now.
func (b *Bundle) Pair(now time.Time) (crypto.Signer, []*x509.Certificate, error) {
	switch {
	case len(b.certs) == 0:
		return nil, nil, errors.New("no certificate was given: name its file too")
	case len(b.keys) == 0:
		return nil, nil, errors.New("no private key was given: name its file too")
	case len(b.keys) > 1:
		return nil, nil, fmt.Errorf("%d private keys were given: import one certificate at a time", len(b.keys))
	}
	chain, err := b.ChainFor(b.keys[0])
	if err != nil {
		return nil, nil, err
	}
	switch leaf := chain[0]; {
	case len(leaf.DNSNames) == 0:
		return nil, nil, errors.New("the certificate has no DNS name in subjectAltName, and clients ignore its common name: have it issued again")
	case now.After(leaf.NotAfter):
		return nil, nil, fmt.Errorf("the certificate expired on %s: import a current one", leaf.NotAfter.Format(time.DateOnly))
	case now.Before(leaf.NotBefore):
		return nil, nil, fmt.Errorf("the certificate is not valid before %s: import it then, or check this machine's clock", leaf.NotBefore.Format(time.RFC3339))
	case len(leaf.ExtKeyUsage) > 0 && !slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageServerAuth) && !slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageAny):
		return nil, nil, errors.New("the certificate is not for servers: have it issued with the serverAuth usage")
	}
	return b.keys[0], chain, nil
}

// ChainFor returns the key's longest-lived certificate followed by its issuers, in
// order. A root is left out, since a client that trusts it has it.
func (b *Bundle) ChainFor(key crypto.Signer) ([]*x509.Certificate, error) {
	leaf := b.latest(func(c *x509.Certificate) bool { return isFor(key, c.PublicKey) })
	if leaf == nil {
		return nil, errors.New("the private key belongs to none of the certificates: give the key that the certificate was ordered with")
	}
	chain := []*x509.Certificate{leaf}
	for len(chain) < maxChain {
		issuer := b.latest(func(c *x509.Certificate) bool {
			return !isRoot(c) && !slices.Contains(chain, c) && signs(c, chain[len(chain)-1])
		})
		if issuer == nil {
			break
		}
		chain = append(chain, issuer)
	}
	return chain, nil
}

// RootOf returns the root that a chain ends at, or nil if the bundle does not hold it.
func (b *Bundle) RootOf(chain []*x509.Certificate) *x509.Certificate {
	return b.latest(func(c *x509.Certificate) bool { return isRoot(c) && signs(c, chain[len(chain)-1]) })
}

// HasStrayIssuer reports whether a leaf came with certificates of CAs, none of which issued it.
func (b *Bundle) HasStrayIssuer(chain []*x509.Certificate) bool {
	return len(chain) == 1 && slices.ContainsFunc(b.certs, func(c *x509.Certificate) bool { return c.IsCA && c != chain[0] })
}

func (b *Bundle) latest(wanted func(*x509.Certificate) bool) (found *x509.Certificate) {
	for _, c := range b.certs {
		if wanted(c) && (found == nil || c.NotAfter.After(found.NotAfter)) {
			found = c
		}
	}
	return found
}
