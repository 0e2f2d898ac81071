package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/egress"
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
		named := strings.Join(unbound[:min(len(unbound), maxNamed)], ", ")
		e.note(warn(check, fmt.Sprintf("%d sandboxes get nothing, as a neighbour on their bridge could send from their address: %s", len(unbound), named),
			"give each row its veth or tap as `device`"))
	default:
		e.note(ok(check, "nftables governs %s", strings.Trim(fmt.Sprint(e.Config.Egress.Networks), "[]")))
	}
}
