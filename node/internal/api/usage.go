package api

import (
	"encoding/json"
	"net/http"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
)

// usageJSON is a [client.Usage] whose labels pass through undecoded.
type usageJSON struct {
	Sandbox   string          `json:"sandbox"`
	Life      string          `json:"life"`
	Project   string          `json:"project"`
	Labels    json.RawMessage `json:"labels"`
	Started   int64           `json:"started"`
	Ended     int64           `json:"ended"`
	BytesIn   int64           `json:"bytes_in"`
	BytesOut  int64           `json:"bytes_out"`
	EgressIn  int64           `json:"egress_in"`
	EgressOut int64           `json:"egress_out"`
}

type usagePage struct {
	Usage []usageJSON `json:"usage"`
	Next  string      `json:"next"`
}

func (s *Server) listUsage(r *http.Request) (page usagePage, err error) {
	params := r.URL.Query()
	var q catalog.UsageQuery
	if q.Project, err = callerOf(r).narrow(r); err != nil {
		return page, err
	}
	if q.StartedFrom, err = callerOf(r).historyStart(s.reader); err != nil {
		return page, err
	}
	if q.Limit, err = pageSize(params); err != nil {
		return page, err
	}
	if params.Has("ended_after") {
		if q.EndedAfter, err = strconv.ParseInt(params.Get("ended_after"), 10, 64); err != nil || q.EndedAfter < 0 {
			return page, invalid("ended_after", "must be a time in Unix milliseconds")
		}
		q.EndedAfter = max(q.EndedAfter, 1) // to the catalog, 0 means that none was named
	}
	q.AfterSandbox, q.AfterLife, _ = strings.Cut(params.Get("after"), ":")
	rows, more, err := s.Store.Usage(q)
	page.Usage = []usageJSON{}
	for _, u := range rows {
		page.Usage = append(page.Usage, usageJSON{u.Sandbox, u.Life, u.Project, json.RawMessage(u.Labels), u.Started, u.Ended, u.BytesIn, u.BytesOut, u.EgressIn, u.EgressOut})
		if more {
			page.Next = u.Sandbox + ":" + u.Life
		}
	}
	return page, err
}
