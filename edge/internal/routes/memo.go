package routes

import (
	"errors"
	"strings"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/sandmesh/sandmesh/catalog"
)

// maxKey is the length of the longest host name, and no row has a longer key.
// Strangers choose keys, and a Host header may have 64 KiB.
const maxKey = 253

// A memo remembers the latest answers of one look-up, "not found" among them.
// An entry goes in before its row is read, so forgetting a key also covers a
// read that is under way, and callers that miss together share one read.
type memo[V any] struct {
	load   func(key string) (V, error)
	missed func()

	mu      sync.Mutex // never held while loading
	entries *simplelru.LRU[string, *entry[V]]
}

type entry[V any] struct {
	loaded chan struct{}
	value  V
	err    error
}

func newMemo[V any](size int, missed func(), load func(string) (V, error)) *memo[V] {
	entries, _ := simplelru.NewLRU[string, *entry[V]](size, nil) // fails only for a size below 1
	return &memo[V]{load: load, missed: missed, entries: entries}
}

func (m *memo[V]) get(key string) (V, error) {
	if len(key) > maxKey {
		var none V
		return none, catalog.ErrNotFound
	}
	m.mu.Lock()
	e, found := m.entries.Get(key)
	if !found {
		key = strings.Clone(key) // it may be a slice of a whole request
		e = &entry[V]{loaded: make(chan struct{})}
		m.entries.Add(key, e)
	}
	m.mu.Unlock()
	if found {
		<-e.loaded
		return e.value, e.err
	}
	defer close(e.loaded)
	m.missed()
	if e.value, e.err = m.load(key); e.err != nil && !errors.Is(e.err, catalog.ErrNotFound) {
		m.forget(key)
	}
	return e.value, e.err
}

func (m *memo[V]) forget(key string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.entries.Remove(key)
}

func (m *memo[V]) clear() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.entries.Purge()
}

func (m *memo[V]) empty() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.entries.Len() == 0
}
