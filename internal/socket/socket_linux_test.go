package socket

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func pair(tb testing.TB) (near, far *Conn) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	near, far = New(must(net.Dial("tcp", listener.Addr().String()))), New(must(listener.Accept()))
	tb.Cleanup(func() { near.Close(); far.Close() })
	return near, far
}

func TestWritesLargerThanTheSocketArriveWhole(t *testing.T) {
	near, far := pair(t)
	data := make([]byte, 16<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		defer near.Close()
		half := len(data) / 2
		if n, err := near.Write(data[:half]); n != half || err != nil {
			t.Errorf("wrote %d of %d: %v", n, half, err)
		}
		var pieces [][]byte
		for rest := data[half:]; len(rest) > 0; rest = rest[min(len(rest), 100_003):] {
			pieces = append(pieces, rest[:min(len(rest), 100_003)])
		}
		if err := near.WriteAll(pieces, nil); err != nil {
			t.Error(err)
		}
	})
	if got, err := io.ReadAll(far); err != nil || !bytes.Equal(got, data) {
		t.Errorf("%d of %d bytes arrived, or other ones: %v", len(got), len(data), err)
	}
}

func TestAReadTellsSilenceFromAnEndAndACut(t *testing.T) {
	near, far := pair(t)
	buf := make([]byte, 1)
	if n, err := far.Poll(buf); n != 0 || err != nil {
		t.Errorf("a poll of silence gave %d, %v", n, err)
	}
	_ = far.SetReadDeadline(time.Unix(1, 0))
	if _, err := far.Read(buf); !errors.Is(err, os.ErrDeadlineExceeded) || !IsTimeout(err) {
		t.Errorf("a late read gave %v", err)
	}
	_ = far.SetReadDeadline(time.Time{})
	_ = near.CloseWrite()
	if _, err := far.Read(buf); !errors.Is(err, io.EOF) {
		t.Errorf("a FIN gave %v", err)
	}
	far.Abort()
	if _, err := near.Read(buf); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a reset gave %v", err)
	}
}

func TestAResetThatAWriteTookIsNoCleanEnd(t *testing.T) {
	near, far := pair(t)
	far.Abort()
	_ = near.AwaitFailure()
	if _, err := near.Write([]byte("x")); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the write gave %v", err)
	}
	if _, err := near.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the read gave %v", err)
	}
}

// endless is the source of a download that always has bytes ready.
type endless struct{ reads *atomic.Int64 }

func (e endless) Do(uintptr) (int, syscall.Errno) {
	e.reads.Add(1)
	return turnSize, 0
}

// The wait is counted in the downloads' reads, so that it does not depend on the host's speed or load.
func TestASmallMessageWaitsOneTurnOfEachBulkStream(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const downloads, messages = 3, 21
	var (
		reads   atomic.Int64
		running sync.WaitGroup
	)
	defer running.Wait()
	for range downloads {
		source, _ := pair(t)
		defer source.Close()
		running.Go(func() {
			for err := error(nil); err == nil; {
				_, err = source.ReadWith(endless{&reads})
			}
		})
	}
	near, far := pair(t)
	defer far.Close()
	running.Go(func() { _, _ = io.Copy(far, far) })
	waits := make([]int64, messages)
	for i := range waits {
		before := reads.Load()
		must(near.Write([]byte("x")))
		must(near.Read(make([]byte, 1)))
		waits[i] = reads.Load() - before
	}
	// The median, because a busy kernel may put off the delivery of a packet.
	slices.Sort(waits)
	if waits[messages/2] > 4*downloads {
		t.Errorf("an echo waited for so many reads: %v", waits)
	}
}

func TestReadAndWriteAllocateNothing(t *testing.T) {
	near, far := pair(t)
	buf := make([]byte, 1)
	if n := testing.AllocsPerRun(100, func() { must(near.Write(buf)); must(far.Read(buf)); must(far.Poll(buf)) }); n != 0 {
		t.Errorf("%g allocations", n)
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	near, far := pair(b)
	buf := make([]byte, 100)
	b.ReportAllocs()
	for b.Loop() {
		must(near.Write(buf))
		must(io.ReadFull(far, buf))
	}
}
