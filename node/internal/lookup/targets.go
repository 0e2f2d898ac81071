package lookup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/forwarder"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

const (
	// maxJudged is how many sandboxes [Service.Unserved] looks at.
	maxJudged = maxBatch

	// maxArrival is how long a worker waits for the rows that it is asked about.
	maxArrival = 5 * time.Second
	// askAgain is the pause before a worker that did not answer is asked again.
	askAgain = 300 * time.Millisecond
	// maxReason bounds what a worker can put into another node's error.
	maxReason = 1000
)

// A version names a sandbox as the asker holds it. The question can overtake the write,
// so the worker answers only once it holds that version or a later one.
type version struct {
	ID        string          `json:"id"`
	Life      catalog.Stamp   `json:"life"`
	Placement catalog.Version `json:"placement"`
	Access    catalog.Stamp   `json:"access"`
}

// arrived reports whether an entry shows this version, or what came after it.
func (v version) arrived(e catalog.Entry) bool {
	if s := e.Sandbox; s != nil && s.Life == v.Life {
		return !v.Placement.After(s.Placement.Version) && !v.Access.After(s.Access.Stamp)
	}
	return e.Covered || !v.Life.After(e.Ended) || e.Sandbox != nil && e.Sandbox.Life.After(v.Life)
}

// verdicts says why a worker cannot serve some sandboxes, by id. It leaves out those that it can.
type verdicts map[string]*client.Error

// answerTargets leaves the verdicts to the forwarder, which has the settings that are in force.
func (s *Service) answerTargets(ctx context.Context, versions []version) (refused verdicts, err error) {
	ctx, cancel := context.WithTimeout(ctx, maxArrival)
	defer cancel()
	var ids []string
	for _, v := range versions {
		sandbox, err := s.awaitVersion(ctx, v)
		if err != nil {
			return nil, err
		}
		if sandbox != nil { // or else a later write has made the question moot
			ids = append(ids, v.ID)
		}
	}
	err = s.Prober.Ask(ctx, ipc.Forwarder, http.MethodPost, TargetsPath, targetsRequest{ids}, &refused)
	if ctx.Err() == nil && err != nil {
		return nil, nil // a forwarder that is down shows as pending, and one of the first release cannot say
	}
	return refused, err
}

// TargetsPath is the route on forwarder.sock.
const TargetsPath = "/v1/targets"

type targetsRequest struct {
	IDs []string `json:"ids"`
}

// ForForwarder serves [TargetsPath].
func ForForwarder(worker string, reader *catalog.Reader, targets *forwarder.Targets) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var req targetsRequest
		if err := api.ReadJSON(w, r, &req); err != nil {
			api.WriteError(w, err)
			return
		}
		refused := verdicts{}
		for _, id := range req.IDs {
			sandbox, err := reader.Sandbox(id)
			if err != nil || sandbox.Placement.Paused || sandbox.Placement.Worker != worker {
				continue
			}
			switch err := targets.Check(sandbox); {
			case errors.Is(err, forwarder.ErrTargetNotAllowed):
				refused[id] = &client.Error{Code: client.CodeTargetNotAllowed, Message: err.Error()}
			case errors.Is(err, forwarder.ErrTargetTaken):
				refused[id] = &client.Error{Code: client.CodeTargetTaken, Message: err.Error()}
			}
		}
		api.WriteJSON(w, http.StatusOK, refused)
	}
}

func (s *Service) awaitVersion(ctx context.Context, v version) (*catalog.Sandbox, error) {
	for ctx.Err() == nil {
		cursor := s.Store.Cursor()
		entry, err := s.reader.Lookup(v.ID, v.Life)
		if err != nil || v.arrived(entry) {
			return entry.Sandbox, err
		}
		s.Store.Wait(ctx, cursor)
	}
	return nil, fmt.Errorf("wait for %s: %w", v.ID, ctx.Err())
}

func (s *Service) askWorker(ctx context.Context, worker string, versions []version) (verdicts, error) {
	refused, err := call[verdicts](ctx, s, worker, targetsTopic, versions)
	if errors.Is(err, peer.ErrUnknownCall) { // a worker of the first release cannot say
		return nil, nil
	}
	return refused, err
}

// Unserved returns the first of the running sandboxes that its worker cannot serve, with the cause.
// It asks each live worker until it answers or ctx ends, and returns the names of those that did not.
func (s *Service) Unserved(ctx context.Context, ids []string) (id string, cause *client.Error, silent []string) {
	ids = ids[:min(len(ids), maxJudged)]
	byWorker := map[string][]version{}
	for _, id := range ids {
		if row, err := s.reader.Sandbox(id); err == nil && !row.Placement.Paused {
			byWorker[row.Placement.Worker] = append(byWorker[row.Placement.Worker], version{id, row.Life, row.Placement.Version, row.Access.Stamp})
		}
	}
	var (
		askers  sync.WaitGroup
		mu      sync.Mutex // guards refused and silent
		refused = verdicts{}
	)
	for worker, versions := range byWorker {
		askers.Go(func() {
			theirs, answered := s.verdictsOf(ctx, worker, versions)
			mu.Lock()
			defer mu.Unlock()
			maps.Copy(refused, theirs)
			if !answered {
				silent = append(silent, worker)
			}
		})
	}
	askers.Wait()
	if i := slices.IndexFunc(ids, func(id string) bool { return refused[id] != nil }); i >= 0 {
		return ids[i], refused[ids[i]], silent
	}
	return "", nil, silent
}

// verdictsOf counts a worker that is down as having answered, since no write waits for one.
func (s *Service) verdictsOf(ctx context.Context, worker string, versions []version) (refused verdicts, answered bool) {
	node, err := s.reader.Node(worker)
	if errors.Is(err, catalog.ErrNotFound) || err == nil && !node.Roles.Has(identity.Worker) {
		return verdicts{versions[0].ID: {Code: client.CodeUnknownWorker, Message: fmt.Sprintf("no worker is named %q: see `sandmesh nodes`", worker)}}, true
	}
	if worker == s.Self.Name {
		refused, err = s.answerTargets(ctx, versions)
		return refused, err == nil
	}
	for s.Gossip.Members.Live(worker) {
		attempt, cancel := context.WithTimeout(ctx, allAnswersWait+maxArrival)
		all, err := s.targets.ask(attempt, worker, versions)
		cancel()
		if err == nil {
			return trusted(all, versions), true
		}
		if !wait.Sleep(ctx, askAgain) {
			return nil, false
		}
	}
	return nil, true
}

// trusted keeps of a worker's answer only what it was asked, and only the causes that are its to give.
func trusted(answer verdicts, asked []version) verdicts {
	refused := verdicts{}
	for _, v := range asked {
		if cause := answer[v.ID]; cause != nil && (cause.Code == client.CodeTargetNotAllowed || cause.Code == client.CodeTargetTaken) {
			refused[v.ID] = &client.Error{Code: cause.Code, Message: printable(cause.Message)}
		}
	}
	return refused
}

// printable keeps a worker's words from steering the terminal of whoever reads them.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, text[:min(len(text), maxReason)])
}
