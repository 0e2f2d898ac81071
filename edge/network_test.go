package edge_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/forwarder/egress/viaedge"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/privateaddr"
	"github.com/sandmesh/sandmesh/internal/wstunnel"
)

// dialer returns the worker's end of outbound tunnels, as its egress service has one.
func (w *testWorker) dialer() *viaedge.Dialer {
	m := w.m
	return viaedge.NewDialer(viaedge.Config{
		Self: w.self, Reader: m.store.Reader(), Live: m.node.Live, RTT: m.node.RTT,
		Dial: func(ctx context.Context, e catalog.Node) (net.Conn, error) {
			return w.net.DialContext(ctx, "tcp", netip.AddrPortFrom(e.Advertise, e.EgressPort).String())
		},
	})
}

func (m *mesh) row(id string) *catalog.Sandbox { return must(m.store.Reader().Sandbox(id)) }

// publishCaller writes a sandbox that has no ports.
func (m *mesh) publishCaller(id string, rows ...row) {
	m.t.Helper()
	m.hosts++
	m.publish(id, 0, append([]row{{"ports": "[]", "target": fmt.Sprint("127.0.1.", m.hosts)}}, rows...)...)
}

// call connects a sandbox of the first worker to port 80 of a private name.
func (m *mesh) call(caller, name string) (*viaedge.Conn, error) {
	conn, err := m.worker.dialer().Private(m.t.Context(), m.row(caller), name, 80)
	if err == nil {
		m.t.Cleanup(conn.Abort)
	}
	return conn, err
}

// peerClient is an HTTP client inside a sandbox, whose every connection leads to one private name.
func (m *mesh) peerClient(caller, name string, http2 bool) *http.Client {
	client := m.newClient(false)
	transport := client.Transport.(*http.Transport)
	transport.Protocols.SetHTTP1(!http2)
	transport.Protocols.SetUnencryptedHTTP2(http2)
	transport.DialContext = func(context.Context, string, string) (net.Conn, error) { return m.call(caller, name) }
	return client
}

func wantRefusal(t *testing.T, code string) func(*viaedge.Conn, error) {
	return func(_ *viaedge.Conn, err error) {
		t.Helper()
		if refusal, ok := errors.AsType[*viaedge.Refusal](err); !ok || refusal.Code != code {
			t.Errorf("the tunnel got %v, want %s", err, code)
		}
	}
}

// wantCut expects that a silent stream fails, and does not end cleanly.
func wantCut(t *testing.T, conn net.Conn) {
	t.Helper()
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	began := time.Now()
	if _, err := conn.Read(make([]byte, 1)); err == nil || errors.Is(err, io.EOF) || time.Since(began) >= patience {
		t.Errorf("the stream was not cut: %v", err)
	}
}

var inShop = row{"network": "shop"}

func internalPort(app uint16, protocol string) row {
	return row{"ports": ports(app, `"access": "internal", "protocol": "`+protocol+`"`)}
}

func echoes(conn net.Conn) { echo(conn, conn) }

func TestAPrivateNameIsForItsNetworkAlone(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		other := m.addWorker("w2", "sjc")
		m.sql("INSERT INTO projects (name) VALUES ('acme')")
		m.publish("db", 0, internalPort(other.serveConns(echoes), "tcp"), inShop, row{"worker": "w2", "app": "data", "allow_from": `["192.0.2.0/24"]`})
		m.publishCaller("web", inShop)
		m.publishCaller("neighbour", row{"network": "blog"})
		m.publishCaller("tenant", inShop, row{"project": "acme"})
		m.publishCaller("loner")

		for _, name := range []string{"db", "data"} {
			wantEcho(t, must(m.call("web", name)))
			wantRefusal(t, "unknown_sandbox")(m.call("neighbour", name))
			wantRefusal(t, "unknown_sandbox")(m.call("tenant", name))
			wantRefusal(t, "egress_refused")(m.call("loner", name))
		}
		wantRefusal(t, "unknown_sandbox")(m.call("web", "loner"))
		wantRefusal(t, "port_not_published")(m.worker.dialer().Private(t.Context(), m.row("web"), "db", 81))

		// A worker is trusted only for the rows that run on it.
		wantRefusal(t, "egress_refused")(other.dialer().Private(t.Context(), m.row("web"), "db", 80))
		m.sql("UPDATE sandboxes SET state = 'paused' WHERE id = 'web'")
		wantRefusal(t, "egress_refused")(m.call("web", "db"))
	})
}

