package h1

import (
	"io"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// inputSize holds a browser's head, and is part of what any connection costs.
const inputSize = 4 << 10

// An input is a connection's read buffer. It grows up to httpmsg.MaxHead for a head that needs it.
type input struct {
	src        io.Reader
	hold       *budget.Holder
	buf        []byte
	start, end int
}

func (in *input) buffered() []byte { return in.buf[in.start:in.end] }

func (in *input) discard(n int) { in.start += n }

// fill reads at least one more byte. Fewer than httpmsg.MaxHead must be buffered.
func (in *input) fill() error {
	if in.start > 0 {
		in.start, in.end = 0, copy(in.buf, in.buffered())
	}
	if in.end == len(in.buf) {
		in.resize(min(max(inputSize, 2*len(in.buf)), httpmsg.MaxHead))
	}
	n, err := io.ReadAtLeast(in.src, in.buf[in.end:], 1)
	in.end += n
	return err
}

// shrink gives back what a large head has needed.
func (in *input) shrink() {
	if len(in.buf) > inputSize && len(in.buffered()) <= inputSize {
		in.resize(inputSize)
	}
}

// release drops the buffer with all that is in it.
func (in *input) release() {
	in.start = in.end
	in.resize(0)
}

func (in *input) resize(size int) {
	in.hold.Shrink(max(0, len(in.buf)-inputSize))
	in.hold.Grow(max(0, size-inputSize))
	buf := make([]byte, size)
	in.start, in.end = 0, copy(buf, in.buffered())
	in.buf = buf
}
