package catalog

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"math"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// A SandboxRow is a sandbox as its columns spell it. Zero values stand for the defaults.
type SandboxRow struct {
	ID             string
	Worker         string
	Target         string
	State          string
	Generation     int64  // 0 leaves it to the catalog
	Ports          string // JSON
	AllPorts       bool
	Access         string
	TokenSHA256    string
	SSHKeys        []string
	Domain         string
	App            string
	IdleTimeout    int64 // seconds
	Wake           bool
	MaxConnections int64
	Labels         string // JSON
	ETag           string // changes with every write of the row; ignored when writing
}

// The parts of a sandbox, and the fields of each. Their positions are stored.
const (
	placementPart = iota
	accessPart
	settingsPart
	sandboxParts
)

const (
	fieldWorker = iota
	fieldTarget
	fieldState
	fieldClaimed    // the write that last changed worker or target; empty for the life's first
	fieldLastWorker // the worker that was named last, while none is
)

const (
	fieldPorts = iota
	fieldAccess
	fieldDomain
	fieldToken
	fieldApp
	fieldAllPorts
	fieldSSHKeys
	fieldPortClaims // target ports that were first published after the life began, each with its write
)

const (
	fieldLabels = iota
	fieldIdleTimeout
	fieldWake
	fieldMaxConnections
)

// partOf says which part a column belongs to.
func partOf(column string) (part int, ok bool) {
	switch column {
	case "worker", "target", "state", "generation":
		return placementPart, true
	case "access", "token", "token_sha256", "ssh_keys", "ports", "all_ports", "domain", "app":
		return accessPart, true
	case "idle_timeout", "wake", "max_connections", "labels":
		return settingsPart, true
	}
	return 0, false
}

// normalize fills in defaults and gives each value its one spelling.
func (c *SandboxRow) normalize() {
	c.State = cmp.Or(c.State, "running")
	c.Access = cmp.Or(c.Access, "private")
	c.Ports = check.Compact(cmp.Or(c.Ports, "[]"))
	c.Labels = check.Compact(cmp.Or(c.Labels, "{}"))
	if addr, reason := check.Target(c.Target); reason == "" {
		c.Target = addr.String()
	}
}

// check judges a row by its own values alone, and returns its ports.
func (c *SandboxRow) check() ([]check.Port, error) {
	var f faults
	f.add("id", check.ID(c.ID))
	f.add("state", check.OneOf(c.State, "running", "paused"))
	f.optional("worker", c.Worker, check.Worker)
	f.optional("target", c.Target, func(s string) string { _, reason := check.Target(s); return reason })
	if c.State != "paused" && c.Worker == "" {
		f.add("worker", "is required unless the sandbox is paused")
	}
	if c.State != "paused" && c.Target == "" {
		f.add("target", "is required unless the sandbox is paused")
	}
	f.add("generation", check.Between(c.Generation, 1, row.MaxRank))
	ports, reason := check.Ports(c.Ports)
	f.add("ports", reason)
	f.add("access", check.OneOf(c.Access, "private", "public"))
	f.optional("token_sha256", c.TokenSHA256, check.Hash)
	_, reason = check.Lines(check.JoinLines(c.SSHKeys))
	f.add("ssh_keys", reason)
	f.optional("domain", c.Domain, check.Host)
	f.optional("app", c.App, check.ID)
	f.add("idle_timeout", check.Between(c.IdleTimeout, 0, check.MaxSeconds))
	f.add("max_connections", check.Between(c.MaxConnections, 0, check.MaxConnection))
	f.add("labels", check.Labels(c.Labels))
	return ports, f.err
}

