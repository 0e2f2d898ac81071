package identity

import (
	"crypto/ed25519"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
)

// A MeshID is the SHA-256 hash of a mesh's CA key. It names the mesh for good.
type MeshID [sha256.Size]byte

func (id MeshID) String() string { return hex.EncodeToString(id[:]) }

// OverlayPrefix is the mesh's unique local IPv6 network.
func (id MeshID) OverlayPrefix() netip.Prefix {
	addr := [16]byte{0: 0xfd}
	copy(addr[1:6], id[:])
	return netip.PrefixFrom(netip.AddrFrom16(addr), 48)
}

// Overlay is the backhaul address of the node with the given key.
// Its 80 bits of hash make an allocator needless.
func (id MeshID) Overlay(node Key) netip.Addr {
	addr := id.OverlayPrefix().Addr().As16()
	hash := sha256.Sum256(node[:])
	copy(addr[6:], hash[:])
	return netip.AddrFrom16(addr)
}

// A Mesh is the public half of a mesh's CA: all that is needed to recognise its members.
type Mesh struct {
	ID   MeshID
	Key  Key    // checks certificates and removals
	Cert []byte // DER, self-signed
}

// ParseMesh reads a CA certificate in DER. The caller decides whether to trust it, by its ID.
func ParseMesh(der []byte) (Mesh, error) {
	_, key, err := parseCertificate(der)
	if err != nil {
		return Mesh{}, fmt.Errorf("mesh certificate: %w", err)
	}
	return Mesh{ID: sha256.Sum256(key[:]), Key: key, Cert: der}, nil
}

// ErrStranger means that a certificate was not issued by this mesh.
var ErrStranger = errors.New("certificate belongs to another mesh")

// Member checks a node's certificate in DER and returns what it grants.
func (m Mesh) Member(der []byte) (Member, error) {
	cert, key, err := parseCertificate(der)
	if err != nil {
		return Member{}, fmt.Errorf("node certificate: %w", err)
	}
	if !ed25519.Verify(m.Key[:], cert.RawTBSCertificate, cert.Signature) {
		return Member{}, ErrStranger
	}
	grant, err := grantOf(cert)
	if err != nil {
		return Member{}, fmt.Errorf("node certificate: %w", err)
	}
	return Member{Grant: grant, Key: key, Cert: der}, nil
}

func parseCertificate(der []byte) (*x509.Certificate, Key, error) {
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, Key{}, err
	}
	key, ok := cert.PublicKey.(ed25519.PublicKey)
	if !ok {
		return nil, Key{}, errors.New("key is not Ed25519")
	}
	return cert, Key(key), nil
}
