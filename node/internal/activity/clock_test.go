package activity

import (
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

func second(n int) time.Time { return time.Unix(1000+int64(n), 0) }

func TestHorizonCoversOnlyWhatEveryForwarderReported(t *testing.T) {
	var cs counters
	for _, step := range []struct {
		why                string
		counter            uint64
		at                 int
		final              bool
		horizon, heardFrom int
	}{
		{"the first report", 1, 0, false, 0, 0},
		{"a successor starts, and the old one may still move bytes", 2, 1, false, 0, 0},
		{"the old one ends cleanly", 1, 2, true, 1, 0},
		{"the successor alone", 2, 3, false, 3, 0},
		{"it was killed, and a third starts", 3, 5, false, 3, 0},
		{"the killed one is given up, with its last bytes unknown", 3, 14, false, 14, 14},
		{"the third ends cleanly", 3, 15, true, 15, 14},
		{"after a time with no forwarder, nobody could have visited", 4, 60, false, 60, 60},
	} {
		horizon := cs.hear(catalog.UsageReport{Counter: step.counter, AsOf: second(step.at), Final: step.final})
		if !horizon.Equal(second(step.horizon)) || !cs.heardFrom.Equal(second(step.heardFrom)) {
			t.Errorf("%s: horizon %v, heard from %v", step.why, horizon.Sub(second(0)), cs.heardFrom.Sub(second(0)))
		}
	}
}

func TestEgressHoldsTheHorizonBackOnlyWhileItReports(t *testing.T) {
	var o outbound
	want := func(why string, forwarder, horizon int) {
		t.Helper()
		if got := o.holdBack(second(forwarder)); !got.Equal(second(horizon)) {
			t.Errorf("%s: horizon %v, want %d s", why, got.Sub(second(0)), horizon)
		}
	}
	want("no egress service", 1, 1)
	o.hear(catalog.UsageReport{Counter: 1, AsOf: second(2)})
	want("its bytes are known up to an earlier time", 3, 2)
	want("or a later one", 1, 1)
	want("it was killed", 13, 13)
	o.hear(catalog.UsageReport{Counter: 1, AsOf: second(14), Final: true})
	want("it has ended", 15, 15)
}
