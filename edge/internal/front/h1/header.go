package h1

import (
	"bytes"
	"net/http"
	"strconv"
	"strings"
)

// AppendFields appends header lines, without the blank one that ends them. Names
// and values must be valid, as they are once a parser has passed them.
func AppendFields(dst []byte, h http.Header) []byte {
	// Go's canonical spelling differs from the RFC's, and some servers mind.
	const canonical, proper = "Sec-Websocket-", "Sec-WebSocket-"
	for name, values := range h {
		if strings.HasPrefix(name, http.TrailerPrefix) {
			continue
		}
		if rest, ok := strings.CutPrefix(name, canonical); ok {
			name = proper + rest
		}
		for _, value := range values {
			dst = AppendField(dst, name, value)
		}
	}
	return dst
}

// AppendField appends one header line.
func AppendField(dst []byte, name, value string) []byte {
	dst = append(append(dst, name...), ": "...)
	return append(append(dst, value...), "\r\n"...)
}

// AppendChunkSize appends the line that opens a chunk.
func AppendChunkSize(dst []byte, size int) []byte {
	return append(strconv.AppendInt(dst, int64(size), 16), "\r\n"...)
}

// hasField reports whether a raw request head has a line with the given name.
func hasField(head []byte, name string) bool {
	for line := range bytes.Lines(head) {
		if len(bytes.TrimRight(line, "\r\n")) == 0 {
			break
		}
		if field, _, ok := bytes.Cut(line, []byte(":")); ok && strings.EqualFold(string(field), name) {
			return true
		}
	}
	return false
}