func TestNoVisitorOpensAnInternalPort(t *testing.T) {
	var gateway string
	simulate(t, func(t *testing.T, m *mesh) {
		const token = "secret"
		owned, site := row{"token_sha256": hash(token), "network": "shop"}, m.addSigner("default")
		for _, protocol := range []string{"http", "tcp", "ssh"} {
			m.publish(protocol, 0, internalPort(m.worker.serve(says("inside")), protocol), owned)
			m.link("link-"+protocol, protocol, time.Hour)
			m.get(urlOf(protocol)).wantError(http.StatusUnauthorized, "token_required")
			m.get(urlOf(protocol), "X-Sandmesh-Token", token).wantError(http.StatusNotFound, "port_not_published")
			m.get(urlOf(protocol), "X-Sandmesh-Token", "link-"+protocol).wantError(http.StatusNotFound, "port_not_published")
			m.get(urlOf("link-"+protocol)).wantError(http.StatusNotFound, "port_not_published")
			m.get(urlOf(protocol), "X-Sandmesh-Token", site.sign(m.audienceOf(protocol), row{"port": 80})).wantError(http.StatusNotFound, "port_not_published")
			_, response, err := websocket.Dial(t.Context(), urlOf(protocol), &websocket.DialOptions{
				HTTPClient: m.client, Subprotocols: []string{wstunnel.Subprotocol}, HTTPHeader: http.Header{"X-Sandmesh-Token": {token}},
			})
			if err == nil || response.StatusCode != http.StatusNotFound {
				t.Errorf("`connect` to an internal %s port: %v", protocol, err)
			}
		}

		m.sql("UPDATE sandboxes SET app = 'site' WHERE id = 'http'")
		for name, audience := range map[string]string{"http": m.audienceOf("http"), "site": "app:default:site"} {
			m.get(urlOf(name), "Authorization", "Bearer "+site.sign(audience)).wantError(http.StatusNotFound, "port_not_published")
		}

		// A login never means an internal port, so a JWT for one is as good as none.
		signed := site.sign(m.audienceOf("ssh"), row{"port": 80})
		for user, told := range map[string]string{"ssh+" + token: "port_not_published", "link-ssh": "port_not_published", signed: "", "ssh+" + signed: ""} {
			var banner string
			_, _, _, err := ssh.NewClientConn(must(m.outside.DialContext(t.Context(), "tcp", gateway)), "", &ssh.ClientConfig{
				User: user, HostKeyCallback: ssh.InsecureIgnoreHostKey(), BannerCallback: func(text string) error { banner += text; return nil },
			})
			if err == nil || !strings.Contains(banner, told) {
				t.Errorf("SSH as %s: %v, with %q", user, err, banner)
			}
		}

		// all_ports does not open its other number.
		app := m.worker.serve(says("inside"))
		m.publish("all", 0, internalPort(app, "http"), owned, row{"all_ports": 1, "target": "127.0.0.9"})
		m.get(fmt.Sprintf("https://%d-all.%s", app, testDomain)).wantError(http.StatusNotFound, "port_not_published")
		if dials := m.worker.dials.Load(); dials != 0 {
			t.Errorf("the worker dialled %d apps", dials)
		}

		// A port that turns internal loses its visitors.
		db := m.worker.serveConns(echoes)
		m.publish("db", 0, tcpPort(db))
		visitor := m.dialTLS(hostOf("db"))
		wantEcho(t, visitor)
		m.sql("UPDATE sandboxes SET ports = ? WHERE id = 'db'", internalPort(db, "tcp")["ports"])
		wantCut(t, visitor)
	}, func(m *mesh, cfg *edge.Config) {
		host, addr := m.newHost()
		cfg.SSH, _ = m.listen(host, addr, 22)
		gateway = cfg.SSH.Addr().String()
	})
}

func TestAnAppLearnsWhichPeerCalls(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Location", "http://localhost:4444/next")
			fmt.Fprint(w, r.Host, r.Header["X-Sandmesh-From"], r.Header["X_sandmesh_from"], r.Header["X-Sandmesh-User"], r.Header["Authorization"])
		})
		m.publish("api", 0, inShop, row{"ports": fmt.Sprintf(`[{"port": 80, "target_port": %d}, {"port": 4444}]`, app)})
		m.publishCaller("web", inShop)
		forged := []string{"Host", "localhost", "X-Sandmesh-From", "admin", "X_Sandmesh_From", "admin", "X-Sandmesh-User", "root", "Authorization", "Bearer own"}
		for _, http2 := range []bool{false, true} {
			client := m.peerClient("web", "api", http2)
			for range 2 {
				m.do(client, m.request("GET", "http://api.internal/", nil, forged...)).
					wantBody("api.internal[web] [] [] [Bearer own]").wantHeader("Location", "http://api.internal:4444/next")
			}
		}
		m.get(urlOf("api"), "X-Sandmesh-From", "web").wantBody(hostOf("api") + "[] [] [] []")
		if log := m.edge.accessLog.String(); !strings.Contains(log, `"client":"web"`) {
			t.Errorf("the log names no caller:\n%s", log)
		}
	})
}

