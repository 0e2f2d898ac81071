package logring

import (
	"cmp"
	"slices"
	"time"
)

// A Tally counts the recent failures of one kind at one port. It counts only those that the ring still has.
type Tally struct {
	Sandbox string `json:"sandbox"` // or the app, if no replica was chosen; empty for names that nothing has
	Port    uint16 `json:"port"`
	Status  int    `json:"status"`
	Error   string `json:"error"` // empty if the app itself gave the status
	Hop     string `json:"hop"`

	Count     int   `json:"count"`
	AgoMillis int64 `json:"ago_ms"`    // of the latest; an age needs no common clock
	Recovered bool  `json:"recovered"` // the port has served a request since
}

// Foremost sorts tallies, with faults before refusals and then the latest first, and returns up to MaxLimit of them.
func Foremost(tallies []Tally) []Tally {
	rank := func(t *Tally) int {
		if (&Entry{Status: t.Status, Error: t.Error, Hop: t.Hop}).isFault() {
			return 0
		}
		return 1
	}
	slices.SortFunc(tallies, func(a, b Tally) int { return cmp.Or(rank(&a)-rank(&b), cmp.Compare(a.AgoMillis, b.AgoMillis)) })
	return tallies[:min(len(tallies), MaxLimit)]
}

// Tallies sums up the failed requests of the last stretch of time, and returns the [Foremost].
func (r *Ring) Tallies(within time.Duration) []Tally {
	now := r.now()
	type port struct {
		sandbox string
		number  uint16
	}
	type sum struct {
		count int
		seq   uint64
		at    time.Time
	}
	sums, served := map[Tally]sum{}, map[port]uint64{}
	visit := func(p *pool, see func(seq uint64, e *Entry)) {
		copied, e := make([]slot, scanStep), new(Entry)
		for step := range slices.Chunk(p.slots, scanStep) {
			r.mu.Lock()
			n := copy(copied, step)
			r.mu.Unlock()
			for i := range copied[:n] {
				if s := &copied[i]; s.seq != 0 && time.Duration(now.UnixNano()-s.time) <= within && s.matches(&Query{Kind: Request}) {
					*e = s.unpack()
					see(s.seq, e)
				}
			}
		}
	}
	count := func(seq uint64, e *Entry) {
		key := Tally{Sandbox: cmp.Or(e.Sandbox, e.App), Status: e.Status, Error: e.Error, Hop: e.Hop}
		if key.Sandbox != "" && e.Hop != "edge" { // else any stranger could make a tally for each of 65,535 ports
			key.Port = e.Port
		}
		s := sums[key]
		s.count++
		if seq > s.seq {
			s.seq, s.at = seq, e.Time
		}
		sums[key] = s
	}
	visit(r.faults, count)
	visit(r.refusals, count)
	if len(sums) == 0 {
		return nil
	}
	visit(r.successes, func(seq uint64, e *Entry) {
		if e.Worker != "" { // not a redirect or a preflight, which the edge answers itself
			for _, key := range []port{{e.Sandbox, e.Port}, {e.Sandbox, 0}, {e.App, 0}} {
				served[key] = max(served[key], seq)
			}
		}
	})

	var tallies []Tally
	for t, s := range sums {
		t.Count, t.AgoMillis = s.count, max(0, now.Sub(s.at).Milliseconds())
		t.Recovered = t.Sandbox != "" && served[port{t.Sandbox, t.Port}] > s.seq
		tallies = append(tallies, t)
	}
	return Foremost(tallies)
}
