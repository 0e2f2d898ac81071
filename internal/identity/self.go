package identity

import (
	"crypto/ed25519"
	"errors"
)

// Self is a node's own identity, secrets included.
type Self struct {
	Member
	PrivateKey
	Mesh      Mesh
	Vault     *Vault     // nil unless the node is an edge or a control node
	Authority *Authority // nil unless the node is a control node
}

// NewSelf checks that the credentials were issued for key and are complete.
func NewSelf(key PrivateKey, creds Credentials) (*Self, error) {
	mesh, err := ParseMesh(creds.MeshCert)
	if err != nil {
		return nil, err
	}
	member, err := mesh.Member(creds.NodeCert)
	if err != nil {
		return nil, err
	}
	if member.Key != key.Public() {
		return nil, errors.New("the node's certificate was issued for another key")
	}
	self := &Self{Member: member, PrivateKey: key, Mesh: mesh}
	if member.Roles.Has(Edge | Control) {
		if len(creds.VaultKey) != vaultKeySize {
			return nil, errors.New("the vault key, which edge and control nodes need, is missing or damaged")
		}
		self.Vault = &Vault{[vaultKeySize]byte(creds.VaultKey)}
	}
	if member.Roles.Has(Control) {
		meshKey, ok := keyFromSeed(creds.MeshKey)
		if !ok || meshKey.Public() != mesh.Key {
			return nil, errors.New("the mesh key, which control nodes need, is missing or damaged")
		}
		self.Authority = &Authority{Mesh: mesh, key: meshKey, vault: self.Vault}
	}
	return self, nil
}

func keyFromSeed(seed []byte) (PrivateKey, bool) {
	if len(seed) != ed25519.SeedSize {
		return PrivateKey{}, false
	}
	return PrivateKey{ed25519.NewKeyFromSeed(seed)}, true
}
