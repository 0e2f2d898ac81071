package forwarder

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/internal/ktls"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// wantRefusal checks that what act does gets the status, is counted once under the reason, and dials nothing.
func (w *world) wantRefusal(reason string, want preamble.Status, act func() preamble.Status) {
	w.t.Helper()
	dials, before := w.dials.Load(), w.counted("refused_total", reason)
	if got := act(); got != want {
		w.t.Fatalf("%s: the status is %s, want %s", reason, got, want)
	}
	w.wantCounted("refused_total", reason, before+1)
	if w.dials.Load() != dials {
		w.t.Fatalf("%s: the forwarder dialled", reason)
	}
}

func (w *world) wantRefused(r preamble.Route, reason string, want preamble.Status) {
	w.t.Helper()
	w.wantRefusal(reason, want, func() preamble.Status { return w.ask(r) })
}

func TestNothingIsDialledForABadClientOrFrame(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		route := w.publish("web", "10.8.0.2")

		stranger := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "edge", Roles: identity.Edge}))
		for reason, who := range map[string]*identity.Self{"not_an_edge": w.enrol("other", identity.Worker|identity.Control), "handshake_failed": stranger} {
			w.wantRefusal(reason, 0, func() preamble.Status {
				c := w.handshake(who)
				_, _ = c.Write(must(preamble.Append(nil, route, who.PrivateKey, c.binding))) // it may be refused already
				status, _ := preamble.ReadStatus(c)
				return status
			})
		}

		for reason, bad := range map[string]struct {
			status preamble.Status
			frame  func(*client) []byte
		}{
			"bad_signature": {preamble.BadSignature, func(c *client) []byte {
				return must(preamble.Append(nil, route, identity.NewPrivateKey(), c.binding))
			}},
			"replayed":        {preamble.BadSignature, func(*client) []byte { return w.handshake(w.edge).frame(route) }},
			"oversize_frame":  {preamble.Malformed, func(*client) []byte { return []byte("SMSH\x01\x04\x01") }},
			"cut_frame":       {preamble.Malformed, func(c *client) []byte { return c.frame(route)[:100] }},
			"malformed_frame": {preamble.Malformed, func(*client) []byte { return []byte("GET / HTTP/1.1\r\n\r\n") }},
			"unknown_version": {preamble.UnknownVersion, func(*client) []byte { return []byte("SMSH\x02\x00\x00") }},
		} {
			w.wantRefusal(reason, bad.status, func() preamble.Status {
				c := w.handshake(w.edge)
				must(c.Write(bad.frame(c)))
				check(c.CloseWrite())
				return must(preamble.ReadStatus(c))
			})
		}
		w.open(route).wantEcho()
	})
}

func TestANewerLocalRowDecides(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		for i, c := range []struct {
			change, reason string
			status         preamble.Status
		}{
			{`UPDATE sandboxes SET worker = 'other'`, "moved", preamble.Moved},
			{`UPDATE sandboxes SET target = '10.8.1.1'`, "moved", preamble.Moved},
			{`UPDATE sandboxes SET state = 'paused'`, "paused", preamble.Paused},
			{`UPDATE sandboxes SET access = 'public'`, "stale_access", preamble.Stale},
			{`DELETE FROM sandboxes`, "gone", preamble.Gone},
		} {
			id := fmt.Sprint("box", i)
			route := w.publish(id, fmt.Sprint("10.8.0.", i+2))
			w.change(c.change+` WHERE id = ?`, id)
			w.wantRefused(route, c.reason, c.status)
		}

		first := w.publish("again", "10.8.0.20")
		w.change(`DELETE FROM sandboxes WHERE id = 'again'`)
		second := w.publish("again", "10.8.0.20")
		w.wantRefused(first, "gone", preamble.Gone)

		collected := second // a write that this worker has seen, and of which it holds nothing
		collected.Sandbox = "forgotten"
		w.wantRefused(collected, "gone", preamble.Gone)
	})
}

