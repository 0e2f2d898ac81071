package h2

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

const (
	testIdle   = 2 * time.Minute
	testMemory = 48 << 20
)

// An app is a handler that refuses with 400 and the reason.
type app func(w httpmsg.ResponseWriter, r *httpmsg.Request)

func (a app) Serve(w httpmsg.ResponseWriter, r *httpmsg.Request) { a(w, r) }

func (app) Refuse(w httpmsg.ResponseWriter, reason error) {
	answer(w, httpmsg.Response{Status: 400}, reason.Error())
}

func answer(w httpmsg.ResponseWriter, head httpmsg.Response, body string) {
	head.Length = int64(len(body))
	_ = w.WriteHead(&head) // the client sees what has failed
	_, _ = io.WriteString(w, body)
	_ = w.End(nil)
}

// site is an app with a path for each way to behave.
func site(w httpmsg.ResponseWriter, r *httpmsg.Request) {
	fromApp := httpmsg.Response{Status: 200, FromApp: true}
	r.Hold.Admit("web")
	switch r.Path() {
	case "/wait":
		<-r.Context().Done()
	case "/own":
		answer(w, httpmsg.Response{Status: 404}, "no such sandbox")
	case "/large":
		answer(w, fromApp, strings.Repeat("x", 4<<20))
	case "/panic":
		panic("in the handler")
	case "/fields":
		answer(w, fromApp, fmt.Sprint(r.Host, r.Header))
	case "/count":
		n, err := io.Copy(io.Discard, r.Body)
		answer(w, fromApp, fmt.Sprint(n, err, r.Trailer))
	default:
		answer(w, fromApp, r.Target)
	}
}

// A client speaks frames to a server on a virtual network.
type client struct {
	*http2.Framer
	t      *testing.T
	conn   net.Conn
	budget *budget.Budget
	drain  func()
	served chan struct{} // closed when Serve has returned

	encoded bytes.Buffer
	encoder *hpack.Encoder
	next    uint32

	listening sync.WaitGroup
	mu        sync.Mutex
	replies   map[uint32]*reply
	order     []uint32 // of the streams' DATA frames
	goAways   []string
	pings     [][8]byte
	windows   map[uint32]int // what the server has granted beyond its settings
	dropped   []string
}

// A reply is all that has come on one stream.
type reply struct {
	fields []string
	body   []byte
	end    string // "end", or the code of a reset, or both
}

func simulate(t *testing.T, handler app, story func(t *testing.T, c *client), settings ...http2.Setting) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, handler, settings)
		c.listen()
		story(t, c)
	})
}

// dial returns a client that does not read yet. At the end of the test, the server must hold nothing.
func dial(t *testing.T, handler app, settings []http2.Setting) *client {
	network := vnet.New(1)
	network.SetWindow(64 << 10)
	addr := netip.MustParseAddr("10.0.0.1")
	host := network.Host(addr)
	l := must(host.Listen(t.Context(), "tcp", "10.0.0.1:443"))
	defer l.Close()
	c := &client{
		t: t, conn: must(host.DialContext(t.Context(), "tcp", "10.0.0.1:443")), budget: budget.New(budget.Config{Memory: testMemory}),
		served: make(chan struct{}), next: 1, replies: map[uint32]*reply{}, windows: map[uint32]int{},
	}
	c.Framer, c.encoder = http2.NewFramer(c.conn, c.conn), hpack.NewEncoder(&c.encoded)
	c.ReadMetaHeaders, c.AllowIllegalWrites = hpack.NewDecoder(hpackTableSize, nil), true
	note := func(reason string) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.dropped = append(c.dropped, reason)
	}
	server := &Server{Handler: handler, Dropped: note, Panicked: func(p any) { note(fmt.Sprint(p)) }}
	server.Draining, c.drain = context.WithCancel(context.Background())
	ctx, cut := context.WithCancel(context.Background())
	var hold budget.Holder
	c.budget.Open(&hold, addr, 0, budget.EvictFunc(cut))
	go func(conn net.Conn) {
		defer close(c.served)
		server.Serve(ctx, pipe.Wrap(conn), &httpmsg.Client{}, &hold, testIdle)
	}(must(l.Accept()))
	t.Cleanup(func() {
		c.conn.Close()
		<-c.served
		c.listening.Wait()
		if held := c.budget.Used(budget.Memory); held != 0 && ctx.Err() == nil {
			t.Errorf("%d bytes are still charged", held)
		}
		cut()
	})
	must(io.WriteString(c.conn, http2.ClientPreface))
	c.ok(c.WriteSettings(settings...))
	return c
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (c *client) ok(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *client) listen() {
	c.listening.Go(func() {
		for {
			frame, err := c.ReadFrame()
			if err != nil {
				return
			}
			c.note(frame)
		}
	})
}

