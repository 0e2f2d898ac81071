package httpproxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/acme"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// refuse answers in the app's place.
func (c *exchange) refuse(err *gate.Error) {
	c.entry.Err = err
	if err.Code == gate.ClientGone {
		c.entry.Status = statuses[err.Code]
		return
	}
	domain := c.addr.Domain
	misdirected := c.isMisdirected(err)
	// A script can read an error only of a request that its preflight let through.
	if isPreflight(c.r, c.origin) && domain.CORS(c.r) != dialect.CORSNever && !misdirected {
		c.answerPreflight()
		return
	}
	var h httpmsg.Header
	if c.origin != "" && c.mayUseCookie() {
		access.AllowOrigin(&h, c.origin, true)
	}
	status, body := domain.Refuse(dialect.Failure{
		Code: string(err.Code), Status: statuses[err.Code], Message: err.Message, Sandbox: c.addr.Name, Port: c.addr.Port,
		Method: c.r.Method, Path: c.entry.Path, Time: c.proxy.cfg.Now(),
	})
	if misdirected {
		status = http.StatusMisdirectedRequest
	}
	switch {
	case access.IsPageLoad(c.r):
		h.Add("Content-Type", "text/html; charset=utf-8")
		body = errorPage(err, c.entry.RequestID, c.proxy.cfg.Self)
	case body == nil:
		body = errorJSON(err, c.entry.RequestID)
	}
	if err.Code == gate.TokenRequired && c.credentials.shouldReload(&c.request) {
		h.Add("Refresh", "0")
		h.Add("Content-Security-Policy", "frame-ancestors 'none'")
		h.Add("X-Frame-Options", "DENY")
	}
	if status == http.StatusUnauthorized && domain.Tokens(c.addr.Port).Bearer && access.AwaitsBasicChallenge(c.r) {
		h.Add("WWW-Authenticate", `Basic realm="sandmesh"`)
	}
	addErrorHeaders(&h, err.Code, status)
	c.answer(status, h, body)
}

// isMisdirected reports whether a browser has sent a request for a tcp port down the HTTP/2 connection of
// another host, as it may when one certificate covers both. Status 421 has it open one of its own.
func (c *exchange) isMisdirected(err *gate.Error) bool {
	return err.Code == gate.PortNotPublished && c.r.Proto == httpmsg.HTTP2 &&
		dialect.HostName(c.r.Client.ServerName) != dialect.HostName(c.host) && !c.refusesStranger(gate.TCP)
}

// Refuse implements [httpmsg.Handler].
func (p *Proxy) Refuse(w httpmsg.ResponseWriter, reason error) {
	code := gate.BadRequest
	switch {
	case errors.Is(reason, httpmsg.ErrHeadTooLong):
		code = gate.HeadersTooLarge
	case errors.Is(reason, httpmsg.ErrHeadTimeout):
		code = gate.RequestTimeout
	}
	p.cfg.Log.CountError(code)
	entry := accesslog.Entry{Began: time.Now(), RequestID: accesslog.NewRequestID(), Status: statuses[code], Err: code.At(gate.Edge, "%v", reason)}
	p.cfg.Log.Note(&entry, nil)
	p.Fail(w, entry.Err, entry.RequestID)
}

// Fail writes the whole of an error's response, in the native dialect, and returns its status.
func (p *Proxy) Fail(w httpmsg.ResponseWriter, err *gate.Error, requestID string) (status int) {
	c := &exchange{request: request{proxy: p, r: new(httpmsg.Request), forwarded: forwarded{requestID: requestID}}, state: state{w: w}}
	var h httpmsg.Header
	status = statuses[err.Code]
	addErrorHeaders(&h, err.Code, status)
	c.answer(status, h, errorJSON(err, requestID))
	c.end()
	return status
}

func errorJSON(err *gate.Error, requestID string) []byte {
	type detail struct {
		Code      gate.Code `json:"code"`
		Message   string    `json:"message"`
		Hop       gate.Hop  `json:"hop"`
		RequestID string    `json:"request_id"`
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(map[string]detail{"error": {err.Code, err.Message, err.Hop, requestID}}) // strings always encode
	return text.Bytes()
}

func addErrorHeaders(h *httpmsg.Header, code gate.Code, status int) {
	h.Add(headerError, string(code))
	if !h.Has("Content-Type") {
		h.Add("Content-Type", "application/json")
	}
	h.Add("X-Content-Type-Options", "nosniff")
	if !h.Has("Access-Control-Allow-Origin") {
		h.Add("Access-Control-Allow-Origin", "*")
	}
	h.Add("Access-Control-Expose-Headers", headerError+", "+headerRequestID+", "+headerEdge)
	switch status {
	case http.StatusUnauthorized:
		h.Add("WWW-Authenticate", `Bearer realm="sandmesh"`)
	case http.StatusTooManyRequests:
		h.Add("Retry-After", "1")
	}
}

// answer writes a response that the edge is the origin of, but for its end.
func (c *exchange) answer(status int, h httpmsg.Header, body []byte) {
	res := httpmsg.Response{Status: status, Header: h, Length: int64(len(body))}
	if status == http.StatusNoContent {
		res.Length = httpmsg.UnknownLength
	}
	c.stamp(&res.Header)
	res.Header.Add("Date", c.proxy.cfg.Now().UTC().Format(http.TimeFormat))
	res.Header.Set("Cache-Control", "no-store")
	err := c.begin(&res)
	if err == nil && len(body) > 0 {
		_, err = c.w.Write(body)
	}
	c.entry.BytesOut, c.complete = int64(len(body)), err == nil
}

func (c *exchange) answerPreflight() {
	var h httpmsg.Header
	access.AllowPreflight(&h, c.r.Header, c.mayUseCookie())
	c.answer(http.StatusNoContent, h, nil)
}

func (c *exchange) redirect(status int, location string) {
	c.answer(status, httpmsg.Header{{Name: "Location", Value: location}}, nil)
}

// answerPlain deals with a request on the HTTP listener, and reports whether it has.
// located is what came of its host name; every name of the mesh is redirected alike.
func (c *exchange) answerPlain(located *gate.Error) bool {
	cfg := &c.proxy.cfg
	if answer, ok := acme.HTTP01(cfg.Catalog, dialect.HostName(c.host), c.r.Method, c.entry.Path); ok {
		c.answer(http.StatusOK, httpmsg.Header{{Name: "Content-Type", Value: "text/plain"}}, []byte(answer))
		return true
	}
	if cfg.ServeHTTP || c.forwarded.scheme == "https" || (located != nil && located.Code == gate.BadHost) || c.r.Target == "*" {
		return false
	}
	host := dialect.HostName(c.forwarded.host)
	if cfg.HTTPSPort != 0 && cfg.HTTPSPort != 443 && c.forwarded.host == c.host {
		host += ":" + strconv.Itoa(int(cfg.HTTPSPort))
	}
	c.redirect(http.StatusPermanentRedirect, "https://"+host+c.r.Target)
	return true
}
