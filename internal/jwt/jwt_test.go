package jwt

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"strings"
	"testing"

	"github.com/go-jose/go-jose/v4"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func setOf(key any) string {
	return string(must(json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key}}})))
}

func sign(algorithm jose.SignatureAlgorithm, key any, claims string) string {
	signer := must(jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: key}, nil))
	return must(must(signer.Sign([]byte(claims))).CompactSerialize())
}

var edwards = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))

func TestEachKindOfKeyChecksItsOwnTokensAlone(t *testing.T) {
	keys := map[jose.SignatureAlgorithm]crypto.Signer{
		jose.EdDSA: edwards, jose.ES256: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)), jose.RS256: must(rsa.GenerateKey(rand.Reader, 2048)),
	}
	for algorithm, key := range keys {
		token := must(Parse(sign(algorithm, key, `{"exp": 5, "aud": "a"}`)))
		for other, key := range keys {
			if got := token.SignedBy(must(ParseKeys(setOf(key.Public())))); got != (other == algorithm) {
				t.Errorf("a token by %s and a key for %s: %v", algorithm, other, got)
			}
		}
	}
}

func TestSecretAndOddKeysAreRefused(t *testing.T) {
	for _, set := range []string{setOf(edwards), setOf([]byte("shared")), setOf(must(ecdsa.GenerateKey(elliptic.P384(), rand.Reader)).Public()), `{}`, `{"keys": [{}]}`} {
		if _, err := ParseKeys(set); err == nil {
			t.Errorf("%s is taken", set)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, claims := range []string{`{"exp": 5, "sub": "ann", "port": 80}`, `{"exp": 5, "sub": "a\r\nb"}`, `{"sub": "ann"}`, `{"exp": 5, "port": 65616}`} {
		f.Add(sign(jose.EdDSA, edwards, claims))
	}
	keys := must(ParseKeys(setOf(edwards.Public())))
	f.Fuzz(func(t *testing.T, text string) {
		if token, err := Parse(text); err == nil && token.SignedBy(keys) && (token.Expires.Unix() != 5 || token.Port != 80 || strings.ContainsAny(token.Subject, "\r\n")) {
			t.Errorf("%q gives %+v", text, token)
		}
	})
}
