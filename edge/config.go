package edge

import (
	"context"
	"crypto/x509"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/network"
)

// Config is what an [Edge] needs. Self, Reader, Signal, Dial and Node are required.
type Config struct {
	Self   *identity.Self
	Reader *catalog.Reader
	Signal catalog.Signal
	Node   Node

	// Dial opens a connection to a worker's forwarder. The edge does the TLS.
	Dial func(ctx context.Context, worker catalog.Node) (net.Conn, error)

	// The public sockets, all plain. Nil is off. Drain and Run close them.
	HTTPS, HTTP, SSH, DNS net.Listener
	DNSPacket             net.PacketConn

	Egress EgressConfig

	DisableHTTP2   bool           // offer clients only HTTP/1.1
	ServeHTTP      bool           // serve sandboxes on the HTTP listener, instead of redirecting
	TrustedProxies []netip.Prefix // peers whose forwarding headers and PROXY protocol count
	PublicIPs      []netip.Addr   // this edge's own, for the default certificate
	AnycastIPs     []netip.Addr   // held on the loopback device while the edge is healthy
	AccessLog      io.Writer      // takes one JSON line a request or stream; nil is off
	Recent         *logring.Ring  // keeps the same entries in memory; nil is off

	WakeTimeout           time.Duration // how long a request waits for a wake; 0 is 30 s
	MaxConnections        int           // client connections to this edge; 0 is 65,536
	MaxSandboxConnections int           // streams to a sandbox whose row names no limit; 0 is 8,192
	MaxMemory             int64         // bytes that the edge stays near; 0 is no bound

	ACME ACMEConfig

	Log     *slog.Logger          // nil discards
	Now     func() time.Time      // the wall clock; nil is time.Now
	Metrics prometheus.Registerer // nil leaves the metrics unregistered
}

// EgressConfig is for the connections of sandboxes that go by way of an edge. With a Listener, all but Roots is required.
type EgressConfig struct {
	Listener net.Listener // takes workers' tunnels; nil is off. Drain and Run close it.

	// These reach the hosts that are owed a secret.
	Lookup    func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial      network.DialFunc
	Roots     *x509.CertPool               // nil is the system's
	HostAddrs func() ([]netip.Addr, error) // this machine's own, which are never dialled, as PublicIPs and AnycastIPs are not
}

// ACMEConfig says where public certificates are ordered. With no Directory, none are.
type ACMEConfig struct {
	Directory string           // the CA's directory URL
	Email     string           // the account's contact; may be empty
	RootsPEM  []byte           // what signs the directory's own TLS; empty takes the system's roots
	EABKeyID  string           // of an external account; empty unless the CA needs one
	EABKey    string           // its HMAC key, in unpadded base64url
	Dial      network.DialFunc // reaches the CA; nil takes the host's network
}

// Node is what an edge asks of the node service beside it. That service may be
// away at any time, and the edge keeps serving without it.
type Node interface {
	// Live reports whether gossip takes a member to be alive. While the node
	// service is away, every member is. It is called for each request and must not block.
	Live(name string) bool

	// RTT is the measured round trip to a member, if there is one. It must not block.
	RTT(name string) (time.Duration, bool)

	// Changed returns a channel that delivers, or is closed, when Live may next
	// answer differently. The edge has one receiver, which asks again each time.
	Changed() <-chan struct{}

	// Wake asks for a paused sandbox to be woken. The edge repeats it for as long as a request waits.
	Wake(ctx context.Context, wake catalog.WakeRequest) error

	// Touch counts as activity of a sandbox. The edge repeats it for as long as an answer is due.
	Touch(ctx context.Context, id string) error

	// PutRecord and DeleteRecord write certificates, their orders and ACME challenges.
	PutRecord(ctx context.Context, record catalog.Record) error
	DeleteRecord(ctx context.Context, kind catalog.RecordKind, key string) error

	// SetServing says that the edge is synced, serves TLS and is not cut off, or
	// no longer. It is called on each change, and must not block. Drain does not
	// call it, because in a handover the successor serves.
	SetServing(serving bool)
}

// Status is an edge's state at one moment.
type Status struct {
	Ready       bool   `json:"ready"`            // synced, and has a certificate to serve
	Healthy     bool   `json:"healthy"`          // also neither draining nor cut off: fit for new clients
	Reason      string `json:"reason,omitempty"` // why it is not ready, or not healthy
	Connections int    `json:"connections"`      // open, from clients
	Streams     int    `json:"streams"`          // requests and raw streams under way
}
