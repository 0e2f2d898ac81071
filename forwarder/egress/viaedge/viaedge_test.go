package viaedge

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/privateaddr"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A world is one worker with its catalog, and stand-ins for edges.
type world struct {
	t         *testing.T
	net       *vnet.Net
	authority *identity.Authority
	self      *identity.Self
	store     *catalog.Store
	names     *Names
	answers   map[string]string // by the sandbox that asked, and the address
	dialer    *Dialer
	rtts      map[string]time.Duration
	lost      atomic.Bool // gossip has lost every edge
}

func simulate(t *testing.T, story func(t *testing.T, w *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, net: vnet.New(1), authority: must(identity.NewAuthority()), rtts: map[string]time.Duration{}}
		w.self = must(w.authority.Enrol(identity.Grant{Name: "w1", Roles: identity.Control | identity.Worker}))
		w.store = w.openStore(w.self)
		w.ok(w.store.RaiseLevel(t.Context()))
		w.names, w.answers = NewNames(w.store.Reader()), map[string]string{}
		host := w.net.Host(netip.MustParseAddr("10.0.0.100"))
		w.dialer = NewDialer(Config{
			Self: w.self, Reader: w.store.Reader(), Live: func(string) bool { return !w.lost.Load() },
			RTT: func(name string) (time.Duration, bool) { return w.rtts[name], true },
			Dial: func(ctx context.Context, edge catalog.Node) (net.Conn, error) {
				return host.DialContext(ctx, "tcp", netip.AddrPortFrom(edge.Advertise, edge.EgressPort).String())
			},
		})
		story(t, w)
	})
}

func (w *world) ok(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) openStore(self *identity.Self) *catalog.Store {
	store := must(catalog.Open(catalog.Config{Path: filepath.Join(w.t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true}))
	w.t.Cleanup(func() { store.Close() })
	return store
}

// write runs a statement that changes one row, and tells the names of it.
func (w *world) write(id, statement string, args ...any) *catalog.Sandbox {
	w.t.Helper()
	must(w.store.Exec(w.t.Context(), catalog.Statement{SQL: statement, Args: append([]any{id}, args...)}))
	w.names.Apply([]catalog.Change{{Table: catalog.Sandboxes, Key: id}})
	row, _ := w.store.Reader().Sandbox(id) // nil after a delete
	return row
}

func (w *world) publish(id, network string) *catalog.Sandbox {
	return w.write(id, "INSERT INTO sandboxes (id, network, state) VALUES (?, ?, 'paused')", network)
}

func (w *world) givenTo(caller *catalog.Sandbox) Given {
	return func(addr netip.Addr) string { return w.answers[caller.ID+" "+addr.String()] }
}

// wantName expects that a query leads to an address, and both its forms back to the name.
func (w *world) wantName(caller *catalog.Sandbox, query, name string, addr netip.Addr) {
	w.t.Helper()
	found, v4, err := w.names.Lookup(caller, query, w.givenTo(caller))
	if found != name || v4 != addr || err != nil {
		w.t.Fatalf("%s has %v, %v; want %v", query, v4, err, addr)
	}
	w.answers[caller.ID+" "+v4.String()] = name
	for _, addr := range []netip.Addr{v4, privateaddr.To6(v4)} {
		if got, err := w.names.At(caller, addr, w.givenTo(caller)); got != name || !IsPrivateAddr(addr) {
			w.t.Errorf("%v stands for %q, %v; want %s", addr, got, err, name)
		}
	}
}

func (w *world) wantNoName(caller *catalog.Sandbox, name string) {
	w.t.Helper()
	_, _, errName := w.names.Lookup(caller, name+".internal", w.givenTo(caller))
	_, errAddr := w.names.At(caller, privateaddr.Of(name)[0], w.givenTo(caller))
	if !errors.Is(errName, catalog.ErrNotFound) || !errors.Is(errAddr, catalog.ErrNotFound) {
		w.t.Errorf("%s is found: %v, %v", name, errName, errAddr)
	}
}

func TestNamesFollowTheNetwork(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		web, stranger := w.publish("web", "shop"), w.publish("stranger", "blog")
		w.wantNoName(web, "db")
		w.publish("db", "shop")
		w.wantName(web, "DB.internal.", "db", privateaddr.Of("db")[0])
		w.wantNoName(stranger, "db")
		w.wantNoName(web, "x.db")

		w.write("db", "UPDATE sandboxes SET app = 'data' WHERE id = ?")
		w.wantName(web, "data.internal", "data", privateaddr.Of("data")[0])

		// A service that has just started knows an address that it never gave out.
		w.names = NewNames(w.store.Reader())
		clear(w.answers)
		if name, err := w.names.At(web, privateaddr.Of("data")[0], w.givenTo(web)); name != "data" {
			w.t.Errorf("after a restart the address stands for %q, %v", name, err)
		}

		w.write("db", "UPDATE sandboxes SET network = 'blog' WHERE id = ?")
		w.wantNoName(web, "data")
		w.wantName(stranger, "db.internal", "db", privateaddr.Of("db")[0])
		w.write("db", "DELETE FROM sandboxes WHERE id = ?")
		w.wantNoName(stranger, "db")
	})
}