func TestAPrivateNameWakesAndFollowsItsSandbox(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		other := m.addWorker("w2", "sjc")
		m.publish("db", 0, internalPort(m.worker.serveConns(echoes), "tcp"), inShop, asleep)
		m.publishCaller("web", inShop)
		time.AfterFunc(20*time.Second, func() { m.sql("UPDATE sandboxes SET state = 'running' WHERE id = 'db'") })
		conn := must(m.call("web", "db"))
		wantEcho(t, conn)
		if len(m.node.wakeRequests()) == 0 {
			t.Error("no wake was asked for")
		}

		m.sql("UPDATE sandboxes SET worker = 'w2', ports = ? WHERE id = 'db'", internalPort(other.serveConns(echoes), "tcp")["ports"])
		wantCut(t, conn)
		wantEcho(t, must(m.call("web", "db")))

		// A caller that gives up does not hold its place until the wake times out.
		m.sql("UPDATE sandboxes SET state = 'paused' WHERE id = 'db'")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := m.worker.dialer().Private(ctx, m.row("web"), "db", 80); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a caller that gave up got %v", err)
		}
		time.Sleep(5 * time.Second)
		if held := m.edge.metric("held_requests", ""); held != 0 {
			t.Errorf("%v requests are still held", held)
		}
		wantRefusal(t, "wake_timeout")(m.call("web", "db"))
	})
}

func TestAPrivateNameFindsAWorkingReplica(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publishCaller("web", inShop)
		for i := range 20 { // more than are judged one by one
			m.publish(fmt.Sprint("stranger-", i), 0, tcpPort(uint16(100+i)), row{"app": "db", "network": "blog"})
		}
		m.publish("broken", 0, tcpPort(9), inShop, row{"app": "db"})
		m.publish("sound", 0, tcpPort(m.worker.serveConns(echoes)), inShop, row{"app": "db"})
		for range 5 {
			wantEcho(t, must(m.call("web", "db")))
		}
	})
}

func TestAPrivateStreamEndsWithEitherRow(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.addWorker("w2", "sjc")
		app := m.worker.serveConns(echoes)
		for _, change := range []string{
			"UPDATE sandboxes SET network = 'blog' WHERE id = 'db'",
			"UPDATE sandboxes SET network = 'blog' WHERE id = 'web'",
			"UPDATE sandboxes SET worker = 'w2' WHERE id = 'web'",
			"UPDATE sandboxes SET state = 'paused' WHERE id = 'web'",
			"DELETE FROM sandboxes WHERE id = 'web'",
			"DELETE FROM sandboxes WHERE id = 'db'",
		} {
			m.sql("DELETE FROM sandboxes")
			m.publish("db", 0, tcpPort(app), inShop)
			m.publishCaller("web", inShop)
			conn := must(m.call("web", "db"))
			m.sql(`UPDATE sandboxes SET access = 'private', egress = '{"default": "deny"}'`)
			wantEcho(t, conn)
			t.Log(change)
			m.sql(change)
			wantCut(t, conn)
		}
	})
}

func TestACatalogThatIsBeingRefilledCutsNoCaller(t *testing.T) {
	link := catalogLink(filepath.Join(t.TempDir(), "catalog.db"))
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("db", 0, tcpPort(m.worker.serveConns(echoes)), inShop)
		m.publishCaller("gone", inShop)
		m.publishCaller("kept", inShop)
		gone, kept := must(m.call("gone", "db")), must(m.call("kept", "db"))

		empty := filepath.Join(t.TempDir(), "catalog.db")
		m.ok(must(catalog.Open(catalog.Config{Path: empty, Self: m.self, Volatile: true})).Close())
		link.pointAt(m, empty)
		must(m.store.Exec(t.Context(), catalog.Statement{SQL: "DELETE FROM sandboxes WHERE id = 'gone'"}))
		time.Sleep(2 * time.Second)
		wantEcho(t, gone)

		link.pointAt(m, m.catalogFile)
		wantCut(t, gone)
		wantEcho(t, kept)
	}, link.option)
}

