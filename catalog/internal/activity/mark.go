package activity

import (
	"cmp"
	"encoding/binary"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// The events that activity adds to the change feed.
const (
	Idle  = "idle"
	Wake  = "wake"
	Usage = "usage"
	Touch = "touch" // on the sandbox's worker only
)

// A Mark says that one placement is idle, or wanted awake. The zero Mark says nothing.
type Mark struct {
	Generation uint64
	Placement  row.Stamp
	At         int64
	Ended      bool // an idle that traffic has ended
}

func (m Mark) comparePlacement(n Mark) int {
	return cmp.Or(cmp.Compare(m.Generation, n.Generation), m.Placement.Compare(n.Placement))
}

// supersedes orders one sandbox's marks of a kind. Only one worker declares a
// placement idle, so its times order those. Wake requests for one placement are all the same request.
func (m Mark) supersedes(n Mark, event string) bool {
	if order := m.comparePlacement(n); order != 0 || event == Wake {
		return order > 0
	}
	return m.At > n.At || m.At == n.At && m.Ended && !n.Ended
}

func (m Mark) encode() string {
	if m == (Mark{}) {
		return ""
	}
	b := row.AppendStamp(binary.AppendUvarint(nil, m.Generation), m.Placement, row.Stamp{})
	b = binary.AppendUvarint(b, uint64(m.At))
	if m.Ended {
		b = append(b, 1)
	}
	return string(b)
}

func decodeMark(data string) Mark {
	d := row.Decoder{Rest: data}
	return Mark{Generation: d.Uint(row.MaxRank), Placement: d.Stamp(row.Stamp{}), At: int64(d.Uint(maxValue)), Ended: d.Rest != ""}
}

// A Placement is as much of a live sandbox as its activity depends on.
type Placement struct {
	Life       row.Stamp
	Generation uint64
	Stamp      row.Stamp
	Worker     string
	Paused     bool
}

// Mark returns a mark for this placement.
func (p Placement) Mark(at time.Time) Mark {
	return Mark{Generation: p.Generation, Placement: p.Stamp, At: at.UnixMilli()}
}

func (p Placement) compare(m Mark) int { return p.Mark(time.Time{}).comparePlacement(m) }

// heeds reports whether a mark counts: its placement has arrived here, and its author may make it.
func (p Placement) heeds(event string, m Mark, author identity.Grant) bool {
	if m == (Mark{}) || p.compare(m) < 0 {
		return false
	}
	owner := author.Roles.Has(identity.Worker) && (author.Name == p.Worker || p.compare(m) > 0)
	return owner || event == Wake && author.Roles.Has(identity.Edge)
}

// holds reports whether a mark still asks something of the orchestrator.
func (p Placement) holds(event string, m Mark) bool {
	return p.compare(m) == 0 && !m.Ended && p.Paused == (event == Wake)
}

// lateNews is how long a mark is still told of when its answer came first.
const lateNews = time.Minute

// newsworthy reports whether a new mark becomes an event. The pause that answers
// an idle can overtake it on the way here, and the event should still appear;
// but never one that would make an orchestrator undo what has happened since.
func (p Placement) newsworthy(event string, m Mark, now time.Time) bool {
	answered := p.compare(m) > 0 && p.Paused == (event == Idle)
	return p.holds(event, m) || answered && !m.Ended && now.Sub(time.UnixMilli(m.At)) < lateNews
}
