package sshgw

import (
	"bytes"
	"crypto"
	"crypto/ed25519"
	"fmt"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// The mesh's two SSH keys, which all edges share. Their public halves are spelled "<type> <base64>".
const (
	HostKey    sealed.Rotating[string] = "ssh-host"    // what edges show to clients
	GatewayKey sealed.Rotating[string] = "ssh-gateway" // what edges log in to sandboxes with
)

// NewKey draws a key to be either of them.
func NewKey() (line string, _ crypto.Signer, _ error) {
	_, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return "", nil, fmt.Errorf("make an SSH key: %w", err)
	}
	public, err := ssh.NewPublicKey(private.Public())
	if err != nil {
		return "", nil, fmt.Errorf("make an SSH key: %w", err)
	}
	return string(bytes.TrimSpace(ssh.MarshalAuthorizedKey(public))), private, nil
}

// signers returns the key that is in use and, during a rotation, its successor.
func (g *Gateway) signers(key sealed.Rotating[string]) (signers []ssh.Signer, err error) {
	good, _, err := key.Good(g.cfg.Catalog, g.cfg.Now())
	if err != nil {
		return nil, err
	}
	for i, version := range good {
		private, err := version.Key(g.cfg.Keyring)
		if err != nil && i > 0 {
			break // the key in use must go on working while the successor's vault key is on its way
		} else if err != nil {
			return nil, err
		}
		signer, err := ssh.NewSignerFromSigner(private)
		if err != nil {
			return nil, err
		}
		signers = append(signers, signer)
	}
	return signers, nil
}