func TestOnlyAWorkerThatIsAMemberGetsATunnel(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		other := m.addWorker("w2", "sjc")
		m.publish("db", 0, tcpPort(m.worker.serveConns(echoes)), inShop)
		m.publishCaller("web", inShop, row{"worker": "w2"})
		web, genuine := m.row("web"), other.self
		for _, roles := range []identity.Roles{identity.Edge, identity.Worker} { // the second has the name, and not the key
			other.self = must(m.authority.Enrol(identity.Grant{Name: "w2", Roles: roles}))
			if _, err := other.dialer().Private(t.Context(), web, "db", 80); !errors.Is(err, viaedge.ErrNoEdge) {
				t.Errorf("another %v got %v", roles, err)
			}
		}
		other.self = genuine
		conn := must(other.dialer().Private(t.Context(), web, "db", 80))
		defer conn.Abort()
		wantEcho(t, conn)
		m.ok(m.store.RemoveKey(t.Context(), "w2", genuine.Key))
		wantCut(t, conn)
	})
}

func TestAnEdgeThatIsBehindTheWorkerWaits(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("db", 0, tcpPort(m.worker.serveConns(echoes)), inShop)
		m.publishCaller("web")
		wantRefusal(t, "egress_refused")(m.call("web", "db")) // the edge now remembers that row

		catchUp := m.edge.feed.lag()
		m.sql("UPDATE sandboxes SET network = 'shop' WHERE id = 'web'")
		wantRefusal(t, "not_ready")(m.call("web", "db"))
		time.AfterFunc(time.Second, catchUp)
		wantEcho(t, must(m.call("web", "db")))
	})
}

func TestADrainingEdgeKeepsItsTunnelsAndTakesNoMore(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("db", 0, tcpPort(m.worker.serveConns(echoes)), inShop)
		m.publishCaller("web", inShop)
		conn := must(m.call("web", "db"))
		drained := make(chan error, 1)
		go func() { drained <- m.edge.Drain(t.Context()) }()
		time.Sleep(ages)
		if _, err := m.call("web", "db"); !errors.Is(err, viaedge.ErrNoEdge) || len(drained) > 0 {
			t.Errorf("a new tunnel got %v, and %d drains have ended", err, len(drained))
		}
		wantEcho(t, conn)
		conn.Close()
		m.ok(<-drained)
	})
}

// twins returns two ids that have the same private address.
func twins() (string, string) {
	seen := map[netip.Addr]string{}
	for i := 0; ; i++ {
		id := fmt.Sprint("box-", i)
		addr := privateaddr.Of(id)[0]
		if other, taken := seen[addr]; taken {
			return other, id
		}
		seen[addr] = id
	}
}

func TestTheSandboxWithTheMostTunnelsGivesWay(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		quiet, greedy := twins()
		m.publish("db", 0, tcpPort(m.worker.serveConns(echoes)), inShop)
		m.publish("cache", 0, tcpPort(m.worker.serveConns(echoes)), inShop)
		m.publishCaller(quiet, inShop)
		m.publishCaller(greedy, inShop)
		var kept []net.Conn
		for i := range 30 {
			if i%15 == 0 { // the second is among the youngest
				kept = append(kept, must(m.call(quiet, "cache")))
			}
			must(m.call(greedy, "db"))
			time.Sleep(time.Second)
		}
		for _, conn := range kept {
			wantEcho(t, conn)
		}
		if open := m.edge.Status().Connections; open > 11 {
			t.Errorf("%d connections are open, with a limit of 10", open)
		}
	}, func(_ *mesh, cfg *edge.Config) { cfg.MaxConnections = 10 })
}

// No sandbox of the worker holds as much as the visitor does, so each of them would outlast the visitor's streams.
func TestAWorkerThatSpreadsItsTunnelsOverManySandboxesGivesWay(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(streams))
		var visits []*openStream
		for range 3 {
			visits = append(visits, m.stream(m.client, urlOf("web")))
		}
		for i := range 12 {
			id := fmt.Sprint("box-", i)
			m.publish(id, 0, tcpPort(m.worker.serveConns(echoes)), inShop)
			wantEcho(t, must(m.call(id, id)))
			time.Sleep(time.Second)
		}
		m.wantOpen(visits...)
	}, func(_ *mesh, cfg *edge.Config) { cfg.MaxConnections = 10 })
}
