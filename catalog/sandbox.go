package catalog

import (
	"net/netip"
	"time"
)

// A Sandbox is the replicated value of one row of the sandboxes table.
// Readers share it, so it must not be changed.
type Sandbox struct {
	ID        string
	Life      Stamp // the insert that began this life of the id
	Placement Placement
	Access    Access
	Settings  Settings
}

// Placement says where a sandbox runs. It merges as a whole.
type Placement struct {
	Version Version
	Worker  string     // empty only when paused
	Target  netip.Addr // invalid only when paused
	Paused  bool
	Claimed Stamp // the write that last changed Worker or Target
}

// Access says who may reach a sandbox, and on which ports. It merges as a whole.
type Access struct {
	Stamp       Stamp
	Public      bool
	TokenSHA256 string // lower-case hex; empty for none
	SSHKeys     []string
	Ports       []Port // in the row's order, without the "*" entry
	Others      *Port  // the options of every port not listed; nil unless all_ports is set
	Domain      string
	App         string
}

// Settings is the rest of the row. It merges as a whole.
type Settings struct {
	Stamp          Stamp
	IdleTimeout    time.Duration // 0 is never
	Wake           bool
	MaxConnections int    // per edge; 0 takes the edge's default
	Labels         string // a JSON object
}

// A Protocol is what an app speaks on a port.
type Protocol string

// The protocols that a port may name.
const (
	HTTP  Protocol = "http"
	H2C   Protocol = "h2c"
	HTTPS Protocol = "https"
	TCP   Protocol = "tcp"
	SSH   Protocol = "ssh"
)

// A Port is one published port, with the sandbox's defaults filled in.
type Port struct {
	Port       uint16
	TargetPort uint16
	Public     bool
	Protocol   Protocol
	Host       string // Host header to send, with {port} still unexpanded; empty keeps the client's
	User       string // login for an SSH port
	Wake       bool
	KeepsAwake bool
	Claimed    Stamp // the write since which the row has published TargetPort
}

// Port returns the options of a public port number, and whether it is published.
func (s *Sandbox) Port(number uint16) (Port, bool) {
	for _, p := range s.Access.Ports {
		if p.Port == number {
			return p, true
		}
	}
	if s.Access.Others == nil || number == 0 {
		return Port{}, false
	}
	p := *s.Access.Others
	p.Port, p.TargetPort = number, number
	return p, true
}
