// Package access decides who may reach a port, finds the mesh's credentials in a
// request, and keeps them from the app.
package access

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

// A Source is where a request carried a token.
type Source uint8

// The places for a token.
const (
	Header Source = iota
	Bearer
	Query
	Cookie
	Host // a link's token, as the name in the host
)

// A Credential is one token that a caller showed.
type Credential struct {
	Source    Source
	Token     string
	Hash      string        // lower-case hex of its SHA-256
	CookieAge time.Duration // of the cookie that a Query token sets; 0 is unlimited
}

// NewCredential hashes a token.
func NewCredential(source Source, token string) Credential {
	sum := sha256.Sum256([]byte(token))
	var text [2 * sha256.Size]byte
	hex.Encode(text[:], sum[:])
	return Credential{Source: source, Token: token, Hash: string(text[:])}
}

// A Door is one port of a sandbox, published or not.
type Door struct {
	Sandbox *catalog.Sandbox
	Port    uint16
	Public  bool
	NoLinks bool // only the sandbox's own token opens it
}

// A Verdict is the answer to a caller. The later of two refusals says more.
type Verdict uint8

// The verdicts.
const (
	TokenRequired Verdict = iota
	TokenInvalid
	LinkExpired
	Admitted
)

// Links finds a link by the hash of its token.
type Links func(hash string) (catalog.Link, error)

// Judge admits a caller if the door is public or any credential opens it. When
// only links do, until is the moment at which the last of them expires.
func Judge(door Door, creds []Credential, links Links, now func() time.Time) (v Verdict, until time.Time) {
	// A link's host name is good for that link alone, even where the port is public.
	for _, c := range creds {
		if c.Source == Host {
			return c.Opens(door, links, now)
		}
	}
	if door.Public {
		return Admitted, time.Time{}
	}
	for _, c := range creds {
		if c.isTokenOf(door.Sandbox) {
			return Admitted, time.Time{}
		}
	}
	for _, c := range creds {
		one, expires := c.Opens(door, links, now)
		if v = max(v, one); expires.After(until) {
			until = expires
		}
	}
	return v, until
}

// Opens judges one credential as if the door were private.
func (c Credential) Opens(door Door, links Links, now func() time.Time) (v Verdict, until time.Time) {
	if c.Source != Host && c.isTokenOf(door.Sandbox) {
		return Admitted, time.Time{}
	}
	link, err := links(c.Hash)
	switch {
	case err != nil, link.Sandbox != door.Sandbox.ID, link.Life != door.Sandbox.Life, link.Port != door.Port, door.NoLinks:
		return TokenInvalid, time.Time{}
	case !now().Before(link.Expires):
		return LinkExpired, time.Time{}
	}
	return Admitted, link.Expires
}

// IsOurs reports whether a credential is the sandbox's token or any link's, and so none of the app's business.
func (c Credential) IsOurs(sandbox *catalog.Sandbox, links Links) bool {
	if c.isTokenOf(sandbox) {
		return true
	}
	_, err := links(c.Hash)
	return err == nil
}

func (c Credential) isTokenOf(sandbox *catalog.Sandbox) bool {
	return subtle.ConstantTimeCompare([]byte(c.Hash), []byte(sandbox.Access.TokenSHA256)) == 1
}
