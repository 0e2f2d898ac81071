package edge_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/sandmesh/sandmesh/internal/wstunnel"
)

const upgradeRequest = "GET / HTTP/1.1\nHost: HOST\nConnection: keep-alive, Upgrade\nUpgrade: websocket\n" +
	"sec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\nsec-websocket-version: 13\n\n"

// upgrades is an app that insists on the RFC's spelling, switches protocols, and then talks.
func upgrades(talk func(conn net.Conn, in io.Reader)) func(net.Conn) {
	return func(conn net.Conn) {
		in, head := bufio.NewReaderSize(conn, 512), ""
		for !strings.HasSuffix(head, "\r\n\r\n") {
			line, err := in.ReadString('\n')
			head += line
			if err != nil {
				return
			}
		}
		if !strings.Contains(head, "\r\nSec-WebSocket-Key: ") || !strings.Contains(head, "\r\nConnection: Upgrade\r\n") {
			write(conn, "HTTP/1.1 400 Bad Request\n\n"+head)
			return
		}
		write(conn, "HTTP/1.1 101 Switching Protocols\nUpgrade: websocket\nConnection: Upgrade\nSec-WebSocket-Accept: x\n\nhello")
		talk(conn, in)
	}
}

func echo(conn net.Conn, in io.Reader) {
	_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{in}, make([]byte, 512))
}

// An upgraded is a client's connection after a 101.
type upgraded struct {
	*tls.Conn
	in *bufio.Reader
}

func (u upgraded) Read(p []byte) (int, error) { return u.in.Read(p) }

func (m *mesh) upgrade(name string) upgraded {
	m.t.Helper()
	conn, in := m.send(name, upgradeRequest)
	if response := must(http.ReadResponse(in, nil)); response.StatusCode != http.StatusSwitchingProtocols {
		m.t.Fatalf("the upgrade failed: %s", m.read(response, nil).body)
	}
	wantText(m.t, in, "hello")
	return upgraded{conn, in}
}

func wantEcho(t testing.TB, conn io.ReadWriter) {
	t.Helper()
	must(io.WriteString(conn, "ping"))
	wantText(t, conn, "ping")
}

// answersAtTheEnd answers only when the client has finished, and takes its time.
func answersAtTheEnd(conn net.Conn, in io.Reader) {
	got, err := io.ReadAll(in)
	time.Sleep(ages)
	fmt.Fprintf(conn, "got %s, %v", got, err)
}

func TestAnUpgradeKeepsSpellingEarlyBytesAndHalfCloses(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(upgrades(answersAtTheEnd)))
		conn, in := m.send("web", upgradeRequest+"early ")
		var head string
		for !strings.HasSuffix(head, "\r\n\r\n") {
			head += must(in.ReadString('\n'))
		}
		for _, want := range []string{"HTTP/1.1 101 ", "\nSec-WebSocket-Accept: x\r", "\nUpgrade: websocket\r", "\nConnection: Upgrade\r", "\nX-Sandmesh-Edge: e1\r"} {
			if !strings.Contains(head, want) {
				t.Errorf("the response lacks %q:\n%s", want, head)
			}
		}
		must(io.WriteString(conn, "late"))
		m.ok(conn.CloseWrite())
		wantText(t, in, "hellogot early late, <nil>")
		wantEnd(t, in)
	})
}

func TestABrowsersWebSocketToAPrivatePort(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			if ws, err := websocket.Accept(w, r, nil); err == nil {
				conn := websocket.NetConn(t.Context(), ws, websocket.MessageText)
				defer conn.Close()
				echo(conn, conn)
			}
		}), private("secret"))
		dial := func(query, cookie string) (*websocket.Conn, *http.Response, error) {
			header := http.Header{"Origin": {urlOf("web")}, "Cookie": {cookie}, "Accept": {"text/html"}}
			return websocket.Dial(t.Context(), urlOf("web")+query, &websocket.DialOptions{HTTPClient: m.client, HTTPHeader: header})
		}
		for _, way := range [][2]string{{"?sandmesh_token=secret", ""}, {"", cookie + "secret"}} {
			ws, _, err := dial(way[0], way[1])
			m.ok(err)
			conn := websocket.NetConn(t.Context(), ws, websocket.MessageText)
			time.Sleep(ages)
			wantEcho(t, conn)
			m.ok(conn.Close())
		}
		if _, response, err := dial("", ""); err == nil || response.StatusCode != http.StatusUnauthorized {
			t.Errorf("without a token: %v", err)
		}
	})
}

