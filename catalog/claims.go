package catalog

// A row that names a worker and a target has a claim on that address. Addresses are
// used again, so two rows may claim one, and then the wrong URL would lead to a
// tenant. No clock may choose between them. Instead:
//
//   - A write that makes a claim displaces every rival claim that its node sees. It
//     does so by writing to the rival's own row, in a part that holds nothing else. So
//     the claim stays dead whatever becomes of the row that displaced it, and whoever
//     holds the rival's row knows that without a look at any other.
//   - Two claims of which neither has displaced the other were made without knowledge
//     of each other. They are contested, and neither is served. contests.go finds them.
//   - The first release does not displace. Its claims, and all that are made while
//     the mesh is at its level, are never contested among themselves: the worker
//     orders those by their stamps.
//
// A claim is named by the write that made it, so a row that claims anew leaves its
// displacements behind. On a worker's own addresses, which sandboxes share, all this
// holds for each target port.

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

const (
	// wholeAddress stands for every target port.
	wholeAddress = 0
	// maxLosses bounds the ports that one row can lose singly. With one more, it loses the address.
	maxLosses = 256
)

// A Loss says that a sandbox may not be served on a target port, because of another sandbox's claim.
type Loss struct {
	Port      uint16 // 0 is the whole address
	Rival     string // the other sandbox's id; it may have gone since, and is empty if the sandbox itself left the address
	Contested bool   // neither claim knew of the other; otherwise the rival displaced this one
}

// String tells an operator what happened, and what to do.
func (l Loss) String() string {
	if l.Contested {
		return l.Rival + " claimed it too, and neither write knew of the other: delete one, or PATCH the right one's target"
	}
	if l.Rival == "" {
		return "it left this address by a write that was then lost: delete this row, or PATCH its target to claim it anew"
	}
	return l.Rival + " took it later: delete this row, or PATCH its target to claim it anew"
}

// Lost reports whether the sandbox must not be served on a target port.
// That says nothing against waking it, which may give it a new target.
func (s *Sandbox) Lost(targetPort uint16) (Loss, bool) {
	for _, loss := range s.Losses {
		if loss.Port == wholeAddress || loss.Port == targetPort {
			return loss, true
		}
	}
	return Loss{}, false
}

// Reaching returns a published port that leads to a target port.
func (s *Sandbox) Reaching(targetPort uint16) (Port, bool) {
	for _, p := range s.Access.Ports {
		if p.TargetPort == targetPort {
			return p, true
		}
	}
	p, ok := s.Port(targetPort)
	return p, ok && p.TargetPort == targetPort
}

// Displaced reports whether a later claim has ended the sandbox's claim on a target port.
func (s *Sandbox) Displaced(targetPort uint16) bool {
	loss, lost := s.Lost(targetPort) // displacements are listed before contests
	return lost && !loss.Contested
}

// claimOn names the write since which the sandbox has had both its address and a target port.
func (s *Sandbox) claimOn(targetPort uint16) Stamp {
	if p, ok := s.Reaching(targetPort); ok && p.Claimed.After(s.Placement.Claimed) {
		return p.Claimed
	}
	return s.Placement.Claimed
}

// livePorts lists the target ports whose claims stand, with wholeAddress for all_ports.
func (s *Sandbox) livePorts() (ports []uint16) {
	for _, p := range s.Access.Ports {
		ports = append(ports, p.TargetPort)
	}
	if s.Access.Others != nil {
		ports = append(ports, wholeAddress)
	}
	return slices.DeleteFunc(ports, s.Displaced)
}

// dead reports whether the sandbox has lost all that it claimed.
func (s *Sandbox) dead() bool {
	return s.Displaced(wholeAddress) || len(s.Losses) > 0 && len(s.livePorts()) == 0
}

// overlap lists the target ports on which two sandboxes with one address both have a standing claim.
func overlap(a, b *Sandbox, shared bool) (ports []uint16) {
	if !shared || a.Access.Others != nil && b.Access.Others != nil {
		return []uint16{wholeAddress}
	}
	for _, port := range append(a.livePorts(), b.livePorts()...) {
		_, byA := a.Reaching(port)
		_, byB := b.Reaching(port)
		if byA && byB && !a.Displaced(port) && !b.Displaced(port) && !slices.Contains(ports, port) {
			ports = append(ports, port)
		}
	}
	return ports
}

// readLosses reads the displacements of a row's present claims. Each is a target port, the claim that it ended, and the rival's id.
func (s *Sandbox) readLosses(r *row.Row) {
	for d := (row.Decoder{Rest: r.Fields(lossesPart).At[0]}); d.Rest != ""; {
		port, claim, rival := uint16(d.Uint(math.MaxUint16)), d.Stamp(r.Life), d.Text()
		if !d.Failed && claim == s.claimOn(port) {
			s.Losses = append(s.Losses, Loss{Port: port, Rival: rival})
		}
	}
}

