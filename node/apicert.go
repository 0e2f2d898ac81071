package node

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/typed"
)

// The certificate of api.listen, which its clients trust, and its key. The node
// makes them unless the operator has put others there. A worker has no CA to ask.
const (
	apiCertFile = "api.pem"
	apiKeyFile  = "api.key"

	ownCertOrganization = "sandmesh API"
)

// loadAPICert returns nil if the node has yet to make one, or must make another for a new address.
func loadAPICert(dir datadir.Dir, advertise netip.Addr) (*tls.Certificate, error) {
	certPath, keyPath := dir.Path(apiCertFile), dir.Path(apiKeyFile)
	if _, err := os.Lstat(certPath); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	cert, err := loadKeyPair(certPath, keyPath)
	if err != nil {
		return nil, fmt.Errorf("%s and %s: %w; delete them to have new ones made", certPath, keyPath, err)
	}
	if advertise.IsValid() && slices.Contains(cert.Leaf.Subject.Organization, ownCertOrganization) && cert.Leaf.VerifyHostname(advertise.String()) != nil {
		return nil, nil
	}
	return &cert, nil
}

// apiTLS makes the certificate if need be, so it needs the node service's lock.
func (p *process) apiTLS(log *slog.Logger) (*tls.Config, error) {
	if p.inputs.apiCert == nil {
		certPath, keyPath := p.dir.Path(apiCertFile), p.dir.Path(apiKeyFile)
		log.Info("making a certificate for api.listen; give it to the API's clients", "file", certPath)
		if err := makeAPICert(certPath, keyPath, p.self.Name, p.config.Advertise, p.config.API.Listen); err != nil {
			return nil, err
		}
		cert, err := loadKeyPair(certPath, keyPath)
		if err != nil {
			return nil, err
		}
		p.inputs.apiCert = &cert
	}
	return &tls.Config{Certificates: []tls.Certificate{*p.inputs.apiCert}, MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}}, nil
}

// loadKeyPair is [tls.LoadX509KeyPair] for files that an editor may have saved.
func loadKeyPair(certPath, keyPath string) (tls.Certificate, error) {
	cert, errCert := os.ReadFile(certPath)
	key, errKey := os.ReadFile(keyPath)
	if err := cmp.Or(errCert, errKey); err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(typed.Text(cert), typed.Text(key))
}

func makeAPICert(certPath, keyPath, name string, advertise netip.Addr, listen string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name, Organization: []string{ownCertOrganization}},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC), // pinned, so it need not expire
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
		DNSNames:              []string{name, "localhost"},
		IPAddresses:           []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
	}
	if advertise.IsValid() {
		template.IPAddresses = append(template.IPAddresses, advertise.AsSlice())
	}
	if bound, err := netip.ParseAddrPort(listen); err == nil && !bound.Addr().IsUnspecified() {
		template.IPAddresses = append(template.IPAddresses, bound.Addr().AsSlice())
	}
	cert, errCert := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	secret, errKey := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(errCert, errKey); err != nil {
		return err
	}
	// The old certificate goes first and the new one comes last, so a crash leaves no mismatched pair.
	if err := os.Remove(certPath); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := durable.WriteFile(keyPath, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: secret}), 0o600); err != nil {
		return err
	}
	return durable.WriteFile(certPath, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o644)
}
