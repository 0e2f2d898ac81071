// Package enrol admits nodes: the invite token, the control node's store of
// invites, and the exchange that turns one into a certificate.
package enrol

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"net/netip"
	"strings"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// A token is "sandmesh1_" and then, in unpadded URL-safe base64:
//
//	32 bytes   the mesh's ID, which is the hash of its CA's key
//	16         the secret
//	4 or 16    the control node's address
//	2          its peer port, little-endian
//	4          CRC-32 of all the above, so that a bad paste is not taken for a wrong invite
const (
	tokenFamily = "sandmesh"
	tokenPrefix = tokenFamily + "1_"
	secretSize  = 16
)

type secret [secretSize]byte

// hash is all that the control node keeps of a secret.
func (s secret) hash() string {
	sum := sha256.Sum256(s[:])
	return hex.EncodeToString(sum[:])
}

// A Token tells a new node where to join, whom to trust, and how to prove that it was invited.
type Token struct {
	Mesh   identity.MeshID
	Addr   netip.AddrPort
	secret secret
}

func (t Token) String() string {
	data := append(t.Mesh[:], t.secret[:]...)
	data, _ = t.Addr.AppendBinary(data) // never fails
	data = binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
	return tokenPrefix + base64.RawURLEncoding.EncodeToString(data)
}

// ParseToken reads a token as people paste it: quoted, wrapped or padded with white space.
func ParseToken(text string) (Token, error) {
	text = strings.Trim(strings.Join(strings.Fields(text), ""), "\ufeff\"'`")
	body, ok := strings.CutPrefix(text, tokenPrefix)
	if !ok {
		if rest, ok := strings.CutPrefix(text, tokenFamily); ok && strings.IndexAny(rest, "23456789") == 0 {
			return Token{}, errors.New("the invite is from a newer sandmesh: upgrade this one")
		}
		return Token{}, errors.New("this is not an invite: it should begin with " + tokenPrefix + ", as `sandmesh invite` prints it on a control node")
	}
	damaged := errors.New("the invite is cut short or mistyped: copy the whole of it again")
	var t Token
	data, err := base64.RawURLEncoding.DecodeString(body)
	if err != nil || len(data) < len(t.Mesh)+secretSize+crc32.Size {
		return Token{}, damaged
	}
	data, sum := data[:len(data)-crc32.Size], data[len(data)-crc32.Size:]
	if crc32.ChecksumIEEE(data) != binary.BigEndian.Uint32(sum) {
		return Token{}, damaged
	}
	data = data[copy(t.Mesh[:], data):]
	data = data[copy(t.secret[:], data):]
	if t.Addr.UnmarshalBinary(data) != nil || !t.Addr.IsValid() {
		return Token{}, damaged
	}
	return t, nil
}
