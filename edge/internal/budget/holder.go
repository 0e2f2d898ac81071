package budget

import (
	"errors"
	"net/netip"
	"time"
)

// ErrEvicted is why a holder's work was cut.
var ErrEvicted = errors.New("the edge ran short of memory or connections")

// An Evicter is what a holder stands for.
type Evicter interface {
	// Evict cuts the connection or request, so that its owner soon closes the holder.
	// It is called at most once, on a goroutine of its own, and must not wait for that.
	Evict()
}

// EvictFunc makes an [Evicter] of a function.
type EvictFunc func()

// Evict calls f.
func (f EvictFunc) Evict() { f() }

// A Holder is the account of one connection or request. It is meant to be a field of what it
// stands for, and may be opened again once it is closed. Between the two, any goroutine
// may use it, with any lock held. A nil or unopened Holder accounts for nothing.
type Holder struct {
	budget *Budget
	shard  *shard
	owner  Evicter
	parent *Holder // a request's connection, which is in the same shard

	// Guarded by the shard's mutex.
	prev, next  *Holder
	serial      uint64 // tells this use of the Holder from the next; 0 once it is unlisted
	opened      time.Duration
	client      netip.Addr
	worker      string // whose tunnel it is, or lies in
	sandbox     string
	admitted    bool
	base, grown int64
	leaving     int64 // what it held when it was evicted, until it is closed
	children    int
	streaming   bool          // admitted in its own right, and not through a child
	told        chan struct{} // made by an eviction, and closed when Evict has returned
}

// OpenChild makes child the holder of a request on h's connection, with n bytes and no slot.
// If there is no room, others are evicted, never these two. It must be closed before h.
func (h *Holder) OpenChild(child *Holder, n int, owner Evicter) {
	if h == nil || h.shard == nil {
		return
	}
	h.shard.mu.Lock()
	*child = Holder{budget: h.budget, shard: h.shard, owner: owner, parent: h, client: h.client, worker: h.worker, grown: int64(n)}
	child.link()
	h.children++
	h.shard.mu.Unlock()
	h.budget.take(Memory, int64(n), child)
}

const (
	// leavingShare is the fraction of the memory that evicted holders may still have before Pace waits.
	leavingShare = 16
	// pacedChildren is how many requests a connection may have under way and never wait.
	pacedChildren = 16
	paceStep      = time.Millisecond
	maxPace       = 100 * paceStep
)

// Pace is for a connection to call before it opens another request, with no lock held.
//
// An evicted holder counts as gone at once, but its memory is free only when its goroutine has run.
// A client that opens requests by the thousand can keep ahead of that, each evicting an earlier one.
// So while much is leaving, a connection with many requests waits a little for it to go.
func (h *Holder) Pace() {
	if h == nil || h.shard == nil {
		return
	}
	b := h.budget
	for waited := time.Duration(0); b.leaving.Load() > b.limit[Memory]/leavingShare && waited < maxPace; waited += paceStep {
		h.shard.mu.Lock()
		many := h.children >= pacedChildren
		h.shard.mu.Unlock()
		if !many || b.limit[Memory] == 0 {
			return
		}
		time.Sleep(paceStep)
	}
}

// SetClient names the client that a trusted proxy speaks for.
func (h *Holder) SetClient(client netip.Addr) {
	if h == nil || h.shard == nil {
		return
	}
	h.shard.mu.Lock()
	defer h.shard.mu.Unlock()
	h.client = client
}

// SetWorker marks the holder as a tunnel that a worker has opened for one of its sandboxes.
func (h *Holder) SetWorker(name string) {
	if h == nil || h.shard == nil {
		return
	}
	h.shard.mu.Lock()
	defer h.shard.mu.Unlock()
	h.worker = name
}

// Admit records that the holder, and with it its connection, was let through to a sandbox.
// What they hold then counts against that sandbox as well as against their client.
func (h *Holder) Admit(sandbox string) {
	if h == nil || h.shard == nil {
		return
	}
	h.shard.mu.Lock()
	defer h.shard.mu.Unlock()
	h.sandbox, h.admitted, h.streaming = sandbox, true, true
	if h.parent != nil {
		h.parent.sandbox, h.parent.admitted = sandbox, true
	}
}

// Grow charges n bytes that the holder needs. If there is no room, some holders
// are evicted, and this may be one of them. Its owner learns of that as of any eviction.
func (h *Holder) Grow(n int) {
	if h.adjust(int64(n)) {
		h.budget.take(Memory, int64(n), nil)
	}
}

// TryGrow charges n bytes that the holder can do without, such as a larger buffer or
// window. It succeeds only while half of the memory is free, so it evicts nobody.
func (h *Holder) TryGrow(n int) bool {
	if !h.HasRoom(n) {
		return false
	}
	h.Grow(n)
	return true
}

// HasRoom reports whether TryGrow would succeed, for a window that is charged only as it fills.
func (h *Holder) HasRoom(n int) bool { return h == nil || h.shard == nil || h.budget.roomy(int64(n)) }

// Shrink gives back n bytes.
func (h *Holder) Shrink(n int) {
	if h.adjust(-int64(n)) {
		h.budget.used[Memory].Add(-int64(n))
	}
}

// adjust reports whether the holder still counts.
func (h *Holder) adjust(n int64) bool {
	if h == nil || h.shard == nil || n == 0 {
		return false
	}
	h.shard.mu.Lock()
	defer h.shard.mu.Unlock()
	h.grown += n
	return h.serial != 0
}

// Close gives back all that the holder has. If it has been evicted, Close waits until
// Evict has returned, so that a late eviction never hits the owner's next request.
// The caller must therefore hold no lock that Evict takes.
func (h *Holder) Close() {
	if h == nil || h.shard == nil {
		return
	}
	h.shard.mu.Lock()
	if h.serial != 0 {
		h.unlink()
	}
	told := h.told
	if told != nil {
		h.budget.leaving.Add(-h.leaving)
		h.leaving = 0
	}
	h.shard.mu.Unlock()
	if told != nil {
		<-told
	}
}

// evict tells the owner of a listed holder to go. The shard's mutex is held.
func (h *Holder) evict() {
	h.unlink()
	h.leaving = h.base + h.grown
	h.budget.leaving.Add(h.leaving)
	told, owner := make(chan struct{}), h.owner
	h.told = told
	go func() { // Close waits for it
		defer close(told)
		owner.Evict()
	}()
}

func (h *Holder) link() {
	s := h.shard
	s.serial++
	h.serial, h.opened = s.serial, time.Since(h.budget.born)
	h.next = s.first
	if h.next != nil {
		h.next.prev = h
	}
	s.first = h
}

func (h *Holder) unlink() {
	if h.prev != nil {
		h.prev.next = h.next
	} else {
		h.shard.first = h.next
	}
	if h.next != nil {
		h.next.prev = h.prev
	}
	h.prev, h.next, h.serial = nil, nil, 0
	h.budget.used[Memory].Add(-h.base - h.grown)
	if h.parent != nil {
		h.parent.children--
	} else {
		h.budget.used[Slots].Add(-1)
	}
}
