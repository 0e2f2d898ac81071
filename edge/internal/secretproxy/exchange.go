package secretproxy

import (
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/httpproxy"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/edge/internal/upstream"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// An exchange is one request of a sandbox, and the host's response.
type exchange struct {
	conn  *Conn
	w     httpmsg.ResponseWriter
	r     *httpmsg.Request
	out   upstream.Exchange
	entry logring.Entry
	began time.Time
}

// Serve implements [httpmsg.Handler].
func (c *Conn) Serve(w httpmsg.ResponseWriter, r *httpmsg.Request) {
	g := c.grant.Load()
	x := &exchange{conn: c, w: w, r: r, entry: c.entry(g), began: time.Now()}
	x.entry.RequestID, x.entry.Protocol, x.entry.Method = accesslog.NewRequestID(), r.Proto.String(), r.Method
	if strings.HasPrefix(r.Target, "/") {
		x.entry.Path = r.Path()
	}
	r.Hold.Admit(c.caller)
	r.Watch(x)
	failure := checkRequest(r, c.host, c.port)
	if failure == nil {
		failure = x.forward(g.headers)
	}
	r.Watch(nil)
	if failure != nil && x.entry.Status == 0 {
		x.entry.Status = c.proxy.cfg.Web.Fail(w, failure, x.entry.RequestID)
	}
	c.log(&x.entry, x.began, failure)
}

// Refuse implements [httpmsg.Handler].
func (c *Conn) Refuse(w httpmsg.ResponseWriter, reason error) { c.proxy.cfg.Web.Refuse(w, reason) }

// Cancel implements [httpmsg.Watcher].
func (x *exchange) Cancel(error) { x.out.Abort() }

// checkRequest refuses what could bring a secret to anyone but the host. Many names share a server,
// which goes by Host and not by the name in TLS; and TRACE asks it to send the request back.
func checkRequest(r *httpmsg.Request, host string, port uint16) *gate.Error {
	name, _ := policy.Name(strings.TrimSuffix(r.Host, ":"+strconv.Itoa(int(port))))
	switch {
	case name != host:
		return gate.EgressRefused.At(gate.Edge, "this connection carries a secret for %s, so each request's Host must be that", host)
	case isForbidden(r.Method), slices.ContainsFunc(r.Header, overridesWithForbidden):
		return gate.EgressRefused.At(gate.Edge, "this method is not sent with a secret")
	case !strings.HasPrefix(r.Target, "/") && r.Target != "*":
		return gate.BadRequest.At(gate.Edge, "the request's target is malformed")
	}
	return nil
}

func isForbidden(method string) bool {
	return httpmsg.EqualFold(method, http.MethodTrace) || httpmsg.EqualFold(method, "TRACK") || httpmsg.EqualFold(method, http.MethodConnect)
}

// overridesWithForbidden reports whether a field names such a method to a server that takes it in place of the
// request's. As in the Fetch standard, these three are known to, and each may hold a list.
func overridesWithForbidden(f httpmsg.Field) bool {
	if !f.Is("X-HTTP-Method-Override") && !f.Is("X-HTTP-Method") && !f.Is("X-Method-Override") {
		return false
	}
	return slices.ContainsFunc(strings.Split(f.Value, ","), func(method string) bool { return isForbidden(strings.TrimSpace(method)) })
}

// prepare turns the sandbox's request into the host's. The secrets come last, so that no Connection header can name them.
func (x *exchange) prepare(secrets httpmsg.Header) {
	r, h := x.r, &x.r.Header
	x.out.Request, x.out.Upgrade, x.out.Interim = r, httpproxy.UpgradeOf(r), x.interim
	takesTrailers := h.HasToken("TE", "trailers")
	h.StripHopByHop()
	if takesTrailers {
		h.Add("TE", "trailers")
	}
	h.Del("Host")
	r.Host = x.conn.host
	for _, secret := range secrets {
		h.Del(secret.Name)
		h.Add(secret.Name, secret.Value)
	}
	// The sandbox is known, and limited in its connections. So it may pause in a body, as a streaming call does.
	r.Unhurried = true
	if r.Proto == httpmsg.HTTP2 && r.Body != nil && h.Has("Trailer") {
		r.Length = httpmsg.UnknownLength // HTTP/1.1 has trailers only after chunks
	}
}

// forward returns without completing a response that fails half-way, so the sandbox never sees a short success.
func (x *exchange) forward(secrets httpmsg.Header) *gate.Error {
	x.prepare(secrets)
	if err := x.conn.remote.Do(&x.out); err != nil {
		return x.errorOf(err)
	}
	trailer, err := x.respond()
	ended := err != nil || x.entry.Status == http.StatusSwitchingProtocols
	if !ended && x.out.Uploading() { // the sandbox may be waiting for the end to stop its upload
		ended, err = true, x.w.End(trailer)
	}
	x.out.Close()
	x.entry.BytesOut += x.out.BodyBytes()
	if !ended {
		err = x.w.End(trailer)
	}
	if err == nil {
		return nil
	}
	if x.w.Flush() != nil && x.r.Gone() == nil { // what did arrive still goes out, before the cut
		return gate.ErrClientGone
	}
	return x.errorOf(err)
}

func (x *exchange) interim() { _ = x.writeHead() } // the final response will meet the same failure

func (x *exchange) writeHead() error {
	res := &x.out.Response
	// Alt-Svc would send the next request past the edge, over QUIC. The error header is the mesh's alone.
	res.Header.DelFunc(func(f httpmsg.Field) bool { return f.Is("Alt-Svc") || f.Is("X-Sandmesh-Error") })
	res.FromApp = !res.Interim()
	if res.Status == http.StatusNotModified && x.r.Proto == httpmsg.HTTP2 {
		res.Length = httpmsg.UnknownLength // some HTTP/2 clients would wait for that body
	}
	size := res.Header.Size()
	x.r.Hold.Grow(size)
	defer x.r.Hold.Shrink(size)
	return x.w.WriteHead(res)
}

func (x *exchange) respond() (trailer httpmsg.Header, err error) {
	x.entry.Status, x.entry.FirstByteMillis = x.out.Response.Status, logring.Millis(time.Since(x.began))
	if err := x.writeHead(); err != nil {
		return nil, err
	}
	x.out.Response.Header.Reset() // the response may go on for days
	if x.entry.Status != http.StatusSwitchingProtocols {
		return x.out.CopyBody(x)
	}
	host := x.out.Switched()
	sandbox, err := x.w.Hijack()
	if err != nil {
		return nil, err
	}
	x.entry.BytesOut, x.entry.BytesIn, _ = pipe.Relay(sandbox, host, x.r.Hold) // a reset from either end is no error of the mesh's
	return nil, nil
}

// Write and Flush implement [upstream.Sink].
func (x *exchange) Write(p []byte) (int, error) {
	x.entry.BytesIn += int64(len(p))
	return x.w.Write(p)
}

func (x *exchange) Flush() error { return x.w.Flush() }

// errorOf names a failure. The text of one that the host has caused is not passed on, since it might quote the request.
func (x *exchange) errorOf(err error) *gate.Error {
	if cut, ok := errors.AsType[*gate.Error](x.r.Gone()); ok {
		return cut
	}
	named, ok := errors.AsType[*gate.Error](err)
	switch {
	case x.r.Gone() != nil:
		return gate.ErrClientGone
	case ok:
		return named
	case errors.Is(err, httpmsg.ErrBodyTimeout):
		return gate.RequestTimeout.At(gate.Edge, "%v", httpmsg.ErrBodyTimeout)
	case errors.Is(err, upstream.ErrRequestBody):
		return gate.BadRequest.At(gate.Edge, "%v", upstream.ErrRequestBody)
	}
	return gate.HostFailed.At(gate.Edge, "%s closed the connection, or sent no valid HTTP", x.conn.host)
}
