package api

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// A publisher stores writes, and waits for other nodes to act on them if the request asks for that.
type publisher struct {
	Writer
	reader   *catalog.Reader
	await    func(context.Context, catalog.Result) (pending, unreachable []string)             // is [Config.Await]
	unserved func(context.Context, []string) (id string, cause *client.Error, silent []string) // is [Config.Unserved]
}

// remove serves a DELETE.
func (p *publisher) remove(w http.ResponseWriter, r *http.Request, kind, key string, del func(*catalog.Tx, string) error) error {
	write, err := p.Update(r.Context(), func(tx *catalog.Tx) error { return del(tx, key) })
	if err != nil {
		return named(err, kind, key)
	}
	status, spread := p.spread(r, write)
	WriteJSON(w, status, spread)
	return nil
}

// An unservedError says that a write is stored, but that its row cannot be served.
type unservedError struct {
	Code    string       `json:"code"`
	Message string       `json:"message"`
	Row     *sandboxJSON `json:"row,omitempty"`
}

func (e *unservedError) Error() string { return e.Message }

// spread waits for a write as long as the request's wait parameter says, and returns the status to answer with.
// If the write put sandboxes, use [publisher.spreadSandboxes].
func (p *publisher) spread(r *http.Request, write catalog.Result) (int, client.Spread) {
	ctx, cancel, waits := waitOf(r)
	if !waits {
		return http.StatusOK, client.Spread{}
	}
	defer cancel()
	return spreadOf(p.await(ctx, write))
}

// spreadSandboxes is [publisher.spread], and meanwhile asks the workers whether they can serve the rows.
func (p *publisher) spreadSandboxes(r *http.Request, write catalog.Result) (int, client.Spread, error) {
	ctx, cancel, waits := waitOf(r)
	if !waits {
		return http.StatusOK, client.Spread{}, nil
	}
	defer cancel()
	var pending, unreachable []string
	var awaiting sync.WaitGroup
	awaiting.Go(func() { pending, unreachable = p.await(ctx, write) })
	ids := slices.Sorted(maps.Keys(write.Versions))
	id, cause, silent := p.unserved(ctx, ids)
	awaiting.Wait()
	// A claim can reach its worker ahead of the writes that displace its rivals. By now the worker has those too.
	if cause != nil && cause.Code == client.CodeTargetTaken && ctx.Err() == nil {
		id, cause, silent = p.unserved(ctx, ids)
	}

	silent = slices.DeleteFunc(silent, func(name string) bool { return slices.Contains(unreachable, name) })
	pending = append(pending, silent...)
	slices.Sort(pending)
	status, spread := spreadOf(slices.Compact(pending), unreachable)
	if cause == nil {
		return status, spread, nil
	}
	who := callerOf(r)
	if who.project != "" && cause.Code == client.CodeTargetTaken { // the cause names the rival, which may be another project's
		cause = refuse(cause.Code, "another sandbox has its target")
	}
	answer := &unservedError{Code: cause.Code, Message: fmt.Sprintf("sandbox %q is stored, but cannot be served: %s", id, cause.Message)}
	if row, err := lookUpSandbox(p.reader, id); err == nil && who.sees(row.Project) { // it may have been deleted since
		row.Activity, row.Spread, answer.Row = nil, spread, who.redact(row)
	}
	return 0, spread, answer
}

func waitOf(r *http.Request) (_ context.Context, _ context.CancelFunc, waits bool) {
	if r.URL.RawQuery == "" {
		return nil, nil, false
	}
	wait, err := time.ParseDuration(r.URL.Query().Get("wait"))
	if err != nil { // absent: checkParams let no other kind through
		return nil, nil, false
	}
	ctx, cancel := context.WithTimeout(r.Context(), wait)
	return ctx, cancel, true
}

func spreadOf(pending, unreachable []string) (int, client.Spread) {
	spread := client.Spread{Pending: orEmpty(pending), Unreachable: orEmpty(unreachable)}
	if len(pending) > 0 {
		return http.StatusAccepted, spread
	}
	return http.StatusOK, spread
}