func TestAnUpgradeToH2CIsOverlooked(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(showsHeader))
		m.get(urlOf("web")+"/Upgrade", "Connection", "Upgrade, HTTP2-Settings", "Upgrade", "h2c", "HTTP2-Settings", "").wantBody("")
	})
}

func tcpPort(app uint16) row { return row{"ports": ports(app, `"protocol": "tcp"`)} }

func TestATCPPortIsChosenByServerName(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := m.worker.serveConns(func(conn net.Conn) {
			write(conn, "hello") // as MySQL does, it speaks first
			answersAtTheEnd(conn, conn)
		})
		talk := func(name string, protocols ...string) {
			t.Helper()
			conn := m.dialTLS(hostOf(name), protocols...)
			wantText(t, conn, "hello")
			must(io.WriteString(conn, "query"))
			m.ok(conn.CloseWrite())
			wantText(t, conn, "got query, <nil>")
			wantEnd(t, bufio.NewReader(conn))
		}
		m.publish("db", 0, tcpPort(app))
		talk("db")
		talk("db", "postgresql")
		m.get(urlOf("other"), "Host", hostOf("db")).wantError(404, "port_not_published")

		m.publish("db", 0, tcpPort(app), private("secret"))
		m.get(urlOf("db")).wantError(401, "token_required")
		m.link("l1nk", "db", 2*time.Hour)
		talk("l1nk")
		held := m.keepReading("a tcp stream", m.dialTLS(hostOf("l1nk")))
		m.wantOpen(held)
		m.sql("DELETE FROM links")
		m.wantCut(held)
	})
}

func TestACutStaysACutInBothDirections(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		type lingerer interface{ SetLinger(int) error }
		ends := make(chan error, 1)
		m.publish("db", 0, tcpPort(m.worker.serveConns(func(conn net.Conn) {
			write(conn, "hello")
			_, err := conn.Read(make([]byte, 1))
			ends <- err
			_ = conn.(lingerer).SetLinger(0)
		})))
		conn := m.dialTLS(hostOf("db"))
		must(io.WriteString(conn, "x"))
		m.wantCut(m.keepReading("a stream that the app reset", conn))
		m.ok(<-ends)

		conn = m.dialTLS(hostOf("db"))
		wantText(t, conn, "hello")
		m.ok(conn.NetConn().(lingerer).SetLinger(0))
		conn.NetConn().Close()
		if err := <-ends; err == nil || err == io.EOF { //nolint:errorlint // a reader returns it bare
			t.Errorf("the app saw the client's reset as %v", err)
		}
	})
}

func TestAWebSocketTunnelsTCPWithAToken(t *testing.T) {
	m := onLoopback(t)
	app := m.worker.serveConns(func(conn net.Conn) { fmt.Fprintf(conn, "got %s", must(io.ReadAll(conn))) })
	client := &wstunnel.Client{URL: must(wstunnel.ParseURL(urlOf("db"))), Token: "secret", Roots: m.roots, Edge: m.edge.https}
	for _, access := range []string{"public", "private"} {
		m.publish("db", 0, tcpPort(app), private("secret"), row{"access": access})
		conn, err := client.Dial(t.Context())
		m.ok(err)
		query := strings.Repeat("query", 1000)
		must(io.WriteString(conn, query))
		m.ok(conn.CloseWrite())
		wantText(t, conn, "got "+query)
		wantEnd(t, bufio.NewReader(conn))
		conn.Close()
	}
	client.Token = ""
	if _, err := client.Dial(t.Context()); err == nil || !strings.Contains(err.Error(), "token_required") {
		t.Errorf("without a token: %v", err)
	}
}

func TestAStrangerCannotTunnelPastTheForwardingHeaders(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		const subprotocol = "sandmesh-tcp.v1"
		m.publish("web", m.worker.serve(showsHeader), row{"token_sha256": hash("secret")})
		for _, token := range []string{"", "wrong"} {
			_, refusal := m.tunnelTo(urlOf("web"), subprotocol, "X-Sandmesh-Token", token)
			refusal.wantError(404, "port_not_published")
		}
		ws, refusal := m.tunnelTo(urlOf("web"), subprotocol, "X-Sandmesh-Token", "secret")
		if ws == nil {
			t.Fatalf("with the token: %d %s", refusal.StatusCode, refusal.body)
		}
		tunnel := m.keepReading("a tunnel", websocket.NetConn(t.Context(), ws, websocket.MessageBinary))
		m.wantOpen(tunnel)
		m.sql("UPDATE sandboxes SET token_sha256 = NULL")
		m.wantCut(tunnel)
	})
}
