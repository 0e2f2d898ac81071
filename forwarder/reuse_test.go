package forwarder

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// openNext sends the connection's next preamble, and offers the connection for one more.
func (c *client) openNext(r preamble.Route, early string) preamble.Status {
	r.Reuse = true
	return c.ask(append(must(c.preambles.Append(nil, r, c.w.edge.PrivateKey)), early...))
}

// ready reads to the tunnel's end, and reports whether the forwarder then takes another.
func (c *client) ready() bool {
	if _, err := io.Copy(io.Discard, c); err != nil {
		return false
	}
	c.ResumeReading()
	c.ResumeWriting()
	status, _ := preamble.ReadStatus(c)
	return status == preamble.Ready
}

func TestUserspaceReuse(t *testing.T) { testReuse(t, newWorld(t).serveLoopback()) }

// testReuse ends one sandbox's tunnel in every way, with bytes still under way where it can. The
// connection must then be closed, or carry another sandbox's tunnel with no trace of the first.
func testReuse(t *testing.T, l *onLoopback) {
	neighbours := listenTCP()
	defer neighbours.Close()
	l.change(insert, "next", "127.0.0.1", fmt.Sprintf(`[{"port": 80, "target_port": %d}]`, neighbours.Addr().(*net.TCPAddr).Port))
	next := l.world.route("next", 80)
	const size = 300_000
	pour := func(to io.Writer) { _, _ = io.Copy(struct{ io.Writer }{to}, noise(1, size)) } // some ends fail it

	for _, c := range []struct {
		name   string
		reused bool
		end    func(edge *client, app *net.TCPConn)
	}{
		{"the app closes first", true, func(edge *client, app *net.TCPConn) {
			go func() { pour(app); app.Close() }()
			must(io.Copy(io.Discard, edge))
			check(edge.CloseWrite())
		}},
		{"the edge closes first", true, func(edge *client, app *net.TCPConn) {
			go func() { pour(edge); _ = edge.CloseWrite() }()
			must(io.Copy(io.Discard, app))
			go func() { pour(app); app.Close() }()
		}},
		{"the app leaves the upload unread", true, func(edge *client, app *net.TCPConn) {
			check(app.CloseWrite())
			must(edge.Write([]byte("never read")))
			check(edge.CloseWrite())
		}},
		{"the app's last byte looks like the forwarder's", true, func(edge *client, app *net.TCPConn) {
			must(app.Write([]byte{byte(preamble.Ready), byte(preamble.OK)}))
			app.Close()
			check(edge.CloseWrite())
		}},
		{"the app resets", false, func(edge *client, app *net.TCPConn) {
			must(app.Write([]byte("half")))
			reset(app)
			_ = edge.CloseWrite()
		}},
		{"the app resets after the edge has closed", false, func(edge *client, app *net.TCPConn) {
			check(edge.CloseWrite())
			must(io.Copy(io.Discard, app))
			reset(app)
		}},
		{"the app closes under an upload", false, func(edge *client, app *net.TCPConn) {
			app.Close()
			must(io.Copy(io.Discard, edge))
			for range 10 {
				pour(edge)
			}
			_ = edge.CloseWrite()
		}},
		{"the edge sends a FIN alone", false, func(edge *client, app *net.TCPConn) {
			check(edge.Socket().CloseWrite())
		}},
		{"the sandbox is unpublished", false, func(edge *client, app *net.TCPConn) { // last, because its route ends too
			go pour(app)
			check(edge.CloseWrite())
			l.change(`DELETE FROM sandboxes WHERE id = 'web'`)
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			edge := l.handshake(l.edge)
			check(edge.SetDeadline(time.Now().Add(patience)))
			if status := edge.openNext(l.route, ""); status != preamble.OK {
				t.Fatalf("the status is %s", status)
			}
			app := must(l.apps.Accept()).(*net.TCPConn)
			defer app.Close()
			c.end(edge, app)
			if ready := edge.ready(); ready != c.reused {
				t.Fatalf("ready for another tunnel: %t", ready)
			} else if !ready {
				return
			}
			for range 2 {
				if status := edge.openNext(next, "early, "); status != preamble.OK {
					t.Fatalf("the next status is %s", status)
				}
				neighbour := must(neighbours.Accept())
				must(edge.Write([]byte("question")))
				check(edge.CloseWrite())
				wantCleanEnd(t, neighbour, "early, question")
				must(neighbour.Write([]byte("answer")))
				neighbour.Close()
				wantCleanEnd(t, edge, "answer")
				if !edge.ready() {
					t.Fatal("the connection was not kept")
				}
			}
			edge.Close()
		})
	}
	l.eventually("exact totals", func() bool {
		usage := l.usage("next")
		return usage.BytesIn == 8*uint64(len("early, question")) && usage.BytesOut == 8*uint64(len("answer"))
	})
}

