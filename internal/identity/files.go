package identity

import (
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandmesh/sandmesh/internal/durable"
)

// A file is one PEM block in the data directory. Its label carries the format's version.
type file struct {
	name, label string
	mode        fs.FileMode
}

// The names of the files that hold an identity.
const (
	NodeKeyFile  = "node.key"
	MeshKeyFile  = "mesh.key"
	VaultKeyFile = "vault.key"
	MeshCertFile = "mesh.crt"
	NodeCertFile = "node.crt"
)

var (
	nodeKeyFile  = file{NodeKeyFile, "SANDMESH NODE KEY V1", 0o600}
	meshKeyFile  = file{MeshKeyFile, "SANDMESH MESH KEY V1", 0o600}
	vaultKeyFile = file{VaultKeyFile, "SANDMESH VAULT KEY V1", 0o600}
	meshCertFile = file{MeshCertFile, "CERTIFICATE", 0o644}
	nodeCertFile = file{NodeCertFile, "CERTIFICATE", 0o644}
)

// LoadOrCreateKey returns the node key in dir, making one if there is none.
// A join that is repeated after a failure therefore shows the same key.
func LoadOrCreateKey(dir string) (PrivateKey, error) {
	key, err := loadKey(dir)
	if errors.Is(err, fs.ErrNotExist) {
		key = NewPrivateKey()
		err = nodeKeyFile.write(dir, key.secret.Seed())
	}
	return key, err
}

// Save stores the identity in dir. The node's certificate goes last, so a
// directory that has it has everything.
func (s *Self) Save(dir string) error {
	err := errors.Join(nodeKeyFile.write(dir, s.secret.Seed()), meshCertFile.write(dir, s.Mesh.Cert))
	if s.Vault != nil {
		err = errors.Join(err, vaultKeyFile.write(dir, s.Vault.key[:]))
	}
	if s.Authority != nil {
		err = errors.Join(err, meshKeyFile.write(dir, s.Authority.key.secret.Seed()))
	}
	if err != nil {
		return err
	}
	return nodeCertFile.write(dir, s.Cert)
}

// ErrNotEnrolled means that a directory holds no node's certificate.
var ErrNotEnrolled = errors.New("no node is set up here")

// Load reads what [Self.Save] stored.
func Load(dir string) (*Self, error) {
	nodeCert, err := nodeCertFile.read(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s: %w", dir, ErrNotEnrolled)
	} else if err != nil {
		return nil, err
	}
	key, errKey := loadKey(dir)
	meshCert, errMesh := meshCertFile.read(dir)
	vaultKey, errVault := vaultKeyFile.readOptional(dir)
	meshKey, errMeshKey := meshKeyFile.readOptional(dir)
	if err := errors.Join(errKey, errMesh, errVault, errMeshKey); err != nil {
		return nil, err
	}
	self, err := NewSelf(key, Credentials{MeshCert: meshCert, NodeCert: nodeCert, VaultKey: vaultKey, MeshKey: meshKey})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", dir, err)
	}
	return self, nil
}

func loadKey(dir string) (PrivateKey, error) {
	seed, err := nodeKeyFile.read(dir)
	if err != nil {
		return PrivateKey{}, err
	}
	key, ok := keyFromSeed(seed)
	if !ok {
		return PrivateKey{}, fmt.Errorf("%s is damaged", filepath.Join(dir, nodeKeyFile.name))
	}
	return key, nil
}

func (f file) write(dir string, data []byte) error {
	text := pem.EncodeToMemory(&pem.Block{Type: f.label, Bytes: data})
	return durable.WriteFile(filepath.Join(dir, f.name), text, f.mode)
}

func (f file) read(dir string) ([]byte, error) {
	path := filepath.Join(dir, f.name)
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	block, _ := pem.Decode(text)
	if block == nil || block.Type != f.label {
		return nil, fmt.Errorf("%s holds no %s: it is damaged, or from a newer sandmesh", path, f.label)
	}
	return block.Bytes, nil
}

func (f file) readOptional(dir string) ([]byte, error) {
	data, err := f.read(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}
