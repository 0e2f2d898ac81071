package daemon

import (
	"log/slog"
	"net/http"
	"net/netip"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node/internal/dashboard"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// adminRoutes is what admin.listen serves. It changes nothing, and all but the dashboard is open to anyone.
func (d *Daemon) adminRoutes(dash http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", dash)
	health := probe.Health(d.services)
	mux.Handle("GET /healthz", health)
	mux.Handle("GET /readyz", health)
	mux.HandleFunc("GET /metrics", d.serveMetrics)
	return mux
}

func (d *Daemon) newDashboard() *dashboard.Dashboard {
	return dashboard.New(dashboard.Config{
		Key: d.Self.PrivateKey, Now: d.Now, RequireKey: d.api.RequireKey,
		Reader: d.reader, Status: d.fullStatus, Nodes: d.nodes, Hosts: []string{d.Self.Name, d.Settings.Advertise.String()},
		Live: d.mesh.Members.Live, Logs: d.logs, PlainPort: d.PlainPort,
	})
}

// signIn is `sandmesh dashboard`.
func (d *Daemon) signIn(*http.Request) (dashboard.SignIn, error) {
	if d.Admin == nil {
		return dashboard.SignIn{}, refuse(client.CodeConflict, "%s serves no dashboard: set admin.listen", d.Self.Name)
	}
	at, err := netip.ParseAddrPort(d.Admin.Addr().String())
	return dashboard.NewSignIn(d.Self.PrivateKey, at, d.Now()), err
}

// serveMetrics merges the metrics of all the node's services, in whichever processes they run.
func (d *Daemon) serveMetrics(w http.ResponseWriter, r *http.Request) {
	up := prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "sandmesh_service_up", Help: "1 if a service that the node's roles need answered this scrape.",
	}, []string{"service"})
	ready := prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "sandmesh_service_ready", Help: "1 if the service is ready, as `sandmesh status` counts it.",
	}, []string{"service"})
	scrape := prometheus.NewRegistry()
	scrape.MustRegister(up, ready)
	up.WithLabelValues(ipc.Node).Set(1)

	all := prometheus.Gatherers{d.Metrics, scrape}
	var asking sync.WaitGroup
	for _, service := range d.siblings {
		var families []*dto.MetricFamily
		all = append(all, prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return families, nil }))
		asking.Go(func() {
			var err error
			families, err = d.prober.Metrics(r.Context(), service)
			up.WithLabelValues(service).Set(oneIf(err == nil))
		})
	}
	for _, s := range d.services(r.Context()) {
		ready.WithLabelValues(s.Name).Set(oneIf(s.Ready))
	}
	asking.Wait()
	// Builds that differ may disagree about a metric, which must not cost the others.
	promhttp.HandlerFor(all, promhttp.HandlerOpts{
		ErrorHandling: promhttp.ContinueOnError, ErrorLog: slog.NewLogLogger(d.Log.Handler(), slog.LevelDebug),
	}).ServeHTTP(w, r)
}

func oneIf(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
