package catalog

import "time"

// Usage is what one counter has seen of one life of a sandbox. The totals run
// from the counter's start, so a report that is lost or repeated does no harm.
type Usage struct {
	Sandbox    string
	Life       Stamp
	BytesIn    uint64    // towards the app
	BytesOut   uint64    // from the app
	LastActive time.Time // the last byte on a port that keeps the sandbox awake; zero if none
}

// A UsageReport is what a forwarder hands its node about once a second. An
// empty one still tells the node that the forwarder is alive and saw no bytes.
type UsageReport struct {
	Counter uint64    // random for each forwarder process; two overlap in a handover
	AsOf    time.Time // every byte before this moment is in this report or an accepted one
	Usage   []Usage   // those that changed since the last accepted report
	Final   bool      // the process is ending
}

// A Wish asks for one paused placement to be woken.
type Wish struct {
	Sandbox   string
	Life      Stamp
	Placement Version
}
