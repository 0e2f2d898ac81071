package peer

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/metrics"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A pair is a caller and a callee, with nothing of gossip but their peer ports.
type pair struct {
	net            *vnet.Net
	caller, callee *Calls
}

// proofs is the removals that one node knows. A proof is the removed key.
type proofs map[identity.Key][]byte

func (p proofs) Removal(key identity.Key) ([]byte, catalog.Stamp, error) {
	return p[key], catalog.Stamp{}, nil
}

func (p proofs) TakeRemoval(_ context.Context, proof []byte) error {
	p[identity.Key(proof)] = proof
	return nil
}

var calleeAddr = netip.MustParseAddrPort("10.0.0.2:7947")

// withPair serves the topics "who", which names the caller, "closed", which never opens,
// and "stall", which takes one call and never answers.
func withPair(t *testing.T, story func(*testing.T, *pair)) {
	synctest.Test(t, func(t *testing.T) {
		p := &pair{net: vnet.New(1)}
		ca, members := must(identity.NewAuthority()), roster.New()
		open := func(name string, addr netip.Addr) *Calls {
			self, host := must(ca.Enrol(identity.Grant{Name: name, Roles: identity.Worker})), p.net.Host(addr)
			members.Put(roster.Peer{Key: self.Key, Name: name, Addr: addr, PeerPort: calleeAddr.Port()})
			return NewCalls(NewPort(Config{
				Self: self, Network: host, Listener: must(host.Listen(t.Context(), "tcp", ":7947")),
				Keys: must(keyring.Open(filepath.Join(t.TempDir(), "key"), self)), Metrics: metrics.New(slog.New(slog.DiscardHandler)),
				Removals: proofs{},
			}), members)
		}
		p.caller, p.callee = open("caller", calleeAddr.Addr().Prev()), open("callee", calleeAddr.Addr())
		p.callee.Handle("who", 8, func(_ context.Context, from identity.Member, request []byte) []byte {
			return append(request, from.Name...)
		})
		p.callee.Handle("stall", 1, func(ctx context.Context, _ identity.Member, _ []byte) []byte {
			<-ctx.Done()
			return nil
		})
		p.callee.HandleAfter(make(chan struct{}), "closed", 1, func(context.Context, identity.Member, []byte) []byte { return nil })
		ctx, cancel := context.WithCancel(t.Context())
		var serving sync.WaitGroup
		serving.Go(func() { p.callee.port.Run(ctx) })
		defer serving.Wait()
		defer p.callee.port.cfg.Listener.Close()
		defer cancel()
		story(t, p)
	})
}

func TestAHandlerLearnsWhoCallsAndACallerWhyItFailed(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		if reply, err := p.caller.Call(t.Context(), "callee", "who", []byte("hello, ")); string(reply) != "hello, caller" {
			t.Errorf("the reply is %q, %v", reply, err)
		}
		want := func(topic string, want error) {
			_, err := p.caller.Call(t.Context(), "callee", topic, nil)
			if !errors.Is(err, want) || !errors.Is(want, ErrNoReply) && errors.Is(err, ErrNoReply) {
				t.Errorf("%s: %v, want %v", topic, err, want)
			}
		}
		want("later", ErrUnknownCall)
		want("closed", ErrBusy)
		var stalled sync.WaitGroup
		stalled.Go(func() { want("stall", ErrNoReply) })
		synctest.Wait()
		want("stall", ErrBusy)
		stalled.Wait()
		caller := p.caller.port.cfg
		p.callee.port.cfg.Removals.(proofs)[caller.Self.Key] = caller.Self.Key[:]
		want("who", ErrRemoved)
		if caller.Removals.(proofs)[caller.Self.Key] == nil {
			t.Error("the caller was not given the proof of its removal")
		}
	})
}

func TestNoRequestGoesToAnotherMemberAtTheSameAddress(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		p.caller.roster.Put(roster.Peer{Key: identity.Key{1}, Name: "gone", Addr: calleeAddr.Addr(), PeerPort: calleeAddr.Port()})
		if _, err := p.caller.Call(t.Context(), "gone", "who", nil); err == nil || !strings.Contains(err.Error(), "callee answers at the address of gone") {
			t.Errorf("the call gave %v", err)
		}
	})
}

func TestIdleConnectionsGiveWayOldestFirst(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		idler, start := p.net.Host(calleeAddr.Addr().Next()), time.Now()
		var idle []io.ReadCloser
		for range maxPending {
			idle = append(idle, must(idler.DialContext(t.Context(), "tcp", calleeAddr.String())))
			defer idle[len(idle)-1].Close()
			synctest.Wait()
		}
		if _, err := p.caller.Call(t.Context(), "callee", "who", nil); err != nil {
			t.Errorf("a member's call: %v", err)
		}
		if _, err := idle[0].Read(make([]byte, 1)); err == nil || time.Since(start) >= ConnectTimeout {
			t.Error("the oldest stayed until its deadline")
		}
		if _, err := idle[1].Read(make([]byte, 1)); err == nil || time.Since(start) < ConnectTimeout {
			t.Error("more gave way than had to")
		}
	})
}
