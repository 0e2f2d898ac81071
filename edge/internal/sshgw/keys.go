package sshgw

import (
	"bytes"
	"crypto/ed25519"
	"fmt"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Key names one of the mesh's two SSH keys, which all edges share.
type Key string

// The keys. Their values name their records.
const (
	HostKey    Key = "ssh-host"    // what edges show to clients
	GatewayKey Key = "ssh-gateway" // what edges log in to sandboxes with
)

// Found makes the SSH keys of a new mesh.
func Found(self *identity.Self) ([]catalog.Record, error) {
	var records []catalog.Record
	for _, k := range []Key{HostKey, GatewayKey} {
		_, private, err := ed25519.GenerateKey(nil)
		if err != nil {
			return nil, fmt.Errorf("make the %s key: %w", k, err)
		}
		public, err := ssh.NewPublicKey(private.Public())
		if err != nil {
			return nil, fmt.Errorf("make the %s key: %w", k, err)
		}
		line := string(bytes.TrimSpace(ssh.MarshalAuthorizedKey(public)))
		record, err := sealed.Seal(self.Vault, catalog.SecretRecord, string(k), line, private)
		if err != nil {
			return nil, err
		}
		records = append(records, record)
	}
	return records, nil
}

// Public returns the key's public half as "<type> <base64>". Any member can read it.
func (k Key) Public(records sealed.Reader) (string, error) {
	record, err := records.Record(catalog.SecretRecord, string(k))
	if err != nil {
		return "", fmt.Errorf("read the %s key: %w", k, err)
	}
	return sealed.Public[string](record)
}

func (k Key) signer(records sealed.Reader, vault *identity.Vault) (ssh.Signer, error) {
	record, err := records.Record(catalog.SecretRecord, string(k))
	if err != nil {
		return nil, fmt.Errorf("read the %s key: %w", k, err)
	}
	_, key, err := sealed.Open[string](vault, record)
	if err != nil {
		return nil, err
	}
	return ssh.NewSignerFromSigner(key)
}
