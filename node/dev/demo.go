package dev

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	_ "embed"
	"fmt"
	"html/template"
	"net"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/serve"
)

const (
	demoID, sleepyID = "demo", "sleepy"
	demoPort         = 8080
	sleepAfter       = 5 * time.Second
	probePause       = 50 * time.Millisecond
	maxProbe         = 2 * time.Second
)

//go:embed demo.html
var demoHTML string

var demoPage = template.Must(template.New("demo").Parse(demoHTML))

// publishDemos starts the two sandboxes, and returns once the first answers through every edge.
func (r *run) publishDemos(ctx context.Context, mesh *Mesh) (err error) {
	api := r.client(founder)
	context.AfterFunc(r.ctx, api.Close)
	if err := r.setDialect(ctx, api); err != nil {
		return err
	}
	events, err := api.Events(r.ctx, "")
	if err != nil {
		return err
	}
	wakes := new(atomic.Int64)
	r.tasks.Go(func() error { return r.orchestrate(api, events, wakes) })

	demo := client.Sandbox{ID: demoID}
	if mesh.DemoHost, err = r.publish(ctx, api, demo, page{mesh.Backhaul, mesh.Relay, demoID, nil}); err != nil {
		return err
	}
	sleepy := client.Sandbox{ID: sleepyID, IdleTimeout: int64(sleepAfter.Seconds()), Wake: true}
	if mesh.SleepyHost, err = r.publish(ctx, api, sleepy, page{mesh.Backhaul, mesh.Relay, sleepyID, wakes}); err != nil {
		return err
	}
	for _, edge := range mesh.Edges {
		if err := awaitDemo(ctx, mesh, edge); err != nil {
			return fmt.Errorf("fetch the demo through %s: %w", edge.Name, err)
		}
	}
	return nil
}

func (r *run) setDialect(ctx context.Context, api *client.Client) error {
	domains, err := api.Domains(ctx)
	if err != nil {
		return err
	}
	domain := client.Domain{Name: Domain}
	if i := slices.IndexFunc(domains, func(d client.Domain) bool { return d.Name == Domain }); i >= 0 {
		domain = domains[i]
	}
	domain.Dialect = cmp.Or(r.Dialect, domain.Dialect)
	_, err = api.PutDomain(ctx, domain)
	return err
}

// publish serves an app on a free port, and returns its host name.
func (r *run) publish(ctx context.Context, api *client.Client, row client.Sandbox, app http.Handler) (string, error) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	r.tasks.Go(func() error { return serve.HTTP(r.ctx, ln, app, r.log) })
	row.Worker, row.Target, row.Access, row.Domain = founder.name, "127.0.0.1", client.Public, Domain
	row.Ports = []client.Port{{Port: demoPort, TargetPort: ln.Addr().(*net.TCPAddr).Port}}
	written, err := api.Put(ctx, row, client.Wait(10*time.Second))
	if err != nil {
		return "", fmt.Errorf("publish %s: %w", row.ID, err)
	}
	u, err := url.Parse(written.URLs[demoPort])
	if err != nil {
		return "", err
	}
	return u.Hostname(), nil
}

// orchestrate is the least that an orchestrator can be: it answers idle with a pause, and wake with a resume.
func (r *run) orchestrate(api *client.Client, events *client.Events, wakes *atomic.Int64) error {
	for {
		event, err := events.Next()
		if err != nil {
			events.Close()
			if r.ctx.Err() != nil {
				return nil
			}
			// A burst of the user's own writes left this reader behind.
			if events, err = api.Events(r.ctx, ""); err != nil {
				return fmt.Errorf("follow the events: %w", err)
			}
			event = missedEvent(r.ctx, api)
		}
		if event.Sandbox != sleepyID || event.Type != client.EventIdle && event.Type != client.EventWake {
			continue
		}
		asleep, state := event.Type == client.EventIdle, client.Paused
		if !asleep {
			state = client.Running
			wakes.Add(1)
		}
		if _, err := api.Patch(r.ctx, sleepyID, client.Patch{State: &state}); err != nil {
			r.log.Warn("cannot change the sleepy sandbox", "state", state, "err", err)
		} else if r.Asleep != nil {
			r.Asleep(asleep)
		}
	}
}

// missedEvent finds in the sleepy sandbox's row what it is waiting for, as no event comes twice.
func missedEvent(ctx context.Context, api *client.Client) client.Event {
	switch row, err := api.Get(ctx, sleepyID); {
	case err != nil: // the user has unpublished it
	case row.Activity.IdleSince != 0:
		return client.Event{Type: client.EventIdle, Sandbox: sleepyID}
	case row.Activity.WakeSince != 0:
		return client.Event{Type: client.EventWake, Sandbox: sleepyID}
	}
	return client.Event{}
}

func awaitDemo(ctx context.Context, mesh *Mesh, edge Edge) error {
	caPEM, err := os.ReadFile(mesh.CAFile)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(caPEM)
	visitor := http.Client{Timeout: maxProbe, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(ctx context.Context, kind, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, kind, edge.HTTPS.String())
		},
	}}
	for {
		resp, err := visitor.Get("https://" + mesh.DemoHost)
		if err == nil {
			resp.Body.Close()
			if resp.StatusCode == http.StatusOK {
				return nil
			}
			err = fmt.Errorf("%s, %s", resp.Status, resp.Header.Get("X-Sandmesh-Error"))
		}
		if !wait.Sleep(ctx, probePause) {
			return err
		}
	}
}

// A page is the app of a demo sandbox. It shows the path by which a request came.
type page struct {
	backhaul, relay, sandbox string
	wakes                    *atomic.Int64 // nil for a sandbox that never sleeps
}

type hop struct{ Name, Place, Role string }

func (p page) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	edge := r.Header.Get("X-Sandmesh-Edge")
	region, _, _ := strings.Cut(edge, "-")
	view := struct {
		Sandbox, Note, RequestID string
		Hops                     []hop
	}{Sandbox: p.sandbox, RequestID: r.Header.Get("X-Request-Id"), Hops: []hop{
		{"you", r.Header.Get("X-Forwarded-For"), "over " + r.Header.Get("X-Forwarded-Proto")},
		{edge, "region " + region, "found the route and signed it"},
		{"WireGuard", p.backhaul, "carried it, with mutual TLS inside"},
		{founder.name, "region " + founder.region, "checked the route; " + p.relay + " relay"},
		{p.sandbox, fmt.Sprint(r.Context().Value(http.LocalAddrContextKey)), "answered"},
	}}
	if p.wakes != nil {
		view.Note = fmt.Sprintf("It is paused after %s without traffic, and a request wakes it. Wakes so far: %d.", sleepAfter, p.wakes.Load())
	}
	w.Header().Set("Cache-Control", "no-store")
	if strings.Contains(r.Header.Get("Accept"), "text/html") {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		_ = demoPage.Execute(w, view) // the visitor has gone
		return
	}
	fmt.Fprintf(w, "Hello from the sandmesh sandbox %q. Your request took this path:\n\n", p.sandbox)
	for i, h := range view.Hops {
		fmt.Fprintf(w, "  %d. %-11s %-16s %s\n", i+1, h.Name, h.Place, h.Role)
	}
	if view.Note != "" {
		fmt.Fprintf(w, "\n%s\n", view.Note)
	}
}
