package wstunnel

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/x509"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// serve runs a stand-in for an edge, which hands each tunnel to the app.
func serve(t *testing.T, app func(*Conn)) *Client {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Sec-WebSocket-Protocol") != Subprotocol || r.Header.Get("X-Sandmesh-Token") != "secret" {
			w.Header().Set("X-Sandmesh-Error", "token_invalid")
			http.Error(w, `{"error": {"code": "token_invalid", "message": "wrong token"}}`, http.StatusForbidden)
			return
		}
		conn, err := Accept(r.Method, r.Header, func(answer http.Header) (net.Conn, error) {
			maps.Copy(w.Header(), answer)
			w.WriteHeader(http.StatusSwitchingProtocols)
			raw, _, err := http.NewResponseController(w).Hijack()
			return raw, err
		})
		if err == nil {
			defer conn.Close()
			app(conn)
		}
	}))
	t.Cleanup(server.Close)
	u, err := ParseURL(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	client := &Client{URL: u, Token: "secret", Roots: x509.NewCertPool()}
	client.Roots.AddCert(server.Certificate())
	return client
}

func nothing() error { return nil }

func TestTheAnswerFollowsTheEndOfInput(t *testing.T) {
	client := serve(t, func(c *Conn) {
		if all, err := io.ReadAll(c); err == nil {
			_, _ = c.Write(all)
		}
	})
	sent := make([]byte, 1<<20)
	_, _ = rand.Read(sent)
	var got bytes.Buffer
	if err := client.Pipe(t.Context(), bytes.NewReader(sent), &got, nothing); err != nil || !bytes.Equal(got.Bytes(), sent) {
		t.Fatalf("%d bytes came back: %v", got.Len(), err)
	}
}

func TestInputFlowsOnAfterTheAppHasFinished(t *testing.T) {
	received := make(chan string, 1)
	client := serve(t, func(c *Conn) {
		_ = c.CloseWrite()
		all, _ := io.ReadAll(c)
		received <- string(all)
	})
	in, late := io.Pipe()
	err := client.Pipe(t.Context(), in, io.Discard, func() error {
		_, _ = io.WriteString(late, "late")
		return late.Close()
	})
	if got := <-received; err != nil || got != "late" {
		t.Fatalf("the app got %q: %v", got, err)
	}
}

func TestACutIsNoCleanEnd(t *testing.T) {
	client := serve(t, func(c *Conn) {
		_, _ = io.WriteString(c, "half")
		c.Abort()
	})
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	reports := make(chan error, 2)
	go func() { reports <- client.Serve(ctx, ln, func(err error) { reports <- err }) }()

	conn, err := net.Dial("tcp", ln.Addr().String())
	if err == nil {
		defer conn.Close()
		_, err = io.ReadAll(conn)
	}
	if report := <-reports; err == nil || !strings.Contains(report.Error(), "cut") {
		t.Errorf("the local client saw %v, and the user %v", err, report)
	}
	stop()
	if <-reports != nil {
		t.Error("Serve failed at its end")
	}
}

func TestErrorsNameTheCauseAndNoToken(t *testing.T) {
	for want, spoil := range map[string]func(*Client){
		"token_invalid: wrong token": func(c *Client) { c.Token = "wrong" },
		"--cacert":                   func(c *Client) { c.Roots = x509.NewCertPool() },
		"no sandmesh edge":           func(c *Client) { c.URL.Scheme = "http" },
	} {
		client := serve(t, func(*Conn) {})
		client.URL.RawQuery = "sandmesh_token=hunter2"
		spoil(client)
		if _, err := client.Dial(t.Context()); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("want an error with %q, got %v", want, err)
		}
	}
}
