package h1

import (
	"bufio"
	"bytes"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// A script is a connection whose client has already said everything.
type script struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)      { return s.in.Read(p) }
func (s *script) Write(p []byte) (int, error)     { return s.out.Write(p) }
func (s *script) Close() error                    { return nil }
func (s *script) SetReadDeadline(time.Time) error { return nil }

// FuzzServe checks that whatever a client sends, it gets one well-framed response for each request that was taken or refused.
func FuzzServe(f *testing.F) {
	f.Add("GET / HTTP/1.1\r\nHost: a\r\n\r\n\r\nHEAD / HTTP/1.0\r\nConnection: keep-alive\r\n\r\nGET / HTTP/1.0\r\n\r\n")
	f.Add("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nT: v\r\n\r\nGET /unread HTTP/1.1\r\nContent-Length: 1\r\n\r\nG")
	f.Add("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nContent-Length: 3\r\n\r\n0\r\n\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		var methods []string
		server := Server{
			Draining: t.Context(),
			Refuse: func(w http.ResponseWriter, _ error) {
				methods = append(methods, http.MethodGet)
				w.WriteHeader(http.StatusBadRequest)
			},
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				methods = append(methods, r.Method)
				if r.URL.Path != "/unread" {
					_, _ = io.Copy(w, r.Body)
				}
			}),
		}
		conn := &script{in: strings.NewReader(text)}
		server.Serve(t.Context(), pipe.Wrap(conn))

		out := bufio.NewReader(&conn.out)
		for _, method := range methods {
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
