package h2

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/net/http2"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// relay reads a request, and has net/http read it as an app would get it over HTTP/1.1.
// That must be one request, with the same method, target, fields and body.
func relay(t *testing.T, w httpmsg.ResponseWriter, r *httpmsg.Request) {
	var body []byte
	if r.Body != nil {
		var err error
		if body, err = io.ReadAll(r.Body); err != nil {
			return
		}
	}
	defer answer(w, httpmsg.Response{Status: 200, FromApp: true}, string(body))
	r.Header.Del("Host")
	r.Header.Del("Trailer")
	text := httpmsg.AppendRequestHead(nil, r, r.Length, "")
	if r.Length >= 0 {
		text = append(text, body...)
	} else {
		if len(body) > 0 {
			text = append(append(httpmsg.AppendChunkSize(text, len(body)), body...), "\r\n"...)
		}
		text = httpmsg.AppendLastChunk(text, r.Trailer)
	}
	in := bufio.NewReaderSize(bytes.NewReader(text), len(text))
	got, err := http.ReadRequest(in)
	if _, badURL := errors.AsType[*url.Error](err); badURL {
		return // what a target means is left to the app
	} else if err != nil {
		t.Errorf("net/http refuses %q: %v", text, err)
		return
	}
	gotBody, err := io.ReadAll(got.Body)
	if err != nil || in.Buffered() > 0 || got.Method != r.Method || got.RequestURI != r.Target || !bytes.Equal(gotBody, body) {
		t.Errorf("net/http reads %q as %s %s with the body %q, %v, and leaves %d bytes", text, got.Method, got.RequestURI, gotBody, err, in.Buffered())
	}
	for _, f := range r.Header {
		if !f.Is("Content-Length") && !slices.Equal(got.Header.Values(f.Name), slices.Collect(r.Header.Values(f.Name))) {
			t.Errorf("net/http reads %q with %s: %q", text, f.Name, got.Header.Values(f.Name))
		}
	}
}

// FuzzRequest sends well-formed frames with any fields, given as name|value|name|value.
func FuzzRequest(f *testing.F) {
	f.Add(":method|POST|:scheme|https|:path|/a|:authority|web|content-length|2|cookie|a|cookie|b", "ok", "")
	f.Add(":method|PUT|:scheme|https|:path|/|host|web|te|trailers|trailer|x-sum", "body", "x-sum|42")
	f.Add(":method|CONNECT|:authority|web:443", "", "")
	f.Fuzz(func(t *testing.T, fields, body, trailer string) {
		split := func(s string) []string {
			parts := strings.Split(s, "|")
			return parts[:len(parts)&^1]
		}
		simulate(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) { relay(t, w, r) }, func(t *testing.T, c *client) {
			body := body[:min(len(body), maxFrame)]
			id := c.open(body == "" && trailer == "", split(fields))
			if body != "" {
				_ = c.WriteData(id, trailer == "", []byte(body)) // the server may have closed
			}
			if trailer != "" {
				c.sendBlock(id, true, c.encode(split(trailer)...))
			}
			if r := c.reply(id); r.end == "" && len(c.goAways) == 0 {
				t.Errorf("the stream has no end, after %q", r.fields)
			}
		})
	})
}

// FuzzFrames sends any bytes. The server must not panic or hang, and must give back all that it has charged.
func FuzzFrames(f *testing.F) {
	var seed bytes.Buffer
	frames := http2.NewFramer(&seed, nil)
	get, post := []byte{0x82, 0x87, 0x84}, []byte{0x83, 0x87, 0x84} // from the static table
	if err := errors.Join(
		frames.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: get[:1], EndStream: true, PadLength: 1}),
		frames.WriteContinuation(1, true, get[1:]),
		frames.WriteSettings(noWindow),
		frames.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, BlockFragment: post, EndHeaders: true}),
		frames.WriteDataPadded(3, false, []byte("body"), []byte{0}),
		frames.WriteHeaders(http2.HeadersFrameParam{StreamID: 3, BlockFragment: []byte("\x00\x01a\x01b"), EndHeaders: true, EndStream: true}),
		frames.WriteWindowUpdate(3, 2),
		frames.WritePing(false, drainPing),
		frames.WriteRSTStream(3, http2.ErrCodeCancel),
	); err != nil {
		f.Fatal(err)
	}
	f.Add(seed.Bytes(), false)
	f.Add(seed.Bytes(), true)
	f.Fuzz(func(t *testing.T, wire []byte, drain bool) {
		synctest.Test(t, func(t *testing.T) {
			c := dial(t, func(w httpmsg.ResponseWriter, r *httpmsg.Request) { relay(t, w, r) }, nil)
			c.listen()
			if drain {
				c.drain()
			}
			for piece := range slices.Chunk(wire, 32) {
				_, _ = c.conn.Write(piece) // the server may have closed
				c.settle()
			}
			if slices.ContainsFunc(c.dropped, func(reason string) bool { return !strings.HasPrefix(reason, "http2_") }) {
				t.Errorf("a panic: %q", c.dropped)
			}
		})
	})
}
