package certadmin

import (
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sshgw"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// FoundingSecrets makes what the edges of a new mesh share: the CA for browsers
// and the SSH keys. The first node stores the records; caPEM is what clients trust.
func FoundingSecrets(self *identity.Self, now time.Time) (records []catalog.Record, caPEM []byte, err error) {
	ca, caPEM, err := certs.Found(self, now)
	if err != nil {
		return nil, nil, err
	}
	records, err = sshgw.Found(self)
	if err != nil {
		return nil, nil, err
	}
	return append(records, ca), caPEM, nil
}

// CAPEM returns the certificate of the mesh's CA for browsers. It works on any
// member, and fails with [catalog.ErrNotFound] until the record has arrived.
func CAPEM(reader *catalog.Reader) ([]byte, error) { return certs.AuthorityPEM(reader) }

// SSHKeys returns the public halves, as "<type> <base64>", of the key that the
// edges log in to sandboxes with, and of the host key that they show to clients.
func SSHKeys(reader *catalog.Reader) (gateway, host string, err error) {
	if gateway, err = sshgw.GatewayKey.Public(reader); err != nil {
		return "", "", err
	}
	host, err = sshgw.HostKey.Public(reader)
	return gateway, host, err
}
