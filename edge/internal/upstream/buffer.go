package upstream

import (
	"sync"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// smallSize holds most whole responses, and is what bulk makes do with when memory is short.
	smallSize = 16 << 10
	// largeSize holds the largest head, and lets bulk move in few system calls.
	largeSize = pipe.BufferSize
)

var smallBuffers = sync.Pool{New: func() any { return new([smallSize]byte) }}

// A buffer is memory of one of the two sizes, borrowed for as long as there are bytes in it.
// Its zero value has none.
type buffer []byte

func borrow(large bool) buffer {
	if large {
		return pipe.Borrow()[:largeSize]
	}
	return smallBuffers.Get().(*[smallSize]byte)[:]
}

// borrowFor charges a buffer to a request. Bulk gets a large one if the budget has room for that.
func borrowFor(hold *budget.Holder, bulk bool) buffer {
	if bulk && hold.TryGrow(largeSize) {
		return borrow(true)
	}
	hold.Grow(smallSize)
	return borrow(false)
}

// size is what the buffer can hold, however it has been sliced since.
func (b buffer) size() int { return min(cap(b), largeSize) }

// giveBack returns the memory, to which nothing may refer afterwards.
func (b buffer) giveBack() {
	if cap(b) == smallSize {
		smallBuffers.Put((*[smallSize]byte)(b[:smallSize]))
	} else {
		(*pipe.Buffer)(b[:cap(b)]).Return()
	}
}

// giveBackFor undoes borrowFor.
func (b buffer) giveBackFor(hold *budget.Holder) {
	hold.Shrink(b.size())
	b.giveBack()
}
