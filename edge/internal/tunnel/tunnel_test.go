package tunnel

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/socket"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A hop is a Dialer and a real forwarder, with the apps on the forwarder's loopback.
type hop struct {
	*Dialer
	t          testing.TB
	store      *catalog.Store
	host       network.Network
	handshakes atomic.Int64
}

func onLoopback(t testing.TB) *hop {
	return newHop(t, new(network.System), new(network.System), netip.MustParseAddr("127.0.0.1"))
}

// virtually puts 10 ms between the edge and the worker.
func virtually(t *testing.T, test func(*testing.T, *hop)) {
	synctest.Test(t, func(t *testing.T) {
		virtual, addr := vnet.New(1), netip.MustParseAddr("10.0.0.1")
		virtual.SetLink(vnet.Link{Delay: 10 * time.Millisecond})
		test(t, newHop(t, virtual.Host(netip.MustParseAddr("10.0.0.2")), virtual.Host(addr), addr))
	})
}

func newHop(t testing.TB, edgeHost, workerHost network.Network, addr netip.Addr) *hop {
	authority := must(identity.NewAuthority())
	edge := must(authority.Enrol(identity.Grant{Name: "edge", Roles: identity.Edge | identity.Control}))
	worker := must(authority.Enrol(identity.Grant{Name: "worker", Roles: identity.Worker}))
	h := &hop{t: t, host: workerHost}
	h.store = must(catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: edge, Founder: true, Volatile: true}))
	t.Cleanup(func() { h.store.Close() })

	listener := must(workerHost.Listen(t.Context(), "tcp", netip.AddrPortFrom(addr, 0).String()))
	f := must(forwarder.New(forwarder.Config{
		Self: worker, Reader: h.store.Reader(), Signal: h.store.Wait, Listener: listener, Dial: workerHost.DialContext,
		Networks:  []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")},
		HostAddrs: func() ([]netip.Addr, error) { return nil, nil },
	}))
	var running sync.WaitGroup
	running.Go(func() { _ = f.Run(t.Context()) })
	t.Cleanup(running.Wait)

	h.Dialer = NewDialer(Config{
		Self: edge, Live: func(string) bool { return true }, Opened: func(bool) {}, Outdated: func() {},
		Node: func(string) (catalog.Node, error) {
			var node catalog.Node
			node.Name, node.Key, node.Roles = worker.Name, worker.Key, worker.Roles
			return node, nil
		},
		Dial: func(ctx context.Context, _ catalog.Node) (net.Conn, error) {
			h.handshakes.Add(1)
			return edgeHost.DialContext(ctx, "tcp", listener.Addr().String())
		},
	})
	t.Cleanup(h.Close)
	return h
}

// publish starts an app that is given each connection, which is closed when it returns.
func (h *hop) publish(id string, app func(*socket.Conn)) preamble.Route {
	ctx := h.t.Context()
	listener := must(h.host.Listen(ctx, "tcp", "127.0.0.1:0"))
	var serving sync.WaitGroup
	serving.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			serving.Go(func() {
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				app(socket.New(conn))
			})
		}
	})
	h.t.Cleanup(func() { listener.Close(); serving.Wait() })
	must(h.store.Exec(ctx, catalog.Statement{
		SQL:  `INSERT INTO sandboxes (id, worker, target, ports) VALUES (?, 'worker', '127.0.0.1', ?)`,
		Args: []any{id, fmt.Sprintf("[%d]", listener.Addr().(*net.TCPAddr).Port)},
	}))
	row := must(h.store.Reader().Sandbox(id))
	return preamble.NewRoute(row, row.Access.Ports[0])
}

// answersOnce is an app without keep-alive, which takes a moment to close.
func answersOnce(conn *socket.Conn) {
	if _, err := io.ReadFull(conn, make([]byte, 4)); err == nil {
		_, _ = conn.Write([]byte("pong"))
		time.Sleep(time.Millisecond)
	}
}

func echoes(conn *socket.Conn) { _, _ = io.Copy(conn, conn) }

// request opens a tunnel, and reads four bytes.
func (h *hop) request(route preamble.Route) *Conn {
	h.t.Helper()
	c, err := h.Open(h.t.Context(), route, []byte("ping"), false)
	if err == nil {
		_, err = io.ReadFull(c, make([]byte, 4))
	}
	if err != nil {
		h.t.Fatal(err)
	}
	return c
}

func TestAnAppWithoutKeepAliveCostsNoHandshake(t *testing.T) {
	virtually(t, func(t *testing.T, h *hop) {
		closer, keeper := h.publish("closer", answersOnce), h.publish("keeper", echoes)
		round := func() {
			for range 50 {
				h.request(closer).Finish()
				h.request(keeper).Close()
				h.request(keeper).Finish() // it said that it would close, and does not
			}
		}
		round()
		before := h.handshakes.Load()
		round()
		if n := h.handshakes.Load() - before; n > 0 {
			t.Errorf("150 tunnels took %d handshakes", n)
		}
	})
}

