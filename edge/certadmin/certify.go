package certadmin

import (
	"crypto"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Certify signs a server's key with the CA that [CAPEM] returns. It works on an edge or a control node.
func Certify(self *identity.Self, reader *catalog.Reader, key crypto.PublicKey, names []string, now time.Time) (der []byte, err error) {
	return certs.Certify(reader, vault.NewKeyring(self, reader), key, names, now)
}
