package api

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net/http"
)

// maxAudited bounds each text in a line of the audit log.
const maxAudited = 1024

// An auditEntry collects what the handlers know of a write, for its line.
type auditEntry struct {
	http.ResponseWriter
	status int
	key    *apiKey // nil on the socket, and for a key that was refused
	what   []slog.Attr
}

type auditContext struct{}

func (e *auditEntry) WriteHeader(status int) {
	e.status = status
	e.ResponseWriter.WriteHeader(status)
}

// Unwrap lets [http.ResponseController] reach the connection.
func (e *auditEntry) Unwrap() http.ResponseWriter { return e.ResponseWriter }

func auditOf(r *http.Request) *auditEntry {
	e, _ := r.Context().Value(auditContext{}).(*auditEntry)
	return e
}

// audit adds to a request's line what its path does not say. The value must hold no secret.
func audit(r *http.Request, name, value string) {
	if e := auditOf(r); e != nil {
		e.what = append(e.what, slog.String(name, clip(value)))
	}
}

func clip(s string) string { return s[:min(len(s), maxAudited)] }

// Audit writes a line of JSON for each request to next that may write, whether or not it succeeds.
// Over a network, one that bears no valid key has none, or a stranger could fill the log.
func (s *Server) Audit(log io.Writer, remote bool, next http.Handler) http.Handler {
	if log == nil {
		return next
	}
	lines := slog.NewJSONHandler(log, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.LevelKey || a.Key == slog.MessageKey {
			return slog.Attr{}
		}
		return a
	}})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if isRead(r) {
			next.ServeHTTP(w, r)
			return
		}
		e := &auditEntry{ResponseWriter: w}
		next.ServeHTTP(e, r.WithContext(context.WithValue(r.Context(), auditContext{}, e)))
		if remote && e.key == nil {
			return
		}
		line := slog.NewRecord(s.Now().UTC(), slog.LevelInfo, "", 0)
		line.Add("node", s.Self.Name)
		if remote {
			line.Add("client", r.RemoteAddr, "key", e.key.Name, "project", e.key.Project)
		} else {
			line.Add("client", "socket")
		}
		line.Add("method", clip(r.Method), "path", clip(r.URL.Path), "status", cmp.Or(e.status, http.StatusOK))
		line.AddAttrs(e.what...)
		_ = lines.Handle(r.Context(), line) // the log counts what it drops
	})
}
