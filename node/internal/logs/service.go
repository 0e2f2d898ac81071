package logs

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/node/internal/api"
)

// ringPath is the route on a service's socket. It takes a [ringQuestion], and gives a [ringAnswer].
const ringPath = "/v1/ring"

// maxQuestion bounds a question to a service or a node.
const maxQuestion = 4 << 10

// A ringQuestion asks for entries, or with TallySeconds for the tallies of so many seconds.
type ringQuestion struct {
	logring.Query
	After        uint64 `json:"after,omitempty"`
	TallySeconds int    `json:"tally_seconds,omitempty"`
}

type ringAnswer struct {
	logring.Page
	Tallies []logring.Tally `json:"tallies,omitempty"`
}

// Route lets the node read a service's ring, on that service's socket.
func Route(mux *http.ServeMux, ring *logring.Ring) {
	mux.HandleFunc("POST "+ringPath, func(w http.ResponseWriter, r *http.Request) {
		var q ringQuestion // unknown fields are ignored, as the node may be a newer build
		switch err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxQuestion)).Decode(&q); {
		case err != nil:
			api.WriteError(w, &client.Error{Code: client.CodeInvalid, Message: err.Error()})
		case q.TallySeconds > 0:
			api.WriteJSON(w, http.StatusOK, ringAnswer{Tallies: ring.Tallies(time.Duration(q.TallySeconds) * time.Second)})
		default:
			api.WriteJSON(w, http.StatusOK, ringAnswer{Page: ring.Read(q.Query, q.After)})
		}
	})
}
