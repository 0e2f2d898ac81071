package edge_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge"
)

// scripted is an app that answers each request on a connection with the text for its path.
func scripted(answer func(conn net.Conn, path string) (goOn bool)) func(net.Conn) {
	return func(conn net.Conn) {
		for in := bufio.NewReader(conn); ; {
			r, err := http.ReadRequest(in)
			if err != nil || !answer(conn, r.URL.Path) {
				return
			}
		}
	}
}

func write(conn net.Conn, text string) bool {
	_, err := io.WriteString(conn, strings.ReplaceAll(text, "\n", "\r\n"))
	return err == nil
}

const plainOK = "HTTP/1.1 200 OK\nContent-Length: 2\n\nok"

func TestAnAppThatSendsNonsenseHasFailed(t *testing.T) {
	answers := map[string]string{
		"/greeting":    "SSH-2.0-OpenSSH\n",
		"/status":      "HTTP/1.1 two OK\n\n",
		"/two-lengths": "HTTP/1.1 200 OK\nA: b\nContent-Length: 1\nContent-Length: 2\n\nok",
		"/switch":      "HTTP/1.1 101 Switching Protocols\nUpgrade: websocket\n\n",
		"/endless":     "HTTP/1.1 200 OK\n" + strings.Repeat("X-More: and more\n", 10000),
		"/interim":     strings.Repeat("HTTP/1.1 100 Continue\n\n", 100),
	}
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(scripted(func(conn net.Conn, path string) bool { return write(conn, answers[path]) })))
		for path := range answers {
			m.get(urlOf("web")+path).wantError(502, "app_failed").wantHeader("A")
		}
		m.eventually("no tunnel is kept", func() bool { return m.worker.Status().Tunnels == 0 })
	})
}

func TestBytesBeyondAResponseNeverReachAnotherRequest(t *testing.T) {
	const forged = "HTTP/1.1 200 OK\nContent-Length: 6\n\nforged"
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(scripted(func(conn net.Conn, path string) bool {
			switch path {
			case "/at-once":
				return write(conn, plainOK+forged)
			case "/later":
				write(conn, plainOK)
				time.Sleep(time.Millisecond)
				return write(conn, forged)
			}
			return write(conn, plainOK)
		})))
		for _, path := range []string{"/at-once", "/later"} {
			m.get(urlOf("web") + path).wantBody("ok")
			time.Sleep(10 * time.Millisecond)
			m.get(urlOf("web")).wantBody("ok")
		}
	})
}

func TestABodyThatEndsWithItsConnectionIsWholeOnlyAfterACleanClose(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(scripted(func(conn net.Conn, path string) bool {
			write(conn, "HTTP/1.0 200 OK\n\nbody")
			time.Sleep(time.Second)
			if path == "/cut" {
				_ = conn.(interface{ SetLinger(int) error }).SetLinger(0)
			}
			return false
		})))
		m.get(urlOf("web")).wantBody("body")
		response := must(m.client.Get(urlOf("web") + "/cut"))
		defer response.Body.Close()
		if body, err := io.ReadAll(response.Body); err == nil {
			t.Errorf("read %q as a whole body", body)
		}
	})
}

