package engine

import (
	"slices"
	"sync"
	"time"
)

const (
	maxQueue = 4096 // jobs that wait for a commit
	maxGroup = 512  // jobs in one commit
)

// A job is one caller's share of a transaction.
type job struct {
	run        func(*Txn) error
	alone      bool // it may end the transaction, so it shares none
	background bool // nobody waits for it
	queued     time.Time

	done    chan struct{}
	receipt Receipt
	err     error
}

// A queue holds the jobs that wait for a commit, oldest first.
type queue struct {
	mu   sync.Mutex
	jobs []*job
}

// push reports whether there was room for the job.
func (q *queue) push(j *job) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.jobs) >= maxQueue {
		return false
	}
	j.queued = time.Now()
	q.jobs = append(q.jobs, j)
	return true
}

// remove reports whether the job was still waiting.
func (q *queue) remove(j *job) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.Index(q.jobs, j)
	if i >= 0 {
		q.jobs = slices.Delete(q.jobs, i, i+1)
	}
	return i >= 0
}

// oldestForeground says when the oldest job that is not in the background was queued.
func (q *queue) oldestForeground() (queued time.Time, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.IndexFunc(q.jobs, func(j *job) bool { return !j.background })
	if i < 0 {
		return time.Time{}, false
	}
	return q.jobs[i].queued, true
}

// takeGroup takes the jobs of one commit.
func (q *queue) takeGroup() []*job {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := min(len(q.jobs), 1)
	for n < min(len(q.jobs), maxGroup) && !q.jobs[0].alone && !q.jobs[n].alone {
		n++
	}
	return q.take(n)
}

// takeQueuedBy takes the jobs that were queued no later than a moment.
func (q *queue) takeQueuedBy(moment time.Time) []*job {
	q.mu.Lock()
	defer q.mu.Unlock()
	n := 0
	for n < len(q.jobs) && !q.jobs[n].queued.After(moment) {
		n++
	}
	return q.take(n)
}

func (q *queue) take(n int) []*job {
	taken := slices.Clone(q.jobs[:n])
	q.jobs = slices.Delete(q.jobs, 0, n)
	return taken
}