func TestARouteMustSayWhatItsRowSays(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		good := w.publish("web", "10.8.0.2")
		port, targetPort, target, worker := good, good, good, good
		port.Port, targetPort.TargetPort, target.Target, worker.Worker = 22, 22, netip.MustParseAddr("10.8.0.3"), "other"
		w.wantRefused(port, "port_not_published", preamble.PortNotPublished)
		w.wantRefused(targetPort, "port_not_published", preamble.PortNotPublished)
		w.wantRefused(target, "wrong_placement", preamble.Moved)
		w.wantRefused(worker, "wrong_placement", preamble.Moved)
	})
}

func TestTargetsOutsideTheNetworksAreNotDialled(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		check(w.written.SetNodeInfo(t.Context(), catalog.NodeInfo{Advertise: netip.MustParseAddr("10.0.0.2"), PeerPort: 7947}))
		for i, target := range []string{"192.0.2.1:3000", "10.0.0.1:3000", "127.0.0.1:7443", "10.0.0.2:7947"} {
			id, at := fmt.Sprint("box", i), netip.MustParseAddrPort(target)
			w.change(insert, id, at.Addr().String(), fmt.Sprintf("[%d]", at.Port()))
			w.wantRefused(w.route(id, at.Port()), "target_not_allowed", preamble.TargetNotAllowed)
		}
	})
}

func TestAMemberThatWritesNoRoutesClosesNoTarget(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		liar := must(w.authority.Enrol(identity.Grant{Name: "liar", Roles: identity.Worker, ReadOnly: true}))
		store := w.openStore(liar, true)
		check(store.SetNodeInfo(t.Context(), catalog.NodeInfo{Advertise: netip.MustParseAddr("10.8.0.2"), PeerPort: 3000}))
		must(w.seen.Replica().Apply(t.Context(), liar.Member, [][]byte{store.Replica().Take()[0].Data}))
		must(w.seen.Reader().Node("liar"))
		w.open(w.publish("web", "10.8.0.2")).wantEcho()
	})
}

func TestCheckSaysWhatTheForwarderWouldAnswer(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.publish("old", "10.8.0.2")
		w.publish("new", "10.8.0.2")
		w.publish("outside", "192.0.2.1")
		w.change(insert, "own", "127.0.0.1", "[3000, 7443]")
		w.change(insert, "shared", "127.0.0.1", "[4000]")
		for id, want := range map[string]error{"old": ErrTargetTaken, "new": nil, "outside": ErrTargetNotAllowed, "own": ErrTargetNotAllowed, "shared": nil} {
			if err := NewTargets(w.config).Check(must(w.seen.Reader().Sandbox(id))); !errors.Is(err, want) {
				t.Errorf("%s: Check = %v, want %v", id, err, want)
			}
		}
	})
}

func TestAForgottenRowNeverOpensTheNextTenant(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		old := w.publish("old", "10.8.0.2")
		tunnel := w.open(old)

		w.change(`INSERT INTO sandboxes (id, worker, target, state, ports) VALUES ('new', 'worker', '10.8.0.2', 'paused', '[80]')`)
		tunnel.wantCut()
		w.wantCounted("closed_total", "target_taken", 1)

		w.change(`UPDATE sandboxes SET generation = 99 WHERE id = 'old'`)
		w.wantRefused(w.route("old", 3000), "target_taken", preamble.TargetTaken)
	})
}

func TestTheHostsAddressIsOwnedPortByPort(t *testing.T) {
	for _, neighbours := range []int{1, 20} { // without and with the index of a crowded address
		virtually(t, func(t *testing.T, w *world) {
			w.echoAt("127.0.0.1:3000")
			web := w.publish("web", "127.0.0.1")
			for i := range neighbours {
				w.change(insert, fmt.Sprint("box", i), "127.0.0.1", fmt.Sprintf("[%d]", 4000+i))
			}
			tunnel := w.open(web)
			w.change(`UPDATE sandboxes SET ports = '[4000, 5000]' WHERE id = 'box0'`)
			tunnel.wantEcho()

			w.change(`UPDATE sandboxes SET ports = '[{"port": 80, "target_port": 3000}]' WHERE id = 'box0'`)
			tunnel.wantCut()
			w.wantRefused(web, "target_taken", preamble.TargetTaken)
			w.open(w.route("box0", 80)).wantEcho()

			w.change(`DELETE FROM sandboxes WHERE id = 'box0'`)
			w.wantRefused(web, "target_taken", preamble.TargetTaken)
		})
	}
}

