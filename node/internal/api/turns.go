package api

import (
	"net/http"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// turns bounds how many requests of one kind are served at once.
type turns struct {
	kind  string // in the plural, for the refusal
	taken chan struct{}
}

func newTurns(kind string, limit int) turns { return turns{kind, make(chan struct{}, limit)} }

// take waits for a turn, which the caller gives back with done.
func (t turns) take(r *http.Request) (done func(), err error) {
	select {
	case t.taken <- struct{}{}:
		return func() { <-t.taken }, nil
	case <-time.After(maxTurnWait):
		return nil, refuse(client.CodeBusy, "this node is serving %d %s already: try again", cap(t.taken), t.kind)
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
}

// writeInTime is [WriteJSON] for the holder of a turn, which a client that does not read must not keep.
func writeInTime(w http.ResponseWriter, status int, v any) {
	control := http.NewResponseController(w)
	_ = control.SetWriteDeadline(time.Now().Add(answerTimeout)) // a writer that has no deadline needs none
	WriteJSON(w, status, v)
	if control.Flush() == nil {
		_ = control.SetWriteDeadline(time.Time{}) // for the connection's next request
	}
}

// paged makes a listing wait for its turn.
func paged[Page any](pages turns, list func(*http.Request) (Page, error)) func(http.ResponseWriter, *http.Request) error {
	return func(w http.ResponseWriter, r *http.Request) error {
		done, err := pages.take(r)
		if err != nil {
			return err
		}
		defer done()
		page, err := list(r)
		if err == nil {
			writeInTime(w, http.StatusOK, page)
		}
		return err
	}
}
