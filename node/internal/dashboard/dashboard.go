// Package dashboard is the read-only web page on admin.listen: nodes, sandboxes
// and their recent requests. Its files are embedded as they are, and load nothing else.
// They hold no data, and are served to anyone; all that they fetch needs a sign-in or an API key.
package dashboard

import (
	"context"
	"embed"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/logs"
)

//go:embed static
var static embed.FS

// policy lets the page run its own script and nothing else, even if a label were ever taken for markup.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// Config is what a [Dashboard] needs.
type Config struct {
	Key identity.PrivateKey // the node's, which signs sign-ins
	Now func() time.Time
	// RequireKey passes on the requests that bear an API key.
	RequireKey func(http.Handler) http.Handler

	Reader *catalog.Reader
	Status func(context.Context) client.Status
	Nodes  func(context.Context) ([]client.Node, error)
	Live   func(node string) bool
	Logs   Logs
	// PlainPort, if it is not nil and gives a port, is where an edge on this host serves sandboxes
	// without TLS. Links under .localhost then lead there, as no browser trusts the mesh's own CA.
	PlainPort func() uint16
	// Hosts are the names that it answers to, beside localhost and the address that a request arrives at.
	Hosts []string
}

// Logs is the part of a [logs.Mesh] that the dashboard uses.
type Logs interface {
	ReadNear(ctx context.Context, q client.LogQuery, worker string) (client.Logs, error)
	Failures(ctx context.Context, within time.Duration) (logs.Failures, error)
}

// failureWindow is how far back the overview counts failures. overview.js names it in a heading.
const failureWindow = 15 * time.Minute

// A Dashboard is an [http.Handler] for the paths "/" and "/dashboard/".
type Dashboard struct {
	config Config
	mux    *http.ServeMux
}

// New returns a dashboard.
func New(config Config) *Dashboard {
	d := &Dashboard{config: config, mux: http.NewServeMux()}
	d.mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) { http.ServeFileFS(w, r, static, "static/page.html") })
	d.mux.HandleFunc("GET /dashboard/{file}", func(w http.ResponseWriter, r *http.Request) {
		http.ServeFileFS(w, r, static, "static/"+r.PathValue("file"))
	})
	for name, handler := range map[string]http.HandlerFunc{
		"overview":  d.serveOverview,
		"sandboxes": answer(d.listSandboxes),
		"sandbox":   answer(d.getSandbox),
		"logs":      answer(d.listLogs),
		"failures":  answer(func(r *http.Request) (logs.Failures, error) { return config.Logs.Failures(r.Context(), failureWindow) }),
	} {
		d.mux.Handle("GET /dashboard/"+name, d.requireSignIn(handler))
	}
	return d
}

func answer[Out any](handle func(*http.Request) (Out, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if out, err := handle(r); err != nil {
			api.WriteError(w, err)
		} else {
			api.WriteJSON(w, http.StatusOK, out)
		}
	}
}

func (d *Dashboard) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !d.isOwnHost(r) {
		http.Error(w, "The dashboard does not answer to this host name. Use localhost, or the address in admin.listen.", http.StatusForbidden)
		return
	}
	h := w.Header()
	h.Set("Content-Security-Policy", policy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cache-Control", "no-store")
	d.mux.ServeHTTP(w, r)
}

// isOwnHost keeps out a web page that points its own name at this address.
// Names below localhost do not count: under `sandmesh dev` they are the sandboxes'.
func (d *Dashboard) isOwnHost(r *http.Request) bool {
	host, _, err := net.SplitHostPort(r.Host)
	if err != nil {
		host = strings.Trim(r.Host, "[]")
	}
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	if host == "localhost" || host != "" && slices.ContainsFunc(d.config.Hosts, func(own string) bool { return strings.EqualFold(own, host) }) {
		return true
	}
	addr, err := netip.ParseAddr(host)
	if err != nil {
		return false
	}
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return addr.IsLoopback() || ok && local.AddrPort().Addr().Unmap() == addr.Unmap()
}

type overview struct {
	Status    client.Status `json:"status"`
	Nodes     []client.Node `json:"nodes"`
	Sandboxes int64         `json:"sandboxes"`
}

func (d *Dashboard) serveOverview(w http.ResponseWriter, r *http.Request) {
	o := overview{Status: d.config.Status(r.Context())}
	// A node that cannot read its catalog says why in its status, which is then all the more worth showing.
	o.Nodes, _ = d.config.Nodes(r.Context())
	o.Sandboxes, _ = d.config.Reader.Count(catalog.Query{})
	api.WriteJSON(w, http.StatusOK, o)
}