func TestBadRequestsAreRefusedAndReachNoApp(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		var reached atomic.Int32
		m.publish("web", m.worker.serveConns(func(net.Conn) { reached.Add(1) }))
		for name, c := range map[string]struct {
			text   string
			status int
			code   string
		}{
			"two framings":     {"POST / HTTP/1.1\nHost: HOST\ncontent-length: 5\nTransfer-Encoding: chunked\n\n0\n\n", 400, "bad_request"},
			"two lengths":      {"POST / HTTP/1.1\nHost: HOST\nContent-Length: 1\nContent-Length: 2\n\nab", 400, "bad_request"},
			"signed length":    {"POST / HTTP/1.1\nHost: HOST\nContent-Length: +1\n\na", 400, "bad_request"},
			"chunks in 1.0":    {"POST / HTTP/1.0\nHost: HOST\nTransfer-Encoding: chunked\n\n0\n\n", 400, "bad_request"},
			"unknown coding":   {"POST / HTTP/1.1\nHost: HOST\nTransfer-Encoding: gzip, chunked\n\n0\n\n", 400, "bad_request"},
			"space in a name":  {"POST / HTTP/1.1\nHost: HOST\nTransfer-Encoding : chunked\n\n0\n\n", 400, "bad_request"},
			"two hosts":        {"GET / HTTP/1.1\nHost: HOST\nHost: other\n\n", 400, "bad_request"},
			"no host":          {"GET / HTTP/1.1\n\n", 400, "bad_host"},
			"not HTTP":         {"hello\n\n", 400, "bad_request"},
			"CONNECT":          {"CONNECT HOST:443 HTTP/1.1\nHost: HOST\n\n", 400, "bad_request"},
			"large headers":    {"GET / HTTP/1.1\nHost: HOST\nX-Big: " + strings.Repeat("a", 65<<10) + "\n\n", 431, "headers_too_large"},
			"stalled headers":  {"GET / HTTP/1.1\nHost: HOST\nX-Slo", 408, "request_timeout"},
			"stalled on reuse": {"GET / HTTP/1.1\nHost: none.test\n\nGET / HTTP/1.1\nHost: HOST\n", 408, "request_timeout"},
		} {
			began := time.Now()
			_, in := m.send("web", c.text)
			if name == "stalled on reuse" {
				m.read(http.ReadResponse(in, nil))
			}
			if r := m.read(http.ReadResponse(in, nil)); r.StatusCode != c.status || r.Header.Get("X-Sandmesh-Error") != c.code || time.Since(began) > 11*time.Second {
				t.Errorf("%s: got %d %s after %s", name, r.StatusCode, r.body, time.Since(began))
			}
		}
		// HTTP/2 can carry a space in its target, which would end HTTP/1.1's.
		r := m.request("GET", urlOf("web"), nil)
		r.URL.Opaque = "/a HTTP/1.0"
		m.do(m.client2, r).wantError(400, "bad_request")
		if reached.Load() != 0 {
			t.Errorf("the app was dialled %d times", reached.Load())
		}
	})
}

func TestARequestBodyThatBreaksOffIsNotPassedOnAsWhole(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		var whole atomic.Bool
		m.publish("web", m.worker.serve(func(_ http.ResponseWriter, r *http.Request) {
			_, err := io.ReadAll(r.Body)
			whole.Store(err == nil)
		}))
		_, in := m.send("web", "POST / HTTP/1.1\nHost: HOST\nTransfer-Encoding: chunked\n\n2\nok\nnonsense\nGET / HTTP/1.1\nHost: HOST\n\n")
		m.read(http.ReadResponse(in, nil)).wantError(400, "bad_request")
		wantEnd(t, in)
		if whole.Load() {
			t.Error("the app took the body for whole")
		}
	})
}

func TestSilentConnectionsAreClosed(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")))
		defer must(m.dialEdge(t.Context(), "", "")).Close()
		m.dialTLS(hostOf("web"), "http/1.1")
		m.dialTLS(hostOf("web"), "h2")
		m.get(urlOf("web")).wantBody("hi")
		m.do(m.client2, m.request("GET", urlOf("web"), nil)).wantBody("hi")
		for _, step := range []struct {
			wait time.Duration
			open int
		}{{9 * time.Second, 5}, {2 * time.Second, 2}, {2 * time.Minute, 0}} {
			time.Sleep(step.wait)
			if m.edge.Status().Connections != step.open {
				t.Errorf("%d connections are open, want %d", m.edge.Status().Connections, step.open)
			}
		}
		time.Sleep(time.Minute)
		if m.worker.Status().Tunnels != 0 {
			t.Error("an idle tunnel is kept for ever")
		}
	})
}

func TestASandboxAtItsLimitDoesNotHinderAnother(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("full", m.worker.serve(streams), row{"max_connections": 2})
		m.publish("other", m.worker.serve(says("hi")))
		first := m.stream(m.client, urlOf("full"))
		m.stream(m.client2, urlOf("full"))
		m.get(urlOf("full")).wantError(429, "too_many_connections").wantHeader("Retry-After", "1")
		m.get(urlOf("other")).wantBody("hi")
		m.ok(first.close())
		time.Sleep(time.Second)
		m.stream(m.client, urlOf("full"))
	})
}

