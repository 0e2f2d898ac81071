package chain

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// window is more than a round's responses use, so that the client never has to give any back.
const window = 1 << 30

// client2 speaks just enough HTTP/2, in its caller's goroutine. It sends its requests when it runs out of responses to read.
type client2 struct {
	net.Conn
	out     *bufio.Writer
	frames  *http2.Framer
	block   bytes.Buffer
	encoder *hpack.Encoder
	decoder *hpack.Decoder
	status  string // of the latest head
	next    uint32
	room    int // in the server's window for the connection
	due     map[uint32]exchange
}

// An exchange is a request whose response is not whole yet.
type exchange struct {
	sent      time.Time
	size, got int64
}

func newClient2(conn net.Conn) (Client, error) {
	c := &client2{Conn: conn, out: bufio.NewWriter(conn), next: 1, room: 1<<16 - 1, due: make(map[uint32]exchange)}
	c.frames, c.encoder = http2.NewFramer(c.out, bufio.NewReader(c)), hpack.NewEncoder(&c.block)
	c.frames.SetReuseFrames()
	c.decoder = hpack.NewDecoder(4096, func(first hpack.HeaderField) {
		c.status = first.Value
		c.decoder.SetEmitEnabled(false)
	})
	_, err := c.out.WriteString(http2.ClientPreface)
	return c, errors.Join(err, c.frames.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: window}), c.frames.WriteWindowUpdate(0, window))
}

func (c *client2) Read(p []byte) (int, error) {
	if err := c.out.Flush(); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}

func (c *client2) encode(fields ...[2]string) {
	for _, field := range fields {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}) // into memory
	}
}

func (c *client2) Send(r Request) error {
	id := c.next
	c.next += 2
	c.due[id] = exchange{sent: time.Now(), size: r.Size}
	c.block.Reset()
	c.encode([][2]string{
		{":method", r.method()}, {":scheme", "https"}, {":authority", hostOf(r.Sandbox)}, {":path", string(r.appendPath(nil))},
		{"user-agent", "bench"}, {"accept", "*/*"}, {"x-sandmesh-token", token},
	}...)
	if r.Browser {
		c.encode(browserFields...)
	}
	if r.Upload > 0 {
		c.encode([2]string{"content-length", strconv.Itoa(r.Upload)})
	}
	err := c.frames.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: c.block.Bytes(), EndStream: r.Upload == 0, EndHeaders: true})
	if err != nil || r.Upload == 0 {
		return err
	}
	c.room -= r.Upload
	if c.room < 0 {
		return errors.New("the server's window is used up")
	}
	return c.frames.WriteData(id, true, pattern()[:r.Upload])
}

func (c *client2) Receive() (time.Duration, error) {
	for {
		frame, err := c.frames.ReadFrame()
		switch f := frame.(type) {
		case *http2.HeadersFrame:
			err = c.checkHead(f)
		case *http2.DataFrame:
			x, data := c.due[f.StreamID], f.Data()
			if len(data) > chunk || !bytes.Equal(data, pattern()[x.got%period:][:len(data)]) {
				return 0, fmt.Errorf("wrong bytes after %d", x.got)
			}
			x.got += int64(len(data))
			c.due[f.StreamID] = x
			switch {
			case f.StreamEnded() && x.got != x.size:
				return 0, fmt.Errorf("the body has %d bytes, not %d", x.got, x.size)
			case f.StreamEnded():
				delete(c.due, f.StreamID)
				return time.Since(x.sent), nil
			}
		case *http2.WindowUpdateFrame:
			if f.StreamID == 0 {
				c.room += int(f.Increment)
			}
		case *http2.SettingsFrame:
			if !f.IsAck() {
				err = c.frames.WriteSettingsAck()
			}
		case *http2.RSTStreamFrame, *http2.GoAwayFrame:
			err = fmt.Errorf("the answer was %v", f)
		}
		if err != nil {
			return 0, err
		}
	}
}

func (c *client2) checkHead(f *http2.HeadersFrame) error {
	c.status = ""
	c.decoder.SetEmitEnabled(true)
	_, err := c.decoder.Write(f.HeaderBlockFragment())
	if err := errors.Join(err, c.decoder.Close()); err != nil {
		return err
	}
	if c.status != "200" || f.StreamEnded() {
		return fmt.Errorf("the answer was %q, in %v", c.status, f)
	}
	return nil
}