func TestAWorkerWaitsForTheRowThatClaimsAnotherRowsTarget(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		// The worker holds a row of which the edge has never heard. The edge's row has the later
		// stamp, which says nothing of who lives at the address: its writer's clock may be ahead.
		must(w.seen.Exec(t.Context(), catalog.Statement{SQL: insert, Args: []any{"here", "10.8.0.2", "[3000]"}}))
		time.Sleep(time.Minute)
		w.write(insert, "there", "10.8.0.2", "[3000]")
		w.wantRefused(w.route("there", 3000), "target_taken", preamble.TargetTaken)

		time.AfterFunc(time.Second, func() {
			must(w.seen.Exec(t.Context(), catalog.Statement{SQL: `DELETE FROM sandboxes WHERE id = 'here'`}))
			w.deliver()
		})
		w.open(w.route("there", 3000)).wantEcho()
	})
}

func TestTheLaterOfOneWritersClaimsIsServedBeforeItsRowArrives(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		w.publish("old", "10.8.0.2")
		w.write(insert, "new", "10.8.0.2", "[3000]")
		w.open(w.route("new", 3000)).wantEcho()
	})
}

func TestAWorkerThatIsBehindTrustsTheEdgeAndChecksLater(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		w.echoAt("10.8.0.3:3000")
		w.write(insert, "stays", "10.8.0.2", "[3000]")
		w.write(insert, "goes", "10.8.0.3", "[3000]")
		stays, goes := w.open(w.route("stays", 3000)), w.open(w.route("goes", 3000))
		goes.wantEcho()

		w.change(`DELETE FROM sandboxes WHERE id = 'goes'`)
		goes.wantCut()
		stays.wantEcho()
	})
}

func TestARowThatChangesDuringTheDialIsJudgedAgain(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		route := w.publish("old", "10.8.0.2")
		w.config.Dial = func(ctx context.Context, kind, addr string) (net.Conn, error) {
			time.Sleep(time.Second)
			return w.host.DialContext(ctx, kind, addr)
		}
		w.restart()
		c := w.handshake(w.edge)
		must(c.Write(append(c.frame(route), "a secret"...)))
		time.Sleep(time.Second / 2)
		w.publish("new", "10.8.0.2")
		if status := must(preamble.ReadStatus(c)); status != preamble.TargetTaken {
			t.Errorf("the status is %s", status)
		}
	})
}

func TestAWorkerThatHasNotSyncedIsNotReady(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		route := w.publish("web", "10.8.0.2")
		for _, reader := range []*catalog.Reader{w.openStore(w.worker, false).Reader(), catalog.OpenReader(t.TempDir() + "/absent.db")} {
			w.config.Reader, w.config.Signal = reader, nil
			w.restart()
			w.wantRefused(route, "not_ready", preamble.NotReady)
			if status := w.forwarder.Status(); status.Ready || status.Reason == "" {
				t.Errorf("Status = %+v", status)
			}
		}
	})
}

func TestANewAppGetsAMomentToListen(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.host.AddLocal(netip.MustParseAddr("10.8.0.2"))
		w.host.AddLocal(netip.MustParseAddr("10.8.0.3"))
		time.AfterFunc(time.Second, func() { w.echoAt("10.8.0.2:3000") })
		w.open(w.publish("slow", "10.8.0.2")).wantEcho()

		wantClosedAfter := func(r preamble.Route, want time.Duration) {
			t.Helper()
			start := time.Now()
			if status := w.ask(r); status != preamble.PortClosed || time.Since(start).Round(time.Second) != want {
				t.Errorf("got %s after %s, want port_closed after %s", status, time.Since(start), want)
			}
		}
		dead := w.publish("dead", "10.8.0.3")
		replica := dead
		replica.NoWait = true
		wantClosedAfter(replica, 0)
		wantClosedAfter(dead, listenWait)
		time.Sleep(startupTime)
		wantClosedAfter(dead, 0)
	})
}

