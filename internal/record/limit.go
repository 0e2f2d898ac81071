package record

import "errors"

const (
	// gcmLimit is how much one AES-GCM key may protect. RFC 8446, section 5.5, allows
	// 2^24.5 full records, which is 388 GB.
	gcmLimit = 384e9
	// recordCost is the most that the cipher processes for a record beyond its payload:
	// a block for the tag, and one for the type and the rounding.
	recordCost = 32
)

// ErrKeyLimit ends a connection whose key has protected all that it safely can. The
// remedy of TLS itself is a KeyUpdate, which Linux cannot follow before 6.14.
var ErrKeyLimit = errors.New("the tunnel has carried all that its TLS key may protect")

// A Usage counts what one key has protected.
type Usage struct{ used, limit uint64 }

// Usage returns the count of a key that has protected nothing yet.
func (k Key) Usage() Usage { return Usage{limit: k.Limit} }

// Add counts payload that travels in as few records as it can.
func (u *Usage) Add(payload int) {
	u.used += uint64(payload + recordCost*(1+payload/MaxPayload))
}

// Exceeded reports whether what was counted last must be neither sent nor passed on.
func (u *Usage) Exceeded() bool { return u.limit > 0 && u.used > u.limit }

// fresh reports whether over 95% of the limit is left.
func (u *Usage) fresh() bool { return u.limit == 0 || u.used < u.limit/20 }
