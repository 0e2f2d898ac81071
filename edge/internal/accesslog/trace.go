package accesslog

import "strings"

// A TraceID is that of W3C Trace Context, in hex. The zero value is none.
type TraceID [32]byte

// ParseTraceparent returns the trace id of a traceparent header, or none if that is malformed.
// Its form is version-trace-parent-flags, in lower-case hex; versions after 00 may add fields.
func ParseTraceparent(value string) (id TraceID) {
	const shape = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx"
	if len(value) < len(shape) {
		return id
	}
	for i := range len(shape) {
		c := value[i]
		if isHex := '0' <= c && c <= '9' || 'a' <= c && c <= 'f'; shape[i] == 'x' && !isHex || shape[i] == '-' && c != '-' {
			return id
		}
	}
	version, trace, parent, rest := value[:2], value[3:35], value[36:52], value[len(shape):]
	switch {
	case version == "ff", strings.Trim(trace, "0") == "", strings.Trim(parent, "0") == "":
	case rest == "", version != "00" && rest[0] == '-':
		copy(id[:], trace)
	}
	return id
}
