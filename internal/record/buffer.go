package record

import "sync"

// A stream borrows a small buffer, and a large one only while it moves bulk. So
// stalled requests pin little memory, and a download makes few system calls.
const (
	smallSlots = 2
	largeSlots = 16
)

// A buffer has room for some whole records, and for the list of their pieces that a system call takes.
type buffer struct {
	bytes  []byte
	pieces [][]byte
}

var smallBuffers, largeBuffers sync.Pool

func borrow(large bool) *buffer {
	pool, slots := &smallBuffers, smallSlots
	if large {
		pool, slots = &largeBuffers, largeSlots
	}
	if b, ok := pool.Get().(*buffer); ok {
		return b
	}
	return &buffer{bytes: make([]byte, slots*slotSize), pieces: make([][]byte, 0, largeSlots)}
}

func (b *buffer) large() bool { return len(b.bytes) == largeSlots*slotSize }

func (b *buffer) giveBack() {
	if b.large() {
		largeBuffers.Put(b)
	} else {
		smallBuffers.Put(b)
	}
}
