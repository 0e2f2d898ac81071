// Package check says which values the catalog's columns may hold.
//
// Each function returns what a bad value must be, to follow the column's name,
// or "" for a good one. None looks at another row, so all nodes judge alike.
// The schema's constraints repeat these rules for writers that use SQLite directly.
package check

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sandmesh/sandmesh/internal/strictjson"
)

// The limits of the columns. The schema repeats them.
const (
	MaxID         = 57 // a DNS label, less "65535-"
	MaxJSON       = 16 << 10
	MaxSeconds    = 1_000_000_000
	MaxConnection = 1_000_000_000
	MaxExpiry     = 253_402_300_799_999 // the end of the year 9999
	maxLabel      = 63
	maxHost       = 253
	maxDevice     = 15
)

func only(s string, allowed func(c byte) bool) bool {
	for i := range len(s) {
		if !allowed(s[i]) {
			return false
		}
	}
	return true
}

func lowerOrDigit(c byte) bool { return 'a' <= c && c <= 'z' || '0' <= c && c <= '9' }

func label(s string, limit int) bool {
	return s != "" && len(s) <= limit && s[0] != '-' && s[len(s)-1] != '-' &&
		only(s, func(c byte) bool { return lowerOrDigit(c) || c == '-' })
}

// ID checks a sandbox's id or an app's name.
func ID(s string) string {
	if !label(s, MaxID) {
		return "must be 1 to 57 of a-z, 0-9 and inner hyphens"
	}
	return ""
}

// Worker checks a node's name.
func Worker(s string) string {
	allowed := func(c byte) bool { return lowerOrDigit(c) || 'A' <= c && c <= 'Z' || c == '-' || c == '.' || c == '_' }
	if s == "" || len(s) > maxLabel || !only(s, allowed) {
		return "must be a node's name: 1 to 63 letters, digits, dots, hyphens and underscores"
	}
	return ""
}

// Device checks the name of a network device, which the hardware address at its far end may follow.
func Device(s string) string {
	name, mac, hasMAC := strings.Cut(s, "/")
	if len(name) > maxDevice || Worker(name) != "" {
		return "must be the name of a network device: 1 to 15 letters, digits, dots, hyphens and underscores"
	}
	if parsed, _ := net.ParseMAC(mac); hasMAC && (len(parsed) != 6 || parsed.String() != mac) {
		return "must have a MAC address in lower case after its slash, as in veth0/02:42:ac:11:00:02"
	}
	return ""
}

// Host checks a domain or a host name.
func Host(s string) string {
	for part := range strings.SplitSeq(s, ".") {
		if len(s) > maxHost || !label(part, maxLabel) {
			return "must be a DNS name in lower case, with no port and no final dot"
		}
	}
	return ""
}

// Target checks an address, and returns it in its one spelling.
func Target(s string) (netip.Addr, string) {
	addr, err := netip.ParseAddr(s)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, "must be an IP address, with no port and no zone"
	}
	return addr.Unmap(), ""
}

// Hash checks the hash of a token.
func Hash(s string) string {
	if len(s) != 64 || !only(s, func(c byte) bool { return '0' <= c && c <= '9' || 'a' <= c && c <= 'f' }) {
		return "must be 64 lower-case hex digits"
	}
	return ""
}

// Between checks a number.
func Between(n, low, high int64) string {
	if n < low || n > high {
		return fmt.Sprintf("must be from %d to %d", low, high)
	}
	return ""
}

// OneOf checks a word.
func OneOf(s string, words ...string) string {
	if slices.Contains(words, s) {
		return ""
	}
	last := len(words) - 1
	return "must be " + strings.Join(words[:last], ", ") + " or " + words[last]
}

// Dialect checks a domain's dialect.
func Dialect(s string) string {
	return OneOf(s, "native", "e2b", "daytona", "tensorlake", "fly", "agent-sandbox")
}

// Compact drops the space from JSON, so that respacing is no change. Other text stays as it is.
func Compact(text string) string {
	var b bytes.Buffer
	if !strings.ContainsAny(text, " \t\r\n") || json.Compact(&b, []byte(text)) != nil {
		return text
	}
	return b.String()
}

const tooLong = "must be at most 16 KiB of JSON"

// Labels checks compact JSON for an object.
func Labels(text string) string {
	switch {
	case text == "{}":
	case len(text) > MaxJSON:
		return tooLong
	case !strings.HasPrefix(text, "{") || !json.Valid([]byte(text)) || !utf8.ValidString(text):
		return "must be a JSON object"
	default:
		if err := strictjson.Check(text); err != nil {
			return err.Error()
		}
	}
	return ""
}

// Lines checks and reads a JSON array of one-line strings. Empty text is an empty array.
func Lines(text string) ([]string, string) {
	if text == "" || text == "[]" {
		return nil, ""
	}
	if len(text) > MaxJSON {
		return nil, tooLong
	}
	var lines []string
	bad := func(line string) bool { return line == "" || strings.ContainsAny(line, "\r\n\x00") }
	if text[0] != '[' || json.Unmarshal([]byte(text), &lines) != nil || slices.ContainsFunc(lines, bad) {
		return nil, "must be a JSON array of strings, one line each"
	}
	return lines, ""
}

// JoinLines reverses [Lines].
func JoinLines(lines []string) string {
	if len(lines) == 0 {
		return "[]"
	}
	return encode(lines)
}

// encode spells a value that was decoded from JSON, or is made of strings.
func encode(value any) string {
	var b strings.Builder
	encoder := json.NewEncoder(&b)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // such a value always encodes
	return strings.TrimSuffix(b.String(), "\n")
}

// Origins checks the sites that may embed or call a domain's sandboxes.
func Origins(origins []string) string {
	for _, origin := range origins {
		u, err := url.Parse(origin)
		if err != nil || u.Host == "" || u.Scheme+"://"+u.Host != origin || strings.Contains(origin, "*") {
			return fmt.Sprintf("must hold sites such as https://app.example.com, with no path or wildcard; %q is not one", origin)
		}
	}
	return ""
}

// Spelling checks that a dialect's host names can carry an id or an app's name.
// It is applied at publish only, so a row's validity never hangs on its domain's row.
func Spelling(dialect, name string) string {
	switch _, port := CutPort(name); {
	case dialect == "e2b" && strings.Contains(name, "-"):
		return "cannot hold a hyphen: in the e2b dialect of its domain, a hyphen ends the name"
	case dialect == "tensorlake" && port:
		return "cannot start with a number and a hyphen: the tensorlake dialect of its domain would read that as a port"
	}
	return ""
}

// CutPort returns the rest of a name that starts as <port>-<id> does, and reports whether it does.
func CutPort(name string) (rest string, ok bool) {
	start, rest, hyphen := strings.Cut(name, "-")
	if hyphen {
		_, ok = portNumber(start)
	}
	return rest, ok
}