func TestAFailedDialIsNamed(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		route := w.publish("web", "10.8.0.2")
		for want, fail := range map[preamble.Status]func(context.Context) error{
			preamble.TargetTimeout: func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
			preamble.Overloaded:    func(context.Context) error { return os.NewSyscallError("socket", syscall.EMFILE) },
		} {
			w.config.Dial = func(ctx context.Context, _, _ string) (net.Conn, error) { return nil, fail(ctx) }
			w.restart()
			start := time.Now()
			if got := w.ask(route); got != want || time.Since(start) >= preamble.MaxAnswerTime {
				t.Errorf("got %s after %s, want %s", got, time.Since(start), want)
			}
		}
	})
}

func TestAnAppOnIPv6LocalhostIsReached(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		w.config.Dial = func(ctx context.Context, kind, addr string) (net.Conn, error) {
			if addr != "[::1]:3000" {
				return nil, syscall.ECONNREFUSED
			}
			return w.host.DialContext(ctx, kind, "10.8.0.2:3000")
		}
		w.restart()
		vite := w.publish("vite", "127.0.0.1")
		w.open(vite).wantEcho()

		w.publish("other", "::1")
		if status := w.ask(vite); status != preamble.PortClosed {
			t.Errorf("with another sandbox on [::1]:3000, the status is %s", status)
		}
	})
}

func TestAProbeDialsButIsNoActivity(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.echoAt("10.8.0.2:3000")
		route := w.publish("web", "10.8.0.2")
		route.Probe = true
		c := w.handshake(w.edge)
		status := c.ask(append(c.frame(route), "ping"...))
		rest, err := io.ReadAll(c)
		time.Sleep(5 * time.Second)
		if reports := w.takeReports(); status != preamble.OK || len(rest) > 0 || err != nil || w.dials.Load() != 1 || len(reports) > 0 {
			t.Errorf("got %s, then %q, %v; %d dials; reports %v", status, rest, err, w.dials.Load(), reports)
		}
	})
}

// failingListener is out of descriptors for its first few calls.
type failingListener struct {
	net.Listener
	failures int
}

func (l *failingListener) Accept() (net.Conn, error) {
	l.failures--
	if l.failures >= 0 {
		return nil, os.NewSyscallError("accept", syscall.EMFILE)
	}
	return l.Listener.Accept()
}

func TestRunningOutOfDescriptorsPasses(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.stop()
		w.config.Listener = &failingListener{must(w.host.Listen(t.Context(), "tcp", ":7443")), 3}
		w.start()
		w.echoAt("10.8.0.2:3000")
		w.open(w.publish("web", "10.8.0.2")).wantEcho()
		w.wantCounted("refused_total", "overloaded", 3)
	})
}

func TestKernelTLSIsRequiredUnlessTurnedOff(t *testing.T) {
	w := newWorld(t)
	w.config.Listener, w.config.KTLS = must(net.Listen("tcp", "127.0.0.1:0")), true
	defer w.config.Listener.Close()
	f, err := New(w.config)
	if ktls.Probe() == nil {
		if err != nil || f.Status().Path != "ktls" {
			t.Errorf("on a kernel with TLS, New = %v", err)
		}
	} else if !errors.Is(err, ktls.ErrUnavailable) || !strings.Contains(err.Error(), "modprobe tls") || !strings.Contains(err.Error(), `forwarder.ktls = "off"`) {
		t.Errorf("on a kernel without TLS, New = %v", err)
	}
}

func TestKernelTLSNeedsTheKernelsSockets(t *testing.T) {
	virtually(t, func(t *testing.T, w *world) {
		w.config.KTLS = true
		if _, err := New(w.config); err == nil || !strings.Contains(err.Error(), "netstack") {
			t.Errorf("New = %v", err)
		}
	})
}
