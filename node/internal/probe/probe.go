// Package probe is how a service shows its status and metrics, whichever
// process it runs in: on a socket of its own in the data directory, such as
// edge.sock. So both can be read while the node is down.
package probe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// maxWait is how long a service has to answer.
const maxWait = 3 * time.Second

// Needed lists the services that a node with these roles and this config runs, node first.
func Needed(roles identity.Roles, c *config.Config) []string {
	services := []string{ipc.Node}
	if roles.Has(identity.Edge|identity.Worker) && c.Backhaul.Mode != "direct" {
		services = append(services, ipc.Backhaul)
	}
	if roles.Has(identity.Edge) {
		services = append(services, ipc.Edge)
	}
	if roles.Has(identity.Worker) {
		services = append(services, ipc.Forwarder)
	}
	if roles.Has(identity.Worker) && len(c.Egress.Networks) > 0 {
		services = append(services, ipc.Egress)
	}
	return services
}

// Socket names a service's socket. The node's is the API's.
func Socket(service string) string {
	if service == ipc.Node {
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

const devicePath = "/v1/device"

// RouteDevice adds what the backhaul service alone can see, for [Prober.Device].
func RouteDevice(mux *http.ServeMux, b *backhaul.Backhaul) {
	mux.HandleFunc("GET "+devicePath, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(b.Status()) // the asker has gone
	})
}

// A Prober asks the services of one directory.
type Prober struct {
	Dir     datadir.Dir
	Network network.Network
}

// Client returns a client of a service's socket, for the caller to close.
func (p Prober) Client(service string) *client.Client {
	return client.New(client.Config{Socket: Socket(service), Dial: p.dialer(service)})
}

func (p Prober) dialer(service string) network.DialFunc {
	return ipc.Dialer(p.Dir, p.Network, Socket(service))
}

// Ask makes one call on a service's socket, as [client.Client.Do] does.
func (p Prober) Ask(ctx context.Context, service, method, path string, in, out any) error {
	api := p.Client(service)
	defer api.Close()
	return api.Do(ctx, method, path, in, out)
}

// Statuses asks services other than node, all at once. One that does not answer is not ready.
func (p Prober) Statuses(ctx context.Context, services []string) []client.Service {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	statuses := make([]client.Service, len(services))
	var asking sync.WaitGroup
	for i, service := range services {
		asking.Go(func() {
			if err := p.Ask(ctx, service, http.MethodGet, "/v1/status", nil, &statuses[i]); err != nil {
				statuses[i] = p.Silent(service, err)
			}
		})
	}
	asking.Wait()
	return statuses
}

// Silent is the status of a service that could not be asked.
func (p Prober) Silent(service string, err error) client.Service {
	if errors.Is(err, datadir.ErrNotRunning) {
		return client.Service{Name: service, Detail: "not running: start it with `" + p.Dir.StartCommand(service) + "`"}
	}
	return client.Service{Name: service, Detail: "does not answer: " + err.Error()}
}

// ReloadWarnings has a line for each process whose last reload failed.
func ReloadWarnings(services []client.Service) (warnings []string) {
	failed := map[int][]client.Service{}
	for _, s := range services {
		if s.ReloadError != "" {
			failed[s.PID] = append(failed[s.PID], s)
		}
	}
	for _, pid := range slices.Sorted(maps.Keys(failed)) {
		var names []string
		for _, s := range failed[pid] {
			names = append(names, s.Name)
		}
		warnings = append(warnings, fmt.Sprintf("the last reload of %s failed, and the old process serves on: %s", strings.Join(names, ", "), failed[pid][0].ReloadError))
	}
	return warnings
}

// Device asks the backhaul service for the state of its device.
func (p Prober) Device(ctx context.Context) (status backhaul.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	err = p.Ask(ctx, ipc.Backhaul, http.MethodGet, devicePath, nil, &status)
	return status, err
}

// Metrics fetches the metrics of a service. The node's include the others'.
func (p Prober) Metrics(ctx context.Context, service string) (families []*dto.MetricFamily, err error) {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://sandmesh/metrics", nil)
	if err != nil {
		return nil, err
	}
	format := expfmt.NewFormat(expfmt.TypeProtoDelim)
	req.Header.Set("Accept", string(format))
	transport := &http.Transport{DialContext: p.dialer(service), DisableKeepAlives: true, DisableCompression: true}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("scrape %s: %s", service, resp.Status)
	}
	for decoder := expfmt.NewDecoder(resp.Body, format); ; {
		family := new(dto.MetricFamily)
		if err := decoder.Decode(family); errors.Is(err, io.EOF) {
			return families, nil
		} else if err != nil {
			return families, err
		}
		families = append(families, family)
	}
}
