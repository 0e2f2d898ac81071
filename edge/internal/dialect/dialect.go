// Package dialect knows how each platform spells hosts, credentials and errors,
// and which ports it reserves. It only describes: looking up rows, checking
// tokens and opening tunnels are the gate's work, and the same for all.
package dialect

import (
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A Dialect is one platform's conventions. Each embeds native and overrides what differs.
type Dialect interface {
	// locate reads the address of a request. The label is the part of the host
	// left of the base domain, in lower case: empty for the bare domain, and
	// noDomain for localhost or an IP address.
	locate(label string, r *httpmsg.Request) (Address, bool)

	// choice reads what a request asks of an app's replicas.
	choice(r *httpmsg.Request) gate.Choice

	// Tokens says where a request to a port may carry a token. The result is shared.
	Tokens(port uint16) *Tokens

	// Port applies the platform's reservations to a port that the row publishes.
	Port(p catalog.Port) gate.PortPolicy

	// Blocks reports whether a request is kept from the app, whatever its token.
	Blocks(port uint16, r *httpmsg.Request) bool

	// OnlyLooks reports whether a request asks if the sandbox runs, and so must not wake it.
	OnlyLooks(port uint16, r *httpmsg.Request) bool

	// CORS says who answers for a request's cross-origin rules.
	CORS(r *httpmsg.Request) CORS

	// Annotate sets the platform's own headers on a request bound for the app.
	Annotate(h *httpmsg.Header, info RequestInfo)

	// Refuse spells an error. A nil body stands for the native one.
	Refuse(f Failure) (status int, body []byte)
}

// named returns the dialect that a row in domains asks for. A name from a newer
// build gets native, which reserves no port.
func named(name string) Dialect {
	switch name {
	case "e2b":
		return e2b{}
	case "daytona":
		return daytona{}
	case "tensorlake":
		return tensorlake{}
	case "fly":
		return fly{}
	case "agent-sandbox":
		return agentSandbox{}
	}
	return native{}
}

// Tokens lists the places that may hold a token, besides the mesh's cookie.
type Tokens struct {
	Headers []string
	Bearer  bool // whether Authorization counts, as Bearer or Basic
	// Kept names a header that the app checks too, and so still gets.
	Kept  string
	Query []QueryToken
	// LinkStay is how long a visitor whom a link's host name has admitted stays so, even if the link expires meanwhile.
	LinkStay time.Duration
}

// A QueryToken is a query parameter that holds a token and sets the mesh's cookie.
type QueryToken struct {
	Name      string
	CookieAge time.Duration // 0 leaves the cookie good for as long as its token
}

// CORS is a policy for cross-origin requests.
type CORS uint8

const (
	// CORSPrivate has the edge answer the preflights of private ports, and add
	// missing headers for the domain's origins.
	CORSPrivate CORS = iota
	// CORSAlways has the edge answer every preflight, and add missing headers for
	// any origin. Credentials are still allowed only for the domain's origins.
	CORSAlways
	// CORSNever leaves preflights and headers to the app.
	CORSNever
)

// A RequestInfo is what the edge knows about a request beyond its text.
type RequestInfo struct {
	Client       netip.Addr
	Scheme, Host string     // of the visitor's URL
	Gate         *gate.Gate // knows the edge's region
	RequestID    string
}

// A Failure is a response that the edge makes itself.
type Failure struct {
	Code    string // the value of X-Sandmesh-Error
	Status  int    // the native status
	Message string
	Sandbox string // empty when the request named none
	Port    uint16
	Method  string
	Path    string // without the query, which may hold a token
	Time    time.Time
}
