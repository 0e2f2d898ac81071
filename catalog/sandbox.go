package catalog

import (
	"cmp"
	"math"
	"net/netip"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// A Sandbox is the replicated value of one row of the sandboxes table.
// Readers share it, so it must not be changed.
type Sandbox struct {
	ID        string
	Life      Stamp // the insert that began this life of the id
	Project   string
	Placement Placement
	Access    Access
	Settings  Settings
	Egress    Egress

	Losses []Loss // see [Sandbox.Lost]
	// Shadowed means that the id is also the name of an app which the sandbox is not in. Only a race leads to that, and the app keeps the name.
	Shadowed bool
	// Misnamed means that the id has another project's prefix. Only a race leads to that, and the sandbox is not served.
	Misnamed bool
}

// Placement says where a sandbox runs. It merges as a whole.
type Placement struct {
	Version Version
	Worker  string     // empty only when paused
	Target  netip.Addr // invalid only when paused
	Paused  bool
	Device  string // the worker's tap or veth that alone may send from Target
	MAC     string // the sandbox's hardware address on Device, if the row gives it
	Claimed Stamp  // the write that last claimed Worker and Target

	displaces bool // that write displaced its rivals, at a level at which every writer does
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
	AllowFrom   []netip.Prefix // the visitors' networks; none admits all
}

// Settings is the rest of the row. It merges as a whole.
type Settings struct {
	Stamp          Stamp
	IdleTimeout    time.Duration // 0 is never
	Wake           bool
	MaxConnections int    // per edge; 0 takes the edge's default
	RateLimit      int    // requests a second, per edge; 0 is no limit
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
	Internal   bool // for its network alone, whatever token a visitor has
	Protocol   Protocol
	Host       string // Host header to send, with {port} still unexpanded; empty keeps the client's
	Origin     string // likewise for an Origin header that names the public host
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

// sandboxOf reads a live row.
func sandboxOf(r *row.Row) *Sandbox {
	c := columnsOf(r)
	stamp := func(part int) Stamp { return r.Parts[min(part, len(r.Parts)-1)].Stamp }
	target, _ := netip.ParseAddr(c.Target) // empty gives the invalid address
	device, mac, _ := strings.Cut(c.Device, "/")
	s := &Sandbox{
		ID:      c.ID,
		Life:    r.Life,
		Project: c.Project,
		Placement: Placement{
			Version: Version{Generation: uint64(c.Generation), Stamp: stamp(placementPart)},
			Worker:  c.Worker, Target: target, Paused: c.State == "paused", Device: device, MAC: mac, Claimed: r.Life,
		},
		Access: Access{
			Stamp:  stamp(accessPart),
			Public: c.Access == "public", TokenSHA256: c.TokenSHA256, SSHKeys: c.SSHKeys, Domain: c.Domain, App: c.App,
		},
		Settings: Settings{
			Stamp:       stamp(settingsPart),
			IdleTimeout: time.Duration(c.IdleTimeout) * time.Second,
			Wake:        c.Wake, MaxConnections: int(c.MaxConnections), RateLimit: int(c.RateLimit), Labels: c.Labels,
		},
		Egress: egressOf(r, c),
	}
	s.Access.AllowFrom, _ = parseNetworks(c.AllowFrom) // a row that fails this is not served
	placement := r.Fields(placementPart)
	s.Placement.displaces = placement.Bool(fieldDisplaces)
	if claimed := placement.At[fieldClaimed]; claimed != "" {
		d := row.Decoder{Rest: claimed}
		s.Placement.Claimed = d.Stamp(r.Life)
	}
	s.readPorts(c, r.Fields(accessPart).At[fieldPortClaims])
	s.readLosses(r)
	return s
}

// sandboxWith returns as much of a sandbox that is yet to be written as its claims depend on.
func sandboxWith(c *SandboxRow) *Sandbox {
	target, _ := netip.ParseAddr(c.Target) // empty gives the invalid address
	s := &Sandbox{ID: c.ID, Placement: Placement{Worker: c.Worker, Target: target}}
	s.readPorts(c, "")
	return s
}

func (s *Sandbox) readPorts(c *SandboxRow, claims string) {
	since := map[uint16]Stamp{}
	for d := (row.Decoder{Rest: claims}); d.Rest != ""; {
		target := uint16(d.Uint(math.MaxUint16))
		since[target] = d.Stamp(s.Life)
	}
	withDefaults := func(p check.Port) Port {
		return Port{
			Port:       p.Port,
			TargetPort: p.Target(),
			Public:     cmp.Or(p.Access, c.Access) == "public",
			Internal:   p.Access == "internal",
			Protocol:   cmp.Or(Protocol(p.Protocol), HTTP),
			Host:       p.Host,
			Origin:     p.Origin,
			User:       cmp.Or(p.User, "root"),
			Wake:       p.Wake == nil && c.Wake || p.Wake != nil && *p.Wake,
			KeepsAwake: p.KeepsAwake == nil || *p.KeepsAwake,
			Claimed:    cmp.Or(since[p.Target()], s.Life),
		}
	}
	var others check.Port
	for _, p := range c.ports() {
		if p.Port == 0 {
			others = p
		} else {
			s.Access.Ports = append(s.Access.Ports, withDefaults(p))
		}
	}
	if c.AllPorts {
		s.Access.Others = new(withDefaults(others))
	}
}
