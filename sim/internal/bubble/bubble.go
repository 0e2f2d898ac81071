// Package bubble lets a program that is not a test run code on virtual time.
// testing/synctest is the only way to such a clock, and it wants a *testing.T.
package bubble

import (
	"bytes"
	"flag"
	"fmt"
	"regexp"
	"runtime"
	"sync"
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

// stallCheck is how long, in real time, a bubble may show no progress before it is examined.
const stallCheck = 20 * time.Second

// Run calls f in a bubble and waits until all its goroutines have ended. Nothing
// but atomics may be shared with f: no channel, and no context that can end.
//
// Virtual time stops for good when a goroutine waits for a mutex whose holder is
// asleep. If progress stays the same and nothing in the bubble can run, Run
// returns an error with the goroutines at fault, and abandons the bubble.
func Run(progress fmt.Stringer, f func()) error {
	done := make(chan error, 1)
	go func() {
		defer func() {
			if deadlock := recover(); deadlock != nil {
				done <- fmt.Errorf("%v\n\n%s", deadlock, excerpt(goroutines(inBubble)))
			}
			close(done)
		}()
		synctest.Test(host(), func(*testing.T) { f() })
	}()
	for {
		before := progress.String()
		select {
		case err := <-done:
			return err
		case <-time.After(stallCheck):
		}
		if progress.String() != before {
			continue
		}
		if stuck := goroutines(notDurable); len(stuck) > 0 && allLocked(stuck) {
			return fmt.Errorf("virtual time has stopped while %s, as these goroutines wait for a lock whose holder sleeps:\n\n%s", before, excerpt(stuck))
		}
	}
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
