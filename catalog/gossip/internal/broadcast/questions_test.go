package broadcast

import (
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
)

func oneWrite(number uint64) []wire.Run { return []wire.Run{{First: number, Last: number}} }

func TestCallersBeyondTheWindowShareOneQuestion(t *testing.T) {
	var q queue
	now, sent := time.Now(), 0
	for n := range uint64(10_000) {
		q.add(oneWrite(n+1), n)
		sent += len(q.due(now))
	}
	if sent != maxInFlight || !q.answer(0) || q.answer(0) {
		t.Fatalf("%d questions were sent, or one was not answered exactly once", sent)
	}
	next := q.due(now)
	if want := []wire.Run{{First: maxInFlight + 1, Last: 10_000}}; len(next) != 1 || !slices.Equal(next[0].Runs, want) {
		t.Errorf("the answer made room for %v", next)
	}
	if again := q.due(now.Add(awaitRepeat)); len(again) != maxInFlight {
		t.Errorf("%d questions were repeated", len(again))
	}
}

func TestASharedQuestionFitsADatagramAndEndsWithItsLastCaller(t *testing.T) {
	var q queue
	var asked []*question
	for n := range uint64(wire.MaxRuns + 1) {
		asked = append(asked, q.add(oneWrite(2*n+1), n))
	}
	if len(q.open) != 2 || len(q.open[0].Runs) != wire.MaxRuns {
		t.Fatalf("%d questions, the first of %d runs", len(q.open), len(q.open[0].Runs))
	}
	q.leave(asked[1:])
	if len(q.open) != 1 {
		t.Errorf("%d questions are open for one caller", len(q.open))
	}
	q.leave(asked[:1])
	if len(q.open) != 0 {
		t.Error("a question outlived its callers")
	}
}