// displace writes to a sandbox's row that its claims on some ports have ended.
func displace(t txn, loser *Sandbox, ports []uint16, rival string) error {
	losses := loser.Losses
	for _, port := range ports {
		losses = append(losses, Loss{Port: port, Rival: rival})
	}
	if len(losses) > maxLosses || slices.Contains(ports, wholeAddress) {
		losses = []Loss{{Port: wholeAddress, Rival: rival}}
	}
	was := t.Load(Sandboxes, loser.ID)
	if !was.Served() {
		return t.Err
	}
	t.tables.journal.noteDisplaced(was.Row)
	now := *was.Row
	now.Parts = slices.Clone(was.Parts)
	if len(now.Parts) == lossesPart {
		now.Parts = append(now.Parts, row.Part{})
	}
	part, fields := &now.Parts[lossesPart], was.Fields(lossesPart)
	var encoded []byte
	for _, loss := range losses {
		claim := loser.claimOn(loss.Port)
		encoded = row.AppendString(row.AppendStamp(binary.AppendUvarint(encoded, uint64(loss.Port)), claim, was.Life), loss.Rival)
		// Of two writers that displace this row at once, the one that saw its later claim must win the part.
		part.Rank = max(part.Rank, claim.Clock/(row.MaxClock/row.MaxRank))
	}
	fields.At[0] = string(encoded)
	part.Stamp, part.Value = t.NextStamp(was.Row), fields.Encode()

	// No column changes, and the public row may hold a write by SQL that has yet to be drained.
	defer func(keep bool) { t.tables.keepPublic = keep }(t.tables.keepPublic)
	t.tables.keepPublic = true
	return originate(t, was, &now, []string{loser.Placement.Worker})
}

// displaceRivals precedes a write of checked columns, and reports whether that write claims its address anew.
//
// Writing the same target again is no claim, or a program that rewrites all its rows
// would take addresses back from their new tenants. Naming the column is one. So is a
// whole row that resumes a displaced sandbox, if nobody else has the address by now.
func displaceRivals(t txn, was *row.Row, c *SandboxRow, named []string) (anew bool, err error) {
	var old row.Fields
	if was != nil {
		old = was.Fields(placementPart)
	}
	moved := old.At[fieldWorker] != c.Worker || old.At[fieldTarget] != c.Target
	if moved && was != nil {
		if err := keepLosersDead(t, was); err != nil {
			return false, err
		}
	}
	anew = was == nil || moved || slices.Contains(named, "target")
	resumed := was != nil && len(was.Parts) > lossesPart && old.At[fieldState] == "paused" && c.State != "paused" &&
		len(named) == 0 && t.tables.source == fromGo && len(sandboxOf(was).Losses) > 0
	if !hasRivals(t, c.ID, c.Worker, c.Target) {
		return anew || resumed, nil
	}
	claimant := sandboxWith(c)
	rivals := rivalsOf(t, claimant, math.MaxInt)
	if resumed && len(rivals) == 0 {
		return true, nil
	}
	for _, rival := range rivals {
		ports := rival.ports
		if !anew {
			ports = slices.DeleteFunc(ports, sandboxOf(was).hasClaimed)
		}
		if len(ports) > 0 && rival.Project != c.Project {
			return false, errHeld("target")
		}
		if len(ports) > 0 {
			if err := displace(t, rival.Sandbox, ports, c.ID); err != nil {
				return false, err
			}
		}
	}
	return anew, nil
}

// hasClaimed reports whether publishing a target port would be no new claim by the sandbox.
func (s *Sandbox) hasClaimed(targetPort uint16) bool {
	_, reaches := s.Reaching(targetPort)
	return reaches || targetPort == wholeAddress || s.Displaced(wholeAddress)
}

// keepLosersDead precedes the end of a claim that did not displace its rivals. Those that lost to it by their stamps must not return.
func keepLosersDead(t txn, r *row.Row) error {
	placement := r.Fields(placementPart)
	if len(r.Parts) < sandboxParts || placement.Bool(fieldDisplaces) || !hasRivals(t, r.Key, placement.At[fieldWorker], placement.At[fieldTarget]) {
		return nil
	}
	winner := sandboxOf(r)
	if winner.dead() {
		return nil
	}
	for _, rival := range rivalsOf(t, winner, math.MaxInt) {
		lost := slices.DeleteFunc(rival.ports, func(port uint16) bool { return !winner.claimOn(port).After(rival.claimOn(port)) })
		if len(lost) > 0 && !rival.Placement.displaces {
			if err := displace(t, rival.Sandbox, lost, winner.ID); err != nil {
				return err
			}
		}
	}
	return nil
}

// dateClaims notes in an edit which write took the sandbox's address, and which each of its target ports.
func dateClaims(t txn, e edit, c *SandboxRow) {
	was, placement := e.was.LiveRow(), &e.fields[placementPart]
	if e.claims {
		placement.SetBool(fieldDisplaces, t.tables.level >= Level2)
	}
	if was == nil {
		return
	}
	if old := was.Fields(placementPart); e.claims {
		placement.At[fieldClaimed] = string(row.AppendStamp(nil, e.stamp, was.Life))
		placement.At[fieldLastWorker] = ""
		if c.Worker == "" {
			placement.At[fieldLastWorker] = cmp.Or(old.At[fieldWorker], old.At[fieldLastWorker])
		}
	}
	if old := was.Fields(accessPart); old.At[fieldPorts] != c.Ports || old.Bool(fieldAllPorts) != c.AllPorts {
		e.fields[accessPart].At[fieldPortClaims] = portClaims(was, c, e.stamp)
	}
}

// portClaims records since which write the row has published each target port.
// Port 0 stands for all that are not listed.
func portClaims(was *row.Row, c *SandboxRow, write Stamp) string {
	since := map[uint16]Stamp{}
	old := sandboxOf(was).Access
	for _, p := range old.Ports {
		since[p.TargetPort] = p.Claimed
	}
	unlisted := write
	if old.Others != nil {
		unlisted = old.Others.Claimed
	}
	var claims []byte
	claim := func(target uint16, stamp Stamp) {
		if stamp != was.Life {
			claims = row.AppendStamp(binary.AppendUvarint(claims, uint64(target)), stamp, was.Life)
		}
	}
	for _, p := range c.ports() {
		if p.Port != 0 {
			claim(p.Target(), cmp.Or(since[p.Target()], unlisted))
		}
	}
	if c.AllPorts {
		claim(0, unlisted)
	}
	return string(claims)
}
