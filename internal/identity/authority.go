package identity

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net/url"
	"time"
)

// An Authority is the mesh's CA with its private key. Only control nodes hold one.
type Authority struct {
	Mesh  Mesh
	key   PrivateKey
	vault *Vault
}

// NewAuthority founds a mesh.
func NewAuthority() (*Authority, error) {
	key := NewPrivateKey()
	ca := caTemplate()
	der, err := x509.CreateCertificate(rand.Reader, ca, ca, key.secret.Public(), key.secret)
	if err != nil {
		return nil, fmt.Errorf("create mesh certificate: %w", err)
	}
	mesh, err := ParseMesh(der)
	if err != nil {
		return nil, err
	}
	return &Authority{Mesh: mesh, key: key, vault: &Vault{randomSecret()}}, nil
}

// Sign signs msg as the mesh; [Mesh.Key] checks it.
func (a *Authority) Sign(purpose Purpose, msg []byte) []byte { return a.key.Sign(purpose, msg) }

// Credentials is what a node receives when it joins. It holds the secrets that
// the node's roles need, so it travels only inside TLS.
type Credentials struct {
	MeshCert []byte `json:"mesh_cert"`
	NodeCert []byte `json:"node_cert"`
	VaultKey []byte `json:"vault_key,omitempty"` // edge and control nodes
	MeshKey  []byte `json:"mesh_key,omitempty"`  // control nodes
}

// Admit issues the credentials of the node that holds the given key.
func (a *Authority) Admit(node Key, grant Grant) (Credentials, error) {
	if grant.Name == "" || grant.Roles == 0 {
		return Credentials{}, errors.New("a node needs a name and a role")
	}
	cert := template(grant.Name)
	cert.URIs = []*url.URL{grant.uri()}
	cert.KeyUsage = x509.KeyUsageDigitalSignature
	der, err := x509.CreateCertificate(rand.Reader, cert, caTemplate(), ed25519.PublicKey(node[:]), a.key.secret)
	if err != nil {
		return Credentials{}, fmt.Errorf("create certificate for %s: %w", grant.Name, err)
	}
	creds := Credentials{MeshCert: a.Mesh.Cert, NodeCert: der}
	if grant.Roles.Has(Edge | Control) {
		creds.VaultKey = a.vault.key[:]
	}
	if grant.Roles.Has(Control) {
		creds.MeshKey = a.key.secret.Seed()
	}
	return creds, nil
}

// Enrol makes a new node on the spot, key and all, as the first node of a mesh is made.
func (a *Authority) Enrol(grant Grant) (*Self, error) {
	key := NewPrivateKey()
	creds, err := a.Admit(key.Public(), grant)
	if err != nil {
		return nil, err
	}
	return NewSelf(key, creds)
}

func caTemplate() *x509.Certificate {
	ca := template("sandmesh CA")
	ca.IsCA, ca.BasicConstraintsValid = true, true
	ca.KeyUsage = x509.KeyUsageCertSign
	return ca
}

func template(name string) *x509.Certificate {
	return &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Unix(0, 0),
		NotAfter:  time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC), // RFC 5280's "no expiry"
	}
}
