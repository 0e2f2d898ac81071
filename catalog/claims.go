package catalog

import (
	"cmp"
	"encoding/binary"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// dateClaims notes, in an edit of a live sandbox, which write took its address and each of its target ports.
func dateClaims(e edit, c *SandboxRow) {
	was, placement := e.was.Row, &e.fields[placementPart]
	if old := was.Fields(placementPart); old.At[fieldWorker] != c.Worker || old.At[fieldTarget] != c.Target {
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
