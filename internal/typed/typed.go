// Package typed makes allowances for text that a person typed and an editor saved.
package typed

import (
	"bytes"
	"encoding/binary"
	"strings"
	"unicode/utf16"

	"github.com/agnivade/levenshtein"
)

// Text returns a file as UTF-8 with LF line ends and no byte order mark.
// Every line keeps its number.
func Text(file []byte) []byte {
	switch {
	case bytes.HasPrefix(file, []byte{0xff, 0xfe}):
		file = fromUTF16(file, binary.LittleEndian)
	case bytes.HasPrefix(file, []byte{0xfe, 0xff}):
		file = fromUTF16(file, binary.BigEndian)
	}
	file = bytes.TrimPrefix(file, []byte("\ufeff"))
	for _, lineEnd := range []string{"\r\r\n", "\r\n", "\r"} {
		file = bytes.ReplaceAll(file, []byte(lineEnd), []byte("\n"))
	}
	return file
}

func fromUTF16(file []byte, order binary.ByteOrder) []byte {
	units := make([]uint16, len(file)/2)
	for i := range units {
		units[i] = order.Uint16(file[2*i:])
	}
	return []byte(string(utf16.Decode(units)))
}

// Word returns a token or a URL without what a paste or `$(cat FILE)` leaves
// around it: space, line ends and a byte order mark.
func Word(text string) string { return strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")) }

// MaxTypo is how many edits still make a slip of the hand, and not another word.
const MaxTypo = 2

// maxWord bounds the work of [Nearest]; nothing that it is asked for is longer.
const maxWord = 100

// Nearest returns the candidate that is the fewest edits away from word, and how many.
func Nearest(word string, candidates []string) (nearest string, edits int) {
	word = word[:min(len(word), maxWord)]
	for i, candidate := range candidates {
		if n := levenshtein.ComputeDistance(word, candidate); i == 0 || n < edits {
			nearest, edits = candidate, n
		}
	}
	return nearest, edits
}