func TestABodyThatNeverComesIsCountedAndCanBeRevoked(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(echoBody), row{"max_connections": 2})
		_, in := m.send("web", "POST / HTTP/1.1\nHost: HOST\nContent-Length: 5\n\n")
		body, send := io.Pipe()
		defer send.Close()
		r, answered := m.request("POST", urlOf("web"), body), make(chan reply, 1)
		r.ContentLength = 5
		go func() { answered <- m.do(m.client2, r) }()
		time.Sleep(time.Second)
		m.get(urlOf("web")).wantError(429, "too_many_connections")

		m.sql("UPDATE sandboxes SET access = 'private'")
		m.read(http.ReadResponse(in, nil)).wantError(401, "token_required")
		(<-answered).wantError(401, "token_required")
	})
}

func TestAConnectionBeyondTheEdgesLimitTakesAnothersPlace(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")))
		m.get(urlOf("web")).wantBody("hi")
		m.do(m.client2, m.request("GET", urlOf("web"), nil)).wantBody("hi")
		m.eventually("the idle connection has gone", func() bool { return m.edge.Status().Connections == 1 })
		m.get(urlOf("web")).wantBody("hi")
	}, func(_ *mesh, cfg *edge.Config) { cfg.MaxConnections = 1 })
}

// A flood is a body without end, which counts what has been taken of it.
type flood struct{ taken atomic.Int64 }

func (f *flood) Read(p []byte) (int, error) {
	f.taken.Add(int64(len(p)))
	return len(p), nil
}

// awaitStall returns once every buffer on the flood's way seems full.
func (f *flood) awaitStall(m *mesh) {
	m.eventually("the flood has stalled", func() bool {
		before := f.taken.Load()
		time.Sleep(100 * time.Millisecond)
		return before > 0 && f.taken.Load() == before
	})
}

func TestAnAppThatNeverReadsHindersNoOtherStreamOnTheConnection(t *testing.T) {
	m := onLoopback(t)
	m.publish("deaf", m.worker.serveConns(func(net.Conn) { <-t.Context().Done() }))
	m.publish("other", m.worker.serve(echoBody))
	m.do(m.client2, m.request("GET", urlOf("other"), nil)).wantBody("")

	var upload flood
	answered := make(chan reply)
	go func() { answered <- m.do(m.client2, m.request("POST", urlOf("deaf"), &upload)) }()
	upload.awaitStall(m)
	body := strings.Repeat("x", 2<<20)
	m.do(m.client2, m.request("POST", urlOf("other"), strings.NewReader(body))).wantBody(body)

	m.sql("DELETE FROM sandboxes WHERE id = 'deaf'")
	if r := <-answered; r.Header.Get("X-Sandmesh-Error") == "" {
		t.Errorf("the stalled upload ended with %d %s", r.StatusCode, r.body)
	}
}

func TestRevocationEndsAStreamWhoseClientDoesNotRead(t *testing.T) {
	m := onLoopback(t)
	for _, client := range []*http.Client{m.client, m.client2} {
		var download flood
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.Copy(w, &download) }))
		response := must(client.Get(urlOf("web")))
		download.awaitStall(m)
		m.sql("UPDATE sandboxes SET access = 'private'")
		m.eventually("the stream has ended", func() bool { return m.edge.Status().Streams == 0 })
		if _, err := io.Copy(io.Discard, response.Body); err == nil {
			t.Error("the download ended as if it were whole")
		}
		response.Body.Close()
	}
}

// The failure is a report of the race detector, or the runtime's own about a map.
func TestAResetDuringEarlyHintsHarmsNoOneElse(t *testing.T) {
	var fields strings.Builder
	for i := range 500 {
		fmt.Fprintf(&fields, "X-%d: a\n", i)
	}
	hints := strings.Repeat("HTTP/1.1 103 Early Hints\n"+fields.String()+"\n", 16)
	m := onLoopback(t)
	m.publish("web", m.worker.serveConns(scripted(func(conn net.Conn, _ string) bool { return write(conn, hints) })))
	m.publish("other", m.worker.serve(says("hi")))
	for range 30 {
		ctx, cancel := context.WithCancel(t.Context())
		ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{Got1xxResponse: func(int, textproto.MIMEHeader) error {
			cancel()
			return nil
		}})
		if response, err := m.client2.Do(m.request("GET", urlOf("web"), nil).WithContext(ctx)); err == nil {
			t.Errorf("the request was not reset, but got %s", m.read(response, nil).body)
		}
		cancel()
	}
	m.do(m.client2, m.request("GET", urlOf("other"), nil)).wantBody("hi")
}
