package chain

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// A Request asks a sandbox, by number, for Size bytes.
type Request struct {
	Sandbox int
	Size    int64
	Upload  int  // makes it a POST of so many bytes, which must fit one frame of HTTP/2
	Browser bool // it has a browser's headers
	Closing bool // the app closes its connection after the response
}

func (r Request) method() string {
	if r.Upload > 0 {
		return "POST"
	}
	return "GET"
}

func (r Request) appendPath(dst []byte) []byte {
	dst = append(dst, '/')
	if r.Closing {
		dst = append(dst, closingPrefix...)
	}
	return strconv.AppendInt(dst, r.Size, 10)
}

// browserFields are those that a page's fetch has beside User-Agent and Accept.
var browserFields = [][2]string{
	{"accept-encoding", "gzip, deflate, br, zstd"},
	{"accept-language", "en-US,en;q=0.9"},
	{"cookie", "session=8f14e45fceea167a5a36dedd4bea2543c9f0f895fb98ab9159f51fd0297e236d; theme=dark; csrf=45c48cce2e2d7fbdea1afc51c7c6ad26"},
	{"priority", "u=1, i"},
	{"referer", "https://" + hostOf(0) + "/projects/example/files"},
	{"sec-ch-ua", `"Chromium";v="140", "Not=A?Brand";v="24"`},
	{"sec-ch-ua-mobile", "?0"},
	{"sec-ch-ua-platform", `"Linux"`},
	{"sec-fetch-dest", "empty"},
	{"sec-fetch-mode", "cors"},
	{"sec-fetch-site", "same-origin"},
}

// A Client is one keep-alive connection, for one goroutine. It checks every status and byte.
type Client interface {
	io.Closer
	// Send starts a request. Only HTTP/2 may have more than one under way.
	Send(Request) error
	// Receive waits until a response is whole, and returns how long ago its request was started.
	Receive() (time.Duration, error)
}

// Get fetches so many bytes from a sandbox, by number.
func Get(c Client, sandbox int, size int64) error {
	if err := c.Send(Request{Sandbox: sandbox, Size: size}); err != nil {
		return err
	}
	_, err := c.Receive()
	return err
}

func hostOf(sandbox int) string { return "80-s" + strconv.Itoa(sandbox) + "." + rig.Domain }

// Connect opens a connection to the chain. The end of ctx closes it.
func (c *Chain) Connect(ctx context.Context, useHTTP2 bool) (Client, error) {
	if useHTTP2 {
		conn, err := c.dial(ctx, "h2")
		if err != nil {
			return nil, err
		}
		return newClient2(conn)
	}
	conn, err := c.dial(ctx, "http/1.1")
	if err != nil {
		return nil, err
	}
	return &client1{Conn: conn, in: bufio.NewReaderSize(conn, 1<<10)}, nil
}

func (c *Chain) dial(ctx context.Context, protocol string) (net.Conn, error) {
	raw, err := c.from.DialContext(ctx, "tcp", c.addr)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { raw.Close() })
	if c.plain {
		return raw, nil
	}
	// The chain was started here, and the handshake is not what is measured.
	conn := tls.Client(&readAhead{Conn: raw}, &tls.Config{
		InsecureSkipVerify: true, ServerName: hostOf(0), NextProtos: []string{protocol}, CurvePreferences: []tls.CurveID{tls.X25519},
	})
	err = conn.HandshakeContext(ctx)
	if state := conn.ConnectionState(); err == nil && (state.CipherSuite != tls.TLS_AES_128_GCM_SHA256 || state.NegotiatedProtocol != protocol) {
		err = fmt.Errorf("it chose %s and %q", tls.CipherSuiteName(state.CipherSuite), state.NegotiatedProtocol)
	}
	if err != nil {
		raw.Close()
		return nil, err
	}
	return conn, nil
}

// Reconnecting returns a Client that opens a connection, with a full handshake, for each request.
func (c *Chain) Reconnecting(ctx context.Context) Client { return &reconnecting{ctx: ctx, chain: c} }

type reconnecting struct {
	Client // the current connection
	ctx    context.Context
	chain  *Chain
	hangUp context.CancelFunc
	began  time.Time
}

func (c *reconnecting) Send(r Request) (err error) {
	ctx, hangUp := context.WithCancel(c.ctx)
	c.hangUp, c.began = hangUp, time.Now()
	if c.Client, err = c.chain.Connect(ctx, false); err != nil {
		return err
	}
	return c.Client.Send(r)
}

func (c *reconnecting) Receive() (time.Duration, error) {
	defer c.hangUp()
	defer c.Close()
	_, err := c.Client.Receive()
	return time.Since(c.began), err
}

