package edge_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// dialEdge reaches the edge whatever the address: its HTTP listener for port 80, else HTTPS.
func (m *mesh) dialEdge(ctx context.Context, _, addr string) (net.Conn, error) {
	if strings.HasSuffix(addr, ":80") {
		return m.outside.DialContext(ctx, "tcp", m.edge.http)
	}
	return m.outside.DialContext(ctx, "tcp", m.edge.https)
}

func (m *mesh) newClient(http2 bool) *http.Client {
	transport := &http.Transport{
		DialContext: m.dialEdge, TLSClientConfig: m.clientTLS(""), Protocols: new(http.Protocols),
		DisableCompression: true, MaxIdleConnsPerHost: 256, ExpectContinueTimeout: patience,
	}
	transport.Protocols.SetHTTP1(!http2)
	transport.Protocols.SetHTTP2(http2)
	m.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

func (m *mesh) clientTLS(serverName string, protocols ...string) *tls.Config {
	return &tls.Config{RootCAs: m.roots, ServerName: serverName, NextProtos: protocols, CurvePreferences: []tls.CurveID{tls.X25519}}
}

// dialTLS opens a connection to the edge, for a test that speaks for itself.
func (m *mesh) dialTLS(serverName string, protocols ...string) *tls.Conn {
	m.t.Helper()
	raw := must(m.dialEdge(m.t.Context(), "", ""))
	m.t.Cleanup(func() { raw.Close() })
	conn := tls.Client(raw, m.clientTLS(serverName, protocols...))
	m.ok(conn.Handshake())
	return conn
}

// send writes text to a new connection, with HOST and line ends filled in, and returns what comes back.
func (m *mesh) send(name, text string) (*tls.Conn, *bufio.Reader) {
	m.t.Helper()
	conn := m.dialTLS(hostOf(name))
	must(io.WriteString(conn, strings.NewReplacer("HOST", hostOf(name), "\n", "\r\n").Replace(text)))
	return conn, bufio.NewReader(conn)
}

// A reply is a response that has been read to its end.
type reply struct {
	*http.Response
	t    testing.TB
	body string
}

// request makes a request with headers given as name, value, name, value.
func (m *mesh) request(method, url string, body io.Reader, headers ...string) *http.Request {
	r := must(http.NewRequestWithContext(m.t.Context(), method, url, body))
	for pair := range slices.Chunk(headers, 2) {
		r.Header.Add(pair[0], pair[1])
		if pair[0] == "Host" {
			r.Host = pair[1]
		}
	}
	return r
}

func (m *mesh) get(url string, headers ...string) reply {
	m.t.Helper()
	return m.do(m.client, m.request(http.MethodGet, url, nil, headers...))
}

func (m *mesh) post(url, body string, headers ...string) reply {
	m.t.Helper()
	return m.do(m.client, m.request(http.MethodPost, url, strings.NewReader(body), headers...))
}

// do may be called from any goroutine. After a failure, which it reports, the reply has status 0.
func (m *mesh) do(client *http.Client, r *http.Request) reply {
	m.t.Helper()
	return m.read(client.Do(r))
}

func (m *mesh) read(response *http.Response, err error) reply {
	m.t.Helper()
	var body []byte
	if err == nil {
		defer response.Body.Close()
		body, err = io.ReadAll(response.Body)
	}
	if err != nil {
		m.t.Errorf("no whole response: %v", err)
		response = new(http.Response)
	}
	return reply{response, m.t, string(body)}
}

// wantBody expects the app's own 200.
func (r reply) wantBody(body string) reply {
	r.t.Helper()
	if r.StatusCode != http.StatusOK || r.body != body || r.Header.Get("X-Sandmesh-Error") != "" {
		r.t.Errorf("got %d %.300q, want 200 %.300q", r.StatusCode, r.body, body)
	}
	return r
}

// wantError expects the edge's own answer.
func (r reply) wantError(status int, code string) reply {
	r.t.Helper()
	if got := r.Header.Get("X-Sandmesh-Error"); r.StatusCode != status || got != code {
		r.t.Errorf("got %d %q with %.300q, want %d %q", r.StatusCode, got, r.body, status, code)
	}
	return r
}

func (r reply) wantHeader(name string, values ...string) reply {
	r.t.Helper()
	if got := r.Header.Values(name); !slices.Equal(got, values) {
		r.t.Errorf("%s is %q, want %q", name, got, values)
	}
	return r
}
