package dashboard

import (
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node/internal/api"
)

// pageSize bounds the work of one refresh, in the node and in the browser.
const pageSize = 50

type sandboxPage struct {
	Sandboxes []sandbox `json:"sandboxes"`
	Next      string    `json:"next"`
	Matches   int64     `json:"matches"` // on all pages
	Now       int64     `json:"now"`     // the browser's clock may differ
}

func (d *Dashboard) listSandboxes(r *http.Request) (answer sandboxPage, err error) {
	text, reader := r.FormValue("q"), d.config.Reader
	if len(text) > maxSearch {
		return answer, &catalog.FieldError{Field: "q", Reason: fmt.Sprintf("a search may have at most %d bytes", maxSearch)}
	}
	query, matches, err := d.count(parseSearch(text, false))
	// "owner=Ann Lee" may be a label and a part of an id. If nothing is both, it is a value with a space.
	if spaced := parseSearch(text, true); err == nil && matches == 0 && !slices.Equal(spaced.labels, parseSearch(text, false).labels) {
		query, matches, err = d.count(spaced)
	}
	answer = sandboxPage{Sandboxes: []sandbox{}, Matches: matches, Now: d.config.Now().UnixMilli()}
	if err != nil || matches == 0 {
		return answer, err
	}
	query.After, query.Limit = r.FormValue("after"), pageSize
	page, err := reader.List(query)
	for _, row := range page.Rows {
		switch s, err := d.describe(row); {
		case err == nil:
			answer.Sandboxes = append(answer.Sandboxes, s)
		case !errors.Is(err, catalog.ErrNotFound): // which is one that was deleted just now
			return answer, err
		}
	}
	answer.Next = page.Next
	return answer, err
}

func (d *Dashboard) count(s search) (query catalog.Query, matches int64, err error) {
	if query, err = s.query(d.config.Reader); err == nil {
		matches, err = d.config.Reader.Count(query)
	}
	return query, matches, err
}

// getSandbox answers with an empty page for an id that names nothing, as its entries may still be there to show.
func (d *Dashboard) getSandbox(r *http.Request) (sandboxPage, error) {
	answer := sandboxPage{Sandboxes: []sandbox{}, Now: d.config.Now().UnixMilli()}
	var s sandbox
	row, err := d.config.Reader.Row(r.FormValue("id"))
	if err == nil {
		s, err = d.describe(row)
	}
	if errors.Is(err, catalog.ErrNotFound) {
		return answer, nil
	}
	answer.Sandboxes, answer.Matches = append(answer.Sandboxes, s), 1
	return answer, err
}

// listLogs takes the parameters of /v1/logs. A page asks every few seconds, so of the workers only a sandbox's own is asked.
func (d *Dashboard) listLogs(r *http.Request) (client.Logs, error) {
	q, err := api.LogQueryOf(r)
	if err != nil {
		return client.Logs{}, err
	}
	row, _ := d.config.Reader.Row(q.Sandbox) // without one, every worker is asked
	return d.config.Logs.ReadNear(r.Context(), q, row.Worker)
}
