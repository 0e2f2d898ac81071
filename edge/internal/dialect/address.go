package dialect

import (
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// maxLabel is the longest label of a host name. Names from headers and paths obey it too.
const maxLabel = 63

// An Address is what a request asks for.
type Address struct {
	Domain Domain // whose dialect read it
	Name   string // a sandbox's id, an app's name or a link's token
	Port   uint16 // 0 leaves the choice to the row
	Choice gate.Choice

	// Target replaces the request's path and query, unless it is empty.
	Target string
	// Prefix is the start of the path that Target lacks. The app's redirects get it back.
	Prefix string
	// Shared means that the host name serves many sandboxes. They are one origin
	// to a browser, so the mesh's cookie is neither set nor honoured.
	Shared bool
	// Tunnel asks for raw TCP over the request's WebSocket.
	Tunnel bool
	// Private demands a token even of a public port.
	Private bool
	// Else is a second reading, for when nothing has the Name.
	Else *Address

	direct    bool   // the host named no domain
	namespace string // if set, Name is that of a Kubernetes object in it, until Resolve puts its id there
}

// portAndName reads "<port>-<name>".
func portAndName(label string) (Address, bool) {
	number, name, _ := strings.Cut(label, "-")
	port, ok := parsePort(number)
	if !ok || !isName(name) {
		return Address{}, false
	}
	return Address{Name: name, Port: port}, true
}

// parsePort takes one spelling of each port, so that a port is one origin.
func parsePort(s string) (uint16, bool) {
	if s == "" || s[0] == '0' {
		return 0, false
	}
	n, err := strconv.ParseUint(s, 10, 16)
	return uint16(n), err == nil
}

// isName reports whether s is made of a-z, 0-9 and inner hyphens.
func isName(s string) bool {
	if s == "" || len(s) > maxLabel || s[0] == '-' || s[len(s)-1] == '-' {
		return false
	}
	for _, c := range []byte(s) {
		if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' {
			return false
		}
	}
	return true
}

// routingHeader returns a header's value as a host name would spell it. A
// repeated header names nothing, as the app might read the other copy.
func routingHeader(r *httpmsg.Request, name string) string {
	value, count := "", 0
	for i := range r.Header {
		if r.Header[i].Is(name) {
			value, count = r.Header[i].Value, count+1
		}
	}
	if count != 1 {
		return ""
	}
	return strings.ToLower(value)
}
