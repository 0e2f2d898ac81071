package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/egress"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// EgressPath is the route on egress.sock that [EgressHandler] serves.
const EgressPath = "/v1/egress"

const (
	maxEgressAsk = 5 * time.Second
	// maxNamed is how many sandboxes a finding names.
	maxNamed = 5
)

// EgressHandler tells what only the running service knows.
func EgressHandler(service *egress.Service) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { api.WriteJSON(w, http.StatusOK, service.Status()) }
}

// EdgesHandler serves [ReachPath] for the egress service: it shakes hands with every edge's port for workers, and opens no tunnel.
func EdgesHandler(self *identity.Self, reader *catalog.Reader, b *backhaul.Backhaul) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		edges, _ := reader.Nodes() // the service's status names an unreadable catalog
		edges = slices.DeleteFunc(edges, func(n catalog.Node) bool { return !n.Roles.Has(identity.Edge) || n.EgressPort == 0 })
		findings := make([]Finding, len(edges))
		var group errgroup.Group
		group.SetLimit(maxReaching)
		for i, edge := range edges {
			group.Go(func() error {
				findings[i] = ok(edgesCheck, "%s takes this worker's tunnels", edge.Name)
				dial := func(ctx context.Context) (net.Conn, error) { return b.DialEdge(ctx, edge) }
				if err := shakeHands(r.Context(), dial, self.PinnedTLS(edge.Key), 0); err != nil {
					findings[i] = fail(edgesCheck, fmt.Sprintf("%s carries no private names and no secrets for this worker: %v", edge.Name, err),
						fmt.Sprintf("let TCP port %d, its edge.egress_port, through its firewall, and read its edge's log", edge.EgressPort))
				}
				return nil
			})
		}
		_ = group.Wait() // none fails
		api.WriteJSON(w, http.StatusOK, findings)
	}
}

const edgesCheck = "edges"

func (e *exam) checkEdges(ctx context.Context) {
	if s, _ := e.service(ipc.Egress); !running(s) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, maxAsk)
	defer cancel()
	var findings []Finding
	if err := e.Ask(ctx, ipc.Egress, http.MethodGet, ReachPath, nil, &findings); err != nil {
		e.note(fail(edgesCheck, "the egress service could not try the edges: "+err.Error(), "read its log"))
	}
	e.noteEach(findings)
}

// checkUngoverned looks at the whole mesh, where a node's status covers only its own sandboxes.
func (e *exam) checkUngoverned() {
	if e.Self.ReadOnly {
		return
	}
	ids, _ := e.reader.Ungoverned("") // the checks of the services name an unreadable catalog
	if len(ids) > 0 {
		e.note(fail("policies", fmt.Sprintf("nothing enforces the egress policy, ceiling or network of %d running sandboxes: %s", len(ids), firstFew(ids)),
			"`sandmesh explain ID --to example.com:443` says why; have their workers govern them, or pause them"))
	}
}

func firstFew(ids []string) string { return strings.Join(ids[:min(len(ids), maxNamed)], ", ") }

func (e *exam) checkEgress(ctx context.Context) {
	const check = "egress"
	s, needed := e.service(ipc.Egress)
	if !needed {
		return
	}
	if !running(s) {
		if err := egress.CheckCapture(); err != nil {
			e.note(fail(check, "started from here, the service would refuse to run: "+err.Error(), "run it, and this, with CAP_NET_ADMIN on Linux"))
		}
		return
	}
	ctx, cancel := context.WithTimeout(ctx, maxEgressAsk)
	defer cancel()
	var status egress.Status
	err := e.Ask(ctx, ipc.Egress, http.MethodGet, EgressPath, nil, &status)
	if err == nil && !status.Ready {
		err = errors.New(status.Reason)
	}
	switch unbound := status.Unbound; {
	case err != nil:
		e.note(fail(check, err.Error(), "read the log of the egress service"))
	case len(unbound) > 0:
		e.note(warn(check, fmt.Sprintf("%d sandboxes get nothing, as a neighbour on their bridge could send from their address: %s", len(unbound), firstFew(unbound)),
			"give each row its veth or tap as `device`"))
	default:
		e.note(ok(check, "nftables governs %s", strings.Trim(fmt.Sprint(e.Config.Egress.Networks), "[]")))
	}
}
