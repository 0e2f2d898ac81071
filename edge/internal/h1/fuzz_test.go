package h1

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// A script is a connection whose client has already said everything, in pieces of one size.
type script struct {
	net.Conn
	in    *strings.Reader
	piece int
	out   bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)       { return s.in.Read(p[:min(len(p), s.piece)]) }
func (s *script) Write(p []byte) (int, error)      { return s.out.Write(p) }
func (s *script) Close() error                     { return nil }
func (s *script) SetReadDeadline(time.Time) error  { return nil }
func (s *script) SetWriteDeadline(time.Time) error { return nil }

// A recorder notes the requests that it takes whole, and writes them out as an app would get them.
type recorder struct {
	methods []string // of all that were answered
	whole   []string
	passed  []byte
}

func summary(method string, body []byte) string { return fmt.Sprintf("%s %q", method, body) }

func (rec *recorder) Refuse(w httpmsg.ResponseWriter, _ error) {
	rec.methods = append(rec.methods, http.MethodGet)
	answer(w, httpmsg.Response{Status: 400}, "refused")
}

func (rec *recorder) Serve(w httpmsg.ResponseWriter, r *httpmsg.Request) {
	rec.methods = append(rec.methods, r.Method)
	var body []byte
	if r.Body != nil {
		var err error
		if body, err = io.ReadAll(r.Body); err != nil {
			answer(w, httpmsg.Response{Status: 400}, "broken")
			return
		}
	}
	rec.whole = append(rec.whole, summary(r.Method, body))
	text := httpmsg.AppendRequestHead(rec.passed, r, r.Length, "")
	if r.Length >= 0 {
		rec.passed = append(text, body...)
	} else {
		if len(body) > 0 {
			text = append(append(httpmsg.AppendChunkSize(text, len(body)), body...), "\r\n"...)
		}
		rec.passed = httpmsg.AppendLastChunk(text, r.Trailer)
	}
	_ = w.WriteHead(&httpmsg.Response{Status: 200, Length: httpmsg.UnknownLength, FromApp: true})
	_, _ = w.Write(body)
	_ = w.End(r.Trailer)
}

// wantSameFraming has net/http read the text. It may refuse a request for
// what frames nothing, such as its target, but never read another one.
func wantSameFraming(t *testing.T, text string, want []string) {
	in := bufio.NewReaderSize(strings.NewReader(text), len(text))
	for i, ours := range want {
		for next, _ := in.Peek(1); len(next) > 0 && (next[0] == '\r' || next[0] == '\n'); next, _ = in.Peek(1) {
			_, _ = in.Discard(1) // as its Server does between requests
		}
		r, err := http.ReadRequest(in)
		var body []byte
		if err == nil {
			body, err = io.ReadAll(r.Body)
		}
		_, badURL := errors.AsType[*url.Error](err)
		switch {
		case badURL, err != nil && (strings.Contains(err.Error(), "bad trailer key") || strings.Contains(err.Error(), "too much non-data")):
			return
		case err != nil:
			t.Fatalf("net/http refuses request %d of %q, which we read as %s: %v", i, text, ours, err)
		case summary(r.Method, body) != ours:
			t.Fatalf("net/http reads request %d of %q as %s, and we as %s", i, text, summary(r.Method, body), ours)
		}
	}
}

// FuzzServe checks that net/http frames each request that we take as we do, both before and after
// we pass it on, and that the client gets one well-framed response for each that was taken or refused.
func FuzzServe(f *testing.F) {
	f.Add("GET / HTTP/1.1\r\nHost: a\r\n\r\n\r\nHEAD / HTTP/1.0\r\nConnection: keep-alive\r\n\r\nGET http://b HTTP/1.0\r\n\r\n", uint8(200))
	f.Add("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1;x\r\na\r\n0\r\nT: v\r\n\r\nGET / HTTP/1.1\nA: b\n c\nContent-Length: 1\n\nG", uint8(0))
	f.Add("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nContent-Length: 3\r\n\r\n0\r\n\r\n", uint8(9))
	f.Fuzz(func(t *testing.T, text string, piece uint8) {
		var rec recorder
		conn := &script{in: strings.NewReader(text), piece: 1 + int(piece)}
		server := Server{Handler: &rec, Draining: t.Context()}
		server.Serve(t.Context(), pipe.Wrap(conn), new(httpmsg.Client), nil, testIdle)

		wantSameFraming(t, text, rec.whole)
		wantSameFraming(t, string(rec.passed), rec.whole)
		out := bufio.NewReaderSize(&conn.out, conn.out.Len())
		for _, method := range rec.methods {
			response, err := http.ReadResponse(out, &http.Request{Method: method})
			if err == nil {
				_, err = io.ReadAll(response.Body)
			}
			if err != nil {
				t.Fatalf("the response to %s: %v", method, err)
			}
		}
		if rest, _ := io.ReadAll(out); len(rest) > 0 {
			t.Fatalf("%q follows the last response", rest)
		}
	})
}