// An edge that has sent and received a close_notify might take the tunnel for ended.
func TestAConnectionIsNotReadyWhileItsUploadIsUnread(t *testing.T) {
	w := newWorld(t)
	w.config.Dial = func(ctx context.Context, kind, addr string) (net.Conn, error) {
		app, err := new(net.Dialer).DialContext(ctx, kind, addr)
		return heldWrites{app.(*net.TCPConn), t.Context()}, err
	}
	l := w.serveLoopback()
	edge := l.handshake(l.edge)
	edge.openNext(l.route, "an upload")
	app := must(l.apps.Accept()).(*net.TCPConn)
	defer app.Close()
	check(app.CloseWrite())
	check(edge.CloseWrite())
	wantCleanEnd(t, edge, "")
	check(edge.SetReadDeadline(time.Now().Add(200 * time.Millisecond)))
	if edge.ready() {
		t.Error("the next tunnel would wait behind this app")
	}
}

// heldWrites is a connection to an app whose socket is full.
type heldWrites struct {
	*net.TCPConn
	until context.Context
}

func (c heldWrites) Write([]byte) (int, error) {
	<-c.until.Done()
	return 0, net.ErrClosed
}

// openAndEnd leaves a connection that has carried one tunnel to an echo.
func (w *world) openAndEnd(r preamble.Route) *client {
	c := w.handshake(w.edge)
	if c.openNext(r, "ping") != preamble.OK || c.CloseWrite() != nil || !c.ready() {
		w.t.Fatal("the first tunnel did not leave its connection ready")
	}
	return c
}

func TestEachTunnelOfAConnectionIsJudgedAfresh(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		route := w.publish("web", "10.8.0.2")
		route.Reuse = true

		replayer := w.handshake(w.edge)
		first := replayer.frame(route)
		if replayer.ask(first) != preamble.OK || replayer.CloseWrite() != nil || !replayer.ready() {
			t.Fatal("the first tunnel did not leave its connection ready")
		}
		w.wantRefusal("replayed", preamble.BadSignature, func() preamble.Status { return replayer.ask(first) })

		c := w.openAndEnd(route)
		w.change(`UPDATE sandboxes SET access = 'public'`)
		w.wantRefusal("stale_access", preamble.Stale, func() preamble.Status { return c.openNext(route, "") })
		if c.ready() {
			t.Error("a refusal left its connection ready")
		}
	})
}

func TestAChangeToTheLastSandboxLeavesTheNextTunnelAlone(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		w.echoAt("10.8.0.3:3000")
		c := w.handshake(w.edge)
		c.openNext(w.publish("last", "10.8.0.2"), "")
		w.change(`UPDATE sandboxes SET worker = 'other'`) // which schedules a cut
		if c.CloseWrite() != nil || !c.ready() || c.openNext(w.publish("next", "10.8.0.3"), "") != preamble.OK {
			t.Fatal("the connection carried no second tunnel")
		}
		time.Sleep(2 * preamble.MoveGrace)
		w.change(`DELETE FROM sandboxes WHERE id = 'last'`)
		c.wantEcho()
	})
}

func TestAnEdgeThatDoesNotOfferItsConnectionHasItClosed(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		c := w.openWeb()
		check(c.CloseWrite())
		wantCleanEnd(t, c, "")
		if n, err := c.Socket().Read(make([]byte, 1)); n > 0 || !errors.Is(err, io.EOF) {
			t.Errorf("behind the close_notify come %d bytes, %v", n, err)
		}
	})
}

func TestADrainingForwarderKeepsNoConnection(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		route := w.publish("web", "10.8.0.2")
		spare, busy := w.openAndEnd(route), w.openAndEnd(route)
		busy.openNext(route, "")
		drained := make(chan error)
		go func() { drained <- w.forwarder.Drain(context.Background()) }()
		wantCleanEnd(t, spare, "")
		check(busy.CloseWrite())
		if busy.ready() {
			t.Error("a connection was kept")
		}
		check(<-drained)
	})
}

func TestIdleConnectionsGiveWayOldestFirst(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		idle := make([]net.Conn, maxHandshakes+10)
		for i := range idle {
			idle[i] = w.connect()
			defer idle[i].Close()
			synctest.Wait()
		}
		start := time.Now()
		w.openWeb()
		if waited := time.Since(start); waited > time.Second {
			t.Errorf("an edge waited for %s", waited)
		}
		w.wantCounted("refused_total", "handshake_evicted", 11)
		for i, wantClosed := range map[int]bool{0: true, 10: true, 11: false, len(idle) - 1: false} {
			check(idle[i].SetReadDeadline(time.Now().Add(time.Millisecond)))
			if _, err := idle[i].Read(make([]byte, 1)); errors.Is(err, io.EOF) != wantClosed {
				t.Errorf("connection %d reads %v", i, err)
			}
		}
	})
}
