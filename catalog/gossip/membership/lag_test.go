package membership

import (
	"math"
	"testing"
	"time"
)

func TestLagIsKnownOnlyOnAWritersRecentWord(t *testing.T) {
	start := time.Now()
	h := hearing{heard: start}
	want := func(after time.Duration, own uint64, known bool, writes uint64) {
		t.Helper()
		if lag := h.lag(own, start.Add(after)); lag.Known != known || lag.Writes != writes {
			t.Errorf("after %s: %+v", after, lag)
		}
	}
	want(0, 5, false, 0)
	h.noteCount(8, start)
	h.noteCount(6, start) // a writer that is itself behind hides nothing
	want(time.Second, 5, true, 3)
	want(time.Second, 9, false, 0) // it holds more writes, but perhaps not theirs
	h.noteProof(start)
	want(time.Second, 9, true, 0)
	want(lagKnownFor+time.Second, 8, false, 0)
	h.noteSync(start.Add(time.Minute), false)
	if lag := h.lag(math.MaxInt, start.Add(time.Minute)); lag.Known {
		t.Errorf("a sync with a writer that is refilling gave %+v", lag)
	}
	h.noteSync(start.Add(time.Minute), true)
	want(time.Minute, 8, true, 0)
}

func TestANodeIsDeafOnlyWhileItsOwnCallsGetThrough(t *testing.T) {
	start := time.Now()
	h := hearing{heard: start}
	h.noteSync(start.Add(time.Second), true)
	if h.deaf(start.Add(deafAfter)) {
		t.Error("a sync just before a partition makes it deaf")
	}
	h.noteSync(start.Add(deafAfter), true)
	if !h.deaf(start.Add(deafAfter)) || h.deaf(start.Add(time.Minute)) {
		t.Error("it is not deaf after a sync in the silence, or still is once syncs have stopped")
	}
	h.noteCount(1, start.Add(deafAfter))
	if h.deaf(start.Add(deafAfter)) {
		t.Error("it is deaf though a datagram came")
	}
}
