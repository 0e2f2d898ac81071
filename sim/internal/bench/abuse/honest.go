package abuse

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// The addresses that clients come from.
var (
	hostile = net.IPv4(127, 0, 0, 2)
	visitor = net.IPv4(127, 0, 0, 3)
	office  = net.IPv4(127, 0, 0, 4)
)

// dialers is how many connections are opened at once.
const dialers = 8

func dialFrom(ctx context.Context, from net.IP, addr string) (net.Conn, error) {
	return (&net.Dialer{LocalAddr: &net.TCPAddr{IP: from}, Timeout: patience}).DialContext(ctx, "tcp", addr)
}

// dialTLS opens a connection to the edge that speaks the named protocol.
func (m *Mesh) dialTLS(ctx context.Context, from net.IP, protocol string) (*tls.Conn, error) {
	raw, err := dialFrom(ctx, from, m.edge.ListenAddr("edge.https"))
	if err != nil {
		return nil, err
	}
	config := m.tls.Clone()
	config.ServerName, config.NextProtos = hostOf("visited"), []string{protocol}
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		raw.Close()
		return nil, err
	}
	return conn, nil
}

func (m *Mesh) transport(from net.IP, http2 bool) *http.Transport {
	return &http.Transport{
		TLSClientConfig: m.tls.Clone(), ForceAttemptHTTP2: http2, MaxIdleConnsPerHost: dialers,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialFrom(ctx, from, m.edge.ListenAddr("edge.https"))
		},
	}
}

// visit makes one honest request, on a new connection.
func (m *Mesh) visit(ctx context.Context, http2 bool) error {
	transport := m.transport(visitor, http2)
	defer transport.CloseIdleConnections()
	_, err := fetch(ctx, transport, "https://"+hostOf("visited"))
	return err
}

func upgradeRequest(name string) string {
	return "GET / HTTP/1.1\r\nHost: " + hostOf(name) + "\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
}

func (m *Mesh) openSocket(ctx context.Context) (net.Conn, error) {
	conn, err := m.dialTLS(ctx, office, "http/1.1")
	if err != nil {
		return nil, err
	}
	_, _ = io.WriteString(conn, upgradeRequest("office")) // the read fails too
	response, err := http.ReadResponse(bufio.NewReaderSize(conn, 512), nil)
	if err == nil && response.StatusCode != http.StatusSwitchingProtocols {
		err = fmt.Errorf("an honest WebSocket got %s", response.Status)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (m *Mesh) openSockets(ctx context.Context) error {
	m.sockets = make([]net.Conn, m.WebSockets)
	var group errgroup.Group
	group.SetLimit(dialers)
	for i := range m.sockets {
		group.Go(func() (err error) {
			m.sockets[i], err = m.openSocket(ctx)
			return err
		})
	}
	return group.Wait()
}

func ping(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(patience)) // on a closed connection the rest fails
	message := []byte("ping")
	if _, err := conn.Write(message); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, message)
	return err
}

// pingSockets counts, and forgets, the WebSockets that have ended.
func (m *Mesh) pingSockets() (lost int) {
	var group errgroup.Group
	group.SetLimit(dialers)
	for i, conn := range m.sockets {
		group.Go(func() error {
			if ping(conn) != nil {
				conn.Close()
				m.sockets[i] = nil
			}
			return nil
		})
	}
	_ = group.Wait() // none fails
	before := len(m.sockets)
	m.sockets = slices.DeleteFunc(m.sockets, func(conn net.Conn) bool { return conn == nil })
	return before - len(m.sockets)
}

func (m *Mesh) closeSockets() {
	for _, conn := range m.sockets {
		if conn != nil {
			conn.Close()
		}
	}
	m.sockets = nil
}
