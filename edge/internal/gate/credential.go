package gate

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
)

// shortToken is the length up to which a token is hashed without an allocation.
const shortToken = 1024

type credentialKind uint8

const (
	token credentialKind = iota + 1
	sshKey
)

// A Credential is one proof of access that a client has shown. It holds only a digest, unless it may be a JWT.
type Credential struct {
	kind   credentialKind
	digest routes.Digest
	login  *login // nil unless it resembles a JWT
	origin string // see [Credential.WhileListed]
}

// WhileListed returns a credential that counts only for as long as the sandbox's domain
// has an entry among its origins. The empty entry sets no such condition.
func (c Credential) WhileListed(entry string) Credential {
	c.origin = entry
	return c
}

func (c Credential) countsUnder(d *catalog.Domain) bool {
	return c.origin == "" || slices.Contains(d.Origins, c.origin)
}

// Token returns the credential for a token, which may be a sandbox's, a link's, or nobody's.
func Token(text string) Credential {
	var room [shortToken]byte
	return Credential{kind: token, digest: sha256.Sum256(append(room[:0], text...))}
}

// SSHKey returns the credential for a public key in SSH's wire format. The adapter checks that the client holds its private half.
func SSHKey(wire []byte) Credential { return Credential{kind: sshKey, digest: sha256.Sum256(wire)} }

// isListedBy reports whether the row itself names the credential, as its token or among its keys.
func (c Credential) isListedBy(row *catalog.Sandbox) bool {
	if c.kind == sshKey {
		return slices.ContainsFunc(row.Access.SSHKeys, func(line string) bool {
			wire, ok := parseKeyLine(line)
			return ok && SSHKey(wire) == c
		})
	}
	var shown, stored [2 * sha256.Size]byte
	hex.Encode(shown[:], c.digest[:])
	copy(stored[:], row.Access.TokenSHA256)
	return subtle.ConstantTimeCompare(shown[:], stored[:]) == 1
}

// parseKeyLine returns the key of a line of the form "<type> <base64> [comment]". A line that begins
// with options, such as command= or from=, has no key that counts: the edge could not enforce them.
func parseKeyLine(line string) (wire []byte, ok bool) {
	fields := strings.Fields(line)
	if len(fields) < 2 {
		return nil, false
	}
	// In the wire format a key begins with the length and the name of its type.
	prefix := string(binary.BigEndian.AppendUint32(nil, uint32(len(fields[0])))) + fields[0]
	wire, err := base64.StdEncoding.DecodeString(fields[1])
	return wire, err == nil && strings.HasPrefix(string(wire), prefix)
}