func TestTheSparesOfABurstAreClosedAgain(t *testing.T) {
	virtually(t, func(t *testing.T, h *hop) {
		route := h.publish("web", echoes)
		var burst []*Conn
		for range 20 {
			burst = append(burst, h.request(route))
		}
		for _, c := range burst {
			c.Close()
		}
		spares := func(after time.Duration) int {
			time.Sleep(after)
			w := must(h.worker("worker"))
			w.mu.Lock()
			defer w.mu.Unlock()
			return len(w.spares)
		}
		if soon, later := spares(time.Second), spares(2*surplusAge); soon < len(burst) || later != minSpares {
			t.Errorf("%d spares after the burst, and %d later", soon, later)
		}
	})
}

// BenchmarkTunnel is one request to an app without keep-alive, with the cost of both ends and of the app.
func BenchmarkTunnel(b *testing.B) {
	h := onLoopback(b)
	route := h.publish("web", answersOnce)
	b.ReportAllocs()
	for b.Loop() {
		h.request(route).Finish()
	}
	b.ReportMetric(float64(h.handshakes.Load())/float64(b.N), "handshakes/op")
}

func TestAnEndedConnCannotTouchTheNextTunnel(t *testing.T) {
	virtually(t, func(t *testing.T, h *hop) {
		route := h.publish("web", echoes)
		last := h.request(route)
		time.Sleep(time.Second) // until the spares are made
		_ = last.SetDeadline(time.Now().Add(time.Millisecond))
		last.Close()
		time.Sleep(time.Second)
		next := h.request(route)
		if next.transport != last.transport {
			t.Fatal("the connection was not used again")
		}
		must(next.Write([]byte("mine")))
		time.Sleep(time.Second)

		_, errRead := last.Read(make([]byte, 1))
		_, errWrite := last.Write([]byte("stale"))
		for _, err := range []error{errRead, errWrite, last.Wait(), last.CloseWrite(), last.SetDeadline(time.Now())} {
			if !errors.Is(err, net.ErrClosed) {
				t.Errorf("a call after the end gave %v", err)
			}
		}
		last.Abort()
		last.Close()
		if err := next.CloseWrite(); err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(next); string(got) != "mine" || err != nil {
			t.Errorf("the next tunnel read %q, %v", got, err)
		}
	})
}

func TestCloseEndsARead(t *testing.T) {
	virtually(t, func(t *testing.T, h *hop) {
		c := h.request(h.publish("web", echoes))
		time.AfterFunc(time.Second, func() { c.Close() })
		if _, err := c.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Read = %v", err)
		}
	})
}

// Each sandbox's bytes, both ways, are its own letter. An app that gets another reports it.
func TestNoByteReachesTheNextTunnelHoweverOneEnds(t *testing.T) {
	h := onLoopback(t)
	var reused atomic.Int64
	var seen sync.Map // of transports
	var visitors sync.WaitGroup
	for i := range 6 {
		letter := byte('a' + i)
		own := func(who string, p []byte) {
			if bytes.Count(p, []byte{letter}) != len(p) {
				t.Errorf("%s of %c got %.40q", who, letter, p)
			}
		}
		var served atomic.Uint64
		route := h.publish(string(letter), func(conn *socket.Conn) {
			act(rand.New(rand.NewPCG(uint64(i), served.Add(1))), conn, letter, func(p []byte) { own("the app", p) })
		})
		visitors.Go(func() {
			random := rand.New(rand.NewPCG(uint64(i), 0))
			for range 150 {
				c, err := h.Open(t.Context(), route, bytes.Repeat([]byte{letter}, random.IntN(3)), false)
				if errors.Is(err, Refusal(preamble.PortClosed)) {
					continue // the app's reset came before the dial had returned
				} else if err != nil {
					t.Errorf("a tunnel to %c: %v", letter, err)
					return
				}
				if _, again := seen.LoadOrStore(c.transport, true); again {
					reused.Add(1)
				}
				act(random, c, letter, func(p []byte) { own("a visitor", p) })
				[]func(){c.Finish, func() { c.Close() }}[random.IntN(2)]()
			}
		})
	}
	visitors.Wait()
	if reused.Load() == 0 {
		t.Error("no connection was used again")
	}
}

type stream interface {
	net.Conn
	CloseWrite() error
	Abort()
}

