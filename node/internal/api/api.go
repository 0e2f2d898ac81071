// Package api serves the routes that an orchestrator uses: sandboxes, SQL,
// events, domains, hosts, links, projects, secrets and API keys. It translates between HTTP and the
// catalog, which alone judges rows. openapi.json describes every route.
package api

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
)

//go:embed openapi.json
var openAPI []byte

// Config is what a [Server] needs.
type Config struct {
	Store *catalog.Store
	Self  *identity.Self

	// Writer takes the writes of rows. With nil, the store does.
	Writer Writer
	// Fetch stores what other nodes hold of a sandbox that this one lacks, and that a PUT places on worker.
	Fetch func(ctx context.Context, id, worker string) error
	// Unserved returns the first of some sandboxes that its worker cannot serve, and the workers that did not say in time.
	Unserved func(ctx context.Context, ids []string) (id string, cause *client.Error, silent []string)
	// Await returns once the nodes that route by a write have acted on it, or ctx ends.
	Await func(ctx context.Context, write catalog.Result) (pending, unreachable []string)
	// Touch restarts a sandbox's idle clock.
	Touch func(ctx context.Context, id string) error
	// Logs gathers recent entries from the mesh, of what began at since, in Unix milliseconds, or later.
	Logs func(ctx context.Context, q client.LogQuery, since int64) (client.Logs, error)

	Log     *slog.Logger
	Now     func() time.Time
	Metrics prometheus.Registerer
}

// A Writer makes writes as a [catalog.Store] does, except that it may call fn more than once.
type Writer interface {
	Update(ctx context.Context, fn func(*catalog.Tx) error) (catalog.Result, error)
	Exec(ctx context.Context, statements ...catalog.Statement) (catalog.Result, error)
}

// A Server is the API's handler. It trusts its caller, as the socket's file
// mode is the guard there; on a network, put it behind [Server.RequireKey].
//
// It routes, and handles the rows that need only the catalog. Each route that has state of its own has a type of its own.
type Server struct {
	Config
	reader    *catalog.Reader
	mux       *http.ServeMux
	auth      authenticator
	publisher *publisher
	feed      *Feed

	streams *eventStreams
	keys    *keyRoutes
	secrets *secretRoutes
	sql     *sqlRoute

	pages, logReads    turns
	requests, refusals *prometheus.CounterVec
}

// A route is one operation.
type route struct {
	method, path string
	serve        func(http.ResponseWriter, *http.Request) error
	params       []string // the query parameters that it takes
}

func (s *Server) routes() []route {
	wait := []string{"wait"}
	return []route{
		{"GET", "/v1/sandboxes", paged(s.pages, s.listSandboxes), []string{"project", "worker", "label", "after", "limit"}},
		{"GET", "/v1/sandboxes/{id}", s.getSandbox, nil},
		{"PUT", "/v1/sandboxes/{id}", s.putSandbox, wait},
		{"PATCH", "/v1/sandboxes/{id}", s.patchSandbox, wait},
		{"DELETE", "/v1/sandboxes/{id}", s.deleteSandbox, wait},
		{"POST", "/v1/sandboxes/{id}/touch", s.touchSandbox, nil},
		{"GET", "/v1/sandboxes/{id}/egress", s.explainEgress, []string{"to"}},

		{"POST", sqlPath, s.sql.serve, wait},
		{"GET", "/v1/events", s.streams.serve, []string{"after", "project", "sandbox", "type", "heartbeat"}},
		{"GET", "/v1/logs", paged(s.logReads, s.listLogs), []string{"project", "sandbox", "request_id", "errors", "kind", "after", "limit"}},
		{"GET", "/v1/usage", paged(s.pages, s.listUsage), []string{"project", "ended_after", "after", "limit"}},

		{"GET", "/v1/domains", paged(s.pages, s.listDomains), nil},
		{"GET", "/v1/domains/{name}", s.getDomain, nil},
		{"PUT", "/v1/domains/{name}", s.writeDomain, wait},
		{"PATCH", "/v1/domains/{name}", s.writeDomain, wait},
		{"DELETE", "/v1/domains/{name}", s.deleteDomain, []string{"wait", "force"}},

		{"GET", "/v1/hosts", paged(s.pages, s.listHosts), []string{"project", "after", "limit"}},
		{"GET", "/v1/hosts/{name}", s.getHost, nil},
		{"PUT", "/v1/hosts/{name}", s.writeHost, wait},
		{"PATCH", "/v1/hosts/{name}", s.writeHost, wait},
		{"DELETE", "/v1/hosts/{name}", s.deleteHost, wait},

		{"GET", "/v1/links", paged(s.pages, s.listLinks), []string{"project", "sandbox", "after", "limit"}},
		{"POST", "/v1/links", s.createLink, wait},
		{"GET", "/v1/links/{token_sha256}", s.getLink, nil},
		{"PATCH", "/v1/links/{token_sha256}", s.extendLink, wait},
		{"DELETE", "/v1/links/{token_sha256}", s.deleteLink, wait},

		{"GET", "/v1/projects", paged(s.pages, s.listProjects), []string{"after", "limit"}},
		{"GET", "/v1/projects/{name}", s.getProject, nil},
		{"PUT", "/v1/projects/{name}", s.writeProject, wait},
		{"PATCH", "/v1/projects/{name}", s.writeProject, wait},
		{"DELETE", "/v1/projects/{name}", s.deleteProject, wait},

		{"GET", "/v1/secrets", paged(s.pages, s.secrets.list), []string{"project", "after", "limit"}},
		{"GET", "/v1/secrets/{name}", s.secrets.get, []string{"project"}},
		{"PUT", "/v1/secrets/{name}", s.secrets.put, []string{"project", "wait"}},
		{"DELETE", "/v1/secrets/{name}", s.secrets.delete, []string{"project", "wait"}},

		{"GET", "/v1/apikeys", s.keys.list, nil},
		{"POST", "/v1/apikeys", s.keys.create, nil},
		{"DELETE", "/v1/apikeys/{name}", s.keys.delete, nil},

		{"GET", "/v1/openapi.json", serveOpenAPI, nil},
	}
}

