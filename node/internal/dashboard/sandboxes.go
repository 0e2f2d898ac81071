package dashboard

import (
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/node/internal/api"
)

// pageSize bounds the work of one refresh, in the node and in the browser.
const pageSize = 50

// A sandbox is what the page shows of a row. Token hashes and SSH keys stay out.
type sandbox struct {
	ID         string   `json:"id"`
	State      string   `json:"state"` // running, idle, paused or waking
	Access     string   `json:"access"`
	Worker     string   `json:"worker"`
	Labels     string   `json:"labels"` // JSON text
	URLs       []string `json:"urls"`
	BytesIn    uint64   `json:"bytes_in"`
	BytesOut   uint64   `json:"bytes_out"`
	LastActive int64    `json:"last_active"` // Unix milliseconds, or 0
}

// parseSearch reads the search box: worker:NAME, label:KEY[=VALUE] or KEY=VALUE, and a part of the id.
func parseSearch(text string) (q catalog.Query) {
	for word := range strings.FieldsSeq(text) {
		if worker, ok := strings.CutPrefix(word, "worker:"); ok {
			q.Worker = worker
		} else if label, ok := strings.CutPrefix(word, "label:"); ok || strings.Contains(word, "=") {
			q.Label = label
		} else {
			q.Search = strings.ToLower(word)
		}
	}
	return q
}

func (d *Dashboard) serveSandboxes(w http.ResponseWriter, r *http.Request) {
	query := parseSearch(r.FormValue("q"))
	query.After, query.Limit = r.FormValue("after"), pageSize
	page, err := d.config.Reader.List(query)
	shown := make([]sandbox, len(page.Rows))
	for i := 0; i < len(shown) && err == nil; i++ {
		shown[i], err = d.describe(page.Rows[i])
	}
	if err != nil {
		api.WriteError(w, err)
		return
	}
	api.WriteJSON(w, http.StatusOK, struct {
		Sandboxes []sandbox `json:"sandboxes"`
		Next      string    `json:"next"`
		Now       int64     `json:"now"` // the browser's clock may differ
	}{shown, page.Next, time.Now().UnixMilli()})
}

func (d *Dashboard) describe(row catalog.SandboxRow) (sandbox, error) {
	activity, err := d.config.Reader.Activity(row.ID)
	if err != nil && !errors.Is(err, catalog.ErrNotFound) { // deleted just now
		return sandbox{}, err
	}
	s := sandbox{
		ID: row.ID, State: row.State, Access: row.Access, Worker: row.Worker, Labels: row.Labels, URLs: []string{},
		BytesIn: activity.BytesIn, BytesOut: activity.BytesOut,
	}
	if !activity.LastActive.IsZero() {
		s.LastActive = activity.LastActive.UnixMilli()
	}
	switch paused := row.State == "paused"; {
	case paused && !activity.WakeSince.IsZero():
		s.State = "waking"
	case !paused && !activity.IdleSince.IsZero():
		s.State = "idle"
	}
	routes, err := d.config.Reader.Routes(row)
	for _, route := range routes {
		s.URLs = append(s.URLs, route.URL)
	}
	return s, err
}
