package edge

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// A code names why the edge answered in the app's place. Users rely on these.
type code struct {
	name   string
	status int
}

var (
	badHost            = code{"bad_host", http.StatusBadRequest}
	badRequest         = code{"bad_request", http.StatusBadRequest}
	tokenRequired      = code{"token_required", http.StatusUnauthorized}
	tokenInvalid       = code{"token_invalid", http.StatusForbidden}
	linkExpired        = code{"link_expired", http.StatusForbidden}
	unknownSandbox     = code{"unknown_sandbox", http.StatusNotFound}
	portNotPublished   = code{"port_not_published", http.StatusNotFound}
	pathReserved       = code{"path_reserved", http.StatusNotFound}
	requestTimeout     = code{"request_timeout", http.StatusRequestTimeout}
	tooManyConnections = code{"too_many_connections", http.StatusTooManyRequests}
	headersTooLarge    = code{"headers_too_large", http.StatusRequestHeaderFieldsTooLarge}
	portClosed         = code{"port_closed", http.StatusBadGateway}
	appFailed          = code{"app_failed", http.StatusBadGateway}
	targetNotAllowed   = code{"target_not_allowed", http.StatusBadGateway}
	targetTaken        = code{"target_taken", http.StatusBadGateway}
	paused             = code{"paused", http.StatusServiceUnavailable}
	workerUnreachable  = code{"worker_unreachable", http.StatusServiceUnavailable}
	notReady           = code{"not_ready", http.StatusServiceUnavailable}
	wakeTimeout        = code{"wake_timeout", http.StatusGatewayTimeout}
	targetTimeout      = code{"target_timeout", http.StatusGatewayTimeout}

	// These two end a stream without an answer, and show only in logs and metrics.
	clientGone = code{"client_gone", 499}
	moved      = code{"moved", http.StatusServiceUnavailable}
)

// The places at which a request can fail.
const (
	hopEdge      = "edge"
	hopBackhaul  = "backhaul"
	hopForwarder = "forwarder"
	hopApp       = "app"
)

// A fault is a failure as the client is told of it. The message holds no address and no token.
type fault struct {
	code
	hop     string
	message string
}

func (f *fault) Error() string { return f.name + ": " + f.message }

func (c code) at(hop, format string, args ...any) *fault {
	return &fault{code: c, hop: hop, message: fmt.Sprintf(format, args...)}
}

func errUnknown() *fault {
	return unknownSandbox.at(hopEdge, "no sandbox, app or link has this name: check the URL, or publish the sandbox")
}

func errPaused(hop string) *fault {
	return paused.at(hop, "the sandbox is paused: resume it, or publish it with wake")
}

func errNotPublished(hop string, port uint16) *fault {
	return portNotPublished.at(hop, "the sandbox does not publish port %d: add it to the row's ports", port)
}

func errClientGone() *fault { return clientGone.at(hopEdge, "the client went away") }

// faultOf names the failure of an attempt to reach a port.
func faultOf(err error, port uint16) *fault {
	if f, ok := errors.AsType[*fault](err); ok {
		return f
	}
	if refusal, ok := errors.AsType[tunnel.Refusal](err); ok {
		return faultOfStatus(preamble.Status(refusal), port)
	}
	switch {
	case errors.Is(err, tunnel.ErrUnreachable):
		return workerUnreachable.at(hopBackhaul, "the sandbox's worker cannot be reached: try again, or check it with `sandmesh nodes`")
	case errors.Is(err, upstream.ErrRequestBody):
		return badRequest.at(hopEdge, "%v", err)
	case errors.Is(err, upstream.ErrCut):
		err = upstream.ErrCut // its cause may name addresses
	}
	return appFailed.at(hopApp, "the app on port %d failed: %v", port, err)
}

func faultOfStatus(status preamble.Status, port uint16) *fault {
	switch status {
	case preamble.Gone:
		return unknownSandbox.at(hopForwarder, "the sandbox has been deleted")
	case preamble.Paused:
		return errPaused(hopForwarder)
	case preamble.Moved:
		return workerUnreachable.at(hopForwarder, "the sandbox has moved, and this edge has not learnt where: try again")
	case preamble.Stale:
		return notReady.at(hopForwarder, "the sandbox's access has changed, and this edge has not learnt how: try again")
	case preamble.NotReady:
		return notReady.at(hopForwarder, "the sandbox's worker has not synced its catalog yet: try again")
	case preamble.PortNotPublished:
		return errNotPublished(hopForwarder, port)
	case preamble.TargetNotAllowed:
		return targetNotAllowed.at(hopForwarder, "the worker may not dial the sandbox's target: it must lie in forwarder.networks, and be none of the mesh's own ports")
	case preamble.TargetTaken:
		return targetTaken.at(hopForwarder, "another sandbox has since taken this one's target: unpublish it, or give it a new one")
	case preamble.PortClosed:
		return portClosed.at(hopApp, "nothing listens behind port %d: start the app, and have it listen on the sandbox's address", port)
	case preamble.TargetTimeout:
		return targetTimeout.at(hopApp, "the sandbox did not answer on port %d: check its network and firewall", port)
	case preamble.Overloaded:
		return tooManyConnections.at(hopForwarder, "the sandbox's worker is out of resources: try again")
	}
	return workerUnreachable.at(hopForwarder, "the worker refused the tunnel as %s: check that it runs a matching sandmesh version", status)
}
