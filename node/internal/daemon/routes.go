package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/dashboard"
	"github.com/sandmesh/sandmesh/node/internal/explain"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// maxSpread is how long a write of the node's own routes waits for the edges.
const maxSpread = 5 * time.Second

// publicRoutes is what an API key may reach.
func (d *Daemon) publicRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("/", d.unlessRemoved(d.api))
	mux.Handle("GET /v1/status", answer(func(r *http.Request) (client.Status, error) { return d.fullStatus(r.Context()), nil }))
	mux.Handle("GET /v1/nodes", answer(d.listNodes))
	mux.Handle("GET /v1/nodes/{name}", answer(d.getNode))
	mux.Handle("PATCH /v1/nodes/{name}", exchange(d.patchNode))
	return mux
}

// socketRoutes adds what only the host's own operator and services may do.
func (d *Daemon) socketRoutes() http.Handler {
	mux := d.publicRoutes()
	mux.Handle("DELETE /v1/nodes/{name}", answer(func(r *http.Request) (client.Removal, error) {
		return d.remover.removeByName(r.Context(), r.PathValue("name"))
	}))
	mux.Handle("POST "+explain.Path, d.explain)
	mux.Handle("POST "+dashboard.SignInPath, answer(d.signIn))
	mux.Handle("POST "+ipc.PortsPath, answer(d.checkPorts))
	mux.HandleFunc("GET /metrics", d.serveMetrics)
	mux.Handle("GET "+ipc.SessionPath+"{service}", &d.hub)
	mux.Handle("POST "+ipc.UsagePath, fromService(d.takeUsage))
	mux.Handle("POST "+ipc.WakePath, fromService(d.store.RequestWake))
	mux.Handle("POST "+ipc.RecordPath, fromService(d.writeRecord))
	return mux
}

// removalCheck is how often writes make the node ask whether it is still a member.
const removalCheck = time.Second

// unlessRemoved keeps a node that was told of its removal from acknowledging writes that no peer will take.
func (d *Daemon) unlessRemoved(next http.Handler) http.HandlerFunc {
	var removed atomic.Bool
	var checked atomic.Int64 // since start
	start := time.Now().Add(-removalCheck)
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			if now := time.Since(start); now-time.Duration(checked.Load()) >= removalCheck {
				checked.Store(int64(now))
				removed.Store(d.mesh.Removed())
			}
			if removed.Load() {
				api.WriteError(w, refuse(client.CodeForbidden, "%s was removed from the mesh: write through a member", d.Self.Name))
				return
			}
		}
		next.ServeHTTP(w, r)
	}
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

func exchange[In, Out any](handle func(*http.Request, In) (Out, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		answer(func(r *http.Request) (out Out, err error) {
			var in In
			if err := api.ReadJSON(w, r, &in); err != nil {
				return out, err
			}
			return handle(r, in)
		})(w, r)
	}
}

// maxServiceBody holds a usage report of 200,000 busy sandboxes.
const maxServiceBody = 128 << 20

// fromService, unlike [exchange], ignores fields that it does not know: the service may be a newer build.
func fromService[In any](handle func(context.Context, In) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in In
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxServiceBody)).Decode(&in); err != nil {
			api.WriteError(w, refuse(client.CodeInvalid, "body: %v", err))
		} else if err := handle(r.Context(), in); err != nil {
			api.WriteError(w, err)
		} else {
			w.WriteHeader(http.StatusNoContent)
		}
	}
}

func refuse(code, format string, args ...any) error {
	return &client.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// awaitEdges waits until the edges act on all that this node has written so far.
func awaitEdges(ctx context.Context, store *catalog.Store, mesh *gossip.Node) client.Spread {
	ctx, cancel := context.WithTimeout(ctx, maxSpread)
	defer cancel()
	written := catalog.Result{Cursor: store.Cursor()}
	if head := store.Replica().Head(); head.Number > 0 {
		written.Stamps = []catalog.Stamp{head}
	}
	pending, unreachable := mesh.Waiter.Await(ctx, written)
	return client.Spread{Pending: pending, Unreachable: unreachable}
}

func (d *Daemon) takeUsage(ctx context.Context, report catalog.UsageReport) error {
	if d.watch == nil {
		return refuse(client.CodeForbidden, "%s is not a worker", d.Self.Name)
	}
	return d.watch.Report(ctx, report)
}

// writeRecord waits for the edges, as an ACME challenge must be on all of them before the CA asks.
func (d *Daemon) writeRecord(ctx context.Context, w ipc.RecordWrite) (err error) {
	if w.Delete {
		err = d.store.DeleteRecord(ctx, w.Kind, w.Key)
	} else {
		err = d.store.PutRecord(ctx, catalog.Record{Kind: w.Kind, Key: w.Key, Value: w.Value})
	}
	if err == nil {
		_, _ = d.secrets.writeCAFile() // so that it is current when `cert rotate` returns; keepSecrets reports a failure
		awaitEdges(ctx, d.store, d.mesh)
	}
	return err
}
