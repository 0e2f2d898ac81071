// Package strictjson finds the JSON that two readers would take differently.
//
// Of a key that an object has twice, Go reads the last value and SQLite the
// first. And SQLite refuses what nests deeper than [MaxDepth], which Go reads.
package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// MaxDepth is how many arrays and objects SQLite lets lie within each other.
const MaxDepth = 1000

// ErrTooDeep means that a text nests deeper than [MaxDepth].
var ErrTooDeep = fmt.Errorf("nests more than %d deep", MaxDepth)

// A RepeatedKeyError names a key that one object has twice.
type RepeatedKeyError struct{ Key string }

func (e *RepeatedKeyError) Error() string { return fmt.Sprintf("has the key %.64q twice", e.Key) }

// Check returns [ErrTooDeep] or a [*RepeatedKeyError] for valid JSON that is ambiguous.
// It takes any text, but says nothing reliable about one that is not JSON.
func Check(text string) error {
	keys := make([]string, 0, 16) // of all the objects that are open
	starts := make([]int, 0, 8)   // for each open array or object, where its keys begin
	var last string               // the latest string, with its quotes
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '"':
			end := endOfString(text, i)
			last, i = text[i:end], end-1
		case ':':
			keys = append(keys, unquote(last))
			last = ""
		case '{', '[':
			starts = append(starts, len(keys))
			if len(starts) > MaxDepth {
				return ErrTooDeep
			}
		case '}', ']':
			if len(starts) == 0 {
				return nil
			}
			start := starts[len(starts)-1]
			own := keys[start:]
			slices.Sort(own)
			for j := 1; j < len(own); j++ {
				if own[j] == own[j-1] {
					return &RepeatedKeyError{strings.Clone(own[j])}
				}
			}
			keys, starts = keys[:start], starts[:len(starts)-1]
		}
	}
	return nil
}

// endOfString returns the index that follows the string which opens at start.
func endOfString(text string, start int) int {
	for i := start + 1; i < len(text); i++ {
		switch text[i] {
		case '\\':
			i++
		case '"':
			return i + 1
		}
	}
	return len(text)
}

func unquote(quoted string) string {
	if !strings.Contains(quoted, `\`) {
		return strings.TrimSuffix(strings.TrimPrefix(quoted, `"`), `"`)
	}
	var s string
	_ = json.Unmarshal([]byte(quoted), &s) // it fails only if the text is not JSON
	return s
}

// Repair returns a text that passes [Check] and says what Go reads in the given one: a
// repeated key keeps its last value, and a value that lies too deep becomes a string
// that holds its JSON. A text that is not ambiguous, or not JSON, stays as it is.
func Repair(text string) string {
	if Check(text) == nil || !json.Valid([]byte(text)) {
		return text
	}
	dec := json.NewDecoder(strings.NewReader(text))
	dec.UseNumber()
	var value any
	var repaired bytes.Buffer
	err := dec.Decode(&value)
	if errors.Join(err, encode(&repaired, flatten(value, MaxDepth))) != nil {
		return text
	}
	return strings.TrimSuffix(repaired.String(), "\n")
}

func encode(to *bytes.Buffer, value any) error {
	enc := json.NewEncoder(to)
	enc.SetEscapeHTML(false)
	return enc.Encode(value)
}

// flatten replaces the arrays and objects below a depth by their text.
func flatten(value any, depth int) any {
	array, isArray := value.([]any)
	object, isObject := value.(map[string]any)
	if depth == 0 && (isArray || isObject) {
		var text bytes.Buffer
		_ = encode(&text, value) // it was decoded from JSON
		return strings.TrimSuffix(text.String(), "\n")
	}
	for i, v := range array {
		array[i] = flatten(v, depth-1)
	}
	for key, v := range object {
		object[key] = flatten(v, depth-1)
	}
	return value
}
