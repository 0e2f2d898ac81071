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
