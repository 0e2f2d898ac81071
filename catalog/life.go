package catalog

import (
	"encoding/hex"
	"strconv"
)

// maxLifeName is an origin in hex, a hyphen and a number.
const maxLifeName = 2*len(Origin{}) + 1 + 20

func appendLifeName(b []byte, life Stamp) []byte {
	return strconv.AppendUint(append(hex.AppendEncode(b, life.Origin[:]), '-'), life.Number, 10)
}

// LifeName spells a life as users see it, in rows, events and usage. It is the same on every node.
func LifeName(life Stamp) string { return string(appendLifeName(make([]byte, 0, maxLifeName), life)) }

// IsLifeName compares a name with a life's, and allocates nothing.
func IsLifeName(name string, life Stamp) bool {
	var room [maxLifeName]byte
	return string(appendLifeName(room[:0], life)) == name
}
