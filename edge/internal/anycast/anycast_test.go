package anycast

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// A kernel keeps one address as Linux does at its slowest: a second beyond its lifetime.
type kernel struct {
	mu      sync.Mutex
	until   time.Time
	refusal error
}

func (k *kernel) keepFor(d time.Duration) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.refusal == nil {
		k.until = time.Now().Add(d)
	}
	return k.refusal
}

func (k *kernel) refuse(err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.refusal = err
}

// left is how long the address would stay with no renewal.
func (k *kernel) left() time.Duration {
	synctest.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	return max(0, time.Until(k.until))
}

func (k *kernel) lease(ctx context.Context) *Lease {
	l := &Lease{
		addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1")}, log: slog.New(slog.DiscardHandler), changed: make(chan struct{}, 1),
		hold:    func(netip.Addr) error { return k.keepFor(lifetime + time.Second) },
		release: func(netip.Addr) error { return k.keepFor(0) },
	}
	go l.Run(ctx)
	return l
}

func TestAnAddressNeverOutlastsItsEdgeByFiveSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var k kernel
		k.lease(t.Context()).Want(true)
		for range 100 {
			// Routers need some of the five seconds, and a busy edge may be late to renew.
			if left := k.left(); left > 5*time.Second-time.Second || left < 3*time.Second {
				t.Fatalf("the address would last %v", left)
			}
			time.Sleep(110 * time.Millisecond)
		}
	})
}

func TestOnlyAWithdrawalRemovesTheAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var k kernel
		want := func(story string, held bool) {
			t.Helper()
			if left := k.left(); (left > 0) != held {
				t.Errorf("%s: the address has %v left", story, left)
			}
		}
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		l := k.lease(ctx)
		want("not yet healthy", false)
		l.Want(true)
		want("healthy", true)
		l.Want(false)
		want("withdrawn", false)
		l.Want(true)
		want("well again", true)
		k.lease(t.Context())
		want("a successor starts", true)
		stop()
		want("handed over", true)
	})
}

func TestARefusedRenewalIsReportedUntilOneSucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := kernel{refusal: errors.New("refused")}
		l := k.lease(t.Context())
		l.Want(true)
		synctest.Wait()
		if l.Err() == nil || !strings.Contains(l.Err().Error(), "192.0.2.1") {
			t.Errorf("Err = %v", l.Err())
		}
		k.refuse(nil)
		time.Sleep(renewEvery)
		if k.left() == 0 || l.Err() != nil {
			t.Errorf("Err = %v, with %v left", l.Err(), k.left())
		}
	})
}
