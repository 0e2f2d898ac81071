package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"slices"
)

// heapFloor is how much garbage an edge may make between two collections, however small its heap.
// At Go's own 4 MiB a busy edge collects every thousand requests, and loses its pooled buffers to that.
const heapFloor = 32 << 20

// forwarderGCPercent is for a process that only forwards. Its relays allocate nothing and its memory
// is mostly goroutine stacks, so Go's own 100 would nearly double what an idle tunnel costs.
const forwarderGCPercent = 25

// raiseHeapFloor makes the collector count heapFloor as live until release, in a process that may
// run an edge or egress. The block is never touched, so it takes no memory. A forwarder alone gets
// forwarderGCPercent instead. An operator's own tuning wins.
func raiseHeapFloor(services []string) (release func()) {
	if slices.Equal(services, []string{"forwarder"}) && os.Getenv("GOGC") == "" {
		debug.SetGCPercent(forwarderGCPercent)
	}
	var block []byte
	if (len(services) == 0 || slices.Contains(services, "edge") || slices.Contains(services, "egress")) && os.Getenv("GOGC") == "" && os.Getenv("GOMEMLIMIT") == "" {
		block = make([]byte, heapFloor)
	}
	return func() { runtime.KeepAlive(block) }
}
