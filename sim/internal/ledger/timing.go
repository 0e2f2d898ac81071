package ledger

import (
	"slices"
	"time"
)

// counts reports whether w is still owed to the mesh: it was not lost with a disk.
func (w *write) counts() bool { return w.row.merged.covers(w.state) }

// Writes returns how many writes the nodes have shown.
func (l *Ledger) Writes() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.writes)
}

// Propagation returns, in ascending order, how long each write committed from
// since on took to show on each of the nodes but its own. A write that has not
// arrived counts with its age at now.
func (l *Ledger) Propagation(since, now time.Duration, nodes []int) []time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	var took []time.Duration
	for _, w := range l.writes {
		if w.committed < since || !w.counts() {
			continue
		}
		for _, node := range nodes {
			if node != w.origin {
				took = append(took, max(min(w.arrived[node], now)-w.committed, 0))
			}
		}
	}
	slices.Sort(took)
	return took
}

// CaughtUp returns when the last of the nodes came to hold every write that any
// of them held at a time. It is false if one of them still lacks some.
func (l *Ledger) CaughtUp(at time.Duration, nodes []int) (time.Duration, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	done := at
	for _, w := range l.writes {
		first, last := never, at
		for _, node := range nodes {
			first, last = min(first, w.arrived[node]), max(last, w.arrived[node])
		}
		if first <= at && w.counts() {
			done = max(done, last)
		}
	}
	return done, done != never
}

// Lag divides the time up to end into equal buckets, and returns for each the
// greatest age that a write reached there before it showed on the node.
func (l *Ledger) Lag(node int, end time.Duration, buckets int) []time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	width := end/time.Duration(buckets) + 1
	lag := make([]time.Duration, buckets)
	for _, w := range l.writes {
		arrived := min(w.arrived[node], end)
		if arrived <= w.committed || !w.counts() {
			continue
		}
		for from := w.committed.Truncate(width); from <= arrived; from += width {
			lag[from/width] = max(lag[from/width], min(arrived, from+width)-w.committed)
		}
	}
	return lag
}
