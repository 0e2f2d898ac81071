package upstream

import (
	"bytes"
	"io"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"testing"
	"unsafe"
	"weak"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A recording is an app that sends fixed bytes, and takes whatever it is sent.
type recording struct {
	appConn
	io.Reader
}

func (r recording) Read(p []byte) (int, error) { return r.Reader.Read(p) }
func (recording) Write(p []byte) (int, error)  { return len(p), nil }
func (recording) Abort()                       {}

// replay sends a GET in a session whose app answers with the given frames.
func replay(frames []byte) (res httpmsg.Response, body string, trailer httpmsg.Header, err error) {
	s := &session{conn: recording{Reader: bytes.NewReader(frames)}}
	s.greet()
	x := &Exchange{Request: &httpmsg.Request{Method: http.MethodGet, Target: "/", Host: "app"}}
	st := &x.http2
	st.init(x, s)
	if err = st.sendHead(); err != nil {
		return res, "", nil, err
	}
	s.read()
	for err = st.nextHead(); err == nil && x.Response.Interim(); {
		err = st.nextHead()
	}
	var got collector
	if err == nil {
		trailer, err = st.copyBody(&got)
	}
	return x.Response, got.String(), trailer, err
}

// An appScript writes frames for the first stream.
type appScript struct {
	*http2.Framer
	wire bytes.Buffer
}

func script(write func(*appScript)) []byte {
	a := new(appScript)
	a.Framer = http2.NewFramer(&a.wire, nil)
	write(a)
	return a.wire.Bytes()
}

// headers takes the fields as name, value, name, value. Writes to a buffer do not fail.
func (a *appScript) headers(end bool, fields ...string) {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for pair := range slices.Chunk(fields, 2) {
		_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
	}
	_ = a.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block.Bytes(), EndHeaders: true, EndStream: end})
}

func (a *appScript) data(end bool, text string) { _ = a.WriteData(1, end, []byte(text)) }

var sessions = map[string]struct {
	frames []byte
	whole  bool
}{
	"padding and a trailer": {script(func(a *appScript) {
		a.headers(false, ":status", "103")
		a.headers(false, ":status", "200", "content-length", "2")
		_ = a.WriteDataPadded(1, false, []byte("ok"), make([]byte, 9))
		a.headers(true, "sum", "1")
	}), true},
	"a reset after the end": {script(func(a *appScript) {
		a.headers(false, ":status", "200")
		a.data(true, "ok")
		_ = a.WriteRSTStream(1, http2.ErrCodeNo)
	}), true},
	"no end":       {frames: script(func(a *appScript) { a.headers(false, ":status", "200"); a.data(false, "ok") })},
	"too short":    {frames: script(func(a *appScript) { a.headers(false, ":status", "200", "content-length", "3"); a.data(true, "ok") })},
	"too long":     {frames: script(func(a *appScript) { a.headers(false, ":status", "200", "content-length", "1"); a.data(true, "ok") })},
	"data first":   {frames: script(func(a *appScript) { a.data(true, "ok") })},
	"no status":    {frames: script(func(a *appScript) { a.headers(true, "a", "b") })},
	"a line break": {frames: script(func(a *appScript) { a.headers(true, ":status", "200", "a", "b\r\nc: d") })},
	"one field, indexed again and again": {frames: script(func(a *appScript) {
		a.headers(true, append([]string{":status", "200"}, slices.Repeat([]string{"a", string(bytes.Repeat([]byte("b"), 2000))}, 5000)...)...)
	})},
	"beyond the window": {frames: script(func(a *appScript) {
		a.headers(false, ":status", "200")
		for range 4 {
			a.data(false, string(make([]byte, frameSize)))
		}
		a.data(true, "")
	})},
	"pings that it does not read the answers to": {frames: script(func(a *appScript) {
		for range maxBacklog / 8 {
			_ = a.WritePing(false, [8]byte{})
		}
		a.headers(true, ":status", "200")
	})},
}

func TestOnlyASoundHTTP2ResponseIsWhole(t *testing.T) {
	for name, c := range sessions {
		if _, body, _, err := replay(c.frames); (err == nil) != c.whole || c.whole && body != "ok" {
			t.Errorf("%s: got %.20q, %v", name, body, err)
		}
	}
}

func TestASessionKeepsNoHeadAlive(t *testing.T) {
	s := new(session)
	s.greet()
	head := "/path x-name value" + strings.Repeat(" ", 60<<10)
	kept := weak.Make(unsafe.StringData(head))
	x := &Exchange{Request: &httpmsg.Request{Method: http.MethodGet, Target: head[:5], Header: httpmsg.Header{{Name: head[6:12], Value: head[13:18]}}}}
	x.http2.init(x, s)
	if err := x.http2.sendHead(); err != nil {
		t.Fatal(err)
	}
	x.Request.Reset()
	runtime.GC()
	if kept.Value() != nil {
		t.Error("the head is still in memory")
	}
	runtime.KeepAlive(s)
}

// FuzzSession checks that whatever an app sends, a response that passes for whole is fit for an HTTP/1.1 client.
func FuzzSession(f *testing.F) {
	for _, c := range sessions {
		f.Add(c.frames[:min(len(c.frames), 200)])
	}
	f.Fuzz(func(t *testing.T, frames []byte) {
		res, body, trailer, err := replay(frames)
		if err != nil {
			return
		}
		if res.Status < 200 || res.Status > 999 || httpmsg.HasBody(http.MethodGet, res.Status) && res.Length >= 0 && res.Length != int64(len(body)) {
			t.Fatalf("%+v came with %d bytes", res, len(body))
		}
		for _, f := range append(res.Header, trailer...) {
			if !httpmsg.ValidName(f.Name) || !httpmsg.ValidValue(f.Value) {
				t.Fatalf("the field %q could split a response", f)
			}
		}
	})
}