// columnsOf reads a live row's columns, except the ETag.
func columnsOf(r *row.Row) SandboxRow {
	placement, access, settings := r.Fields(placementPart), r.Fields(accessPart), r.Fields(settingsPart)
	keys, reason := check.Lines(access.At[fieldSSHKeys])
	if reason != "" {
		keys = []string{""} // fails the row's check
	}
	return SandboxRow{
		ID:             r.Key,
		Worker:         placement.At[fieldWorker],
		Target:         placement.At[fieldTarget],
		State:          placement.At[fieldState],
		Generation:     int64(r.Parts[placementPart].Rank),
		Ports:          access.At[fieldPorts],
		AllPorts:       access.Bool(fieldAllPorts),
		Access:         access.At[fieldAccess],
		TokenSHA256:    access.At[fieldToken],
		SSHKeys:        keys,
		Domain:         access.At[fieldDomain],
		App:            access.At[fieldApp],
		IdleTimeout:    settings.Int(fieldIdleTimeout),
		Wake:           settings.Bool(fieldWake),
		MaxConnections: settings.Int(fieldMaxConnections),
		Labels:         settings.At[fieldLabels],
	}
}

func sandboxRowOf(r *row.Row) SandboxRow {
	c := columnsOf(r)
	c.ETag = etagOf(r)
	return c
}

func etagOf(r *row.Row) string {
	stamps := make([]byte, 0, 128)
	for _, p := range r.Parts {
		stamps = row.AppendStamp(stamps, p.Stamp, row.Stamp{})
	}
	sum := sha256.Sum256(stamps)
	return hex.EncodeToString(sum[:12])
}

// generationFor decides a write's generation. It rises only when the row names
// a new worker, so that the old worker's pause cannot undo a failover.
func generationFor(was *row.Row, c *SandboxRow) (int64, error) {
	if was == nil {
		return cmp.Or(c.Generation, 1), nil
	}
	current, placement := int64(was.Parts[placementPart].Rank), was.Fields(placementPart)
	switch {
	case c.Generation < 0:
		return c.Generation, nil // for the row's check to refuse
	case c.Generation != 0 && c.Generation < current:
		return 0, ErrGenerationLowered
	case c.Worker != "" && c.Worker != cmp.Or(placement.At[fieldWorker], placement.At[fieldLastWorker]):
		return max(c.Generation, current+1), nil
	}
	return max(c.Generation, current), nil
}

// parts encodes checked columns over the live row was, which is nil for a new life.
// Fields that this build does not know stay as they were.
func (c *SandboxRow) parts(was *row.Row, ports []check.Port, write row.Stamp) []row.Part {
	placement := was.Fields(placementPart)
	if was != nil && (placement.At[fieldWorker] != c.Worker || placement.At[fieldTarget] != c.Target) {
		placement.At[fieldClaimed] = string(row.AppendStamp(nil, write, was.Life))
		last := cmp.Or(placement.At[fieldWorker], placement.At[fieldLastWorker])
		if placement.At[fieldLastWorker] = ""; c.Worker == "" {
			placement.At[fieldLastWorker] = last
		}
	}
	placement.At[fieldWorker], placement.At[fieldTarget], placement.At[fieldState] = c.Worker, c.Target, c.State

	access := was.Fields(accessPart)
	if was != nil && (access.At[fieldPorts] != c.Ports || access.Bool(fieldAllPorts) != c.AllPorts) {
		access.At[fieldPortClaims] = c.portClaims(was, ports, write)
	}
	access.At[fieldPorts], access.At[fieldAccess], access.At[fieldToken] = c.Ports, c.Access, c.TokenSHA256
	access.At[fieldDomain], access.At[fieldApp] = c.Domain, c.App
	access.SetBool(fieldAllPorts, c.AllPorts)
	if access.At[fieldSSHKeys] = ""; len(c.SSHKeys) > 0 {
		access.At[fieldSSHKeys] = check.JoinLines(c.SSHKeys)
	}

	settings := was.Fields(settingsPart)
	settings.At[fieldLabels] = c.Labels
	settings.SetInt(fieldIdleTimeout, c.IdleTimeout)
	settings.SetBool(fieldWake, c.Wake)
	settings.SetInt(fieldMaxConnections, c.MaxConnections)

	return []row.Part{
		placementPart: {Rank: uint64(c.Generation), Value: placement.Encode()},
		accessPart:    {Value: access.Encode()},
		settingsPart:  {Value: settings.Encode()},
	}
}

