package access

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
)

// A pass is the value of the mesh's cookie on a link's host name, in a dialect whose links let a visitor stay
// beyond their end. It holds a [gate.Extension], signed for that link, so that every edge honours it and none keeps state.
const (
	passPurpose = "sandmesh link pass/1\x00"
	passTimes   = 2 * 8
)

// NewPass returns the pass of a link's visitor.
func NewPass(key [32]byte, link string, e gate.Extension) string {
	pass := binary.BigEndian.AppendUint64(nil, uint64(e.From.UnixMilli()))
	pass = binary.BigEndian.AppendUint64(pass, uint64(e.To.UnixMilli()))
	return base64.RawURLEncoding.EncodeToString(append(pass, signPass(key, link, pass)...))
}

// ReadPass returns what a pass grants, if it was made for the link.
func ReadPass(key [32]byte, link, text string) (e gate.Extension, ok bool) {
	pass, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || len(pass) < passTimes || !hmac.Equal(pass[passTimes:], signPass(key, link, pass[:passTimes])) {
		return e, false
	}
	millis := func(b []byte) time.Time { return time.UnixMilli(int64(binary.BigEndian.Uint64(b))) }
	return gate.Extension{From: millis(pass), To: millis(pass[8:])}, true
}

func signPass(key [32]byte, link string, times []byte) []byte {
	mac := hmac.New(sha256.New, key[:])
	mac.Write(append(append([]byte(passPurpose), times...), link...))
	return mac.Sum(nil)
}
