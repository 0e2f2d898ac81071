package certs

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"slices"
	"strings"
	"testing"
	"time"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type issued struct {
	cert *x509.Certificate
	key  crypto.Signer
}

// sign makes a CA when it is given no names, and a root when it has no parent.
func sign(parent *issued, key crypto.Signer, common string, names ...string) *issued {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: common}, DNSNames: names,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(90 * 24 * time.Hour),
		BasicConstraintsValid: true, IsCA: len(names) == 0,
	}
	if parent == nil {
		parent = &issued{template, key}
	}
	return &issued{must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, parent.cert, key.Public(), parent.key)))), key}
}

func block(label string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der}))
}

func (i *issued) certPEM() string { return block("CERTIFICATE", i.cert.Raw) }
func (i *issued) keyPEM() string {
	return block("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(i.key)))
}

func pair(now time.Time, files ...string) (chain []string, err error) {
	var b Bundle
	for _, file := range files {
		if err := b.Add([]byte(file)); err != nil {
			return nil, err
		}
	}
	_, certs, err := b.Pair(now)
	for _, c := range certs {
		chain = append(chain, c.Subject.CommonName)
	}
	return chain, err
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	root := sign(nil, must(NewKey()), "root")
	upper := sign(root, must(NewKey()), "upper")
	lower := sign(upper, must(NewKey()), "lower")
	leaf := sign(lower, must(NewKey()), "leaf", "*.example.com")
	rsaLeaf := sign(lower, must(rsa.GenerateKey(rand.Reader, 2048)), "leaf", "*.example.com")
	issuers := lower.certPEM() + upper.certPEM()
	chain, key := leaf.certPEM()+issuers, leaf.keyPEM()
	all := chain + key

	for story, files := range map[string][]string{
		"certbot":           {chain, key},
		"key first":         {key, chain},
		"one file":          {key + chain},
		"three files":       {issuers, leaf.certPEM(), key},
		"the whole folder":  {leaf.certPEM(), issuers, chain, key, all},
		"root first":        {root.certPEM() + upper.certPEM() + lower.certPEM() + leaf.certPEM(), key},
		"a stranger inside": {chain + sign(root, must(NewKey()), "lower").certPEM(), key},
		"Notepad":           {"\xef\xbb\xbf" + strings.ReplaceAll(all, "\n", "\r\n")},
		"PowerShell":        {"\xff\xfe" + strings.Join(strings.Split(all, ""), "\x00") + "\x00"},
		"no final newlines": {strings.ReplaceAll(strings.TrimSpace(all), "-----\n-----", "----------")},
		"indented YAML":     {"tls: |\n  " + strings.ReplaceAll(all, "\n", "\n  ")},
		"a JSON string":     {`"` + strings.ReplaceAll(all, "\n", `\n`) + `"`},
		"one line":          {strings.ReplaceAll(all, "\n", " ")},
		"from PKCS #12":     {"Bag Attributes\n    localKeyID: 01\nsubject=CN = leaf\n" + chain + "Key Attributes: <No Attributes>\n" + key},
		"DER":               {string(leaf.cert.Raw), issuers, string(must(x509.MarshalPKCS8PrivateKey(leaf.key)))},
		"openssl ecparam":   {chain, block("EC PARAMETERS", []byte{6, 1, 1}) + block("EC PRIVATE KEY", must(x509.MarshalECPrivateKey(leaf.key.(*ecdsa.PrivateKey))))},
		"openssl -trustout": {leaf.certPEM() + block("TRUSTED CERTIFICATE", append(slices.Clone(lower.cert.Raw), 0x30, 0)) + upper.certPEM(), key},
		"PKCS #1":           {rsaLeaf.certPEM() + issuers, block("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(rsaLeaf.key.(*rsa.PrivateKey)))},
	} {
		if got, err := pair(time.Now(), files...); err != nil || !slices.Equal(got, []string{"leaf", "lower", "upper"}) {
			t.Errorf("%s: chain %v, %v", story, got, err)
		}
	}

	self := sign(nil, must(NewKey()), "self", "example.com")
	if got, err := pair(time.Now(), self.certPEM(), self.keyPEM()); err != nil || len(got) != 1 {
		t.Errorf("self-signed: chain %v, %v", got, err)
	}

	for want, files := range map[string][]string{
		"holds no PEM":            {""},
		"no private key":          {chain},
		"no certificate":          {key},
		"belongs to none":         {chain, rsaLeaf.keyPEM()},
		"one certificate at a":    {all, rsaLeaf.keyPEM()},
		"cut short":               {chain[:len(chain)-100], key},
		"has no END":              {leaf.certPEM()[:200] + issuers, key},
		"damaged CERTIFICATE":     {strings.Replace(chain, "MI", "M!", 1), key},
		"unreadable PRIVATE KEY":  {chain, block("PRIVATE KEY", []byte("junk"))},
		"passphrase":              {chain, block("ENCRYPTED PRIVATE KEY", []byte("junk"))},
		"openssl pkey":            {chain, "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\nAAAA\n-----END RSA PRIVATE KEY-----\n"},
		"a CERTIFICATE REQUEST":   {block("CERTIFICATE REQUEST", []byte("junk")), key},
		"openssl pkcs12":          {"\x30\x82\x09\x00\x02\x01\x03"},
		"openssl pkcs7":           {block("PKCS7", []byte("junk"))},
		"no DNS name in subjectA": {lower.certPEM(), lower.keyPEM()},
	} {
		if _, err := pair(time.Now(), files...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want an error with %q, got %v", want, err)
		}
	}
	for want, now := range map[string]time.Time{"expired on": time.Now().AddDate(1, 0, 0), "not valid before": time.Now().AddDate(-1, 0, 0)} {
		if _, err := pair(now, all); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want an error with %q, got %v", want, err)
		}
	}
}

func FuzzBundle(f *testing.F) {
	leaf := sign(nil, must(NewKey()), "leaf", "example.com")
	f.Add([]byte(leaf.certPEM() + leaf.keyPEM()))
	f.Add(leaf.cert.Raw)
	f.Fuzz(func(t *testing.T, file []byte) {
		var b Bundle
		if b.Add(file) != nil {
			return
		}
		if key, chain, err := b.Pair(time.Now()); err == nil && !isFor(key, chain[0].PublicKey) {
			t.Fatal("paired a key with another's certificate")
		}
	})
}
