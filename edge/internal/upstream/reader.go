package upstream

import (
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A source is a connection that can be waited on without a buffer.
type source interface {
	io.Reader
	Wait() error
}

// A reader parses an HTTP/1.1 response in place. It holds a buffer only while there are bytes in it.
type reader struct {
	src  source
	sink Sink // takes the body, and is flushed before each wait for the app
	hold *budget.Holder

	buf        buffer
	start, end int
	bulk       bool // the last read brought enough to expect more
	odd        bool // the response was usable, but not well-formed
}

func (r *reader) buffered() []byte { return r.buf[r.start:r.end] }

func (r *reader) release() {
	if r.buf != nil {
		r.buf.giveBackFor(r.hold)
	}
	r.buf, r.start, r.end = nil, 0, 0
}

// fill reads at least one more byte.
func (r *reader) fill() error {
	if r.sink != nil {
		if err := r.sink.Flush(); err != nil {
			return err
		}
	}
	switch {
	case r.start == r.end:
		r.release()
		if err := r.src.Wait(); err != nil {
			return err
		}
		r.buf = borrowFor(r.hold, r.bulk)
	case r.start > 0:
		r.start, r.end = 0, copy(r.buf, r.buffered())
	case r.end == len(r.buf): // a head that outgrows the small buffer
		r.hold.Grow(largeSize)
		large := borrow(true)
		copy(large, r.buf)
		r.buf.giveBackFor(r.hold)
		r.buf = large
	}
	n, err := io.ReadAtLeast(r.src, r.buf[r.end:], 1)
	r.end, r.bulk = r.end+n, n >= smallSize/2
	return err
}

// more is fill where the response may not end.
func (r *reader) more() error {
	err := r.fill()
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// readBlock takes the lines up to and including an empty one.
func (r *reader) readBlock() (string, error) {
	for seen := 0; ; {
		got := r.buffered()
		got = got[:min(len(got), httpmsg.MaxHead)]
		if end := httpmsg.HeadEnd(got, seen); end >= 0 {
			r.start += end
			return string(got[:end]), nil
		}
		seen = len(got)
		if seen == httpmsg.MaxHead {
			return "", errHeadTooLong
		}
		if err := r.more(); err != nil {
			return "", err
		}
	}
}

var errHeadTooLong = fmt.Errorf("%w: its headers exceed %d KiB", errMalformed, httpmsg.MaxHead>>10)

func (r *reader) copyBody(length int64) (trailer httpmsg.Header, err error) {
	switch length {
	case chunked:
		return r.copyChunks()
	case untilClose:
		if err := r.copyN(math.MaxInt64, r.fill); !errors.Is(err, io.EOF) {
			return nil, err
		}
		return nil, nil
	}
	return nil, r.copyN(length, r.more)
}

func (r *reader) copyN(n int64, fill func() error) error {
	for n > 0 {
		if r.start == r.end {
			if err := fill(); err != nil {
				return err
			}
		}
		piece := r.buffered()
		piece = piece[:min(int64(len(piece)), n)]
		if _, err := r.sink.Write(piece); err != nil {
			return err
		}
		r.start += len(piece)
		n -= int64(len(piece))
	}
	return nil
}

func (r *reader) copyChunks() (httpmsg.Header, error) {
	d := httpmsg.Dechunker{Syntax: httpmsg.Lenient}
	for {
		used, err := d.Skip(r.buffered())
		r.start, r.odd = r.start+used, r.odd || d.Odd
		switch {
		case errors.Is(err, io.EOF):
			return r.readTrailer()
		case err != nil:
			return nil, fmt.Errorf("%w: %w", errMalformed, err)
		case d.Left == 0:
			err = r.more()
		default:
			err, d.Left = r.copyN(d.Left, r.more), 0
		}
		if err != nil {
			return nil, err
		}
	}
}

func (r *reader) readTrailer() (httpmsg.Header, error) {
	if got := r.buffered(); len(got) >= 2 && got[0] == '\r' && got[1] == '\n' {
		r.start += 2
		return nil, nil
	}
	block, err := r.readBlock()
	if err != nil {
		return nil, err
	}
	trailer, err := r.parseFields(nil, block)
	if err != nil {
		return nil, err
	}
	r.hold.Grow(len(block) + cap(trailer)*httpmsg.FieldSize) // it waits for as long as the client likes
	return trailer, nil
}
