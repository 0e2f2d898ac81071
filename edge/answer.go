package edge

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/front/h1"
)

// errorPage takes the code, the message, the request's id and the edge's name.
const errorPage = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>%[1]s</title>
<body style="font: 1rem/1.5 system-ui, sans-serif; max-width: 36rem; margin: 20vh auto; padding: 0 1rem">
<h1>%[1]s</h1>
<p>%[2]s.</p>
<p><small>Request %[3]s at %[4]s</small></p>
</html>
`

// refuse answers in the app's place.
func (c *call) refuse(f *fault) {
	c.fault = f
	if f.code == clientGone {
		c.status = f.status
		panic(http.ErrAbortHandler)
	}
	domain := c.visit.addr.Domain
	// A script can read an error only of a request that its preflight let through.
	if access.IsPreflight(c.r) && domain.CORS(c.r) != dialect.CORSNever {
		c.answerPreflight()
		return
	}
	h := c.w.Header()
	clear(h)
	c.stamp(h)
	if origin := c.r.Header.Get("Origin"); access.Listed(domain.Origins, origin) {
		access.AllowOrigin(h, origin, true)
	}
	status, body := domain.Refuse(dialect.Failure{
		Code: f.name, Status: f.status, Message: f.message, Sandbox: c.visit.addr.Name, Port: c.visit.addr.Port,
		Method: c.r.Method, Path: c.r.URL.Path, Time: c.edge.cfg.Now(),
	})
	if access.IsPageLoad(c.r) {
		h.Set("Content-Type", "text/html; charset=utf-8")
		body = fmt.Appendf(nil, errorPage, f.name, html.EscapeString(f.message), html.EscapeString(c.id), html.EscapeString(c.edge.cfg.Self.Name))
	}
	c.status, c.answered = status, time.Now()
	c.bytesOut = c.edge.writeFault(c.w, f, status, body)
}

// refuseUnparsed answers what never became a request.
func (e *Edge) refuseUnparsed(w http.ResponseWriter, reason error) {
	code := badRequest
	switch {
	case errors.Is(reason, h1.ErrHeadTooLong):
		code = headersTooLarge
	case errors.Is(reason, h1.ErrHeadTimeout):
		code = requestTimeout
	}
	w.Header().Set(headerRequestID, newRequestID())
	w.Header()[headerEdge] = e.name
	e.metrics.errors.WithLabelValues(code.name).Inc()
	e.writeFault(w, code.at(hopEdge, "%v", reason), code.status, nil)
}

// writeFault sends an error. A nil body stands for the native one.
func (e *Edge) writeFault(w http.ResponseWriter, f *fault, status int, body []byte) (written int64) {
	h := w.Header()
	if body == nil {
		type detail struct {
			Code      string `json:"code"`
			Message   string `json:"message"`
			Hop       string `json:"hop"`
			RequestID string `json:"request_id"`
		}
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(map[string]detail{"error": {f.name, f.message, f.hop, h.Get(headerRequestID)}}) // strings always encode
		body = text.Bytes()
	}
	h.Set(headerError, f.name)
	h.Set("Content-Type", cmp.Or(h.Get("Content-Type"), "application/json"))
	h.Set("Content-Length", strconv.Itoa(len(body)))
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Access-Control-Allow-Origin", cmp.Or(h.Get("Access-Control-Allow-Origin"), "*"))
	h.Set("Access-Control-Expose-Headers", headerError+", "+headerRequestID+", "+headerEdge)
	e.markOwn(h)
	switch status {
	case http.StatusUnauthorized:
		h.Set("Www-Authenticate", `Bearer realm="sandmesh"`)
	case http.StatusTooManyRequests:
		h.Set("Retry-After", "1")
	}
	w.WriteHeader(status)
	n, _ := w.Write(body) // a client that has gone needs no answer
	return int64(n)
}

// markOwn adds the headers of a response that the edge is the origin of.
func (e *Edge) markOwn(h http.Header) {
	h.Set("Date", e.cfg.Now().UTC().Format(http.TimeFormat))
	h.Set("Cache-Control", "no-store")
}

func (c *call) answerPreflight() {
	h := c.w.Header()
	clear(h)
	c.stamp(h)
	c.edge.markOwn(h)
	access.AllowPreflight(h, c.r.Header, access.Listed(c.visit.addr.Domain.Origins, c.r.Header.Get("Origin")))
	c.begin(http.StatusNoContent)
}

func (c *call) redirect(status int, location string) {
	h := c.w.Header()
	c.stamp(h)
	c.edge.markOwn(h)
	h.Set("Location", location)
	h.Set("Content-Length", "0")
	c.begin(status)
}

// answerPlain deals with a request on the HTTP listener, and reports whether it has.
// located is what came of its host name; every name of the mesh is redirected alike.
func (c *call) answerPlain(located *fault) bool {
	if answer, ok := acme.HTTP01(c.edge.cfg.Reader, hostName(c.r.Host), c.r); ok {
		c.stamp(c.w.Header())
		c.edge.markOwn(c.w.Header())
		c.w.Header().Set("Content-Type", "text/plain")
		c.begin(http.StatusOK)
		_, _ = c.w.Write([]byte(answer)) // if the CA has left, the order says so
		return true
	}
	cfg := &c.edge.cfg
	if cfg.ServeHTTP || c.front.scheme == "https" || (located != nil && located.code == badHost) || c.target == "*" {
		return false
	}
	host := hostName(c.front.host)
	if cfg.HTTPS != nil && c.front.host == c.r.Host {
		if _, port, err := net.SplitHostPort(cfg.HTTPS.Addr().String()); err == nil && port != "443" {
			host += ":" + port
		}
	}
	c.redirect(http.StatusPermanentRedirect, "https://"+host+c.target)
	return true
}
