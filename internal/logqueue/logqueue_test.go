package logqueue

import (
	"bytes"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// A disk takes bytes while it has room, and only when it is not stalled.
type disk struct {
	bytes.Buffer
	room    int
	stalled chan struct{}
}

func (d *disk) Write(p []byte) (int, error) {
	if d.stalled != nil {
		<-d.stalled
	}
	n, _ := d.Buffer.Write(p[:min(len(p), d.room)])
	d.room -= n
	if n < len(p) {
		return n, syscall.ENOSPC
	}
	return n, nil
}

func TestAStalledReaderHoldsUpNeitherWritesNorClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dropped atomic.Int64
		file := &disk{room: 1 << 30, stalled: make(chan struct{})}
		w := New(file, func(n int) { dropped.Add(int64(n)) })
		const lines = 10_000
		line := func(i int) string { return fmt.Sprintf("%0999d\n", i) }
		for i := range lines {
			fmt.Fprint(w, line(i))
		}
		began := time.Now()
		w.Close()
		if time.Since(began) != flushTimeout {
			t.Errorf("Close took %s", time.Since(began))
		}

		close(file.stalled)
		w.Close()
		kept := 0
		for got := range strings.Lines(file.String()) {
			if got != line(kept) {
				t.Fatalf("line %d is %q", kept, got)
			}
			kept++
		}
		if kept != maxQueued/1000 || dropped.Load() != int64(lines-kept) {
			t.Errorf("%d lines were kept and %d dropped", kept, dropped.Load())
		}
	})
}

func TestAFullDiskLeavesNoLineBroken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dropped, file := 0, &disk{room: len("first\nsec")}
		w := New(file, func(n int) { dropped += n })
		for _, line := range []string{"first", "second", "third", "fourth"} {
			if line == "fourth" {
				file.room = 100
			}
			fmt.Fprintln(w, line)
			w.Close()
		}
		if got := file.String(); got != "first\nsecond\nfourth\n" || dropped != 1 {
			t.Errorf("the file holds %q, and %d lines were dropped", got, dropped)
		}
	})
}
