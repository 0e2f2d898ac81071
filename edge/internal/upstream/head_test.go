package upstream

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

type ready struct{ io.Reader }

func (ready) Wait() error { return nil }

type collector struct{ bytes.Buffer }

func (*collector) Flush() error { return nil }

type parsed struct {
	head
	header, trailer http.Header
	body, rest      string
}

func parse(src io.Reader, method string) (p parsed, err error) {
	in := reader{src: ready{src}}
	defer in.release()
	p.header = make(http.Header)
	if p.head, err = in.readHead(method, p.header); err != nil {
		return p, err
	}
	var body collector
	in.sink = &body
	p.trailer, err = in.copyBody(p.head)
	rest, _ := io.ReadAll(src)
	p.body, p.rest = body.String(), string(in.buffered())+string(rest)
	return p, err
}

var responses = []struct {
	text, body, rest string
	keepAlive, bad   bool
}{
	{text: "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokmore", body: "ok", rest: "more", keepAlive: true},
	{text: "HTTP/1.1 200\ncontent-length:2\nContent-Length: 2\n\nok", body: "ok", keepAlive: true},
	{text: "HTTP/1.1 200 OK\r\nConnection: x, Close\r\nContent-Length: 0\r\n\r\n"},
	{text: "HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n"},
	{text: "HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n", keepAlive: true},
	{text: "HTTP/1.1 200 OK\r\n\r\nto the end", body: "to the end"},
	{text: "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", keepAlive: true},
	{text: "HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\nok", rest: "ok"},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n1;a=b\r\no\r\nA\r\n0123456789\r\n0\r\nSum: 1\r\n\r\nx", body: "o0123456789", rest: "x", keepAlive: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nok\r\n0\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\no\n0\n\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffffffffffffff\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nContent-Length: +2\r\n\r\nok", bad: true},
	{text: "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok", bad: true},
	{text: "HTTP/1.1 200 OK\r\nA: b\rc\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nA : b\r\n\r\n", bad: true},
	{text: "HTTP/1.1 099 Low\r\n\r\n", bad: true},
	{text: "HTTP/1.2 200 OK\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\n", bad: true},
}

func TestResponsesEndWhereTheySayHoweverTheyArrive(t *testing.T) {
	for _, c := range responses {
		for _, src := range []io.Reader{strings.NewReader(c.text), iotest.OneByteReader(strings.NewReader(c.text))} {
			got, err := parse(src, http.MethodGet)
			if (err != nil) != c.bad || !c.bad && (got.body != c.body || got.rest != c.rest || got.keepAlive != c.keepAlive) {
				t.Errorf("%q gave %+v, %v", c.text, got, err)
			}
		}
	}
}

func TestAnAnnouncedKeepAliveTimeoutIsKeptClearOf(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"timeout=5": 4 * time.Second, "max=9, timeout=1": surelyOpen, "timeout=9999": idleTimeout, "timeout=soon": idleTimeout,
	} {
		if got := idleLimit([]string{value}); got != want {
			t.Errorf("%q gave %s, want %s", value, got, want)
		}
	}
}

// FuzzResponse checks that how bytes arrive changes nothing, and that net/http agrees on what both accept.
func FuzzResponse(f *testing.F) {
	for _, c := range responses {
		f.Add(c.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parse(strings.NewReader(text), http.MethodGet)
		slow, slowErr := parse(iotest.OneByteReader(strings.NewReader(text)), http.MethodGet)
		if (err != nil) != (slowErr != nil) || err == nil && (got.head != slow.head || got.body != slow.body || got.rest != slow.rest) {
			t.Fatalf("at once: %+v, %v; byte by byte: %+v, %v", got, err, slow, slowErr)
		}
		if err != nil {
			return
		}
		for name, values := range got.header {
			if strings.ContainsAny(name+strings.Join(values, ""), "\r\n\x00") {
				t.Fatalf("the header %q: %q could split a response", name, values)
			}
		}
		if theirs, err := http.ReadResponse(bufio.NewReader(strings.NewReader(text)), nil); err == nil {
			if body, err := io.ReadAll(theirs.Body); err == nil && (string(body) != got.body || theirs.StatusCode != got.status) {
				t.Fatalf("we read %d %q, and net/http %d %q", got.status, got.body, theirs.StatusCode, body)
			}
		}
	})
}

func BenchmarkReadResponse(b *testing.B) {
	text := "HTTP/1.1 200 OK\r\nServer: app\r\nDate: Mon, 02 Jan 2006 15:04:05 GMT\r\nContent-Type: text/plain\r\nContent-Length: 100\r\n\r\n" + strings.Repeat("x", 100)
	src, header, body := strings.NewReader(text), make(http.Header), new(collector)
	b.ReportAllocs()
	for b.Loop() {
		src.Reset(text)
		body.Reset()
		clear(header)
		in := reader{src: ready{src}, sink: body}
		h, err := in.readHead(http.MethodGet, header)
		if err == nil {
			_, err = in.copyBody(h)
		}
		if in.release(); err != nil {
			b.Fatal(err)
		}
	}
}
