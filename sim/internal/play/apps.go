package play

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// Headers between a simulated client and a simulated app.
const (
	wantHeader   = "Sim-Want"   // the sandbox that the client asked for
	postHeader   = "Sim-Post"   // tells one POST from all others
	workerHeader = "Sim-Worker" // where the app that answered runs
)

// apps plays every sandbox. It knows who really lives at each address, whatever
// the catalog says, and so can tell when a request has come to the wrong one.
// An app that moves also lives on where it was, as it would while the move spreads.
type apps struct {
	player *player

	mu        sync.Mutex
	next      netip.Addr
	occupants map[address]string
	reserved  map[address]string // by the sandbox that moves in once its worker holds its row
	reused    map[address]bool   // reserved while another sandbox had it
	homes     map[home]netip.Addr
	vacated   []string        // unpublished ids, oldest first, whose addresses may be given again
	forgetful map[string]bool // workers that lose their catalog at some point
	usage     map[string]*usage
	posts     map[string]bool
}

type address struct {
	worker string
	ip     netip.Addr
}

type home struct{ worker, id string }

// usage is what the apps of one sandbox have seen of their own traffic.
type usage struct {
	in, out    int64
	unsent     int64         // of out: written into a tunnel as it ended, which may or may not have carried them
	quietSince time.Duration // the last byte, or when it last began running
}

func newApps(p *player) *apps {
	a := &apps{
		player: p, next: netip.AddrFrom4([4]byte{10, 128, 0, 1}),
		occupants: map[address]string{}, reserved: map[address]string{}, reused: map[address]bool{},
		homes: map[home]netip.Addr{}, forgetful: map[string]bool{},
		usage: map[string]*usage{}, posts: map[string]bool{},
	}
	for _, step := range p.Steps {
		a.forgetful[step.Restore], a.forgetful[step.Wipe], a.forgetful[step.Overwrite] = true, true, true
	}
	return a
}

// start runs an app on a worker, and returns its address.
//
// A valid ip evicts the app that has it. The new one then starts only when its worker holds its row,
// as under a careful orchestrator: until then nothing could keep the old row's visitors from it.
func (a *apps) start(id, worker string, ip netip.Addr) netip.Addr {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.vacated = slices.DeleteFunc(a.vacated, func(other string) bool { return other == id })
	if at := (address{worker, ip}); ip.IsValid() && a.occupants[at] != id {
		a.reused[at] = a.occupants[at] != "" || a.reserved[at] != ""
		delete(a.homes, home{worker, a.occupants[at]})
		delete(a.occupants, at)
		a.reserved[at] = id
		return ip
	}
	if !ip.IsValid() {
		ip = a.homes[home{worker, id}]
	}
	if !ip.IsValid() {
		ip = a.allocate(worker)
	}
	delete(a.homes, home{worker, a.occupants[address{worker, ip}]})
	a.occupants[address{worker, ip}], a.homes[home{worker, id}] = id, ip
	return ip
}

// contested reports whether an address was taken from another sandbox, and whether the app of id runs there now.
func (a *apps) contested(id string, place ledger.Place) (contested, runs bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	at := address{place.Worker, place.Target}
	return a.reused[at], a.occupants[at] == id
}

// maxVacated bounds the dead sandboxes whose addresses are remembered for reuse.
const maxVacated = 256

// allocate gives a dead sandbox's address to the next as soon as their worker
// knows of the death, while edges may still route by the old row.
func (a *apps) allocate(worker string) netip.Addr {
	for _, id := range a.vacated {
		if ip, ok := a.homes[home{worker, id}]; ok && !a.forgetful[worker] && a.player.ledger.Buried(a.player.Index(worker), id) {
			return ip
		}
	}
	for a.next = a.next.Next(); a.occupants[address{worker, a.next}] != ""; {
		a.next = a.next.Next()
	}
	return a.next
}

// vacate notes that a sandbox was unpublished.
func (a *apps) vacate(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.vacated = append(a.vacated[max(len(a.vacated)-maxVacated, 0):], id)
	delete(a.usage, id)
}

