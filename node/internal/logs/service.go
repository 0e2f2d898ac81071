package logs

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/node/internal/api"
)

// ringPath is the route on a service's socket. It takes a [ringQuestion], and gives a [ringAnswer].
const ringPath = "/v1/ring"

const (
	// maxQuestion bounds a question to a service or a node.
	maxQuestion = 4 << 10
	// maxReading bounds the answers that a service makes at once. Each may take megabytes, which no budget counts.
	maxReading = 2
)

// A ringQuestion asks for entries, or with TallySeconds for the tallies of so many seconds.
type ringQuestion struct {
	logring.Query
	After        uint64 `json:"after,omitempty"`
	TallySeconds int    `json:"tally_seconds,omitempty"`
}

// A ringAnswer has the fields of a [logring.Page], or tallies.
type ringAnswer struct {
	Entries list[logring.Entry] `json:"entries"`
	More    bool                `json:"more,omitempty"`
	Cursor  uint64              `json:"cursor"`
	Tallies list[logring.Tally] `json:"tallies,omitempty"`
}

// A list is a JSON array of up to [logring.MaxLimit] items. A plain slice would not do for another
// node's answer: the three bytes "{}," make an entry of 400, so one reply could take gigabytes.
type list[T any] []T

// UnmarshalJSON appends, so that a field which is repeated has no more room.
func (l *list[T]) UnmarshalJSON(text []byte) error {
	in := json.NewDecoder(bytes.NewReader(text))
	if _, err := in.Token(); err != nil {
		return err
	}
	for in.More() {
		if len(*l) == logring.MaxLimit {
			return errors.New("the list is too long")
		}
		var item T
		if err := in.Decode(&item); err != nil {
			return err
		}
		*l = append(*l, item)
	}
	return nil
}

// Route lets the node read a service's ring, on that service's socket.
func Route(mux *http.ServeMux, ring *logring.Ring) {
	reading := semaphore.NewWeighted(maxReading)
	mux.HandleFunc("POST "+ringPath, func(w http.ResponseWriter, r *http.Request) {
		if reading.Acquire(r.Context(), 1) != nil {
			return // the node has given up
		}
		defer reading.Release(1)
		var q ringQuestion // unknown fields are ignored, as the node may be a newer build
		switch err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxQuestion)).Decode(&q); {
		case err != nil:
			api.WriteError(w, &client.Error{Code: client.CodeInvalid, Message: err.Error()})
		case q.TallySeconds > 0:
			api.WriteJSON(w, http.StatusOK, ringAnswer{Tallies: ring.Tallies(time.Duration(q.TallySeconds) * time.Second)})
		default:
			page := ring.Read(q.Query, q.After)
			api.WriteJSON(w, http.StatusOK, ringAnswer{Entries: page.Entries, More: page.More, Cursor: page.Cursor})
		}
	})
}