func TestAnAddressThatTwoNamesHaveNeverLeadsToTheOther(t *testing.T) {
	const first, second = "box-9310", "box-20486"
	shared := privateaddr.Of(first)[0]
	simulate(t, func(t *testing.T, w *world) {
		want := func(caller *catalog.Sandbox, name string) {
			t.Helper()
			if got, _ := w.names.At(caller, shared, w.givenTo(caller)); got != name {
				t.Errorf("for %s the address stands for %q, want %q", caller.ID, got, name)
			}
		}
		w.publish(second, "blog") // the older row
		web, moved := w.publish("web", "shop"), w.publish("moved", "shop")
		w.publish(first, "shop")
		w.wantName(web, first+".internal", first, shared)

		w.write(second, "UPDATE sandboxes SET network = 'shop' WHERE id = ?")
		want(web, first)
		w.wantName(web, second+".internal", second, privateaddr.Of(second)[1])
		want(moved, "") // its answers are on another worker, so it must ask again
		w.wantName(moved, first+".internal", first, privateaddr.Of(first)[1])

		w.write(first, "DELETE FROM sandboxes WHERE id = ?")
		want(web, "")
		w.wantName(web, second+".internal", second, privateaddr.Of(second)[1])
	})
}

// addEdge starts a stand-in that gives each request these answers, a second apart, and then waits. Each is farther than the last.
func (w *world) addEdge(answers ...preamble.Outcome) (*identity.Self, *vnet.Host) {
	n := len(w.rtts) + 1
	self := must(w.authority.Enrol(identity.Grant{Name: fmt.Sprint("e", n), Roles: identity.Edge}))
	host := w.net.Host(netip.AddrFrom4([4]byte{10, 0, 0, byte(n)}))
	w.rtts[self.Name] = time.Duration(n) * 10 * time.Millisecond
	own := w.openStore(self)
	w.ok(own.SetNodeInfo(w.t.Context(), catalog.NodeInfo{Advertise: host.Addr(), EgressPort: 7445, Level: catalog.TopLevel}))
	for _, write := range own.Replica().Take() {
		must(w.store.Replica().Apply(w.t.Context(), self.Member, [][]byte{write.Data}))
	}
	w.dialer.Apply([]catalog.Change{{Table: catalog.Nodes}})

	serve := func(raw net.Conn) {
		defer raw.Close()
		defer context.AfterFunc(w.t.Context(), func() { raw.Close() })()
		keys, _, err := record.Accept(w.t.Context(), raw, self.ServerTLS(func(identity.Member) error { return nil }))
		if err != nil {
			return
		}
		conn := must(record.New(raw, keys))
		_, err = preamble.ReadOutbound(conn)
		for i := 0; i < len(answers) && err == nil; i++ {
			time.Sleep(time.Duration(min(i, 1)) * preamble.PendingEvery)
			err = preamble.WriteAnswer(conn, preamble.Answer{Outcome: answers[i], Code: self.Name})
		}
		_, _ = io.Copy(io.Discard, conn)
	}
	l := must(host.Listen(w.t.Context(), "tcp", ":7445"))
	var serving sync.WaitGroup
	serving.Go(func() {
		for raw, err := l.Accept(); err == nil; raw, err = l.Accept() {
			serving.Go(func() { serve(raw) })
		}
	})
	w.t.Cleanup(func() { l.Close(); serving.Wait() })
	return self, host
}

