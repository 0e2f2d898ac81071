// Package typed makes allowances for text that a person typed and an editor saved.
package typed

import (
	"bytes"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Text returns a file with LF line ends and no byte order mark, and as UTF-8 if
// that mark named UTF-16. Every line keeps its number. Bytes that are no UTF-8
// stay as they are, for [CheckUTF8] or a parser to refuse.
func Text(file []byte) []byte {
	file, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), file) // none of its decoders fails
	for _, lineEnd := range []string{"\r\r\n", "\r\n", "\r"} {
		file = bytes.ReplaceAll(file, []byte(lineEnd), []byte("\n"))
	}
	return file
}

// CheckUTF8 names the first byte of text that is no UTF-8, or a NUL. JSON would
// turn the one into U+FFFD without a word, and C would end the text at the other.
func CheckUTF8(text string) error {
	for i, r := range text {
		if r == 0 || r == utf8.RuneError && !strings.HasPrefix(text[i:], string(utf8.RuneError)) {
			return fmt.Errorf("line %d has the byte %#02x, which is not text in UTF-8: save it as UTF-8", 1+strings.Count(text[:i], "\n"), text[i])
		}
	}
	return nil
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