// act takes a few random steps at one end of a tunnel. Any may fail, because the other end does the same.
func act(random *rand.Rand, conn stream, letter byte, received func([]byte)) {
	for range random.IntN(5) {
		_ = conn.SetDeadline(time.Now().Add(5 * time.Millisecond))
		switch step := random.IntN(12); {
		case step < 3:
			_, _ = conn.Write(bytes.Repeat([]byte{letter}, 1+random.IntN(1<<random.IntN(18))))
		case step < 5:
			buf := make([]byte, 1+random.IntN(1<<random.IntN(18)))
			n, _ := conn.Read(buf)
			received(buf[:n])
		case step < 9:
			all, _ := io.ReadAll(conn)
			received(all)
		case step < 11:
			_ = conn.CloseWrite()
		default:
			conn.Abort()
		}
	}
}

// A losingConn sends nothing once lost says so.
type losingConn struct {
	net.Conn
	lost func() bool
}

func (c losingConn) Write(p []byte) (int, error) {
	if c.lost() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestSparesWhosePathIsLostCostOneRequest(t *testing.T) {
	virtually(t, func(t *testing.T, h *hop) {
		var path atomic.Int64
		dial := h.cfg.Dial
		h.cfg.Dial = func(ctx context.Context, node catalog.Node) (net.Conn, error) {
			conn, err := dial(ctx, node)
			own := path.Load()
			return losingConn{conn, func() bool { return path.Load() != own }}, err
		}
		route := h.publish("web", echoes)
		h.request(route).Abort()
		time.Sleep(time.Second) // for the spares
		path.Add(1)
		if _, err := h.Open(t.Context(), route, nil, false); err == nil {
			t.Fatal("a spare still works")
		}
		for range minSpares {
			h.request(route).Abort()
		}
	})
}

// movedConn is a connection that seems to lead to another address.
type movedConn struct {
	net.Conn
	to netip.Addr
}

func (c movedConn) RemoteAddr() net.Addr {
	return net.TCPAddrFromAddrPort(netip.AddrPortFrom(c.to, 7443))
}

// resetConn is like a connection of the netstack that its peer has reset, which no longer has an address.
type resetConn struct{ net.Conn }

func (resetConn) RemoteAddr() net.Addr { return nil }

func TestAConnectionThatHasLostItsAddressCutsNoOther(t *testing.T) {
	virtually(t, func(t *testing.T, h *hop) {
		dial, reset := h.cfg.Dial, new(atomic.Bool)
		h.cfg.Dial = func(ctx context.Context, node catalog.Node) (net.Conn, error) {
			conn, err := dial(ctx, node)
			if err == nil && reset.Load() {
				conn = resetConn{conn}
			}
			return conn, err
		}
		route := h.publish("slow", func(conn *socket.Conn) {
			answersOnce(conn)
			time.Sleep(time.Minute)
			_, _ = conn.Write([]byte("late"))
		})
		first := h.request(route)
		defer first.Abort()
		reset.Store(true)
		for range 2 * minSpares {
			defer h.request(route).Abort()
		}
		if _, err := io.ReadFull(first, make([]byte, 4)); err != nil {
			t.Error(err)
		}
	})
}

func TestARequestToAWorkersOldAddressEndsOnlyIfThatIsGone(t *testing.T) {
	for _, gone := range []bool{true, false} {
		virtually(t, func(t *testing.T, h *hop) {
			old, moved := netip.MustParseAddr("192.0.2.1"), new(atomic.Bool)
			lookUp, dial := h.cfg.Node, h.cfg.Dial
			h.cfg.Node = func(name string) (catalog.Node, error) {
				node, err := lookUp(name)
				if node.Advertise = old; moved.Load() {
					node.Advertise = old.Next()
				}
				return node, err
			}
			h.cfg.Dial = func(ctx context.Context, node catalog.Node) (net.Conn, error) {
				lost := func() bool { return gone && moved.Load() && node.Advertise == old }
				if lost() {
					<-ctx.Done()
					return nil, ctx.Err()
				}
				conn, err := dial(ctx, node)
				return movedConn{losingConn{conn, lost}, node.Advertise}, err
			}
			c := h.request(h.publish("slow", func(conn *socket.Conn) {
				answersOnce(conn)
				if _, err := conn.Read(make([]byte, 4)); err == nil {
					time.Sleep(time.Minute)
					_, _ = conn.Write([]byte("late"))
				}
			}))
			defer c.Abort()
			moved.Store(true)
			h.NodesChanged()

			must(c.Write([]byte("ping")))
			c.Expect()
			start := time.Now()
			_ = c.SetReadDeadline(start.Add(2 * time.Minute))
			_, err := io.ReadFull(c, make([]byte, 4))
			if waited := time.Since(start); gone && (!errors.Is(err, ErrUnreachable) || waited > 20*time.Second) || !gone && err != nil {
				t.Errorf("the old address is gone: %t; the request ended after %s with %v", gone, waited, err)
			}
		})
	}
}
