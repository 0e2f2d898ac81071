// Package probe is how a service shows its status and metrics, whichever
// process it runs in: on a socket of its own in the data directory, such as
// edge.sock. So both can be read while the node is down.
package probe

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/link"
	"github.com/sandmesh/sandmesh/internal/network"
)

// maxWait is how long a service has to answer.
const maxWait = 3 * time.Second

// Needed lists the services that a node with these roles runs, node first.
func Needed(roles identity.Roles, backhaulMode string) []string {
	services := []string{link.Node}
	if roles.Has(identity.Edge|identity.Worker) && backhaulMode != "direct" {
		services = append(services, link.Backhaul)
	}
	if roles.Has(identity.Edge) {
		services = append(services, link.Edge)
	}
	if roles.Has(identity.Worker) {
		services = append(services, link.Forwarder)
	}
	return services
}

// Socket names a service's socket. The node's is the API's.
func Socket(service string) string {
	if service == link.Node {
		return datadir.APISocket
	}
	return service + ".sock"
}

// Route adds what every service serves on its socket.
func Route(mux *http.ServeMux, status func() client.Service, metrics prometheus.Gatherer) {
	mux.HandleFunc("GET /v1/status", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(status()) // the asker has gone
	})
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
}

// A Prober asks the services of one directory.
type Prober struct {
	Dir     datadir.Dir
	Network network.Network
}

// Statuses asks services other than node, all at once. One that does not answer is not ready.
func (p Prober) Statuses(ctx context.Context, services []string) []client.Service {
	statuses := make([]client.Service, len(services))
	var asking sync.WaitGroup
	for i, service := range services {
		asking.Go(func() {
			err := p.get(ctx, service, "/v1/status", "application/json", func(body io.Reader) error {
				return json.NewDecoder(body).Decode(&statuses[i])
			})
			if err != nil {
				statuses[i] = Silent(service, err)
			}
		})
	}
	asking.Wait()
	return statuses
}

// Silent is the status of a service that could not be asked.
func Silent(service string, err error) client.Service {
	if errors.Is(err, datadir.ErrNotRunning) {
		return client.Service{Name: service, Detail: "not running: start it with `sandmesh run " + service + "`"}
	}
	return client.Service{Name: service, Detail: "does not answer: " + err.Error()}
}

// Metrics fetches the metrics of a service. The node's include the others'.
func (p Prober) Metrics(ctx context.Context, service string) (families []*dto.MetricFamily, err error) {
	format := expfmt.NewFormat(expfmt.TypeProtoDelim)
	err = p.get(ctx, service, "/metrics", string(format), func(body io.Reader) error {
		for decoder := expfmt.NewDecoder(body, format); ; {
			family := new(dto.MetricFamily)
			if err := decoder.Decode(family); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			families = append(families, family)
		}
	})
	return families, err
}

func (p Prober) get(ctx context.Context, service, path, accept string, read func(io.Reader) error) error {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	api := client.New(client.Config{Socket: Socket(service), Dial: link.Dialer(p.Dir, p.Network, Socket(service))})
	defer api.Close()
	body, err := api.Stream(ctx, http.MethodGet, path, nil, func(r *http.Request) { r.Header.Set("Accept", accept) })
	if err != nil {
		return err
	}
	defer body.Close()
	return read(body)
}