// adopt starts the app of a row that a node shows: at an address that is reserved
// for it, or at an empty one, as a row that was written by SQL names.
func (a *apps) adopt(node, id string, place ledger.Place) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch at := (address{place.Worker, place.Target}); {
	case a.reserved[at] == id && node == at.worker:
		a.occupants[at], a.homes[home{at.worker, id}] = id, at.ip
		delete(a.reserved, at)
	case a.reserved[at] == "" && a.occupants[at] == "" && scenario.Targets.Contains(at.ip):
		a.occupants[at] = id
	}
}

// count adds to a sandbox's usage. Even no bytes restart its idle clock.
func (a *apps) count(id string, in, out int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	u := a.usage[id]
	if u == nil {
		u = new(usage)
		a.usage[id] = u
	}
	u.in, u.out, u.quietSince = u.in+int64(in), u.out+int64(out), a.player.now()
}

func (a *apps) countUnsent(id string, out int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if u := a.usage[id]; u != nil {
		u.unsent += int64(out)
	}
}

func (a *apps) totals() map[string]usage {
	a.mu.Lock()
	defer a.mu.Unlock()
	totals := make(map[string]usage, len(a.usage))
	for id, u := range a.usage {
		totals[id] = *u
	}
	return totals
}

func (a *apps) quietSince(id string) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if u := a.usage[id]; u != nil {
		return u.quietSince
	}
	return 0
}

// serve answers for all the apps of a worker, until it is killed.
func (a *apps) serve(m *member) {
	server := &http.Server{
		ErrorLog:    log.New(io.Discard, "", 0),
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, appKey{}, c) },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			id := r.Context().Value(appKey{}).(*appConn).id
			a.judge(m.name, id, r)
			w.Header().Set(workerHeader, m.name)
			fmt.Fprint(w, id)
		}),
	}
	context.AfterFunc(m.ctx, func() { server.Close() })
	_ = server.Serve(appListener{m.Apps, a, m.name}) // it ends only with the node
}

func (a *apps) judge(worker, id string, r *http.Request) {
	if want := r.Header.Get(wantHeader); want != id {
		a.player.violatef(ledger.Routing, "a request for %s through %s reached %s on %s", want, r.Header.Get("X-Sandmesh-Edge"), id, worker)
	}
	if post := r.Header.Get(postHeader); post != "" {
		a.mu.Lock()
		again := a.posts[post]
		a.posts[post] = true
		a.mu.Unlock()
		if again {
			a.player.violatef(ledger.Routing, "a POST through %s reached %s twice", r.Header.Get("X-Sandmesh-Edge"), id)
		}
	}
}

type appKey struct{}

// An appListener hands each connection to the app that has its address at that moment.
type appListener struct {
	net.Listener
	apps   *apps
	worker string
}

func (l appListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		l.apps.mu.Lock()
		id := l.apps.occupants[address{l.worker, conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()}]
		l.apps.mu.Unlock()
		if id != "" {
			return &appConn{Conn: conn, apps: l.apps, id: id}, nil
		}
		conn.Close()
	}
}

// sameMoment is how close to a tunnel's end an answer must be to have raced it.
// After a partition, a request arrives together with the reset of the edge that gave up on it.
const sameMoment = 5 * time.Millisecond

type appConn struct {
	net.Conn
	apps *apps
	id   string

	mu        sync.Mutex // guards the rest; the server reads while a handler writes
	ended     bool
	lastWrite int
	wroteAt   time.Time
}

func (c *appConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		c.apps.count(c.id, n, 0)
	}
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !c.ended && time.Since(c.wroteAt) <= sameMoment {
			c.apps.countUnsent(c.id, c.lastWrite)
		}
		c.ended = true
	}
	return n, err
}

func (c *appConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if n > 0 {
		c.apps.count(c.id, 0, n)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.lastWrite, c.wroteAt = n, time.Now()
		if c.ended {
			c.apps.countUnsent(c.id, n)
		}
	}
	return n, err
}
