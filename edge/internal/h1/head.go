package h1

import (
	"bytes"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

func hasLineEnd(p []byte) bool { return bytes.IndexByte(p, '\n') >= 0 }

// parseHead fills in r from a request line and its fields, and reports whether the client wants the connection closed after it.
func parseHead(head string, r *httpmsg.Request) (closes bool, err error) {
	line, fields := httpmsg.CutLine(head)
	if err := parseRequestLine(line, r); err != nil {
		return false, err
	}
	if r.Header, err = httpmsg.ParseFields(r.Header, fields, httpmsg.Strict); err != nil {
		return false, httpmsg.ErrMalformed
	}
	var hosts, codings int
	var chunked bool
	for _, f := range r.Header {
		switch {
		case f.Is("Host"):
			hosts++
			if r.Host == "" { // an absolute URL's host comes first
				r.Host = f.Value
			}
		case f.Is("Transfer-Encoding"):
			codings++
			chunked = httpmsg.EqualFold(f.Value, "chunked")
		}
	}
	r.Length, err = r.Header.ContentLength()
	switch {
	case err != nil, hosts > 1, codings > 1:
		return false, httpmsg.ErrMalformed
	case codings == 0:
		r.Length = max(r.Length, 0)
	case r.Length != httpmsg.UnknownLength, r.Proto == httpmsg.HTTP10:
		// The RFC settles both cases, but a proxy in front may have settled them the other way.
		return false, httpmsg.ErrAmbiguous
	case !chunked:
		return false, httpmsg.ErrMalformed
	}
	closes = r.Header.HasToken("Connection", "close") || r.Proto == httpmsg.HTTP10 && !r.Header.HasToken("Connection", "keep-alive")
	return closes, nil
}

func parseRequestLine(line string, r *httpmsg.Request) error {
	method, rest, _ := strings.Cut(line, " ")
	target, version, _ := strings.Cut(rest, " ")
	minor, ok := strings.CutPrefix(version, "HTTP/1.")
	if !ok || len(minor) != 1 || minor[0] < '0' || minor[0] > '9' || !httpmsg.ValidName(method) || !httpmsg.ValidTarget(target) {
		return httpmsg.ErrMalformed
	}
	r.Method, r.Target, r.Proto = method, target, httpmsg.HTTP11
	if minor == "0" {
		r.Proto = httpmsg.HTTP10
	}
	switch {
	case method == "CONNECT":
		r.Host = target
	case target[0] != '/' && target != "*":
		return splitURL(target, r)
	}
	return nil
}

// splitURL takes a target in absolute form, which a client sends to what it knows for a proxy.
func splitURL(url string, r *httpmsg.Request) error {
	scheme, rest, _ := strings.Cut(url, "://")
	end := strings.IndexAny(rest, "/?")
	if end < 0 {
		end = len(rest)
	}
	r.Host, r.Target = rest[:end], rest[end:]
	if !strings.HasPrefix(r.Target, "/") {
		r.Target = "/" + r.Target
	}
	// RFC 9110 has a user name treated as an error, since it serves to disguise the host.
	if !isWebScheme(scheme) || r.Host == "" || strings.Contains(r.Host, "@") {
		return httpmsg.ErrMalformed
	}
	return nil
}

func isWebScheme(scheme string) bool {
	return slices.ContainsFunc([]string{"http", "https", "ws", "wss"}, func(s string) bool { return httpmsg.EqualFold(s, scheme) })
}
