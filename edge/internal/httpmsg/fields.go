package httpmsg

import (
	"bytes"
	"errors"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The errors of HTTP/1.1's syntax.
var (
	ErrBadField  = errors.New("bad header line")
	ErrBadLength = errors.New("bad Content-Length")
	ErrBadChunk  = errors.New("bad chunk framing")
)

// A Syntax says how much a parser overlooks.
type Syntax bool

const (
	// Strict is for requests, which a proxy in front may have read in another way.
	Strict Syntax = false
	// Lenient is for an app's responses. It takes what browsers take, where that cannot change the framing.
	Lenient Syntax = true
)

// HeadEnd returns the length of the lines in buf up to and including an empty one, or -1 if there is
// none yet. A caller that has already searched the first seen bytes says so, and stays linear.
func HeadEnd(buf []byte, seen int) int {
	for at := seen; ; at++ {
		n := bytes.IndexByte(buf[at:], '\n')
		if n < 0 {
			return -1
		}
		at += n
		start := at
		if start > 0 && buf[start-1] == '\r' {
			start--
		}
		if start == 0 || buf[start-1] == '\n' {
			return at + 1
		}
	}
}

// CutLine returns the first line of s, which ends in CRLF or LF, and what follows it.
func CutLine(s string) (line, rest string) {
	line, rest, _ = strings.Cut(s, "\n")
	return strings.TrimSuffix(line, "\r"), rest
}

// ParseFields appends the lines of a block, up to an empty one, to h. Names and values are slices
// of the block, but for a folded value, whose lines are joined. Lenient also takes white space
// before a colon, and skips a line that is no field, unless it looks like one of framing.
func ParseFields(h Header, block string, syntax Syntax) (Header, error) {
	for {
		var line string
		line, block = CutLine(block)
		if line == "" {
			return h, nil
		}
		name, value, ok := strings.Cut(line, ":")
		if syntax == Lenient {
			name = strings.TrimRight(name, " \t")
		}
		value = TrimSpace(value)
		if isFold(block) {
			if frames(name) {
				return h, ErrBadField
			}
			value, block = unfold(value, block)
		}
		switch {
		case ok && ValidName(name) && ValidValue(value):
			h = append(h, Field{name, value})
		case syntax == Strict, frames(strings.TrimSpace(name)), strings.ContainsAny(line, "\r\x00"):
			return h, ErrBadField
		}
	}
}

func frames(name string) bool {
	return EqualFold(name, "Content-Length") || EqualFold(name, "Transfer-Encoding")
}

func isFold(block string) bool { return block != "" && (block[0] == ' ' || block[0] == '\t') }

func unfold(value, block string) (whole, rest string) {
	joined := []byte(value)
	for isFold(block) {
		var line string
		line, block = CutLine(block)
		joined = append(append(joined, ' '), TrimSpace(line)...)
	}
	return TrimSpace(string(joined)), block
}

// ValidName reports whether s is a token, as a field's name or a method must be.
func ValidName(s string) bool { return httpguts.ValidHeaderFieldName(s) }

// ValidValue reports whether s is free of control characters but the tab.
func ValidValue(s string) bool {
	for i := range len(s) {
		if c := s[i]; c < ' ' && c != '\t' || c == 0x7f {
			return false
		}
	}
	return true
}

// ValidTarget reports whether s can stand in a request line. What its escapes mean is left to the app.
func ValidTarget(s string) bool {
	for i := range len(s) {
		if s[i] <= ' ' || s[i] == 0x7f {
			return false
		}
	}
	return s != ""
}

// ContentLength returns the length that the header declares, or UnknownLength. Repeated fields must be the same.
func (h Header) ContentLength() (int64, error) {
	length, first := int64(UnknownLength), ""
	for i := range h {
		switch {
		case !h[i].Is("Content-Length"):
		case length == UnknownLength:
			n, err := strconv.ParseUint(h[i].Value, 10, 63)
			if err != nil {
				return 0, ErrBadLength
			}
			length, first = int64(n), h[i].Value
		case h[i].Value != first:
			return 0, ErrBadLength
		}
	}
	return length, nil
}

// AppendField appends one line of a head.
func AppendField(dst []byte, name, value string) []byte {
	dst = append(append(dst, name...), ": "...)
	return append(append(dst, value...), "\r\n"...)
}

// AppendFields appends the header's lines, without the empty one that ends a head. Whatever the
// header says of framing, the lines have no Transfer-Encoding, and one Content-Length of the given
// length unless that is UnknownLength. It takes the place and spelling of the header's own.
func AppendFields(dst []byte, h Header, length int64) []byte {
	for i := range h {
		switch f := &h[i]; {
		case f.Is("Content-Length"):
			dst, length = appendLength(dst, f.Name, length), UnknownLength
		case !f.Is("Transfer-Encoding"):
			dst = AppendField(dst, f.Name, f.Value)
		}
	}
	return appendLength(dst, "Content-Length", length)
}

func appendLength(dst []byte, name string, length int64) []byte {
	if length < 0 {
		return dst
	}
	dst = append(append(dst, name...), ": "...)
	return append(strconv.AppendInt(dst, length, 10), "\r\n"...)
}
