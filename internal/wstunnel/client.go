package wstunnel

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/coder/websocket"
)

const (
	// ALPN is offered beside HTTP/1.1. Without it the edge would take a connection
	// to a public tcp port for the raw stream itself.
	ALPN = "sandmesh-connect"
	// openTimeout leaves room for the edge to wake a sandbox.
	openTimeout = 5 * time.Minute
	// dialTimeout bounds the connection to the edge and its handshake.
	dialTimeout = 15 * time.Second
)

// A Client opens tunnels to one port of a sandbox.
type Client struct {
	URL   *url.URL       // from [ParseURL]
	Token string         // may be empty
	Roots *x509.CertPool // nil takes the system's
	Edge  string         // host:port to dial in place of the URL's
}

// ParseURL reads a port's URL. With no scheme, or one that names no other transport, it means HTTPS.
func ParseURL(text string) (*url.URL, error) {
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" {
		return nil, errors.New("that is no URL; a port's looks like https://5432-db.example.com") // the text may hold a token
	}
	switch u.Scheme {
	case "https", "wss", "tls", "tcp", "ssh":
		u.Scheme = "https"
	case "http", "ws":
		u.Scheme = "http"
	default:
		return nil, fmt.Errorf("a port's URL starts with https://, not %s://", u.Scheme)
	}
	return u, nil
}

// Dial opens one tunnel. Its errors hold no token.
func (c *Client) Dial(ctx context.Context) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, openTimeout)
	defer cancel()
	transport := &http.Transport{DialContext: c.dial, DialTLSContext: c.dialTLS}
	defer transport.CloseIdleConnections()
	options := &websocket.DialOptions{
		Subprotocols: []string{Subprotocol},
		HTTPHeader:   http.Header{},
		HTTPClient: &http.Client{
			Transport:     transport,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }, // the token stays with this host
		},
	}
	if c.Token != "" {
		options.HTTPHeader.Set("X-Sandmesh-Token", c.Token)
	}
	ws, resp, err := websocket.Dial(ctx, c.URL.String(), options)
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	switch _, untrusted := errors.AsType[x509.UnknownAuthorityError](err); {
	case untrusted:
		return nil, fmt.Errorf("%w; give the mesh's ca.pem with --cacert", err)
	case err != nil && resp != nil && resp.StatusCode != http.StatusSwitchingProtocols:
		return nil, refusal(resp)
	case err != nil:
		return nil, fmt.Errorf("reach the edge: %w", err)
	case ws.Subprotocol() != Subprotocol:
		_ = ws.CloseNow() // the error below says more
		return nil, errors.New("the server speaks WebSocket but is no sandmesh edge: check the URL")
	}
	return newConn(ws), nil
}

func (c *Client) dial(ctx context.Context, kind, addr string) (net.Conn, error) {
	// Names under localhost mean loopback, which not every resolver knows.
	if host, port, _ := net.SplitHostPort(addr); strings.HasSuffix(strings.ToLower(host), ".localhost") {
		addr = net.JoinHostPort("localhost", port)
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	return dialer.DialContext(ctx, kind, cmp.Or(c.Edge, addr))
}

// dialTLS does the handshake itself, as package http drops the ALPN list of a WebSocket request.
func (c *Client) dialTLS(ctx context.Context, kind, addr string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	raw, err := c.dial(ctx, kind, addr)
	if err != nil {
		return nil, err
	}
	conn := tls.Client(raw, &tls.Config{ServerName: c.URL.Hostname(), RootCAs: c.Roots, NextProtos: []string{ALPN, "http/1.1"}})
	if err := conn.HandshakeContext(ctx); err != nil {
		raw.Close()
		return nil, err
	}
	return conn, nil
}

// refusal reads an edge's error in any dialect.
func refusal(resp *http.Response) error {
	code := resp.Header.Get("X-Sandmesh-Error")
	switch {
	case code == "" && resp.Header.Get("Location") != "":
		return fmt.Errorf("the server redirects with %s: use the port's https URL", resp.Status)
	case code == "":
		return fmt.Errorf("the server answered %s and is no sandmesh edge: check the URL", resp.Status)
	}
	var body struct {
		Message string
		Error   struct{ Message string }
	}
	_ = json.NewDecoder(resp.Body).Decode(&body) // the code alone says enough
	message := cmp.Or(body.Error.Message, body.Message, resp.Status)
	if code == "token_required" {
		message = "the port is private; give its token with --token"
	}
	return fmt.Errorf("%s: %s", code, message)
}

// Pipe opens a tunnel and joins it to a reader and a writer. When the far end has
// finished it calls closeOut, and goes on sending until the input or the tunnel
// ends. A Read of in may still be pending when it returns.
func (c *Client) Pipe(ctx context.Context, in io.Reader, out io.Writer, closeOut func() error) error {
	tunnel, err := c.Dial(ctx)
	if err != nil {
		return err
	}
	defer tunnel.Abort() // nothing after a clean close
	defer context.AfterFunc(ctx, tunnel.Abort)()
	sent := make(chan error, 1)
	go func() {
		_, err := io.Copy(tunnel, in)
		switch {
		case err == nil:
			err = tunnel.CloseWrite()
		case !tunnel.writeFailed.Load():
			defer tunnel.Abort() // the input broke, which the app must not take for its end
		}
		sent <- err
	}()
	if _, err := io.Copy(out, tunnel); err != nil {
		return cmp.Or(ctx.Err(), fmt.Errorf("the connection was cut: %w", err))
	}
	if err := closeOut(); err != nil {
		return err
	}
	if tunnel.ended.Load() {
		select {
		case err = <-sent:
		case <-tunnel.drained:
		}
	}
	if err != nil && !errors.Is(err, net.ErrClosed) {
		return fmt.Errorf("the connection was cut: %w", err)
	}
	_ = tunnel.Close() // all bytes have been passed on
	return nil
}

// Serve opens a tunnel for each connection to the listener, until ctx ends. It
// resets a connection whose tunnel fails, and reports why.
func (c *Client) Serve(ctx context.Context, ln *net.TCPListener, report func(error)) error {
	var tunnels sync.WaitGroup
	defer tunnels.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { ln.Close() })
	for {
		conn, err := ln.AcceptTCP()
		if err != nil && ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return fmt.Errorf("accept on %s: %w", ln.Addr(), err)
		}
		tunnels.Go(func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { reset(conn) })()
			if err := c.Pipe(ctx, conn, conn, conn.CloseWrite); err != nil && ctx.Err() == nil {
				report(err)
				reset(conn)
			}
		})
	}
}

func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0) // fails only once closed
	conn.Close()
}
