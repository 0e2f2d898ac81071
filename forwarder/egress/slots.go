package egress

import (
	"sync"
	"syscall"
)

const (
	maxSandboxConns   = 4096
	maxConns          = 1 << 17
	maxSandboxQueries = 256 // that await an answer
	maxQueries        = 4096

	// descriptorShare is how many of the process's descriptors are set aside for a connection: two
	// sockets, two pipes while it moves bytes both ways, and some for the other services.
	descriptorShare = 8
)

func connectionLimit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return maxConns
	}
	return int(min(limit.Cur/descriptorShare, maxConns))
}

// slots shares a limit among sandboxes. None may hold more than are left free, so however
// many flood, there is room for one that holds few.
type slots struct {
	total, each int

	mu   sync.Mutex
	used int
	held map[*sandbox]int
}

func newSlots(total, each int) *slots {
	return &slots{total: total, each: each, held: map[*sandbox]int{}}
}

func (s *slots) take(box *sandbox) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held[box] >= min(s.each, s.total-s.used) {
		return false
	}
	s.held[box]++
	s.used++
	return true
}

func (s *slots) release(box *sandbox) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used--
	s.held[box]--
	if s.held[box] == 0 {
		delete(s.held, box)
	}
}

func (s *slots) inUse() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}
