package certadmin

import (
	"context"
	"crypto"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/edge/internal/sshgw"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// FoundingSecrets makes what the edges of a new mesh share: the CA for browsers, the
// egress CA and the SSH keys. The first node stores the records; caPEM is what clients trust.
func FoundingSecrets(self *identity.Self, now time.Time) (records []catalog.Record, caPEM []byte, err error) {
	ca, caPEM, err := certs.Found(self, now)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range []sealed.Rotating[string]{sshgw.HostKey, sshgw.GatewayKey} {
		line, key, err := sshgw.NewKey()
		if err != nil {
			return nil, nil, err
		}
		record, err := name.Found(vault.Founding(self), line, key)
		if err != nil {
			return nil, nil, err
		}
		records = append(records, record)
	}
	egressCA, err := foundEgressCA(vault.Founding(self), self.Mesh.ID, now)
	return append(records, ca, egressCA), caPEM, err
}

// CAPEM returns what clients must trust: the certificate of the mesh's CA for browsers and,
// until the given time, that of its successor. Without one the time is zero. It works on
// any member, and fails with [catalog.ErrNotFound] until the record has arrived.
func CAPEM(reader *catalog.Reader, now time.Time) (caPEM []byte, until time.Time, err error) {
	good, until, err := certs.Authority.Good(reader, now)
	for _, version := range good {
		caPEM = append(caPEM, certs.PEM(version.Public)...)
	}
	return caPEM, until, err
}

// SSHKeys returns the public halves, as lines of "<type> <base64>", of the key that the edges
// log in to sandboxes with, and of the host key that they show to clients. During a rotation
// each has a second line, for its successor.
func SSHKeys(reader *catalog.Reader, now time.Time) (gateway, host []string, err error) {
	if gateway, err = sshLines(reader, sshgw.GatewayKey, now); err != nil {
		return nil, nil, err
	}
	host, err = sshLines(reader, sshgw.HostKey, now)
	return gateway, host, err
}

func sshLines(reader *catalog.Reader, key sealed.Rotating[string], now time.Time) (lines []string, err error) {
	good, _, err := key.Good(reader, now)
	for _, version := range good {
		lines = append(lines, version.Public)
	}
	return lines, err
}

// DefaultOverlap is how long a replaced key stays in use, while clients take its successor.
const DefaultOverlap = 7 * 24 * time.Hour

// A Rotated is the successor of one or more keys.
type Rotated struct {
	CA         string `json:"ca,omitempty"` // PEM
	HostKey    string `json:"host_key,omitempty"`
	GatewayKey string `json:"gateway_key,omitempty"`
	From       int64  `json:"from"` // Unix milliseconds; from then on the old keys are not used
}

// RotateCA makes a new CA for browsers, which takes over after the given time. With nil that
// is [DefaultOverlap], or the time that is left of a rotation that is under way.
func (c Certificates) RotateCA(ctx context.Context, after *time.Duration) (Rotated, error) {
	how, err := c.rotation(after)
	if err != nil {
		return Rotated{}, err
	}
	der, from, err := certs.Authority.Rotate(ctx, how, func() ([]byte, crypto.Signer, error) { return certs.NewAuthority(c.Self.Mesh.ID, how.Now) })
	return Rotated{CA: string(certs.PEM(der)), From: from.UnixMilli()}, err
}

// RotateSSH is [Certificates.RotateCA] for the host key and the gateway key.
func (c Certificates) RotateSSH(ctx context.Context, after *time.Duration) (done Rotated, err error) {
	how, err := c.rotation(after)
	if err != nil {
		return done, err
	}
	if done.HostKey, how.From, err = sshgw.HostKey.Rotate(ctx, how, sshgw.NewKey); err != nil {
		return done, err
	}
	how.KeepTime, done.From = false, how.From.UnixMilli() // the two change together
	done.GatewayKey, _, err = sshgw.GatewayKey.Rotate(ctx, how, sshgw.NewKey)
	return done, err
}

func (c Certificates) rotation(after *time.Duration) (sealed.Rotation, error) {
	how := sealed.Rotation{Ring: c.keyring(), Reader: c.Reader, Writer: c.Node, Now: time.Now(), KeepTime: after == nil}
	how.From = how.Now.Add(DefaultOverlap)
	if after != nil {
		how.From = how.Now.Add(*after)
	}
	if c.Self.Vault == nil {
		return how, vault.ErrNoVault
	}
	// An old edge would go on with the old key, and a removed one could read the new.
	return how, c.Reader.RequireLevel(catalog.Level2, "a new key")
}

func (c Certificates) keyring() *vault.Keyring { return vault.NewKeyring(c.Self, c.Reader) }
