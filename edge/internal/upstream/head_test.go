package upstream

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

type ready struct{ io.Reader }

func (ready) Wait() error { return nil }

type collector struct{ bytes.Buffer }

func (*collector) Flush() error { return nil }

type parsed struct {
	httpmsg.Response
	framing
	trailer    httpmsg.Header
	body, rest string
	reusable   bool
}

func parse(src io.Reader) (p parsed, err error) {
	in := reader{src: ready{src}}
	defer in.release()
	if p.framing, err = in.readHead(http.MethodGet, &p.Response); err != nil {
		return p, err
	}
	var body collector
	in.sink = &body
	p.trailer, err = in.copyBody(p.length)
	rest, _ := io.ReadAll(src)
	p.body, p.rest, p.reusable = body.String(), string(in.buffered())+string(rest), p.keepAlive && !in.odd
	return p, err
}

var responses = []struct {
	text, body, rest string
	reusable, bad    bool
}{
	{text: "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokmore", body: "ok", rest: "more", reusable: true},
	{text: "HTTP/1.1 200\ncontent-length:2\nContent-Length: 2, 2\n\nok", body: "ok", reusable: true},
	{text: "HTTP/1.1 200 OK\r\nConnection: x, Close\r\nContent-Length: 0\r\n\r\n"},
	{text: "HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n"},
	{text: "HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n", reusable: true},
	{text: "HTTP/1.1 200 OK\r\n\r\nto the end", body: "to the end"},
	{text: "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", reusable: true},
	{text: "HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\nok", rest: "ok"},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n1;a=b\r\no\r\nA\r\n0123456789\r\n0\r\nSum: 1\r\n\r\nx", body: "o0123456789", rest: "x", reusable: true},
	{text: "HTTP/1.1 200 OK\r\nLarge: " + strings.Repeat("a", 3*smallSize) + "\r\nContent-Length: 2\r\n\r\nok", body: "ok", reusable: true},

	// What a browser takes is served, and its tunnel is not used again.
	{text: "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", body: "ok"},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", body: "ok"},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: identity\r\nContent-Length: 2\r\n\r\nok", body: "ok"},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\no\n0\n\n", body: "o"},
	{text: "HTTP/1.1  200  OK\r\nContent-Length: 2\r\n\r\nok", body: "ok"},
	{text: "\r\nhttp/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", body: "ok"},
	{text: "HTTP/1.2 200 OK\r\nContent-Length: 2\r\n\r\nok", body: "ok"},
	{text: "HTTP/1.1 200 OK\r\nA : b\r\nno colon\r\nContent-Length: 2\r\n\r\nok", body: "ok"},

	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nok\r\n0\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffffffffffffffff\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n", bad: true},
	{text: "HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\nContent-Length: +2\r\n\r\nok", bad: true},
	{text: "HTTP/1.1 200 OK\r\nContent-Length: 2, 1\r\n\r\nok", bad: true},
	{text: "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok", bad: true},
	{text: "HTTP/1.1 200 OK\r\nA: b\rc\r\n\r\n", bad: true},
	{text: "HTTP/1.1 099 Low\r\n\r\n", bad: true},
	{text: "HTTP/1.1 2000 OK\r\n\r\n", bad: true},
	{text: "HTTP/1.1 200 OK\r\n", bad: true},
}

func TestResponsesEndWhereTheySayHoweverTheyArrive(t *testing.T) {
	for _, c := range responses {
		for _, src := range []io.Reader{strings.NewReader(c.text), iotest.OneByteReader(strings.NewReader(c.text))} {
			got, err := parse(src)
			if (err != nil) != c.bad || !c.bad && (got.body != c.body || got.rest != c.rest || got.reusable != c.reusable) {
				t.Errorf("%.200q gave %q before %q, reusable: %t, %v", c.text, got.body, got.rest, got.reusable, err)
			}
		}
	}
}

func TestATrailerIsChargedAsItIsParsed(t *testing.T) {
	const fields = 5000
	b, hold := budget.New(budget.Config{}), new(budget.Holder)
	b.Open(hold, netip.Addr{}, 0, nil)
	in := reader{src: ready{strings.NewReader("0\r\n" + strings.Repeat("a:\n", fields) + "\r\n")}, sink: new(collector), hold: hold}
	trailer, err := in.copyBody(chunked)
	in.release()
	if err != nil || len(trailer) != fields || b.Used(budget.Memory) < fields*httpmsg.FieldSize {
		t.Errorf("%d fields are charged %d bytes: %v", len(trailer), b.Used(budget.Memory), err)
	}
}

func TestAnAnnouncedKeepAliveTimeoutIsKeptClearOf(t *testing.T) {
	for value, want := range map[string]time.Duration{
		"timeout=5": 4 * time.Second, "max=9, timeout=1": maxIdleForOnce, "timeout=9999": idleTimeout, "timeout=soon": idleTimeout,
	} {
		if got := (&link{announced: announcedTimeout(value)}).idleLimit(); got != want {
			t.Errorf("%q gave %s, want %s", value, got, want)
		}
	}
}

// FuzzResponse checks that how bytes arrive changes nothing, and that net/http agrees on what both accept.
func FuzzResponse(f *testing.F) {
	for _, c := range responses {
		f.Add(c.text[:min(len(c.text), 200)])
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parse(strings.NewReader(text))
		slow, slowErr := parse(iotest.OneByteReader(strings.NewReader(text)))
		if (err != nil) != (slowErr != nil) || err == nil && (got.framing != slow.framing || got.body != slow.body || got.rest != slow.rest) {
			t.Fatalf("at once: %+v, %v; byte by byte: %+v, %v", got, err, slow, slowErr)
		}
		if err != nil {
			return
		}
		for _, f := range append(append(got.Header, got.trailer...), httpmsg.Field{Name: "Reason", Value: got.Reason}) {
			if !httpmsg.ValidName(f.Name) || !httpmsg.ValidValue(f.Value) {
				t.Fatalf("the field %q could split a response", f)
			}
		}
		// Browsers read an irregular response as we do, and net/http need not.
		if theirs, err := http.ReadResponse(bufio.NewReader(strings.NewReader(text)), nil); err == nil && got.reusable {
			if body, err := io.ReadAll(theirs.Body); err == nil && (string(body) != got.body || theirs.StatusCode != got.Status) {
				t.Fatalf("we read %d %q, and net/http %d %q", got.Status, got.body, theirs.StatusCode, body)
			}
		}
	})
}

func BenchmarkReadResponse(b *testing.B) {
	text := "HTTP/1.1 200 OK\r\nServer: app\r\nDate: Mon, 02 Jan 2006 15:04:05 GMT\r\nContent-Type: text/plain\r\nContent-Length: 100\r\n\r\n" + strings.Repeat("x", 100)
	wire, body, res := strings.NewReader(text), new(collector), new(httpmsg.Response)
	src := source(ready{wire})
	b.ReportAllocs()
	for b.Loop() {
		wire.Reset(text)
		body.Reset()
		in := reader{src: src, sink: body}
		f, err := in.readHead(http.MethodGet, res)
		if err == nil {
			_, err = in.copyBody(f.length)
		}
		in.release()
		if err != nil {
			b.Fatal(err)
		}
	}
}
