package broadcast

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
)

// maxInFlight bounds the questions that one member has been sent and has not answered.
const maxInFlight = 32

// A question asks one member to say when it acts on some writes. Several callers may share it.
type question struct {
	wire.Await
	sent     time.Time // zero until it is first sent
	callers  int
	answered bool
	done     chan struct{} // closed on the answer, or when the member is given up
}

// A queue is the open questions for one member, oldest first.
//
// Only the first maxInFlight are sent. A later one has not left yet, so it can still
// take in the next caller's writes. A node's own writes have consecutive numbers, and
// any number of them make one run. So the datagrams follow the round trips and not
// the callers, and cannot crowd out the pings by which the member counts as live.
type queue struct{ open []*question }

// add returns a question that covers the runs, of which there are at most [wire.MaxRuns].
func (q *queue) add(runs []wire.Run, id uint64) *question {
	if n := len(q.open); n > 0 && q.open[n-1].sent.IsZero() {
		last := q.open[n-1]
		if both := joinRuns(slices.Concat(last.Runs, runs)); len(both) <= wire.MaxRuns {
			last.Runs = both
			last.callers++
			return last
		}
	}
	added := &question{Await: wire.Await{ID: id, Runs: runs}, callers: 1, done: make(chan struct{})}
	q.open = append(q.open, added)
	return added
}

// due returns the questions to send now, for the first time or again.
func (q *queue) due(now time.Time) (due []wire.Await) {
	for _, open := range q.open[:min(len(q.open), maxInFlight)] {
		if now.Sub(open.sent) >= awaitRepeat {
			open.sent = now
			due = append(due, open.Await)
		}
	}
	return due
}

// answer ends the question with the given id, and reports whether there was one.
func (q *queue) answer(id uint64) bool {
	i := slices.IndexFunc(q.open, func(open *question) bool { return open.ID == id })
	if i < 0 {
		return false
	}
	q.open[i].answered = true
	close(q.open[i].done)
	q.open = slices.Delete(q.open, i, i+1)
	return true
}

// leave takes a caller off its questions, and drops those that have no caller left.
func (q *queue) leave(questions []*question) {
	for _, left := range questions {
		left.callers--
	}
	q.open = slices.DeleteFunc(q.open, func(open *question) bool { return open.callers == 0 })
}

// abandon ends every question without an answer.
func (q *queue) abandon() {
	for _, open := range q.open {
		close(open.done)
	}
	q.open = nil
}

func runsOf(stamps []catalog.Stamp) []wire.Run {
	runs := make([]wire.Run, len(stamps))
	for i, s := range stamps {
		runs[i] = wire.Run{Origin: s.Origin, First: s.Number, Last: s.Number}
	}
	return joinRuns(runs)
}

// joinRuns sorts runs in place, and makes one of those that touch.
func joinRuns(runs []wire.Run) (joined []wire.Run) {
	slices.SortFunc(runs, func(a, b wire.Run) int {
		return cmp.Or(bytes.Compare(a.Origin[:], b.Origin[:]), cmp.Compare(a.First, b.First))
	})
	for _, run := range runs {
		joined = extend(joined, run)
	}
	return joined
}

// extend adds a run that begins no earlier than the last, as part of that one if they touch.
func extend(runs []wire.Run, next wire.Run) []wire.Run {
	if last := len(runs) - 1; last >= 0 && runs[last].Origin == next.Origin && runs[last].Last+1 >= next.First {
		runs[last].Last = max(runs[last].Last, next.Last)
		return runs
	}
	return append(runs, next)
}