func (c *client) note(frame http2.Frame) {
	c.mu.Lock()
	defer c.mu.Unlock()
	id := frame.Header().StreamID
	if c.replies[id] == nil {
		c.replies[id] = new(reply)
	}
	r := c.replies[id]
	switch f := frame.(type) {
	case *http2.MetaHeadersFrame:
		for _, field := range f.Fields {
			r.fields = append(r.fields, field.Name+"="+field.Value)
		}
	case *http2.DataFrame:
		r.body, c.order = append(r.body, f.Data()...), append(c.order, id)
	case *http2.RSTStreamFrame:
		r.end = strings.TrimSpace(r.end + " " + f.ErrCode.String())
	case *http2.GoAwayFrame:
		c.goAways = append(c.goAways, fmt.Sprint(f.ErrCode, " ", f.LastStreamID))
	case *http2.PingFrame:
		c.pings = append(c.pings, f.Data)
	case *http2.WindowUpdateFrame:
		c.windows[id] += int(f.Increment)
	}
	if f, ok := frame.(interface{ StreamEnded() bool }); ok && f.StreamEnded() {
		r.end = "end"
	}
}

// encode takes name, value, name, value.
func (c *client) encode(fields ...string) []byte {
	c.encoded.Reset()
	for pair := range slices.Chunk(fields, 2) {
		c.ok(c.encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]}))
	}
	return c.encoded.Bytes()
}

func head(method, path string, fields ...string) []string {
	return append([]string{":method", method, ":scheme", "https", ":authority", "web.test", ":path", path}, fields...)
}

// open starts a stream. Like all the client's writes in a flood, it may find the connection closed.
func (c *client) open(end bool, fields []string) (id uint32) {
	id, c.next = c.next, c.next+2
	c.sendBlock(id, end, c.encode(fields...))
	return id
}

func (c *client) sendBlock(id uint32, end bool, block []byte) {
	n := min(len(block), maxFrame)
	_ = c.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block[:n], EndStream: end, EndHeaders: n == len(block)})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), maxFrame)
		_ = c.WriteContinuation(id, n == len(block), block[:n])
	}
}

func (c *client) get(path string, fields ...string) uint32 {
	return c.open(true, head("GET", path, fields...))
}

func (c *client) post(path string, fields ...string) uint32 {
	return c.open(false, head("POST", path, fields...))
}

func (c *client) upload(id uint32, size int) {
	for ; size > 0; size -= maxFrame {
		c.ok(c.WriteData(id, false, make([]byte, min(size, maxFrame))))
	}
}

// settle lets the server do all that it can without a deadline's passing.
func (c *client) settle() {
	time.Sleep(10 * time.Millisecond)
	synctest.Wait()
}

func (c *client) reply(id uint32) reply {
	c.settle()
	c.mu.Lock()
	defer c.mu.Unlock()
	if r := c.replies[id]; r != nil {
		return *r
	}
	return reply{}
}

func (c *client) want(id uint32, body, end string) {
	c.t.Helper()
	if r := c.reply(id); string(r.body) != body || r.end != end {
		c.t.Errorf("stream %d has %q, %.80q and %q; want %.80q and %q", id, r.fields, r.body, r.end, body, end)
	}
}

func (c *client) wantAlive() {
	c.t.Helper()
	c.want(c.get("/alive"), "/alive", "end")
}

func (c *client) isClosed() bool {
	c.settle()
	select {
	case <-c.served:
		return true
	default:
		return false
	}
}

func (c *client) wantExpelled(code http2.ErrCode) {
	c.t.Helper()
	time.Sleep(briefLinger)
	if !c.isClosed() || len(c.goAways) != 1 || !strings.HasPrefix(c.goAways[0], code.String()) {
		c.t.Errorf("closed: %t, after the GOAWAYs %q; want %s", c.isClosed(), c.goAways, code)
	}
}
