// Package logqueue keeps a log from holding up the service that writes it. Whatever
// happens to the file or to its reader, lines are dropped whole and counted.
package logqueue

import (
	"bytes"
	"io"
	"sync"
	"time"
)

const (
	// maxQueued bounds the bytes that wait for the file.
	maxQueued = 4 << 20
	// maxBatch is the most that a pipe takes in one piece, so that the lines of two processes never mix.
	maxBatch = 4 << 10
	// maxKept is the largest buffer that is used again.
	maxKept = 64 << 10
	// flushTimeout is how long Close waits for a file that takes nothing.
	flushTimeout = time.Second
)

// A Writer passes lines on from a goroutine of its own, which runs only while some are waiting.
type Writer struct {
	file    io.Writer
	dropped func(lines int)

	// Only the goroutine uses these.
	spare []byte
	rest  []byte // of a line that the file took only the start of

	mu      sync.Mutex // never held while writing
	queue   []byte
	writing int           // bytes that the goroutine has taken from the queue
	idle    chan struct{} // closed when the goroutine ends; nil while there is none
}

// New returns a Writer to a file. It calls dropped, which must not block, with the number of lines that it gives up.
func New(file io.Writer, dropped func(lines int)) *Writer {
	return &Writer{file: file, dropped: dropped}
}

// Write queues one line with its newline, as a handler of package slog writes them. It neither blocks nor fails.
func (w *Writer) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.writing+len(w.queue)+len(line) > maxQueued {
		w.dropped(1)
		return len(line), nil
	}
	w.queue = append(w.queue, line...)
	if w.idle == nil {
		w.idle = make(chan struct{})
		go w.run() // Close waits for it, unless it is stuck in a write that nothing can interrupt
	}
	return len(line), nil
}

// Close waits until the lines are written, but for no longer than a second. It leaves the file open, and the Writer usable.
func (w *Writer) Close() error {
	w.mu.Lock()
	idle := w.idle
	w.mu.Unlock()
	if idle != nil {
		timeout := time.NewTimer(flushTimeout)
		defer timeout.Stop()
		select {
		case <-idle:
		case <-timeout.C:
		}
	}
	return nil
}

func (w *Writer) run() {
	for lines := w.take(); len(lines) > 0; lines = w.take() {
		for left := lines; len(left) > 0; {
			n := batchSize(left)
			w.write(left[:n])
			left = left[n:]
		}
		if cap(lines) <= maxKept {
			w.spare = lines[:0]
		}
	}
}

// take empties the queue. If it was empty, the goroutine must end.
func (w *Writer) take() (lines []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.writing = len(w.queue)
	if w.writing == 0 {
		close(w.idle)
		w.idle = nil
		return nil
	}
	lines, w.queue, w.spare = w.queue, w.spare, nil
	return lines
}

// batchSize returns the length of as many whole lines as fit a batch, and at least of one.
func batchSize(lines []byte) int {
	if len(lines) <= maxBatch {
		return len(lines)
	}
	if end := bytes.LastIndexByte(lines[:maxBatch], '\n'); end >= 0 {
		return end + 1
	}
	if end := bytes.IndexByte(lines, '\n'); end >= 0 {
		return end + 1
	}
	return len(lines)
}

// write drops what the file refuses. A disk that fills up may take the start of a line, though, and
// that cannot be undone. Its rest is kept, and nothing else is written until that has been.
func (w *Writer) write(batch []byte) {
	if len(w.rest) > 0 {
		n, _ := w.file.Write(w.rest) // what is left shows a failure
		w.rest = w.rest[n:]
	}
	if len(w.rest) == 0 {
		n, _ := w.file.Write(batch) // likewise
		if n > 0 && batch[n-1] != '\n' {
			end := n + bytes.IndexByte(batch[n:], '\n') + 1
			w.rest, n = bytes.Clone(batch[n:end]), end
		}
		batch = batch[n:]
	}
	if len(batch) > 0 {
		w.dropped(bytes.Count(batch, []byte{'\n'}))
	}
}
