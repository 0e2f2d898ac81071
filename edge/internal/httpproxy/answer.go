package httpproxy

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"net/http"
	"strconv"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/front/h1"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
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
func (c *exchange) refuse(err *gate.Error) {
	c.entry.Err = err
	if err.Code == gate.ClientGone {
		c.entry.Status = statuses[err.Code]
		panic(http.ErrAbortHandler)
	}
	domain := c.addr.Domain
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
		Code: string(err.Code), Status: statuses[err.Code], Message: err.Message, Sandbox: c.addr.Name, Port: c.addr.Port,
		Method: c.r.Method, Path: c.r.URL.Path, Time: c.proxy.cfg.Now(),
	})
	if access.IsPageLoad(c.r) {
		h.Set("Content-Type", "text/html; charset=utf-8")
		body = fmt.Appendf(nil, errorPage, string(err.Code), html.EscapeString(err.Message), html.EscapeString(c.entry.RequestID), html.EscapeString(c.proxy.cfg.Self))
	}
	c.entry.Status, c.entry.Answered = status, time.Now()
	c.entry.BytesOut = c.proxy.writeError(c.w, err, status, body)
}

// RefuseUnparsed answers what never became a request.
func (p *Proxy) RefuseUnparsed(w http.ResponseWriter, reason error) {
	code := gate.BadRequest
	switch {
	case errors.Is(reason, h1.ErrHeadTooLong):
		code = gate.HeadersTooLarge
	case errors.Is(reason, h1.ErrHeadTimeout):
		code = gate.RequestTimeout
	}
	w.Header().Set(headerRequestID, accesslog.NewRequestID())
	w.Header()[headerEdge] = p.name
	p.cfg.Log.CountError(code)
	p.writeError(w, code.At(gate.Edge, "%v", reason), statuses[code], nil)
}

// writeError sends an error. A nil body stands for the native one.
func (p *Proxy) writeError(w http.ResponseWriter, err *gate.Error, status int, body []byte) (written int64) {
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
		_ = encoder.Encode(map[string]detail{"error": {string(err.Code), err.Message, string(err.Hop), h.Get(headerRequestID)}}) // strings always encode
		body = text.Bytes()
	}
	h.Set(headerError, string(err.Code))
	h.Set("Content-Type", cmp.Or(h.Get("Content-Type"), "application/json"))
	h.Set("Content-Length", strconv.Itoa(len(body)))
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Access-Control-Allow-Origin", cmp.Or(h.Get("Access-Control-Allow-Origin"), "*"))
	h.Set("Access-Control-Expose-Headers", headerError+", "+headerRequestID+", "+headerEdge)
	p.markOwn(h)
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
func (p *Proxy) markOwn(h http.Header) {
	h.Set("Date", p.cfg.Now().UTC().Format(http.TimeFormat))
	h.Set("Cache-Control", "no-store")
}

func (c *exchange) answerPreflight() {
	h := c.w.Header()
	clear(h)
	c.stamp(h)
	c.proxy.markOwn(h)
	access.AllowPreflight(h, c.r.Header, access.Listed(c.addr.Domain.Origins, c.r.Header.Get("Origin")))
	c.begin(http.StatusNoContent)
}

func (c *exchange) redirect(status int, location string) {
	h := c.w.Header()
	c.stamp(h)
	c.proxy.markOwn(h)
	h.Set("Location", location)
	h.Set("Content-Length", "0")
	c.begin(status)
}

// answerPlain deals with a request on the HTTP listener, and reports whether it has.
// located is what came of its host name; every name of the mesh is redirected alike.
func (c *exchange) answerPlain(located *gate.Error) bool {
	if answer, ok := acme.HTTP01(c.proxy.cfg.Catalog, dialect.HostName(c.r.Host), c.r); ok {
		c.stamp(c.w.Header())
		c.proxy.markOwn(c.w.Header())
		c.w.Header().Set("Content-Type", "text/plain")
		c.begin(http.StatusOK)
		_, _ = c.w.Write([]byte(answer)) // if the CA has left, the order says so
		return true
	}
	cfg := &c.proxy.cfg
	if cfg.ServeHTTP || c.forwarded.scheme == "https" || (located != nil && located.Code == gate.BadHost) || c.target == "*" {
		return false
	}
	host := dialect.HostName(c.forwarded.host)
	if cfg.HTTPSPort != 0 && cfg.HTTPSPort != 443 && c.forwarded.host == c.r.Host {
		host += ":" + strconv.Itoa(int(cfg.HTTPSPort))
	}
	c.redirect(http.StatusPermanentRedirect, "https://"+host+c.target)
	return true
}
