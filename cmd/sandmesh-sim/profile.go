package main

import (
	"errors"
	"os"
	"runtime/debug"
	"runtime/pprof"
)

// A simulation makes much garbage, so the collector waits longer than usual,
// until the heap nears what leaves a thousand nodes' SQLite its room in 4 GB.
const (
	gcPercent = 400
	heapLimit = 2200 << 20
)

// tuneCollector sets those, unless the environment has a word on them.
func tuneCollector() {
	if os.Getenv("GOGC") == "" && os.Getenv("GOMEMLIMIT") == "" {
		debug.SetGCPercent(gcPercent)
		debug.SetMemoryLimit(heapLimit)
	}
}

// startProfiles begins the profiles whose paths are not empty.
func startProfiles(cpuPath, memPath string) (stop func() error, err error) {
	var cpu, mem *os.File
	if memPath != "" {
		if mem, err = os.Create(memPath); err != nil {
			return nil, err
		}
	}
	if cpuPath != "" {
		if cpu, err = os.Create(cpuPath); err == nil {
			err = pprof.StartCPUProfile(cpu)
		}
	}
	return func() (err error) {
		if cpu != nil {
			pprof.StopCPUProfile()
			err = cpu.Close()
		}
		if mem != nil {
			err = errors.Join(err, pprof.Lookup("allocs").WriteTo(mem, 0), mem.Close())
		}
		return err
	}, err
}
