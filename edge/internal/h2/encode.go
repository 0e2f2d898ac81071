package h2

import (
	"net/http"
	"strconv"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// Responses' fields are written as HPACK literals, with the static table and no other (RFC 7541,
// section 6.2.2). That costs some bytes. In return a block can be encoded without the
// connection's lock, and one sandbox's headers cannot be guessed from the size of another's.

const (
	// emptyTable says that the dynamic table has the size 0, which suits any limit that a client sets.
	emptyTable = 0x20
	// statusOK is the whole field ":status: 200", and statusName the index of its name.
	statusOK   = 0x88
	statusName = 8
)

func appendHead(dst []byte, head *httpmsg.Response) []byte {
	var digits [20]byte
	if head.Status == http.StatusOK {
		dst = append(dst, statusOK)
	} else {
		dst = appendString(append(dst, statusName), strconv.AppendInt(digits[:0], int64(head.Status), 10))
	}
	length := head.Length
	// Some clients would wait for the body that a 304 declares.
	if head.Status < http.StatusOK || head.Status == http.StatusNoContent || head.Status == http.StatusNotModified {
		length = httpmsg.UnknownLength
	}
	appendLength := func() {
		if length >= 0 {
			dst = appendString(appendName(dst, "content-length"), strconv.AppendInt(digits[:0], length, 10))
		}
		length = httpmsg.UnknownLength
	}
	for _, f := range head.Header {
		if f.Is("Content-Length") {
			appendLength()
		} else if !httpmsg.IsHopByHop(f.Name) {
			dst = appendString(appendName(dst, f.Name), f.Value)
		}
	}
	appendLength()
	return dst
}

func appendTrailer(dst []byte, trailer httpmsg.Header) []byte {
	for _, f := range trailer {
		if httpmsg.AllowedInTrailer(f.Name) {
			dst = appendString(appendName(dst, f.Name), f.Value)
		}
	}
	return dst
}

// appendName begins a field with its name in lower case, or with that name's index.
func appendName(dst []byte, name string) []byte {
	start := len(dst)
	dst = appendString(append(dst, 0), name)
	lower := dst[len(dst)-len(name):]
	for i, c := range lower {
		if 'A' <= c && c <= 'Z' {
			lower[i] = c + 'a' - 'A'
		}
	}
	if index := staticIndex(lower); index != 0 {
		return appendInteger(dst[:start], 4, index)
	}
	return dst
}

func appendString[S string | []byte](dst []byte, s S) []byte {
	return append(appendInteger(dst, 7, len(s)), s...)
}

// appendInteger appends n in a first byte of so many bits, and as many more as it needs.
func appendInteger(dst []byte, bits, n int) []byte {
	limit := 1<<bits - 1
	if n < limit {
		return append(dst, byte(n))
	}
	dst = append(dst, byte(limit))
	for n -= limit; n >= 0x80; n >>= 7 {
		dst = append(dst, byte(n)|0x80)
	}
	return append(dst, byte(n))
}

// staticIndex returns where the static table has a name that is common in responses, or 0.
func staticIndex(name []byte) int {
	switch string(name) {
	case "accept-ranges":
		return 18
	case "access-control-allow-origin":
		return 20
	case "cache-control":
		return 24
	case "content-encoding":
		return 26
	case "content-length":
		return 28
	case "content-type":
		return 31
	case "date":
		return 33
	case "etag":
		return 34
	case "expires":
		return 36
	case "last-modified":
		return 44
	case "location":
		return 46
	case "server":
		return 54
	case "set-cookie":
		return 55
	case "strict-transport-security":
		return 56
	case "vary":
		return 59
	}
	return 0
}