// readAhead spares a bulk download a system call for each TLS record.
type readAhead struct {
	net.Conn
	in *bufio.Reader // nil until a read has been large
}

func (r *readAhead) Read(p []byte) (int, error) {
	if r.in != nil {
		return r.in.Read(p)
	}
	n, err := r.Conn.Read(p)
	if n > 8<<10 {
		r.in = bufio.NewReaderSize(r.Conn, chunk)
	}
	return n, err
}

type client1 struct {
	net.Conn
	in       *bufio.Reader
	out, buf []byte
	size     int64 // of the response that is due
	sent     time.Time
}

func (c *client1) Send(r Request) error {
	c.size, c.sent = r.Size, time.Now()
	c.out = r.appendPath(append(append(c.out[:0], r.method()...), ' '))
	c.appendFields(r.Sandbox)
	if r.Browser {
		for _, field := range browserFields {
			c.out = append(append(append(append(c.out, field[0]...), ": "...), field[1]...), "\r\n"...)
		}
	}
	if r.Upload > 0 {
		c.out = append(strconv.AppendInt(append(c.out, "Content-Length: "...), int64(r.Upload), 10), "\r\n"...)
	}
	c.out = append(append(c.out, "\r\n"...), pattern()[:r.Upload]...)
	_, err := c.Write(c.out)
	return err
}

func (c *client1) Receive() (time.Duration, error) {
	length, err := c.readHead("200")
	if err != nil {
		return 0, err
	}
	if length != c.size {
		return 0, fmt.Errorf("the answer declares %d bytes, not %d", length, c.size)
	}
	if want := int(min(c.size, chunk)); len(c.buf) < want {
		c.buf = make([]byte, want)
	}
	err = checkBody(c.in, c.size, c.buf)
	return time.Since(c.sent), err
}

// appendFields finishes the request line in out, and adds the fields that every request has.
func (c *client1) appendFields(sandbox int) {
	c.out = append(append(c.out, " HTTP/1.1\r\nHost: "...), hostOf(sandbox)...)
	c.out = append(c.out, "\r\nUser-Agent: bench\r\nAccept: */*\r\nX-Sandmesh-Token: "+token+"\r\n"...)
}

func (c *client1) readHead(status string) (length int64, err error) {
	line, err := c.in.ReadSlice('\n')
	if err == nil && !bytes.HasPrefix(line, []byte("HTTP/1.1 "+status)) {
		return 0, fmt.Errorf("the answer was %s", bytes.TrimSpace(line))
	}
	for err == nil && len(line) > len("\r\n") {
		line, err = c.in.ReadSlice('\n')
		if name, value, _ := bytes.Cut(line, []byte(":")); bytes.EqualFold(name, []byte("Content-Length")) {
			length, err = strconv.ParseInt(string(bytes.TrimSpace(value)), 10, 64)
		}
	}
	return length, err
}

// Download fetches an endless body from a sandbox, and adds to received as it arrives.
// It returns only with an error, which the end of ctx brings about.
func (c *Chain) Download(ctx context.Context, sandbox int, received *atomic.Int64) error {
	conn, err := c.dial(ctx, "http/1.1")
	if err != nil {
		return err
	}
	defer conn.Close()
	client := &client1{Conn: conn, in: bufio.NewReaderSize(counted{conn, received}, 1<<10)}
	return Get(client, sandbox, 1<<50)
}

type counted struct {
	io.Reader
	bytes *atomic.Int64
}

func (c counted) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	c.bytes.Add(int64(n))
	return n, err
}

// A Socket is a connection that has been upgraded, as for a WebSocket.
type Socket struct{ c *client1 }

// Upgrade opens a Socket. The end of ctx closes it.
func (c *Chain) Upgrade(ctx context.Context) (Socket, error) {
	conn, err := c.dial(ctx, "http/1.1")
	if err != nil {
		return Socket{}, err
	}
	s := Socket{&client1{Conn: conn, in: bufio.NewReaderSize(conn, 1<<10), out: []byte("GET /socket"), buf: make([]byte, smallSize)}}
	s.c.appendFields(0)
	const upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
	if _, err = conn.Write(append(s.c.out, upgrade...)); err == nil {
		_, err = s.c.readHead("101")
	}
	return s, err
}

// Ping sends a small message and checks its echo.
func (s Socket) Ping() error {
	if _, err := s.c.Write(pattern()[:smallSize]); err != nil {
		return err
	}
	return checkBody(s.c.in, smallSize, s.c.buf)
}
