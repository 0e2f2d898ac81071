package logs

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

const (
	// topic names the call between nodes, and its format: a JSON [question], answered by a JSON [answer].
	topic = "logs/1"
	// maxAsked bounds the questions of other nodes that are answered at once.
	maxAsked = 32
	// maxAsking bounds the nodes that one read asks at once.
	maxAsking = 64

	// How long a service, a node and the whole mesh have to answer. Each is longer
	// than the one before, so that it is the right one that is named as silent.
	serviceTimeout = 3 * time.Second
	nodeTimeout    = 5 * time.Second
	meshTimeout    = 15 * time.Second
)

// A question is for all the rings of one node.
type question struct {
	logring.Query
	After        map[string]uint64 `json:"after,omitempty"` // by service
	TallySeconds int               `json:"tally_seconds,omitempty"`
}

type answer struct {
	Rings rings `json:"rings,omitzero"`
	// Missing says why entries may be. A project's key reads it, so it names no address and no path.
	Missing string `json:"missing,omitempty"`
}

// rings has the answer of each service that gave one.
type rings struct {
	Edge   ringAnswer `json:"edge,omitzero"`
	Egress ringAnswer `json:"egress,omitzero"`
}

func (r *rings) byService() map[string]*ringAnswer {
	return map[string]*ringAnswer{ipc.Edge: &r.Edge, ipc.Egress: &r.Egress}
}

// serve answers another node. Entries name visitors and paths of every project, so a member that
// cannot write, as a worker that runs strangers' code usually cannot, is told nothing.
func (m *Mesh) serve(ctx context.Context, from identity.Member, request []byte) []byte {
	var q question
	a := answer{Missing: "it tells its logs only to nodes that may write: ask on an edge or a control node"}
	switch {
	case from.ReadOnly || from.Confined:
	case len(request) > maxQuestion || json.Unmarshal(request, &q) != nil:
		a.Missing = "it cannot read the question"
	default:
		a = m.askServices(ctx, q)
	}
	reply, _ := json.Marshal(a) // it was decoded from JSON
	return reply
}

// askServices reads this node's own rings.
func (m *Mesh) askServices(ctx context.Context, q question) answer {
	ctx, cancel := context.WithTimeout(ctx, serviceTimeout)
	defer cancel()
	var a answer
	var mu sync.Mutex // guards a
	var asking sync.WaitGroup
	for _, service := range m.Services {
		if service != ipc.Edge && (service != ipc.Egress || q.Kind == logring.Request) {
			continue
		}
		asking.Go(func() {
			var ring ringAnswer
			err := m.Prober.Ask(ctx, service, http.MethodPost, ringPath, ringQuestion{q.Query, q.After[service], q.TallySeconds}, &ring)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				a.Missing = "its " + service + " service does not answer"
			} else {
				*a.Rings.byService()[service] = ring
			}
		})
	}
	asking.Wait()
	return a
}

func (m *Mesh) askNode(ctx context.Context, name string, q question) (a answer) {
	if name == m.Self.Name {
		return m.askServices(ctx, q)
	}
	if !m.Live(name) {
		return answer{Missing: "it is down"}
	}
	ctx, cancel := context.WithTimeout(ctx, nodeTimeout)
	defer cancel()
	request, _ := json.Marshal(q) // it has only strings and integers
	reply, err := m.Calls.Call(ctx, name, topic, request)
	switch {
	case errors.Is(err, peer.ErrUnknownCall):
		return answer{Missing: "it runs a release that keeps no logs"}
	case errors.Is(err, peer.ErrBusy):
		return answer{Missing: "it is busy"}
	case err != nil:
		return answer{Missing: "it does not answer"}
	case json.Unmarshal(reply, &a) != nil:
		return answer{Missing: "its answer cannot be read"}
	}
	return a
}

// askAll gives take each node's answer as it arrives, one at a time. It returns why answers are missing, by node.
func (m *Mesh) askAll(ctx context.Context, nodes []catalog.Node, ask func(node string) question, take func(catalog.Node, answer)) map[string]string {
	ctx, cancel := context.WithTimeout(ctx, meshTimeout)
	defer cancel()
	missing := map[string]string{}
	var mu sync.Mutex // guards missing, and is held for take
	var asking errgroup.Group
	asking.SetLimit(maxAsking)
	for _, node := range nodes {
		asking.Go(func() error {
			a := m.askNode(ctx, node.Name, ask(node.Name))
			mu.Lock()
			defer mu.Unlock()
			if a.Missing != "" {
				missing[node.Name] = a.Missing[:min(len(a.Missing), maxReason)]
			}
			take(node, a)
			return nil
		})
	}
	_ = asking.Wait() // none fails
	return missing
}

// maxReason bounds what another node says of its missing entries.
const maxReason = 200
