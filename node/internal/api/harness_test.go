package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const web = `{"worker": "w1", "target": "10.8.0.2", "ports": [3000]}`

// A node is a real catalog behind the API. The host "socket" reaches it with no
// key, and "remote" as api.listen does. Every answer is checked against openapi.json.
type node struct {
	*Server
	*client.Client
	t       testing.TB
	ctx     context.Context
	metrics *prometheus.Registry
	conns   pipeListener
}

// story runs a test on virtual time, against a control node that has founded mesh.test.
func story(t *testing.T, test func(*testing.T, *node)) {
	synctest.Test(t, func(t *testing.T) { test(t, found(t)) })
}

func found(t testing.TB) *node {
	n := start(t, identity.Grant{Name: "n1", Roles: identity.Control | identity.Worker}, true)
	n.want(200, "PUT /v1/domains/mesh.test", `{}`)
	return n
}

func start(t testing.TB, grant identity.Grant, synced bool) *node {
	t.Helper()
	authority, err := identity.NewAuthority()
	check(t, err)
	self, err := authority.Enrol(grant)
	check(t, err)
	store, err := catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: synced, Volatile: true})
	check(t, err)

	ctx, stop := context.WithCancel(context.Background())
	n := &node{t: t, ctx: ctx, metrics: prometheus.NewRegistry(), conns: pipeListener{ctx, make(chan net.Conn)}}
	n.Server = New(Config{
		Store: store, Self: self, Metrics: n.metrics,
		Await:    func(context.Context, catalog.Result) (_, _ []string) { return nil, nil },
		Touch:    store.Touch,
		Fetch:    func(context.Context, string, string) error { return nil },
		Unserved: func(context.Context, []string) (_ string, _ *client.Error, _ []string) { return "", nil, nil },
	})
	n.Client = client.New(client.Config{URL: "http://socket", Dial: n.conns.dial})
	mux := http.NewServeMux()
	mux.Handle("socket/", n.Server)
	mux.Handle("remote/", n.RequireKey(n.Server))
	server := &http.Server{Handler: mux, BaseContext: func(net.Listener) context.Context { return ctx }}

	var running sync.WaitGroup
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			running.Add(1)
		case http.StateClosed:
			running.Done()
		}
	}
	running.Go(func() { _ = store.Run(ctx) })
	running.Go(func() { _ = server.Serve(n.conns) })
	t.Cleanup(func() {
		stop()
		server.Close()
		running.Wait()
		check(t, store.Close())
	})
	return n
}

// pipeListener's connections hold no bytes, so a reader that stops is felt at once.
type pipeListener struct {
	ctx   context.Context
	conns chan net.Conn
}

func (l pipeListener) dial(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	select {
	case l.conns <- far:
		return near, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (l pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.ctx.Done():
		return nil, net.ErrClosed
	}
}

func (pipeListener) Close() error   { return nil }
func (pipeListener) Addr() net.Addr { return &net.UnixAddr{} }

// An answer is a decoded body.
type answer map[string]any

// at returns the JSON text of a value, such as at("error.field").
func (a answer) at(path string) string {
	var value any = map[string]any(a)
	for name := range strings.SplitSeq(path, ".") {
		object, _ := value.(map[string]any)
		value = object[name]
	}
	var text strings.Builder
	_ = newEncoder(&text).Encode(value)
	return strings.TrimSpace(text.String())
}

func (a answer) text(path string) string { return strings.Trim(a.at(path), `"`) }

// open sends a request such as "GET /v1/links", with headers as "Name: value".
// With an Authorization header it goes to the remote side.
func (n *node) open(request, body string, headers ...string) *http.Response {
	n.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(n.ctx, method, "http://socket"+path, strings.NewReader(body))
	check(n.t, err)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Add(name, value)
		if name == "Authorization" {
			req.Host = "remote"
		}
	}
	resp, err := (&http.Transport{DialContext: n.conns.dial}).RoundTrip(req)
	check(n.t, err)
	return resp
}

// want sends a request as open does, and insists on a status.
func (n *node) want(status int, request, body string, headers ...string) answer {
	n.t.Helper()
	resp := n.open(request, body, headers...)
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	check(n.t, err)
	if resp.StatusCode != status {
		n.t.Fatalf("%s %.200s = %d %s, want %d", request, body, resp.StatusCode, data, status)
	}
	a := decodeAnswer(n.t, data)
	check(n.t, conforms(map[string]any(a), n.answerSchema(resp), request))
	return a
}

func decodeAnswer(t testing.TB, data []byte) (a answer) {
	t.Helper()
	dec := json.NewDecoder(strings.NewReader(string(data)))
	dec.UseNumber()
	check(t, dec.Decode(&a))
	return a
}

// counted returns the value of a counter with one label.
func (n *node) counted(name, label string) float64 {
	families, err := n.metrics.Gather()
	check(n.t, err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() == name && metric.GetLabel()[0].GetValue() == label {
				return metric.GetCounter().GetValue()
			}
		}
	}
	return 0
}

func (n *node) sql(statement string, args ...any) {
	n.t.Helper()
	_, err := n.SQL(n.ctx, []client.Statement{{SQL: statement, Args: args}})
	check(n.t, err)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func wantCode(t *testing.T, err error, code string) {
	t.Helper()
	if refusal, ok := errors.AsType[*client.Error](err); !ok || refusal.Code != code {
		t.Errorf("got %v, want an error with code %s", err, code)
	}
}
