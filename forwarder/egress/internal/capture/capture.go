// Package capture keeps the nftables tables that bring sandboxes' traffic to the egress service.
//
// The tables redirect TCP and DNS to the service, pass UDP and ping for the sandboxes that may send
// them, and reject the rest. They also make a source address an identity, by dropping what forges
// one. They outlive the process, and then let nothing out.
//
// The rules are fixed. All that varies with the sandboxes is in hashed sets, so neither a packet
// nor a change costs more on a full worker than on an empty one.
package capture

import (
	"log/slog"
	"net"
	"net/netip"
	"time"
)

// Config says what to govern.
type Config struct {
	Networks []netip.Prefix
	Port     uint16 // of the service, for TCP and UDP
	Log      *slog.Logger
}

// A Sandbox is what the kernel must know of an address that a row owns.
type Sandbox struct {
	Tenant string           // differs from that of the address's earlier owners, and stays the same over a restart
	Device string           // that alone may send from the address; without one, no bridge may
	MAC    net.HardwareAddr // that it must send from, if Device is a bridge's port; nil allows any
	Paused bool             // it may send nothing, but no neighbour may take its place
	UDP    bool             // it may send UDP and ping to public addresses,
	Except []Exception
}

// An Exception is a destination that no datagram may have. The zero Network stands for every address, and Port 0 for every port and ping.
type Exception struct {
	Network netip.Prefix
	Port    uint16
}

// A Change is applied to the tables in one transaction.
type Change struct {
	Sandboxes map[netip.Addr]*Sandbox // nil for an address that has lost its owner
	Members   []netip.Addr            // all members' addresses, or nil if they are as they were
}

// A Count is what one address has sent and received through the kernel alone, in bytes with their headers.
type Count struct{ In, Out uint64 }

// A Note tells of something that the kernel has decided by itself. The same one is made at most every ten seconds.
type Note struct {
	Source netip.Addr
	To     netip.AddrPort // of a new UDP flow, whether it was passed or not; none if Source has exceeded a rate
	At     time.Time
}

// Why the kernel stops a packet. These name the tables' counters, and are a metric's labels.
const (
	forged       = "forged_source"
	unidentified = "no_row"
	flood        = "flood"
	notAllowed   = "not_allowed"
)

var reasons = []string{forged, unidentified, flood, notAllowed}
