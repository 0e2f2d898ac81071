package antientropy

import (
	"testing"
	"time"
)

func TestABusyNodeSyncsOnlyWhenBehindOrOverdue(t *testing.T) {
	for m, want := range map[mismatch]bool{
		{held: true, behind: true, quiet: true}: false,
		{quiet: true}:                           true,
		{behind: true}:                          true,
		{unsynced: time.Second}:                 false,
		{unsynced: busyInterval}:                true,
	} {
		if m.worthASync() != want {
			t.Errorf("%+v: want %t", m, want)
		}
	}
}

func TestHistoryWakesWaitersAndForgetsTheOldest(t *testing.T) {
	var h History
	grown := h.Grown()
	for i := range historySize + 1 {
		h.Record([16]byte{byte(i)})
	}
	if h.Has([16]byte{0}) || !h.Has([16]byte{1}) {
		t.Error("it does not hold exactly the latest digests")
	}
	select {
	case <-grown:
	default:
		t.Error("a waiter was not woken")
	}
}