// portClaims records since which write the row has published each target port.
// Port 0 stands for all that are not listed.
func (c *SandboxRow) portClaims(was *row.Row, ports []check.Port, write row.Stamp) string {
	since := map[uint16]Stamp{}
	old := sandboxOf(was).Access
	for _, p := range old.Ports {
		since[p.TargetPort] = p.Claimed
	}
	unlisted := Stamp(write)
	if old.Others != nil {
		unlisted = old.Others.Claimed
	}
	var claims []byte
	claim := func(target uint16, stamp Stamp) {
		if row.Stamp(stamp) != was.Life {
			claims = row.AppendStamp(binary.AppendUvarint(claims, uint64(target)), row.Stamp(stamp), was.Life)
		}
	}
	for _, p := range ports {
		if p.Port != 0 {
			claim(p.Target(), cmp.Or(since[p.Target()], unlisted))
		}
	}
	if c.AllPorts {
		claim(0, unlisted)
	}
	return string(claims)
}

// sandboxOf reads a live row.
func sandboxOf(r *row.Row) *Sandbox {
	c := columnsOf(r)
	stamp := func(part int) Stamp { return Stamp(r.Parts[min(part, len(r.Parts)-1)].Stamp) }
	target, _ := netip.ParseAddr(c.Target) // empty gives the invalid address
	s := &Sandbox{
		ID:   c.ID,
		Life: Stamp(r.Life),
		Placement: Placement{
			Version: Version{Generation: uint64(c.Generation), Stamp: stamp(placementPart)},
			Worker:  c.Worker, Target: target, Paused: c.State == "paused", Claimed: Stamp(r.Life),
		},
		Access: Access{
			Stamp:  stamp(accessPart),
			Public: c.Access == "public", TokenSHA256: c.TokenSHA256, SSHKeys: c.SSHKeys, Domain: c.Domain, App: c.App,
		},
		Settings: Settings{
			Stamp:       stamp(settingsPart),
			IdleTimeout: time.Duration(c.IdleTimeout) * time.Second,
			Wake:        c.Wake, MaxConnections: int(c.MaxConnections), Labels: c.Labels,
		},
	}
	if claimed := r.Fields(placementPart).At[fieldClaimed]; claimed != "" {
		d := row.Decoder{Rest: claimed}
		s.Placement.Claimed = Stamp(d.Stamp(r.Life))
	}
	s.readPorts(&c, r.Fields(accessPart).At[fieldPortClaims])
	return s
}

func (s *Sandbox) readPorts(c *SandboxRow, claims string) {
	since := map[uint16]Stamp{}
	for d := (row.Decoder{Rest: claims}); d.Rest != ""; {
		target := uint16(d.Uint(math.MaxUint16))
		since[target] = Stamp(d.Stamp(row.Stamp(s.Life)))
	}
	withDefaults := func(p check.Port) Port {
		return Port{
			Port:       p.Port,
			TargetPort: p.Target(),
			Public:     cmp.Or(p.Access, c.Access) == "public",
			Protocol:   cmp.Or(Protocol(p.Protocol), HTTP),
			Host:       p.Host,
			User:       cmp.Or(p.User, "root"),
			Wake:       p.Wake == nil && c.Wake || p.Wake != nil && *p.Wake,
			KeepsAwake: p.KeepsAwake == nil || *p.KeepsAwake,
			Claimed:    cmp.Or(since[p.Target()], s.Life),
		}
	}
	var others check.Port
	ports, _ := check.Ports(c.Ports) // checked when the row was stored
	for _, p := range ports {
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
