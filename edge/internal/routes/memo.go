package routes

import (
	"errors"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/sandmesh/sandmesh/catalog"
)

// maxAbsent bounds the keys of one Memo that are remembered to have no row.
const maxAbsent = 1 << 12

// A Memo remembers the latest answers of one look-up, [catalog.ErrNotFound] among them.
//
// An entry goes in before its row is read, so forgetting a key also covers a read that is
// under way, and callers that miss together share one read. Strangers choose the keys, so an
// entry starts in a list of its own, and joins the real rows only once it has proved to be one.
// No number of unknown names can therefore push a row out.
type Memo[K comparable, V any] struct {
	load func(key K) (V, error)
	own  func(key K) K

	mu     sync.Mutex // never held while loading
	found  *simplelru.LRU[K, V]
	absent *simplelru.LRU[K, *loading[V]] // or still being read
}

type loading[V any] struct {
	done  chan struct{}
	value V
	err   error
}

// NewMemo returns a Memo of at most size rows. If own is not nil, it copies each key that is kept.
func NewMemo[K comparable, V any](size int, own func(K) K, load func(K) (V, error)) *Memo[K, V] {
	m := &Memo[K, V]{load: load, own: own}
	m.found, _ = simplelru.NewLRU[K, V](size, nil) // fails only for a size below 1
	m.absent, _ = simplelru.NewLRU[K, *loading[V]](min(size, maxAbsent), nil)
	return m
}

// Get returns what is remembered of a key, or else loads it. No failure is remembered.
func (m *Memo[K, V]) Get(key K) (V, error) {
	m.mu.Lock()
	if value, ok := m.found.Get(key); ok {
		m.mu.Unlock()
		return value, nil
	}
	if l, ok := m.absent.Get(key); ok {
		m.mu.Unlock()
		<-l.done
		return l.value, l.err
	}
	if m.own != nil {
		key = m.own(key)
	}
	l := &loading[V]{done: make(chan struct{})}
	m.absent.Add(key, l)
	m.mu.Unlock()

	defer close(l.done)
	l.value, l.err = m.load(key)

	m.mu.Lock()
	defer m.mu.Unlock()
	if current, _ := m.absent.Peek(key); current == l && !errors.Is(l.err, catalog.ErrNotFound) {
		m.absent.Remove(key)
		if l.err == nil {
			m.found.Add(key, l.value)
		}
	}
	return l.value, l.err
}

// Forget has the next Get of a key load it.
func (m *Memo[K, V]) Forget(key K) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.found.Remove(key)
	m.absent.Remove(key)
}

// Clear forgets every key.
func (m *Memo[K, V]) Clear() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.found.Purge()
	m.absent.Purge()
}

// Empty reports whether nothing is remembered or being loaded.
func (m *Memo[K, V]) Empty() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.found.Len()+m.absent.Len() == 0
}
