// Package jwt reads the tokens that a project's own site signs for its users, and the keys that check them.
package jwt

import (
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rsa"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/json"
	josejwt "github.com/go-jose/go-jose/v4/jwt"
)

const (
	// MaxSize is the longest token, which must fit a browser's cookie.
	MaxSize = 4000
	// maxKeys bounds a set, and so the signature checks that one token can cause.
	maxKeys      = 8
	maxAudiences = 16
	maxSubject   = 256
	minRSABits   = 2048
	maxRSABits   = 8192
)

// Keys is a set of public keys. It is never changed, and a nil one has none.
type Keys struct{ keys []jose.JSONWebKey }

// ParseKeys reads a JWK set. Its error says what the set must be.
func ParseKeys(text string) (*Keys, error) {
	var set jose.JSONWebKeySet
	if err := json.Unmarshal([]byte(text), &set); err != nil || set.Keys == nil {
		return nil, errors.New(`must be a JWK set, such as {"keys": [{"kty": "OKP", "crv": "Ed25519", "x": "..."}]}`)
	}
	if len(set.Keys) > maxKeys {
		return nil, fmt.Errorf("may have %d keys", maxKeys)
	}
	for i := range set.Keys {
		key := &set.Keys[i]
		algorithm := string(algorithmOf(key))
		switch {
		case !key.IsPublic():
			return nil, fmt.Errorf("key %d is secret, and every node could read it; give its public half", i+1)
		case algorithm == "" || key.Algorithm != "" && key.Algorithm != algorithm || key.Use != "" && key.Use != "sig":
			return nil, fmt.Errorf("key %d must be for signatures by EdDSA, ES256, or RS256 with %d to %d bits", i+1, minRSABits, maxRSABits)
		}
		key.Algorithm = algorithm
	}
	return &Keys{set.Keys}, nil
}

// algorithmOf gives each key one algorithm, so that a token has no say in how it is checked.
func algorithmOf(key *jose.JSONWebKey) jose.SignatureAlgorithm {
	switch key := key.Key.(type) {
	case ed25519.PublicKey:
		return jose.EdDSA
	case *ecdsa.PublicKey:
		if key.Curve == elliptic.P256() {
			return jose.ES256
		}
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); bits >= minRSABits && bits <= maxRSABits {
			return jose.RS256
		}
	}
	return ""
}

// Resembles reports cheaply whether text may be a token: it has three parts, and the first begins as JSON does.
func Resembles(text string) bool {
	return len(text) <= MaxSize && strings.HasPrefix(text, "ey") && strings.Count(text, ".") == 2
}

// A Token is well formed. Its claims mean nothing until [Token.SignedBy] has been asked.
type Token struct {
	Audiences          []string
	Subject            string // fit to be a header's value
	Port               uint16 // 0 if it names none
	NotBefore, Expires time.Time

	signed *jose.JSONWebSignature
}

// Parse refuses a token that has no exp, or whose algorithm no key could have.
func Parse(text string) (*Token, error) {
	signed, err := jose.ParseSignedCompact(text, []jose.SignatureAlgorithm{jose.EdDSA, jose.ES256, jose.RS256})
	if err != nil {
		return nil, err
	}
	var claims struct {
		josejwt.Claims
		Port *int `json:"port"`
	}
	if err := json.Unmarshal(signed.UnsafePayloadWithoutVerification(), &claims); err != nil {
		return nil, err
	}
	switch sub := claims.Subject; {
	case claims.Expiry == nil:
		return nil, errors.New("it has no exp")
	case len(claims.Audience) > maxAudiences:
		return nil, errors.New("it has too many audiences")
	case len(sub) > maxSubject || sub != strings.TrimSpace(sub) || strings.ContainsFunc(sub, unicode.IsControl):
		return nil, errors.New("its sub cannot be a header's value")
	case claims.Port != nil && (*claims.Port < 1 || *claims.Port > math.MaxUint16):
		return nil, errors.New("its port is no port")
	}
	t := &Token{Audiences: claims.Audience, Subject: claims.Subject, NotBefore: claims.NotBefore.Time(), Expires: claims.Expiry.Time(), signed: signed}
	if claims.Port != nil {
		t.Port = uint16(*claims.Port)
	}
	return t, nil
}

// SignedBy reports whether one of the keys has signed the token.
func (t *Token) SignedBy(set *Keys) bool {
	if set == nil {
		return false
	}
	header := t.signed.Signatures[0].Protected
	for _, key := range set.keys {
		if key.Algorithm != header.Algorithm || key.KeyID != "" && header.KeyID != "" && key.KeyID != header.KeyID {
			continue
		}
		if _, err := t.signed.Verify(key.Key); err == nil {
			return true
		}
	}
	return false
}
