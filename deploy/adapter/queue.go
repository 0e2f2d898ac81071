package adapter

import (
	"context"
	"sync"
)

// A queue holds the ids that need a look. It holds each once, so it is no longer than there are
// objects and rows, and gives each to one worker at a time.
type queue struct {
	mu      sync.Mutex
	lanes   [2][]string     // by priority; may hold ids that have since been taken from the other lane
	waiting map[string]lane // also ids that are busy, and enter their lane when they are done
	busy    map[string]bool
	more    chan struct{} // a lane may have an id
}

type lane int

const (
	urgent lane = iota // a visitor is waiting
	ordinary
)

func newQueue() *queue {
	return &queue{waiting: map[string]lane{}, busy: map[string]bool{}, more: make(chan struct{}, 1)}
}

func (q *queue) add(id string, l lane) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if before, ok := q.waiting[id]; ok && before <= l {
		return
	}
	q.waiting[id] = l
	if !q.busy[id] {
		q.push(id, l)
	}
}

func (q *queue) push(id string, l lane) {
	q.lanes[l] = append(q.lanes[l], id)
	raise(q.more)
}

// take waits for an id, which is the caller's until it calls done. It returns false when ctx ends.
func (q *queue) take(ctx context.Context) (string, bool) {
	for ctx.Err() == nil {
		if id, ok := q.pop(); ok {
			raise(q.more) // for the next worker
			return id, true
		}
		select {
		case <-q.more:
		case <-ctx.Done():
		}
	}
	return "", false
}

func (q *queue) pop() (string, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for l := range q.lanes {
		for len(q.lanes[l]) > 0 {
			id := q.lanes[l][0]
			q.lanes[l] = q.lanes[l][1:]
			if _, ok := q.waiting[id]; ok && !q.busy[id] {
				delete(q.waiting, id)
				q.busy[id] = true
				return id, true
			}
		}
	}
	return "", false
}

func (q *queue) done(id string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.busy, id)
	if l, ok := q.waiting[id]; ok {
		q.push(id, l)
	}
}

// raise leaves a signal in a channel with room for one, and never blocks.
func raise(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
