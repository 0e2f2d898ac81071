package rig

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"time"
)

// Usage is what a process has cost so far.
type Usage struct {
	CPU          time.Duration // user and system
	Resident     int64         // bytes
	PeakResident int64         // bytes
	Descriptors  int
}

// clockTick is the unit of CPU time in /proc, on every architecture that Go supports.
const clockTick = 10 * time.Millisecond

// Usage reads the process's costs from /proc, so it works on Linux alone.
func (p *Process) Usage() (Usage, error) {
	dir := "/proc/" + strconv.Itoa(p.PID)
	stat, err := os.ReadFile(dir + "/stat")
	if err != nil {
		return Usage{}, err
	}
	status, err := os.ReadFile(dir + "/status")
	if err != nil {
		return Usage{}, err
	}
	fds, err := os.ReadDir(dir + "/fd")
	if err != nil {
		return Usage{}, err
	}
	// The program's name may hold spaces; utime and stime are the 12th and 13th fields after it.
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	var user, system int64
	if _, err := fmt.Sscan(string(bytes.Join(fields[11:13], []byte(" "))), &user, &system); err != nil {
		return Usage{}, fmt.Errorf("read %s/stat: %w", dir, err)
	}
	return Usage{
		CPU:      time.Duration(user+system) * clockTick,
		Resident: kibibytes(status, "VmRSS:"), PeakResident: kibibytes(status, "VmHWM:"),
		Descriptors: len(fds),
	}, nil
}

func kibibytes(status []byte, label string) (n int64) {
	_, rest, _ := bytes.Cut(status, []byte(label))
	_, _ = fmt.Sscan(string(rest), &n) // a zombie has no memory lines, and so no memory
	return n << 10
}
