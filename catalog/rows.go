package catalog

import (
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Domain is a base domain that sandboxes are served under.
type Domain struct {
	Name    string
	Dialect string   // native, e2b, daytona, tensorlake or fly
	Origins []string // sites that may embed or call its sandboxes
}

// A Host is a custom host name for one port of a sandbox or an app.
type Host struct {
	Name    string
	Sandbox string // exactly one of Sandbox and App is set
	App     string
	Port    uint16
}

// A Link admits the bearer of a token to one port, until it expires or its sandbox's life ends.
type Link struct {
	TokenSHA256 string
	Sandbox     string
	Life        Stamp
	Port        uint16
	Expires     time.Time
}

// A Node is a member, as it describes itself and as its certificate allows.
type Node struct {
	identity.Member
	NodeInfo
	Draining bool // set by any writer, with `sandmesh drain`
}

// NodeInfo is the part of its own row that a node is free to choose.
type NodeInfo struct {
	Region        string
	Advertise     netip.Addr // underlay address
	GossipPort    uint16
	PeerPort      uint16
	BackhaulMode  string // as configured; all but "direct" speak WireGuard
	BackhaulPort  uint16
	WireGuardKey  [32]byte
	ForwarderPort uint16
	PublicIPs     []netip.Addr // an edge's addresses for DNS
	HTTPSPort     uint16       // an edge's public port, for URLs
	Serving       bool         // an edge that is synced, serving TLS and not cut off
	Version       string       // of its sandmesh binary
}

// A RecordKind is a family of records. It decides which role must sign them.
type RecordKind string

// The kinds of record.
const (
	APIKeyRecord    RecordKind = "apikey"    // signed by a control node
	SecretRecord    RecordKind = "secret"    // signed by an edge or a control node: the browser CA, SSH and ACME account keys
	CertRecord      RecordKind = "cert"      // likewise: public certificates, their orders and errors
	ChallengeRecord RecordKind = "challenge" // likewise: pending ACME challenges
)

// A Record is a value that carries its author's signature. The catalog checks
// the author's role and leaves the value to the package that owns the kind.
// The later write of a key wins.
type Record struct {
	Kind  RecordKind
	Key   string
	Value []byte
	Stamp Stamp // set by the catalog
}
