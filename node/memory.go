package node

import (
	"os"
	"runtime/debug"
	"syscall"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

const (
	// assumedMemory stands in for a host's memory where that cannot be learnt.
	assumedMemory = 2 << 30
	// collectorSlack is what Go's limit leaves above the edge's budget: for the runtime's
	// own structures, and for the untouched block by which the command paces the collector.
	collectorSlack = 48 << 20
	// neighbourSlack is added where other services share the edge's process.
	neighbourSlack = 64 << 20
	// spareDescriptors is what an edge needs beside its clients and their tunnels.
	spareDescriptors = 256
)

// edgeMemory returns edge.max_memory, or else half of the cgroup's limit or of RAM, whichever is less.
func (p *process) edgeMemory() int64 {
	if set := p.config.Edge.MaxMemory; set != 0 {
		return set
	}
	total, err := memlimit.FromSystem()
	if err != nil {
		total = assumedMemory
	}
	if limit, err := memlimit.FromCgroup(); err == nil {
		total = min(total, limit)
	}
	return int64(total / 2)
}

// edgeConnections returns edge.max_connections, or as many as there are descriptors for, with a tunnel
// each. At that limit a connection gives way to the newcomer, while out of descriptors nobody is accepted.
func (p *process) edgeConnections() int {
	var limit syscall.Rlimit
	if !p.hostNet || syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil || limit.Cur < 2*spareDescriptors {
		return p.config.Edge.MaxConnections
	}
	return int(min(uint64(p.config.Edge.MaxConnections), (limit.Cur-spareDescriptors)/2))
}

// limitHeap has Go collect garbage before it takes the process far beyond the edge's budget.
// It leaves a process alone that is not all ours, or whose operator has set a limit.
func (p *process) limitHeap(budget int64) {
	if !p.ownProcess || os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	limit := budget + collectorSlack
	if len(p.Services) > 1 {
		limit += neighbourSlack
	}
	debug.SetMemoryLimit(limit)
}
