package chain

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"sync/atomic"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// A Client is one keep-alive connection, with one request at a time. It checks every status and byte.
type Client interface {
	io.Closer
	// Get fetches so many bytes from a sandbox, by number.
	Get(sandbox int, size int64) error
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
}

func (c *client1) Get(sandbox int, size int64) error {
	c.out = strconv.AppendInt(append(c.out[:0], "GET /"...), size, 10)
	length, err := c.ask(sandbox, "", "200")
	if err != nil {
		return err
	}
	if length != size {
		return fmt.Errorf("the answer declares %d bytes, not %d", length, size)
	}
	if want := int(min(size, chunk)); len(c.buf) < want {
		c.buf = make([]byte, want)
	}
	return checkBody(c.in, size, c.buf)
}

// ask finishes the request line in out, sends the request, and reads the head of its response.
func (c *client1) ask(sandbox int, headers, status string) (length int64, err error) {
	c.out = append(append(c.out, " HTTP/1.1\r\nHost: "...), hostOf(sandbox)...)
	c.out = append(c.out, "\r\nUser-Agent: bench\r\nAccept: */*\r\nX-Sandmesh-Token: "+token+"\r\n"...)
	if _, err := c.Write(append(append(c.out, headers...), "\r\n"...)); err != nil {
		return 0, err
	}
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
	return client.Get(sandbox, 1<<50)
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
	_, err = s.c.ask(0, "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n", "101")
	return s, err
}

// Ping sends a small message and checks its echo.
func (s Socket) Ping() error {
	if _, err := s.c.Write(pattern()[:smallSize]); err != nil {
		return err
	}
	return checkBody(s.c.in, smallSize, s.c.buf)
}

// client2 speaks just enough HTTP/2, in its caller's goroutine.
type client2 struct {
	net.Conn
	out     *bufio.Writer
	frames  *http2.Framer
	block   bytes.Buffer
	encoder *hpack.Encoder
	stream  uint32
}

func newClient2(conn net.Conn) (Client, error) {
	const window = 1 << 30 // more than a round of small requests uses
	c := &client2{Conn: conn, out: bufio.NewWriter(conn), stream: 1}
	c.frames, c.encoder = http2.NewFramer(c.out, bufio.NewReader(conn)), hpack.NewEncoder(&c.block)
	c.frames.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_, err := c.out.WriteString(http2.ClientPreface)
	return c, errors.Join(err, c.frames.WriteSettings(), c.frames.WriteWindowUpdate(0, window))
}

func (c *client2) Get(sandbox int, size int64) error {
	c.block.Reset()
	for _, field := range [...][2]string{
		{":method", "GET"}, {":scheme", "https"}, {":authority", hostOf(sandbox)}, {":path", "/" + strconv.FormatInt(size, 10)},
		{"user-agent", "bench"}, {"accept", "*/*"}, {"x-sandmesh-token", token},
	} {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}) // into memory
	}
	err := c.frames.WriteHeaders(http2.HeadersFrameParam{StreamID: c.stream, BlockFragment: c.block.Bytes(), EndStream: true, EndHeaders: true})
	c.stream += 2
	for got, ended := int64(0), false; !ended; {
		if err := errors.Join(err, c.out.Flush()); err != nil {
			return err
		}
		var frame http2.Frame
		frame, err = c.frames.ReadFrame()
		switch f := frame.(type) {
		case *http2.MetaHeadersFrame:
			if f.PseudoValue("status") != "200" || f.StreamEnded() {
				return fmt.Errorf("the answer was %v", f.Fields)
			}
		case *http2.DataFrame:
			data := f.Data()
			if ended = f.StreamEnded(); !bytes.Equal(data, pattern()[got:][:len(data)]) || ended && got+int64(len(data)) != size {
				return fmt.Errorf("wrong bytes after %d", got)
			}
			got += int64(len(data))
		case *http2.SettingsFrame:
			if !f.IsAck() {
				err = c.frames.WriteSettingsAck()
			}
		case *http2.RSTStreamFrame, *http2.GoAwayFrame:
			return fmt.Errorf("the answer was %v", f)
		}
	}
	return nil
}