// wantOutcome expects a tunnel through the named edge, or the text of an error, within a time.
func (w *world) wantOutcome(want string, within time.Duration) *Conn {
	w.t.Helper()
	began := time.Now()
	conn, err := w.dialer.Private(w.t.Context(), &catalog.Sandbox{ID: "web"}, "db", 5432)
	got := fmt.Sprint(err)
	if err == nil {
		got = conn.Edge()
		w.t.Cleanup(conn.Abort)
	}
	if took := time.Since(began); got != want || took > within {
		w.t.Fatalf("got %q after %v, want %q within %v", got, took, want, within)
	}
	return conn
}

const atOnce = 10 * time.Millisecond

func TestTheNearestEdgeThatAnswersCarriesTheTunnel(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		w.wantOutcome(ErrNoEdge.Error(), atOnce)
		_, first := w.addEdge(preamble.Opened)
		_, second := w.addEdge(preamble.Opened)
		w.wantOutcome("e1", atOnce)

		first.Kill()
		w.wantOutcome("e2", maxHeadStart)
		w.wantOutcome("e2", atOnce)

		second.Kill()
		w.wantOutcome(ErrNoEdge.Error(), reachTimeout+atOnce)
	})
}

func TestOnlySomeAnswersLeadToAnotherEdge(t *testing.T) {
	const pending, unknown = preamble.Pending, preamble.Outcome(99)
	for _, c := range []struct {
		first, second []preamble.Outcome
		want          string
	}{
		{[]preamble.Outcome{pending, pending, pending, pending, preamble.Opened}, nil, "e1"},
		{[]preamble.Outcome{preamble.Refused}, []preamble.Outcome{preamble.Opened}, "e1: "},
		{[]preamble.Outcome{preamble.Unavailable}, []preamble.Outcome{preamble.Opened}, "e2"},
		{[]preamble.Outcome{unknown}, []preamble.Outcome{preamble.Opened}, "e2"},
		{[]preamble.Outcome{pending}, []preamble.Outcome{preamble.Opened}, "e2"}, // it falls silent
		{[]preamble.Outcome{preamble.Unavailable}, nil, "e1: "},
	} {
		simulate(t, func(_ *testing.T, w *world) {
			w.addEdge(c.first...)
			w.addEdge(c.second...)
			w.wantOutcome(c.want, 5*time.Second)
		})
	}
}

func TestADrainedOrDoubtfulEdgeComesLast(t *testing.T) {
	edge := func(name string, draining bool) catalog.Node {
		return catalog.Node{Member: identity.Member{Grant: identity.Grant{Name: name}}, Draining: draining}
	}
	cs := []candidate{{edge("doubtful", false), true, 0}, {edge("drained", true), false, 0}, {edge("far", false), false, time.Second}, {edge("near", false), false, 0}}
	rank(cs)
	if got := fmt.Sprintln(cs[0].Name, cs[1].Name, cs[2].Name, cs[3].Name); got != "near far drained doubtful\n" {
		t.Errorf("the order is %s", got)
	}
}

func TestARemovedEdgeLosesItsTunnels(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		edge, _ := w.addEdge(preamble.Opened)
		w.addEdge(preamble.Opened)
		conn := w.wantOutcome("e1", atOnce)
		w.ok(w.store.RemoveKey(t.Context(), edge.Name, edge.Key))
		w.dialer.Apply([]catalog.Change{{Table: catalog.Nodes}})
		if _, err := conn.Write([]byte("x")); err == nil {
			t.Error("the tunnel is still open")
		}
		w.wantOutcome("e2", atOnce)
	})
}

func TestAVanishedEdgeLosesItsTunnels(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		go w.dialer.Run(t.Context())
		_, host := w.addEdge(preamble.Opened)
		conn := w.wantOutcome("e1", atOnce)
		ended := make(chan error, 1)
		go func() { ended <- conn.Wait() }()
		w.lost.Store(true)
		time.Sleep(time.Minute)
		if len(ended) > 0 {
			t.Fatalf("a tunnel to an edge that still answers has ended: %v", <-ended)
		}
		host.Kill()
		time.Sleep(2 * (watchEvery + reachTimeout))
		if len(ended) == 0 {
			t.Error("the tunnel is still open")
		}
	})
}
