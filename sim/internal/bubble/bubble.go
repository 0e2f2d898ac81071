// Package bubble lets a program that is not a test run code on virtual time.
// testing/synctest is the only way to such a clock, and it wants a *testing.T.
package bubble

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// host is a test that never ends, so the testing package never prints or exits.
var host = sync.OnceValue(func() *testing.T {
	_ = flag.CommandLine.Parse(nil) // keeps testing away from the program's arguments; cannot fail
	started := make(chan *testing.T)
	go testing.Main(regexp.MatchString, []testing.InternalTest{{Name: "simulation", F: func(t *testing.T) {
		started <- t
		select {}
	}}}, nil, nil)
	return <-started
})

const (
	// stallCheck is how long, in real time, a bubble may show no progress before it is examined.
	stallCheck = 20 * time.Second
	// cancelPoll is how often, in virtual time, a bubble looks whether it should end.
	cancelPoll = 250 * time.Millisecond
	// cancelGrace is how long, in real time, it then has to do so.
	cancelGrace = 10 * time.Second
)

// Run calls f in a bubble and waits until all its goroutines have ended. Nothing
// but atomics may be shared with f: no channel, and no context but the one it is given.
//
// Virtual time stops for good when a goroutine waits for a mutex whose holder is
// asleep. If progress stays the same and nothing in the bubble can run, Run
// returns an error with the goroutines at fault, and abandons the bubble.
func Run[T any](ctx context.Context, progress fmt.Stringer, f func(context.Context) (T, error)) (result T, _ error) {
	type outcome struct {
		result T
		err    error
	}
	var cancelled atomic.Bool
	done := make(chan outcome, 1)
	go func() {
		var o outcome
		defer func() {
			if deadlock := recover(); deadlock != nil {
				o.err = fmt.Errorf("%v\n\n%s", deadlock, excerpt(goroutines(inBubble)))
			}
			done <- o
		}()
		synctest.Test(host(), func(t *testing.T) { o.result, o.err = f(until(t.Context(), &cancelled)) })
	}()
	for {
		before := progress.String()
		select {
		case o := <-done:
			return o.result, o.err
		case <-ctx.Done():
			cancelled.Store(true)
			select {
			case <-done:
			case <-time.After(cancelGrace):
			}
			return result, context.Cause(ctx)
		case <-time.After(stallCheck):
		}
		if progress.String() != before {
			continue
		}
		if stuck := frozen(); stuck != nil && progress.String() == before {
			return result, fmt.Errorf("virtual time has stopped while %s, as these goroutines wait for a lock whose holder sleeps:\n\n%s", before, excerpt(stuck))
		}
	}
}

// until returns a context that also ends soon after the flag is set.
func until(ctx context.Context, set *atomic.Bool) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		for tick := time.Tick(cancelPoll); !set.Load(); {
			select {
			case <-tick:
			case <-ctx.Done():
				return
			}
		}
	}()
	return ctx
}

// frozen returns the bubble's goroutines that wait for a mutex, if no other can
// run. A holder that is helping the garbage collector does not show as part of
// the bubble, so it looks twice, with a whole collection in between.
func frozen() [][]byte {
	stuck := goroutines(notDurable)
	if len(stuck) == 0 || !allLocked(stuck) {
		return nil
	}
	runtime.GC()
	if !slices.EqualFunc(stuck, goroutines(notDurable), sameGoroutine) {
		return nil
	}
	return stuck
}

// sameGoroutine compares two stacks, but for the time waited that their first lines give.
func sameGoroutine(a, b []byte) bool {
	idA, restA, _ := bytes.Cut(a, []byte("["))
	idB, restB, _ := bytes.Cut(b, []byte("["))
	_, framesA, _ := bytes.Cut(restA, []byte("\n"))
	_, framesB, _ := bytes.Cut(restB, []byte("\n"))
	return bytes.Equal(idA, idB) && bytes.Equal(framesA, framesB)
}

func inBubble(header []byte) bool { return bytes.Contains(header, []byte("synctest bubble")) }

func notDurable(header []byte) bool {
	return inBubble(header) && !bytes.Contains(header, []byte("(durable)"))
}

// allLocked reports whether each goroutine waits for a mutex, so that none can run.
func allLocked(stacks [][]byte) bool {
	for _, stack := range stacks {
		if header, _, _ := bytes.Cut(stack, []byte("\n")); !bytes.Contains(header, []byte("Mutex")) {
			return false
		}
	}
	return true
}

// maxDump holds the stacks of a thousand nodes.
const maxDump = 256 << 20

// goroutines returns the stacks whose first line matches.
func goroutines(match func(header []byte) bool) (stacks [][]byte) {
	dump := make([]byte, maxDump)
	for stack := range bytes.SplitSeq(dump[:runtime.Stack(dump, true)], []byte("\n\n")) {
		if header, _, _ := bytes.Cut(stack, []byte("\n")); match(header) {
			stacks = append(stacks, stack)
		}
	}
	return stacks
}

func excerpt(stacks [][]byte) []byte {
	const maxShown = 10
	return bytes.Join(stacks[:min(len(stacks), maxShown)], []byte("\n\n"))
}
