package abuse

import (
	"io"
	"log"
	"net"
	"net/http"
	"sync"
)

// apps are the servers that stand in for sandboxes. Each speaks HTTP/1.1 and h2c.
type apps struct {
	servers []*http.Server
	serving sync.WaitGroup
}

func (a *apps) start(handler http.HandlerFunc) (port uint16, _ error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	server := &http.Server{
		Handler: handler, Protocols: new(http.Protocols), ErrorLog: log.New(io.Discard, "", 0),
		HTTP2: &http.HTTP2Config{MaxConcurrentStreams: streamsPerConn},
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	a.servers = append(a.servers, server)
	a.serving.Go(func() { _ = server.Serve(l) }) // until close
	return l.Addr().(*net.TCPAddr).AddrPort().Port(), nil
}

func (a *apps) close() {
	for _, server := range a.servers {
		server.Close()
	}
	a.serving.Wait()
}

func answers(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok") }

func closes(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Connection", "close")
	answers(w, r)
}

func neverAnswers(_ http.ResponseWriter, r *http.Request) {
	clear(r.Header) // so that this process stays smaller than the load
	<-r.Context().Done()
}

var zeros [32 << 10]byte

func pour(w io.Writer) {
	for err := error(nil); err == nil; {
		_, err = w.Write(zeros[:])
	}
}

func pours(w http.ResponseWriter, _ *http.Request) { pour(w) }

// upgraded is an app that switches protocols, and then talks. The edge reads no frame of a WebSocket, so there are none.
func upgraded(talk func(net.Conn)) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		if _, err := io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"); err == nil {
			talk(conn)
		}
	}
}

var echoes = upgraded(func(conn net.Conn) {
	_, _ = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, 64)) // until the client leaves
})
