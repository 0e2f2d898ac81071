package httpproxy

import (
	"net/http"

	"github.com/sandmesh/sandmesh/edge/internal/gate"
)

// statuses gives each error its status in the native dialect.
var statuses = map[gate.Code]int{
	gate.BadHost:            http.StatusBadRequest,
	gate.BadRequest:         http.StatusBadRequest,
	gate.TokenRequired:      http.StatusUnauthorized,
	gate.TokenInvalid:       http.StatusForbidden,
	gate.LinkExpired:        http.StatusForbidden,
	gate.AddressNotAllowed:  http.StatusForbidden,
	gate.RateLimited:        http.StatusTooManyRequests,
	gate.UnknownSandbox:     http.StatusNotFound,
	gate.PortNotPublished:   http.StatusNotFound,
	gate.PathReserved:       http.StatusNotFound,
	gate.RequestTimeout:     http.StatusRequestTimeout,
	gate.TooManyConnections: http.StatusTooManyRequests,
	gate.HeadersTooLarge:    http.StatusRequestHeaderFieldsTooLarge,
	gate.PortClosed:         http.StatusBadGateway,
	gate.AppFailed:          http.StatusBadGateway,
	gate.TargetNotAllowed:   http.StatusBadGateway,
	gate.TargetTaken:        http.StatusBadGateway,
	gate.Paused:             http.StatusServiceUnavailable,
	gate.WorkerUnreachable:  http.StatusServiceUnavailable,
	gate.NotReady:           http.StatusServiceUnavailable,
	gate.WakeTimeout:        http.StatusGatewayTimeout,
	gate.TargetTimeout:      http.StatusGatewayTimeout,
	gate.EgressRefused:      http.StatusForbidden,
	gate.HostFailed:         http.StatusBadGateway,

	// These two end a stream without an answer, and as a rule show only in logs and metrics.
	gate.ClientGone: 499,
	gate.Moved:      http.StatusServiceUnavailable,
}
