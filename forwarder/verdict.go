package forwarder

import (
	"errors"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/internal/meter"
	"github.com/sandmesh/sandmesh/forwarder/internal/relay"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// A refusal is why a connection did not become a tunnel: the name that it is
// counted under, and the status that the edge is told, if it got that far.
type refusal struct {
	reason string
	status preamble.Status
}

func (r *refusal) Error() string { return r.reason }

var (
	refusedHandshake  = &refusal{reason: "handshake_failed"}
	refusedEvicted    = &refusal{reason: "handshake_evicted"}
	refusedKernel     = &refusal{reason: "ktls_failed"}
	refusedNotEdge    = &refusal{reason: "not_an_edge"}
	refusedRemoved    = &refusal{"edge_removed", preamble.BadSignature}
	refusedMalformed  = &refusal{"malformed_frame", preamble.Malformed}
	refusedOversize   = &refusal{"oversize_frame", preamble.Malformed}
	refusedCutFrame   = &refusal{"cut_frame", preamble.Malformed}
	refusedVersion    = &refusal{"unknown_version", preamble.UnknownVersion}
	refusedSignature  = &refusal{"bad_signature", preamble.BadSignature}
	refusedReplayed   = &refusal{"replayed", preamble.BadSignature}
	refusedNotReady   = &refusal{"not_ready", preamble.NotReady}
	refusedGone       = &refusal{"gone", preamble.Gone}
	refusedMoved      = &refusal{"moved", preamble.Moved}
	refusedMismatch   = &refusal{"wrong_placement", preamble.Moved}
	refusedPaused     = &refusal{"paused", preamble.Paused}
	refusedStale      = &refusal{"stale_access", preamble.Stale}
	refusedPort       = &refusal{"port_not_published", preamble.PortNotPublished}
	refusedTarget     = &refusal{"target_not_allowed", preamble.TargetNotAllowed}
	refusedTaken      = &refusal{"target_taken", preamble.TargetTaken}
	refusedClosed     = &refusal{"port_closed", preamble.PortClosed}
	refusedTimeout    = &refusal{"target_timeout", preamble.TargetTimeout}
	refusedOverloaded = &refusal{"overloaded", preamble.Overloaded}
)

// frameRefusal names an error of [preamble.Read]. It is nil if no frame had begun.
func frameRefusal(err error) *refusal {
	switch {
	case errors.Is(err, preamble.ErrMalformed):
		return refusedMalformed
	case errors.Is(err, preamble.ErrOversize):
		return refusedOversize
	case errors.Is(err, preamble.ErrCut):
		return refusedCutFrame
	case errors.Is(err, preamble.ErrVersion):
		return refusedVersion
	case errors.Is(err, preamble.ErrSignature):
		return refusedSignature
	case errors.Is(err, preamble.ErrReplayed):
		return refusedReplayed
	}
	return nil
}

// A view is what this worker knows of the life that a route names.
type view struct {
	row  *catalog.Sandbox // nil if the life has ended, or has not arrived
	gone bool
}

// viewOf takes the entry that was looked up with the stamp of the route's placement.
func viewOf(life catalog.Stamp, e catalog.Entry) view {
	switch {
	case e.Sandbox != nil && e.Sandbox.Life == life:
		return view{row: e.Sandbox}
	case e.Sandbox != nil && e.Sandbox.Life.After(life), !life.After(e.Ended):
		return view{gone: true}
	}
	// If the write has been seen here and left no trace, its tombstone was collected.
	return view{gone: e.Covered}
}

// knowsPlacement and knowsAccess report whether the local row decides: it is not behind the edge's.
func (v view) knowsPlacement(r preamble.Route) bool {
	return v.row != nil && !r.Placement.After(v.row.Placement.Version)
}

func (v view) knowsAccess(r preamble.Route) bool {
	return v.row != nil && !r.Access.After(v.row.Access.Stamp)
}

func (v view) samePlace(r preamble.Route) bool {
	return v.row.Placement.Worker == r.Worker && v.row.Placement.Target.Unmap() == r.Target
}

// knowsClaim reports whether the local row has the route's claim on its target, or a later one on the same.
func (v view) knowsClaim(r preamble.Route) bool {
	if v.row == nil || !v.samePlace(r) || r.TargetClaimed.After(v.row.Placement.Claimed) {
		return false
	}
	port, reaches := v.row.Reaching(r.TargetPort)
	return v.knowsAccess(r) || reaches && !r.PortClaimed.After(port.Claimed)
}

// hasLost reports whether the catalog has given the route's target to another sandbox, or to none.
func (v view) hasLost(r preamble.Route) bool {
	if !v.knowsClaim(r) {
		return false
	}
	_, lost := v.row.Lost(r.TargetPort)
	return lost
}

// verdict judges a new tunnel against the worker's own view, and returns nil to admit it.
// A worker that is behind the edge trusts the signature.
func verdict(r preamble.Route, worker string, v view) *refusal {
	switch {
	case v.gone:
		return refusedGone
	case r.Worker != worker:
		return refusedMismatch
	case !v.knowsPlacement(r):
	case v.row.Placement.Paused:
		return refusedPaused
	case v.row.Placement.Version != r.Placement:
		return refusedMoved
	case !v.samePlace(r):
		return refusedMismatch
	}
	if !v.knowsAccess(r) {
		return nil
	}
	if v.row.Access.Stamp != r.Access {
		return refusedStale
	}
	if port, ok := v.row.Port(r.Port); !ok || port.TargetPort != r.TargetPort {
		return refusedPort
	}
	return nil
}

// Why the forwarder itself ends a tunnel.
const (
	endGone      relay.Reason = "unpublished"
	endTaken     relay.Reason = "target_taken"
	endPort      relay.Reason = "port_unpublished"
	endMoved     relay.Reason = "moved"
	endPaused    relay.Reason = "paused"
	endUnwoken   relay.Reason = "wake_timeout"
	endRemoved   relay.Reason = "edge_removed"
	endShutdown  relay.Reason = "shutdown"
	stillAllowed relay.Reason = ""
)

// closeReason judges an open tunnel. Unlike verdict it lets newer versions pass: only
// what takes the tunnel's own target away disturbs it. Tokens are the edge's to judge.
func closeReason(r preamble.Route, v view) relay.Reason {
	if v.gone {
		return endGone
	}
	repointed := false
	if v.knowsAccess(r) {
		port, ok := v.row.Port(r.Port)
		if !ok {
			return endPort
		}
		repointed = port.TargetPort != r.TargetPort
	}
	switch placed := v.knowsPlacement(r); {
	case placed && v.row.Placement.Paused:
		return endPaused
	case placed && !v.samePlace(r), repointed:
		return endMoved
	}
	return stillAllowed
}

// raceWindow is how soon after an idle has ended a pause is taken for the late answer to that idle.
const raceWindow = 10 * time.Second

// A pause holds what tells a pause that raced with a request from one that was meant.
type pause struct {
	at           time.Time
	runningSince time.Time // zero if since before this process
	lastIdle     time.Time // when the node last called the sandbox idle; zero if never
	lastActive   time.Time
	idleTimeout  time.Duration
	silence      meter.Silence // the latest that was long enough for an idle
}

// racesWith reports whether a tunnel, with its opening and its last byte, is what ended
// the idle that the pause answers. One that has just opened has its first bytes on the way.
func (p pause) racesWith(opened, lastByte time.Time) bool {
	if p.lastIdle.IsZero() || p.lastIdle.Before(p.runningSince) {
		return false
	}
	// Bytes may have come just before the idle was declared, too late to prevent it.
	if stillIdle := p.lastIdle.Sub(p.lastActive) >= p.idleTimeout-time.Millisecond; stillIdle {
		return !opened.Before(p.lastIdle) && p.at.Sub(opened) <= raceWindow
	}
	endedIdle := !p.lastIdle.Before(p.silence.From) && p.at.Sub(p.silence.Until) <= raceWindow
	return endedIdle && (!lastByte.Before(p.silence.Until) || !opened.Before(p.silence.Until))
}
