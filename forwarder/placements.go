package forwarder

import (
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

// placements remembers, for each row on this worker, since when it has been running
// here. The time is this host's own: a row's stamps come from other nodes' clocks.
type placements struct {
	mu    sync.Mutex // guards the fields below
	rows  map[string]placement
	timed int // rows that can become idle
}

type placement struct {
	version catalog.Version // of its last running placement
	since   time.Time       // zero if that is older than this process
	timed   bool
}

// since returns when the feed showed the given placement, if it has.
func (p *placements) since(id string, version catalog.Version) (time.Time, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	row, ok := p.rows[id]
	return row.since, ok && row.version == version
}

// put takes a changed row; nil if the id is not on this worker.
func (p *placements) put(id string, row *catalog.Sandbox, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	entry := p.rows[id]
	if entry.timed {
		p.timed--
	}
	if row == nil {
		delete(p.rows, id)
		return
	}
	running := !row.Placement.Paused
	if running && entry.version != row.Placement.Version {
		entry.version, entry.since = row.Placement.Version, now
	}
	entry.timed = running && row.Settings.IdleTimeout > 0
	if entry.timed {
		p.timed++
	}
	if p.rows == nil {
		p.rows = map[string]placement{}
	}
	p.rows[id] = entry
}

// reload takes all the rows on this worker.
func (p *placements) reload(rows []*catalog.Sandbox, now time.Time) {
	p.mu.Lock()
	old := p.rows
	p.mu.Unlock()
	if old == nil {
		now = time.Time{}
	}
	fresh := placements{rows: make(map[string]placement, len(rows))}
	for _, row := range rows {
		entry := old[row.ID] // only the feed's goroutine, which is this one, writes it
		entry.timed = false
		fresh.rows[row.ID] = entry
		fresh.put(row.ID, row, now)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rows, p.timed = fresh.rows, fresh.timed
}

func (p *placements) runningSince(id string) time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rows[id].since
}

func (p *placements) anyTimed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.timed > 0
}
