package ledger

import (
	"fmt"
	"net/netip"

	"github.com/sandmesh/sandmesh/catalog"
)

// A State is what one node holds for one id, reduced to what the checks compare.
// The zero State is nothing at all: no row and no tombstone.
type State struct {
	Life  catalog.Stamp
	Ended bool // a tombstone, whose parts are zero

	Placement part[Place]
	Access    part[Access]
	Settings  part[catalog.Settings]
}

// A Place is the value of a placement.
type Place struct {
	Worker string
	Target netip.Addr
	Paused bool
}

// Access is the value of a row's access part.
type Access struct {
	Public bool
	Rest   string
}

// A part merges as a whole. Only a placement's version has a generation.
type part[V comparable] struct {
	Version catalog.Version
	Value   V
}

// StateOf reduces a catalog's entry.
func StateOf(e catalog.Entry) State {
	row := e.Sandbox
	if row == nil {
		return State{Life: e.Ended, Ended: e.Ended != catalog.Stamp{}}
	}
	p, a := row.Placement, row.Access
	access := fmt.Appendf(nil, "token=%s keys=%q domain=%s app=%s ports=", a.TokenSHA256, a.SSHKeys, a.Domain, a.App)
	for _, port := range a.Ports {
		access = fmt.Appendf(access, "%d:%d,", port.Port, port.TargetPort)
	}
	return State{
		Life:      row.Life,
		Placement: part[Place]{p.Version, Place{p.Worker, p.Target, p.Paused}},
		Access:    part[Access]{catalog.Version{Stamp: a.Stamp}, Access{a.Public, string(access)}},
		Settings:  part[catalog.Settings]{catalog.Version{Stamp: row.Settings.Stamp}, row.Settings},
	}
}

// Live reports whether there is a row.
func (s State) Live() bool { return !s.Ended && s.Life != catalog.Stamp{} }

// covers reports whether s holds all of t, or something that wins over it.
func (s State) covers(t State) bool {
	if s.Life != t.Life {
		return s.Life.After(t.Life)
	}
	return s.Ended || !t.Ended &&
		!t.Placement.Version.After(s.Placement.Version) &&
		!t.Access.Version.After(s.Access.Version) &&
		!t.Settings.Version.After(s.Settings.Version)
}

// merge is what the merge rules promise a node that has seen both states.
func merge(s, t State) State {
	switch {
	case s.covers(t):
		return s
	case t.covers(s):
		return t
	}
	return State{Life: s.Life, Placement: later(s.Placement, t.Placement), Access: later(s.Access, t.Access), Settings: later(s.Settings, t.Settings)}
}

func later[V comparable](a, b part[V]) part[V] {
	if b.Version.After(a.Version) {
		return b
	}
	return a
}

// contradicts reports whether s and t give one write two different values.
func (s State) contradicts(t State) bool {
	return s.Live() && t.Live() && s.Life == t.Life &&
		(s.Placement.contradicts(t.Placement) || s.Access.contradicts(t.Access) || s.Settings.contradicts(t.Settings))
}

func (a part[V]) contradicts(b part[V]) bool { return a.Version == b.Version && a.Value != b.Value }

// A writeName tells one write of an id from the others. A delete has no stamp but its life's.
type writeName struct{ life, stamp catalog.Stamp }

// writes splits s into the writes that it shows, each with the parts that it wrote.
func (s State) writes() map[writeName]State {
	writes := map[writeName]State{}
	add := func(v catalog.Version, set func(*State)) {
		name := writeName{s.Life, v.Stamp}
		w := writes[name]
		w.Life = s.Life
		set(&w)
		writes[name] = w
	}
	if s.Ended {
		add(catalog.Version{}, func(w *State) { w.Ended = true })
	} else if s.Live() {
		add(s.Placement.Version, func(w *State) { w.Placement = s.Placement })
		add(s.Access.Version, func(w *State) { w.Access = s.Access })
		add(s.Settings.Version, func(w *State) { w.Settings = s.Settings })
	}
	return writes
}

// String describes s for a person.
func (s State) String() string {
	switch p := s.Placement; {
	case s.Ended:
		return "its tombstone"
	case !s.Live():
		return "nothing"
	case p.Value.Paused:
		return fmt.Sprintf("paused on %s (generation %d)", p.Value.Worker, p.Version.Generation)
	default:
		return fmt.Sprintf("running on %s at %s (generation %d)", p.Value.Worker, p.Value.Target, p.Version.Generation)
	}
}

// contrast describes s, so that the reader sees how it differs from t.
func (s State) contrast(t State) string {
	switch {
	case s.String() != t.String():
		return s.String()
	case s.Life != t.Life:
		return fmt.Sprintf("the life begun at clock %d", s.Life.Clock)
	case s.Access != t.Access:
		return fmt.Sprintf("access %+v of clock %d", s.Access.Value, s.Access.Version.Stamp.Clock)
	case s.Settings != t.Settings:
		return fmt.Sprintf("labels %.60s of clock %d", s.Settings.Value.Labels, s.Settings.Version.Stamp.Clock)
	}
	return fmt.Sprintf("the placement of clock %d", s.Placement.Version.Stamp.Clock)
}
