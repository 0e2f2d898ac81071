package upstream

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// maxChunkLine bounds a chunk's size with its extensions.
const maxChunkLine = 4 << 10

// A source is a connection that can be waited on without a buffer.
type source interface {
	io.Reader
	Wait() error
}

// A reader parses a response in place. It holds a buffer only while there are bytes in it.
type reader struct {
	src        source
	sink       Sink // takes the body, and is flushed before each wait for the app
	buf        *pipe.Buffer
	start, end int
}

func (r *reader) buffered() []byte {
	if r.buf == nil {
		return nil
	}
	return r.buf[r.start:r.end]
}

func (r *reader) release() {
	if r.buf != nil {
		r.buf.Return()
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
	if r.start == r.end {
		r.release()
		if err := r.src.Wait(); err != nil {
			return err
		}
		r.buf = pipe.Borrow()
	} else if r.start > 0 {
		r.start, r.end = 0, copy(r.buf[:], r.buffered())
	}
	n, err := io.ReadAtLeast(r.src, r.buf[r.end:pipe.BufferSize], 1)
	r.end += n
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

func (r *reader) copyBody(h head) (trailer http.Header, err error) {
	switch h.length {
	case chunked:
		return r.copyChunks()
	case untilClose:
		if err := r.copyN(math.MaxInt64, r.fill); !errors.Is(err, io.EOF) {
			return nil, err
		}
		return nil, nil
	}
	return nil, r.copyN(h.length, r.more)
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

func (r *reader) copyChunks() (http.Header, error) {
	for {
		line, err := r.readChunkLine()
		if err != nil {
			return nil, err
		}
		digits, _, _ := bytes.Cut(line, []byte(";"))
		size, err := strconv.ParseUint(string(bytes.TrimRight(digits, " \t")), 16, 63)
		if err != nil {
			return nil, fmt.Errorf("%w: bad chunk size", errMalformed)
		}
		if size == 0 {
			return r.readTrailers()
		}
		if err := r.copyN(int64(size), r.more); err != nil {
			return nil, err
		}
		if line, err = r.readChunkLine(); err != nil {
			return nil, err
		}
		if len(line) > 0 {
			return nil, fmt.Errorf("%w: a chunk is longer than it says", errMalformed)
		}
	}
}

// readChunkLine returns a line that is valid until the next read.
func (r *reader) readChunkLine() ([]byte, error) {
	for {
		got := r.buffered()
		got = got[:min(len(got), maxChunkLine)]
		if n := bytes.IndexByte(got, '\n'); n > 0 && got[n-1] == '\r' {
			r.start += n + 1
			return got[:n-1], nil
		} else if n >= 0 || len(got) == maxChunkLine {
			return nil, fmt.Errorf("%w: bad chunk framing", errMalformed)
		}
		if err := r.more(); err != nil {
			return nil, err
		}
	}
}

func (r *reader) readTrailers() (http.Header, error) {
	block, err := r.readBlock()
	if err != nil || len(block) <= len("\r\n") {
		return nil, err
	}
	trailer := make(http.Header)
	if err := parseFields(block, trailer); err != nil {
		return nil, err
	}
	return validTrailers(trailer), nil
}
