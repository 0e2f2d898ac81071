// Package httpmsg is HTTP as the edge's codecs and its proxy pass it between them: one
// request, one response head and one writer, whichever version is on the wire. It also
// has the parts of HTTP/1.1's syntax that its server and its client share.
//
// A request costs no map, context or timer. A head is copied out of the read buffer as one
// string, and its fields are slices of that string, in the sender's spelling and order.
// Strings may be kept for as long as one likes, though each keeps its whole head alive.
// Everything else is reused for the next request as soon as the handler has returned.
package httpmsg

import (
	"errors"
	"io"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// MaxHead bounds a message's first line and headers together, and likewise its trailers.
	MaxHead = 64 << 10
	// HeadTimeout runs from a request's first byte, or from the start of the connection.
	HeadTimeout = 10 * time.Second
	// BodyTimeout bounds each wait for more of a request's body, until an app has answered.
	BodyTimeout = time.Minute
	// AnswerTimeout is how long a client has to take a response that is the edge's own.
	AnswerTimeout = 10 * time.Second
	// UnknownLength is the length of a body whose end is not known in advance.
	UnknownLength = -1
)

// Why a request is not passed to [Handler.Serve].
var (
	ErrMalformed   = errors.New("the request is not valid HTTP")
	ErrAmbiguous   = errors.New("the request's length is ambiguous: send Content-Length or Transfer-Encoding, not both")
	ErrHeadTooLong = errors.New("the request's line and headers exceed 64 KiB")
	ErrHeadTimeout = errors.New("the request's headers did not arrive within 10 s")
)

// Why a body or a response fails. Each may also fail with its connection's error, or with budget.ErrEvicted.
var (
	ErrClientGone  = errors.New("the client has gone")
	ErrAborted     = errors.New("the exchange was aborted")
	ErrBodyTimeout = errors.New("the request's body stalled for a minute")
	ErrBodyStopped = errors.New("the request's body is no longer read")
	ErrBodyLength  = errors.New("the body is not of the length that its head declares")
)

// A Handler answers requests.
type Handler interface {
	// Serve answers one request. A response is whole only if Serve has called
	// [ResponseWriter.End]. If it returns without, the response is broken off in a way that
	// the client cannot take for a success. No goroutine may use w or r once it has returned.
	Serve(w ResponseWriter, r *Request)

	// Refuse answers what never became a request, for one of the reasons above.
	Refuse(w ResponseWriter, reason error)
}

// A Response is the head of a response.
type Response struct {
	Status int
	Reason string // HTTP/1.1's phrase; empty is the usual one

	// Header must hold valid names and values, and no hop-by-hop field but a 101's Connection
	// and Upgrade. The codec adds nothing but framing: no Date, and no Content-Type.
	Header Header

	// Length is that of the body, or UnknownLength. For HEAD and 304 it is the length to announce.
	// It alone decides the framing. A Content-Length in Header only lends its place and spelling.
	Length int64

	// FromApp says that an app has answered. Only then may the client take as long as it likes,
	// to send the rest of its request and to read this response.
	FromApp bool
}

// Interim reports whether another response follows this one.
func (r *Response) Interim() bool { return r.Status < 200 && r.Status != 101 }

// HasBody reports whether a response with the given status, to the given method, has a body.
func HasBody(method string, status int) bool {
	return status >= 200 && status != 204 && status != 304 && method != "HEAD"
}

// A ResponseWriter sends the response to one request. But for Abort, its methods are
// for one goroutine at a time. Once one has failed, all later ones fail too.
type ResponseWriter interface {
	// WriteHead is called for any number of interim responses, which are sent at once
	// if the client can take them, and then for the final one, which waits for Flush
	// or End. It keeps nothing of the head.
	WriteHead(*Response) error

	// Write adds to the body. Small pieces wait for Flush or End. It blocks while the client
	// does not read, and discards the body of a response that has none.
	Write(p []byte) (int, error)

	// Flush sends what has been written.
	Flush() error

	// End completes the response and sends what is left of it. The trailer is dropped where the
	// framing has no place for one, as after a body of known length in HTTP/1.1. A head that
	// was never flushed and has no body ends its HTTP/2 stream by itself, as gRPC's errors need.
	End(trailer Header) error

	// Hijack follows WriteHead with status 101, in place of End. It sends the head and returns
	// the client's connection, which is closed when the handler returns. It fails on HTTP/2.
	Hijack() (pipe.Conn, error)

	// Abort cuts the exchange: blocked and later calls fail, as do the body and a hijacked
	// connection. Any goroutine may call it until the handler returns, and it never
	// blocks. It does not call the request's Watcher, so a Watcher may call it.
	Abort()
}

// A Body is a request's body. One goroutine may read it while another writes the response.
type Body interface {
	// Read returns what has arrived, and waits only if that is nothing. Only a whole body ends in
	// io.EOF, which comes with the last bytes if the end is known by then.
	io.Reader

	// Wait blocks until there is something for Read to do, so that the reader
	// needs no buffer meanwhile. An error that it returns, Read returns too.
	Wait() error

	// Stop makes a blocked Read or Wait, and all later ones, fail with ErrBodyStopped. The
	// response can still be sent. Any goroutine may call it, and it never blocks.
	Stop()
}
