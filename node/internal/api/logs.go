package api

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/logring"
)

const (
	defaultLogLimit = 100
	// maxLogKey is the length of the longest request id. No name is longer.
	maxLogKey = 128
	// maxLogReads bounds the reads of logs at once. They wait for other nodes, so they do not take the turns of pages.
	maxLogReads = 16
)

func (s *Server) listLogs(r *http.Request) (client.Logs, error) {
	q, err := LogQueryOf(r)
	if err != nil {
		return client.Logs{}, err
	}
	since, err := callerOf(r).historyStart(s.reader)
	if err != nil {
		return client.Logs{}, err
	}
	return s.Logs(r.Context(), q, since)
}

// LogQueryOf reads the parameters of /v1/logs, and confines them to the project of the request's key.
func LogQueryOf(r *http.Request) (q client.LogQuery, err error) {
	params := r.URL.Query()
	q = client.LogQuery{
		Kind: params.Get("kind"), Sandbox: params.Get("sandbox"), RequestID: strings.TrimSpace(params.Get("request_id")), After: params.Get("after"),
	}
	if q.Project, err = callerOf(r).narrow(r); err != nil {
		return q, err
	}
	if q.Kind != "" && q.Kind != client.LogRequest && q.Kind != client.LogEgress {
		return q, invalid("kind", "must be %s or %s", client.LogRequest, client.LogEgress)
	}
	for name, value := range map[string]string{"project": q.Project, "sandbox": q.Sandbox, "request_id": q.RequestID} {
		if len(value) > maxLogKey {
			return q, invalid(name, "may have at most %d bytes", maxLogKey)
		}
	}
	if q.Errors, err = strconv.ParseBool(cmp.Or(params.Get("errors"), "false")); err != nil {
		return q, invalid("errors", "must be true or false")
	}
	if q.Limit, err = strconv.Atoi(cmp.Or(params.Get("limit"), strconv.Itoa(defaultLogLimit))); err != nil || q.Limit < 1 || q.Limit > logring.MaxLimit {
		return q, invalid("limit", "must be a number from 1 to %d", logring.MaxLimit)
	}
	return q, nil
}
