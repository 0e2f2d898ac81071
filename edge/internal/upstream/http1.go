package upstream

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
)

// A link is a tunnel that speaks HTTP/1.1.
type link struct {
	conn    appConn
	tunnel  carrier
	sandbox string
	key     key
	opening time.Duration // how long it took to open, which is at least a round trip

	// The app began to count the link as idle at some moment between these two.
	answeredAt, pooledAt time.Time
	announced            time.Duration // the app's Keep-Alive timeout, or 0
}

func (l *link) quiet() bool {
	if inner, ok := l.conn.(*pipe.Stream); ok && inner.Buffered() {
		return false
	}
	return l.tunnel.Quiet()
}

// A roundTrip is one attempt on a link.
type roundTrip struct {
	x       *Exchange
	pool    *pool
	link    *link
	in      reader
	framing framing
	ended   bool // the response was read to its end
}

func (c *Client) doHTTP1(x *Exchange, dest *Dest) error {
	id, k := dest.Route.Sandbox, keyOf(dest)
	if l := c.pool.take(id, k, x.idempotent() && !x.body.streams()); l != nil {
		err := c.roundTrip(x, l, false)
		if !errors.Is(err, ErrClosed) && !errors.Is(err, ErrCut) {
			return err
		}
		c.pool.closedEarly(l)
		if !x.Repeatable() {
			return err
		}
	}
	l, sent, err := c.openLink(x, dest)
	if err != nil {
		return err
	}
	return c.roundTrip(x, l, sent)
}

// openLink opens a tunnel, with the start of the request right behind the preamble if it can.
func (c *Client) openLink(x *Exchange, dest *Dest) (l *link, sent bool, err error) {
	var early []byte
	if dest.Protocol != catalog.HTTPS {
		early = x.appendRequest(make([]byte, 0, usualRequest))
		x.Request.Hold.Grow(cap(early))
		defer x.Request.Hold.Shrink(cap(early))
	}
	l = &link{sandbox: dest.Route.Sandbox, key: keyOf(dest)}
	began := time.Now()
	if l.tunnel, l.conn, err = c.open(x, dest, early, "http/1.1"); err != nil {
		x.delivered = x.delivered || (early != nil && errors.Is(err, tunnel.ErrUnconfirmed))
		return nil, false, err
	}
	l.opening = time.Since(began)
	return l, early != nil, nil
}

// usualRequest is room enough for most requests' heads.
const usualRequest = 1 << 10

// appendRequest appends the request's head and what is at hand of its body.
func (x *Exchange) appendRequest(dst []byte) []byte {
	r := x.Request
	dst = httpmsg.AppendRequestHead(dst, r, x.length(), x.Upgrade)
	if r.Length >= 0 {
		return append(dst, x.body.kept...)
	}
	if kept := x.body.kept; len(kept) > 0 {
		dst = append(append(httpmsg.AppendChunkSize(dst, len(kept)), kept...), "\r\n"...)
	}
	if !x.body.streams() {
		dst = httpmsg.AppendLastChunk(dst, allowedTrailers(r.Trailer))
	}
	return dst
}

// roundTrip sends the request on a link, unless its start has been sent, and reads the head of the response.
func (c *Client) roundTrip(x *Exchange, l *link, sent bool) error {
	t := &x.http1
	*t = roundTrip{x: x, pool: c.pool, link: l, in: reader{src: l.conn, hold: x.Request.Hold}}
	x.delivered = x.delivered || sent
	err := ErrAborted
	if x.waitOn(t) {
		err = t.begin(sent)
	}
	if err == nil {
		x.answer = t
		return nil
	}
	if !x.waitOn(nil) {
		err = ErrAborted
	}
	t.close()
	x.dropHead()
	return cmp.Or(x.body.failure, err)
}

func (t *roundTrip) begin(sent bool) error {
	x := t.x
	t.link.tunnel.Expect()
	if !sent {
		if err := t.sendHead(); err != nil {
			return unanswered(err)
		}
	}
	x.delivered = true
	if x.body.streams() {
		x.startUpload(t, false)
	}
	if err := t.in.fill(); err != nil {
		return unanswered(err)
	}
	t.link.answeredAt = time.Now()
	for range maxInterim {
		var err error
		if t.framing, err = t.in.readHead(x.Request.Method, &x.Response); err != nil {
			return err
		}
		if x.Response.Status == http.StatusSwitchingProtocols && (x.Upgrade == "" || !x.Response.Header.Has("Upgrade")) {
			return fmt.Errorf("%w: it switched to a protocol that was not asked for", errMalformed)
		}
		if !x.Response.Interim() {
			return nil
		}
		x.Interim()
		x.dropHead()
	}
	return fmt.Errorf("%w: more than %d interim responses", errMalformed, maxInterim)
}

func (t *roundTrip) sendHead() error {
	hold, buf := t.x.Request.Hold, borrow(false)
	defer buf.giveBack()
	head := t.x.appendRequest(buf[:0])
	hold.Grow(cap(head))
	defer hold.Shrink(cap(head))
	_, err := t.link.conn.Write(head)
	return err
}

func (t *roundTrip) writeBody(buf []byte, n int, last bool) error {
	var out []byte
	chunked := t.x.Request.Length < 0
	switch {
	case n > 0 && chunked:
		size := httpmsg.AppendChunkSize(make([]byte, 0, framingRoom), n)
		out = append(buf[framingRoom-len(size):framingRoom+n], "\r\n"...)
		copy(out, size)
	case n > 0:
		out = buf[framingRoom : framingRoom+n]
	}
	if last && chunked {
		out = httpmsg.AppendLastChunk(out, allowedTrailers(t.x.Request.Trailer))
	}
	if len(out) == 0 {
		return nil
	}
	_, err := t.link.conn.Write(out)
	return err
}

// Abort resets the tunnel.
func (t *roundTrip) Abort() { t.link.tunnel.Abort() }

func (t *roundTrip) copyBody(dst Sink) (trailer httpmsg.Header, err error) {
	t.in.sink = dst
	trailer, err = t.in.copyBody(t.framing.length)
	t.ended = err == nil
	return trailer, err
}

func (t *roundTrip) switched() pipe.Conn {
	t.x.stopUpload(t, true)
	defer t.in.release()
	if ahead := t.in.buffered(); len(ahead) > 0 {
		stream := pipe.Wrap(t.link.conn)
		stream.Unread(slices.Clone(ahead))
		return stream
	}
	return t.link.conn
}

func (t *roundTrip) close() {
	l, exact := t.link, t.ended && len(t.in.buffered()) == 0
	t.in.release()
	sent := t.x.stopUpload(t, t.ended)
	live := t.x.waitOn(nil)
	switch {
	case !live || !exact || !sent:
		l.tunnel.Abort()
	case !t.framing.keepAlive:
		l.tunnel.Finish()
	case t.in.odd, t.x.hasStrayBody():
		l.conn.Close()
	default:
		l.announced = t.framing.announced
		t.pool.put(l)
	}
	*t = roundTrip{}
}
