package logs

import (
	"encoding/json"
	"net/http"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/node/internal/api"
)

// ringPath is the route on a service's socket. It takes a [ringQuestion], and answers with a [logring.Page].
const ringPath = "/v1/ring"

// maxQuestion bounds a question to a service or a node.
const maxQuestion = 4 << 10

type ringQuestion struct {
	logring.Query
	After uint64 `json:"after,omitempty"`
}

// Route lets the node read a service's ring, on that service's socket.
func Route(mux *http.ServeMux, ring *logring.Ring) {
	mux.HandleFunc("POST "+ringPath, func(w http.ResponseWriter, r *http.Request) {
		var q ringQuestion // unknown fields are ignored, as the node may be a newer build
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxQuestion)).Decode(&q); err != nil {
			api.WriteError(w, &client.Error{Code: client.CodeInvalid, Message: err.Error()})
			return
		}
		api.WriteJSON(w, http.StatusOK, ring.Read(q.Query, q.After))
	})
}
