package httpmsg

import (
	"iter"
	"strings"

	"golang.org/x/net/http/httpguts"
)

const (
	// FieldSize is the memory that a Field takes beside its text.
	FieldSize = 32
	// maxKeptFields is the largest Header whose memory is kept for the next message.
	maxKeptFields = 64
)

// A Field is one line of a head.
type Field struct{ Name, Value string }

// Is reports whether the field has the given name, in any case.
func (f Field) Is(name string) bool { return len(f.Name) == len(name) && EqualFold(f.Name, name) }

// A Header is a list of fields in the order in which they were sent. Its methods
// take names in any case. For the dozen fields of a real head, a scan beats a map.
type Header []Field

// Lookup returns the value of the first field with the name.
func (h Header) Lookup(name string) (value string, ok bool) {
	for i := range h {
		if h[i].Is(name) {
			return h[i].Value, true
		}
	}
	return "", false
}

// Get returns the value of the first field with the name, or "".
func (h Header) Get(name string) string {
	value, _ := h.Lookup(name)
	return value
}

// Has reports whether a field has the name.
func (h Header) Has(name string) bool {
	_, ok := h.Lookup(name)
	return ok
}

// Values yields the value of each field with the name.
func (h Header) Values(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i := range h {
			if h[i].Is(name) && !yield(h[i].Value) {
				return
			}
		}
	}
}

// HasToken reports whether the comma-separated list in the fields with the name has the token, in any case.
func (h Header) HasToken(name, token string) bool {
	for i := range h {
		if !h[i].Is(name) {
			continue
		}
		for item := range strings.SplitSeq(h[i].Value, ",") {
			if EqualFold(TrimSpace(item), token) {
				return true
			}
		}
	}
	return false
}

// Add appends a field.
func (h *Header) Add(name, value string) { *h = append(*h, Field{name, value}) }

// Set leaves one field with the name: the first, in its place and spelling, or else a new one at the end.
func (h *Header) Set(name, value string) {
	for i := range *h {
		if (*h)[i].Is(name) {
			(*h)[i].Value = value
			rest := (*h)[i+1:]
			rest.Del(name)
			*h = (*h)[:i+1+len(rest)]
			return
		}
	}
	h.Add(name, value)
}

// Del removes the fields with the name.
func (h *Header) Del(name string) { h.DelFunc(func(f Field) bool { return f.Is(name) }) }

// DelFunc removes the fields for which del is true.
// It does not call slices.DeleteFunc, which would put a caller's closure on the heap.
func (h *Header) DelFunc(del func(Field) bool) {
	all, kept := *h, 0
	for i := range all {
		if del(all[i]) {
			continue
		}
		if kept != i {
			all[kept] = all[i]
		}
		kept++
	}
	clear(all[kept:])
	*h = all[:kept]
}

// Reset empties the header, and keeps its memory unless that is large.
func (h *Header) Reset() {
	if cap(*h) > maxKeptFields {
		*h = nil
	}
	clear(*h)
	*h = (*h)[:0]
}

// Size returns about how much memory the header takes.
func (h Header) Size() int {
	size := cap(h) * FieldSize
	for i := range h {
		size += len(h[i].Name) + len(h[i].Value)
	}
	return size
}

// StripHopByHop removes the fields that concern one connection only, with those that Connection names.
func (h *Header) StripHopByHop() {
	var named map[string]bool // a set, because a hostile head may name thousands
	for i := range *h {
		if !(*h)[i].Is("Connection") {
			continue
		}
		for name := range strings.SplitSeq((*h)[i].Value, ",") {
			name = TrimSpace(name)
			if !IsHopByHop(name) && !EqualFold(name, "close") {
				if named == nil {
					named = make(map[string]bool)
				}
				named[strings.ToLower(name)] = true
			}
		}
	}
	h.DelFunc(func(f Field) bool { return IsHopByHop(f.Name) || named != nil && named[strings.ToLower(f.Name)] })
}

// IsHopByHop reports whether a field of this name never goes beyond one connection.
func IsHopByHop(name string) bool {
	switch len(name) {
	case len("TE"):
		return EqualFold(name, "TE")
	case len("Upgrade"):
		return EqualFold(name, "Upgrade")
	case len("Connection"):
		return EqualFold(name, "Connection") || EqualFold(name, "Keep-Alive")
	case len("HTTP2-Settings"):
		return EqualFold(name, "HTTP2-Settings")
	case len("Proxy-Connection"):
		return EqualFold(name, "Proxy-Connection")
	case len("Transfer-Encoding"):
		return EqualFold(name, "Transfer-Encoding")
	}
	return false
}

// AllowedInTrailer reports whether HTTP lets a field of this name follow a body.
func AllowedInTrailer(name string) bool {
	return httpguts.ValidTrailerHeader(name) && !IsHopByHop(name)
}

// EqualFold reports whether two strings are equal but for the case of ASCII letters.
// Unlike strings.EqualFold, it does not take the Kelvin sign for a k.
func EqualFold(a, b string) bool {
	if len(a) != len(b) {
		return false
	}
	for i := range len(a) {
		if a[i] != b[i] && lower(a[i]) != lower(b[i]) {
			return false
		}
	}
	return true
}

// HasPrefixFold reports whether s begins with prefix, but for the case of ASCII letters.
func HasPrefixFold(s, prefix string) bool {
	return len(s) >= len(prefix) && EqualFold(s[:len(prefix)], prefix)
}

func lower(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}

// TrimSpace removes HTTP's optional white space, which is spaces and tabs.
func TrimSpace(s string) string {
	for len(s) > 0 && (s[0] == ' ' || s[0] == '\t') {
		s = s[1:]
	}
	for len(s) > 0 && (s[len(s)-1] == ' ' || s[len(s)-1] == '\t') {
		s = s[:len(s)-1]
	}
	return s
}
