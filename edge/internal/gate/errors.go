package gate

import (
	"errors"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
)

// A Code names why the edge answered in the app's place, or cut a stream. Users rely on these.
type Code string

// The codes, which docs/reference/errors.md explains.
const (
	BadHost            Code = "bad_host"
	BadRequest         Code = "bad_request"
	TokenRequired      Code = "token_required"
	TokenInvalid       Code = "token_invalid"
	LinkExpired        Code = "link_expired"
	AddressNotAllowed  Code = "address_not_allowed"
	RateLimited        Code = "rate_limited"
	UnknownSandbox     Code = "unknown_sandbox"
	PortNotPublished   Code = "port_not_published"
	PathReserved       Code = "path_reserved"
	RequestTimeout     Code = "request_timeout"
	TooManyConnections Code = "too_many_connections"
	HeadersTooLarge    Code = "headers_too_large"
	PortClosed         Code = "port_closed"
	AppFailed          Code = "app_failed"
	TargetNotAllowed   Code = "target_not_allowed"
	TargetTaken        Code = "target_taken"
	Paused             Code = "paused"
	WorkerUnreachable  Code = "worker_unreachable"
	NotReady           Code = "not_ready"
	WakeTimeout        Code = "wake_timeout"
	TargetTimeout      Code = "target_timeout"
	ClientGone         Code = "client_gone"
	Moved              Code = "moved"
	EgressRefused      Code = "egress_refused"
	HostFailed         Code = "host_failed"
)

// A Hop is the place at which a request failed.
type Hop string

// The hops, from the visitor inwards.
const (
	Edge      Hop = "edge"
	Backhaul  Hop = "backhaul"
	Forwarder Hop = "forwarder"
	App       Hop = "app"
)

// An Error is a failure as the client is told of it. The message holds no address and no token. It is never changed.
type Error struct {
	Code    Code
	Hop     Hop
	Message string
}

func (e *Error) Error() string { return string(e.Code) + ": " + e.Message }

// At returns an Error with this code.
func (c Code) At(hop Hop, format string, args ...any) *Error {
	return &Error{Code: c, Hop: hop, Message: fmt.Sprintf(format, args...)}
}

// ErrClientGone ends a request whose client has left.
var ErrClientGone = ClientGone.At(Edge, "the client went away")

// ErrPaused refuses a request to a sandbox that would not be woken.
var ErrPaused = Paused.At(Edge, "the sandbox is paused: resume it, or publish it with wake")

// ErrLoginExpired refuses a JWT that was good until its exp.
var ErrLoginExpired = TokenInvalid.At(Edge, "the JWT has expired: sign in again")

// What an [Attempt] wraps when its tunnel ended before any answer.
var (
	// ErrReset is a reset, such as a pause causes.
	ErrReset = errors.New("the connection was reset")
	// ErrClosed is a clean close.
	ErrClosed = errors.New("it closed the connection without an answer")
)

var (
	errUnknown           = UnknownSandbox.At(Edge, "no sandbox, app or link has this name: check the URL, or publish the sandbox")
	errNotSynced         = NotReady.At(Edge, "this edge has not synced its catalog yet: try again")
	errUnreadable        = NotReady.At(Edge, "this edge cannot read its catalog: try again")
	errTokenRequired     = TokenRequired.At(Edge, "this port is private: send its token as X-Sandmesh-Token, or open a link to it")
	errTokenInvalid      = TokenInvalid.At(Edge, "the token does not open this port: ask for the current token or a new link")
	errLinkExpired       = LinkExpired.At(Edge, "the link has expired: ask for a new one")
	errTargetTaken       = TargetTaken.At(Edge, "another sandbox has claimed this one's target: unpublish one of them, or write the target anew")
	errMoved             = Moved.At(Edge, "the sandbox has moved: try again")
	errAddressNotAllowed = AddressNotAllowed.At(Edge, "the sandbox admits only some networks, and yours is not among them")
	errRateLimited       = RateLimited.At(Edge, "the sandbox has its limit of requests a second through this edge: try again, or raise rate_limit")
	errEvicted           = TooManyConnections.At(Edge, "the edge ran short of memory or connections: try again")
)

func errNotPublished(hop Hop, port uint16) *Error {
	return PortNotPublished.At(hop, "the sandbox does not publish port %d: add it to the row's ports", port)
}

// lookupError names the failure of a look-up in the cache, if there was one.
func lookupError(err error) *Error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, catalog.ErrNotFound):
		return errUnknown
	case errors.Is(err, catalog.ErrNotReady):
		return errNotSynced
	}
	return errUnreadable
}

// ErrorOf names the failure of an attempt to reach a port. What is neither an
// [Error] already, nor the tunnel's, is taken for the app's, and its text is shown.
func ErrorOf(err error, port uint16) *Error {
	if named, ok := errors.AsType[*Error](err); ok {
		return named
	}
	if refusal, ok := errors.AsType[tunnel.Refusal](err); ok {
		return errorOfStatus(preamble.Status(refusal), port)
	}
	switch {
	case errors.Is(err, tunnel.ErrUnreachable):
		return WorkerUnreachable.At(Backhaul, "the sandbox's worker cannot be reached: try again, or check it with `sandmesh nodes`")
	case errors.Is(err, ErrReset):
		err = ErrReset // its cause may name addresses
	case errors.Is(err, ErrClosed):
		err = ErrClosed
	}
	return AppFailed.At(App, "the app on port %d failed: %v", port, err)
}

func errorOfStatus(status preamble.Status, port uint16) *Error {
	switch status {
	case preamble.Gone:
		return UnknownSandbox.At(Forwarder, "the sandbox has been deleted")
	case preamble.Paused:
		return Paused.At(Forwarder, "%s", ErrPaused.Message)
	case preamble.Moved:
		return WorkerUnreachable.At(Forwarder, "the sandbox has moved, and this edge has not learnt where: try again")
	case preamble.Stale:
		return NotReady.At(Forwarder, "the sandbox's access has changed, and this edge has not learnt how: try again")
	case preamble.NotReady:
		return NotReady.At(Forwarder, "the sandbox's worker has not synced its catalog yet: try again")
	case preamble.PortNotPublished:
		return errNotPublished(Forwarder, port)
	case preamble.TargetNotAllowed:
		return TargetNotAllowed.At(Forwarder, "the worker may not dial the sandbox's target: it must lie in forwarder.networks (by default, behind the worker's own veths, taps and bridges), be none of the mesh's own ports, and lie behind the row's device if it names one")
	case preamble.TargetTaken:
		return TargetTaken.At(Forwarder, "another sandbox has since taken this one's target: unpublish it, or give it a new one")
	case preamble.PortClosed:
		return PortClosed.At(App, "nothing listens behind port %d: start the app, and have it listen on the sandbox's address", port)
	case preamble.TargetTimeout:
		return TargetTimeout.At(App, "the sandbox did not answer on port %d: check its network and firewall", port)
	case preamble.Overloaded:
		return TooManyConnections.At(Forwarder, "the sandbox's worker is out of resources: try again")
	}
	return WorkerUnreachable.At(Forwarder, "the worker refused the tunnel as %s: check that it runs a matching sandmesh version", status)
}