// New returns a handler for every path: what it has no route for gets an error in the API's format.
func New(config Config) *Server {
	config.Log = cmp.Or(config.Log, slog.New(slog.DiscardHandler))
	if config.Now == nil {
		config.Now = time.Now
	}
	if config.Writer == nil {
		config.Writer = config.Store
	}
	counter := func(name, help, label string) *prometheus.CounterVec {
		opts := prometheus.CounterOpts{Name: "sandmesh_api_" + name, Help: help}
		return promauto.With(config.Metrics).NewCounterVec(opts, []string{label})
	}
	reader := config.Store.Reader()
	s := &Server{
		Config:    config,
		reader:    reader,
		mux:       http.NewServeMux(),
		auth:      authenticator{config.Store, config.Now},
		publisher: &publisher{Writer: config.Writer, reader: reader, await: config.Await, unserved: config.Unserved},
		feed:      NewFeed(config.Store),
		pages:     newTurns("pages", maxPages),
		logReads:  newTurns("reads of logs", maxLogReads),
		requests:  counter("requests_total", "Requests, by route.", "route"),
		refusals:  counter("refusals_total", "Requests that got an error, by its code.", "code"),
	}
	drops := counter("event_streams_dropped_total", "Event streams that the node ended, by reason.", "reason")
	s.streams = &eventStreams{feed: s.feed, auth: s.auth, drops: drops, log: config.Log}
	s.keys = newKeyRoutes(config)
	s.secrets = newSecretRoutes(config, s.publisher)
	s.sql = &sqlRoute{store: config.Store, publisher: s.publisher, feed: s.feed, large: newTurns("large SQL requests", maxLargeSQL)}

	methods := map[string][]string{} // by path
	for _, rt := range s.routes() {
		s.mux.Handle(rt.method+" "+rt.path, s.handler(rt))
		methods[rt.path] = append(methods[rt.path], rt.method)
	}
	for path, allowed := range methods {
		s.mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
			allow := strings.Join(allowed, ", ")
			w.Header().Set("Allow", allow)
			s.fail(w, r, refuse(client.CodeMethodNotAllowed, "%s takes %s, not %s", path, allow, r.Method))
		})
	}
	s.mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		s.fail(w, r, refuse(client.CodeNotFound, "no route %s %s here: /v1/openapi.json lists them", r.Method, r.URL.Path))
	})
	return s
}

func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) { s.mux.ServeHTTP(w, r) }

func (s *Server) handler(rt route) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		s.requests.WithLabelValues(r.Pattern).Inc()
		err := checkParams(r, rt.params)
		if err == nil {
			err = checkSynced(s.Store)
		}
		if err == nil {
			err = rt.serve(w, r)
		}
		if err != nil {
			s.fail(w, r, err)
		}
	}
}

func isRead(r *http.Request) bool { return r.Method == http.MethodGet || r.Method == http.MethodHead }

// checkSynced keeps a half-filled catalog from passing for the truth: an
// orchestrator would take a missing row for a deleted one.
func checkSynced(store *catalog.Store) error {
	if !store.Ready() {
		return catalog.ErrNotReady
	}
	return nil
}

// fail answers with an error, and counts it.
func (s *Server) fail(w http.ResponseWriter, r *http.Request, err error) {
	if unserved, ok := errors.AsType[*unservedError](err); ok {
		s.refusals.WithLabelValues(unserved.Code).Inc()
		WriteJSON(w, statusOf[unserved.Code], map[string]*unservedError{"error": unserved})
		return
	}
	refusal := Refusal(err)
	s.refusals.WithLabelValues(refusal.Code).Inc()
	if refusal.Code == client.CodeInternal {
		s.Log.Error("API request failed", "route", r.Pattern, "err", err)
	}
	WriteError(w, refusal)
}

func serveOpenAPI(w http.ResponseWriter, _ *http.Request) error {
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(openAPI) // the client has gone
	return nil
}
