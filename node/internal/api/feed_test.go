package api

import (
	"errors"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestTheFeedResumesAtTheEventThatFailed(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		feed := NewFeed(n.Store)
		cursor := feed.Cursor()
		for _, id := range []string{"a", "b", "c"} {
			n.want(200, "PUT /v1/sandboxes/"+id, `{"state": "paused"}`)
		}
		check(t, n.Store.Emit(n.ctx, catalog.Change{Event: client.EventNodeDown, Key: "w1"}))

		var visited []string
		errDown := errors.New("the receiver is down")
		visit := func(id string, line []byte) error {
			event := decodeAnswer(t, line)
			equal(t, id, event.text("cursor"))
			visited = append(visited, event.text("sandbox"))
			if len(visited) == 2 {
				return errDown
			}
			return nil
		}
		cursor, err := feed.NextEvents(n.ctx, cursor, []string{client.EventPut}, visit)
		equal(t, err, errDown)
		cursor, err = feed.NextEvents(n.ctx, cursor, []string{client.EventPut}, visit)
		check(t, err)
		equal(t, strings.Join(visited, " "), "a b b c")
		equal(t, cursor, feed.Cursor())

		_, err = NewFeed(found(t).Store).NextEvents(n.ctx, cursor, nil, visit)
		wantCode(t, err, client.CodeCursorGone)
	})
}
