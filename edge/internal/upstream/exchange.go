package upstream

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"unicode"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
)

// An Exchange is one request to an app and its response, through any number of attempts. It is
// meant to be a field of the caller's own reused state. But for Abort, it is for one goroutine.
type Exchange struct {
	// Request is sent as it is, so its Header may have no hop-by-hop field. Its Host and Length take
	// the place of the header's own, and its Hold is charged with the buffers and windows.
	Request *httpmsg.Request
	// Upgrade is the protocol that the client asks to switch to, if any.
	Upgrade string
	// Interim is called for each 1xx response but 101, which is in Response meanwhile.
	Interim func()

	// Response is the app's head, without the hop-by-hop fields. The caller may change it.
	Response httpmsg.Response

	body      requestBody
	delivered bool      // some app may have seen the request
	answer    answer    // one of the two below, from a successful attempt until Close
	http1     roundTrip // the attempt, if it is over HTTP/1.1
	http2     stream

	mu      sync.Mutex // guards the rest, and is held while blocker is aborted
	aborted bool
	blocker aborter // what the attempt may be waiting on
}

// An answer is the rest of a response whose head has been read.
type answer interface {
	copyBody(dst Sink) (httpmsg.Header, error)
	close()
}

// A Sink takes a response's body. It is flushed whenever the app makes it wait.
type Sink interface {
	io.Writer
	Flush() error
}

type aborter interface{ Abort() }

type abortFunc func()

func (f abortFunc) Abort() { f() }

// Abort cuts the attempt that is under way, and any later one, until Rearm.
// Any goroutine may call it, and it never blocks.
func (x *Exchange) Abort() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.aborted = true
	if x.blocker != nil {
		x.blocker.Abort()
	}
}

// Rearm forgets an Abort, so that another attempt can be made.
func (x *Exchange) Rearm() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.aborted = false
}

// waitOn names what an Abort must cut from now on, and reports whether there has been none yet.
// The earlier blocker is not aborted once waitOn has returned, so it may go back to a pool.
func (x *Exchange) waitOn(blocker aborter) (live bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.blocker = blocker
	if x.aborted && blocker != nil {
		blocker.Abort()
	}
	return !x.aborted
}

// Repeatable reports whether the request can be sent again: whole, and either
// for the first time or with a method that HTTP allows a proxy to repeat.
func (x *Exchange) Repeatable() bool { return !x.body.spent && (!x.delivered || x.idempotent()) }

func (x *Exchange) idempotent() bool {
	switch x.Request.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
		return true
	}
	return false
}

// hasStrayBody reports whether the request has a body where HTTP gives one no meaning. Many apps
// leave that unread and take it for another request, whose answer would go to the tunnel's next visitor.
func (x *Exchange) hasStrayBody() bool {
	return x.Request.Length != 0 && x.idempotent() && x.Request.Method != http.MethodPut
}

// length is the length of the request's body as the app is told it. Some
// servers demand one for the methods that usually have a body, even if it is 0.
func (x *Exchange) length() int64 {
	r := x.Request
	switch {
	case r.Length != 0, r.Method == http.MethodPost, r.Method == http.MethodPut, r.Method == http.MethodPatch, r.Header.Has("Content-Length"):
		return r.Length
	}
	return httpmsg.UnknownLength
}

// CopyBody passes on the response's body and returns its trailer. Only a complete body gives no error.
func (x *Exchange) CopyBody(dst Sink) (httpmsg.Header, error) {
	trailer, err := x.answer.copyBody(dst)
	return allowedTrailers(trailer), err
}

// Switched returns the raw tunnel of a 101 response, in place of a body.
func (x *Exchange) Switched() pipe.Conn { return x.http1.switched() }

// Uploading reports whether the client is still sending its body. Close then waits
// a moment for the rest, so the caller should first pass on the end of the response.
func (x *Exchange) Uploading() bool { return x.body.sending != nil && !x.body.ended.Load() }

// Close ends the attempt that succeeded, if there is one, and pools its tunnel if that is fit for another request.
func (x *Exchange) Close() {
	if x.answer != nil {
		x.answer.close()
		x.answer = nil
	}
}

// BodyBytes returns how much of the client's body a closed exchange has read.
func (x *Exchange) BodyBytes() int64 { return x.body.taken }

// Reset readies a closed exchange for another request. It keeps Interim, and small buffers.
func (x *Exchange) Reset() {
	x.Request, x.Upgrade, x.delivered = nil, "", false
	x.dropHead()
	x.body.reset()
	x.Rearm()
}

// dropHead lets go of a response's head that is of no more use. Parsed, one can take most of
// a megabyte, and the budget is charged for that only while the head is being passed on.
func (x *Exchange) dropHead() {
	x.Response.Header.Reset()
	x.Response = httpmsg.Response{Header: x.Response.Header}
}

// unanswered names the failure of a tunnel on which no byte of a response has come.
func unanswered(err error) error {
	switch {
	case errors.Is(err, tunnel.ErrUnreachable):
		return err
	case errors.Is(err, io.EOF):
		return ErrClosed
	}
	return ErrCut
}

// allowedTrailers removes the fields that may not follow a body. The mesh's own and those
// of forwarding or cookies may not either, as some readers merge trailers into the headers.
func allowedTrailers(h httpmsg.Header) httpmsg.Header {
	h.DelFunc(func(f httpmsg.Field) bool {
		return !httpmsg.AllowedInTrailer(f.Name) || f.Is("Set-Cookie") || inFamily(f.Name, "Sandmesh") || inFamily(f.Name, "Forwarded")
	})
	return h
}

// inFamily reports whether a name begins as X-Family- does. Several servers take any punctuation for a hyphen.
func inFamily(name, family string) bool {
	end := len("X-") + len(family)
	if len(name) <= end || name[0]|0x20 != 'x' || !httpmsg.EqualFold(name[2:end], family) {
		return false
	}
	next := rune(name[end])
	return !unicode.IsLetter(next) && !unicode.IsDigit(next)
}
