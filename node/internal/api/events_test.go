package api

import (
	"bufio"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

func (n *node) follow(after string) *client.Events {
	n.t.Helper()
	events, err := n.Events(n.ctx, after)
	check(n.t, err)
	n.t.Cleanup(events.Close)
	return events
}

// wantEvents reads events, each given as its type and its sandbox or node, and returns the last.
func wantEvents(t *testing.T, events *client.Events, want ...string) (event client.Event) {
	t.Helper()
	for _, want := range want {
		var err error
		event, err = events.Next()
		check(t, err)
		equal(t, event.Type+" "+event.Sandbox+event.Node, want)
	}
	return event
}

func TestEventsGoOnFromAListsCursor(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		n.want(200, "PUT /v1/sandboxes/old", `{"state": "paused"}`)
		page, err := n.List(n.ctx, client.Filter{})
		check(t, err)
		n.want(200, "PUT /v1/sandboxes/a", web)
		n.want(200, "PUT /v1/sandboxes/a", web) // unchanged
		check(t, n.Touch(n.ctx, "a"))
		n.want(200, "PUT /v1/hosts/example.com", `{"sandbox": "a", "port": 3000}`)

		fromList, fromNow := n.follow(page.Cursor), n.follow("")
		first := wantEvents(t, fromList, "put a")
		equal(t, first.Row.URLs[3000], "https://3000-a.mesh.test")

		time.Sleep(time.Hour) // a quiet stream stays open
		n.sql("UPDATE sandboxes SET state = 'paused' WHERE id = 'a'")
		equal(t, wantEvents(t, fromList, "put a").Row.State, client.Paused)
		wantEvents(t, fromNow, "put a")
		check(t, n.Store.Emit(n.ctx, catalog.Change{Event: client.EventNodeDown, Key: "w1"}))
		equal(t, wantEvents(t, fromList, "node_down w1").Node, "w1")
		wantEvents(t, n.follow(first.Cursor), "put a", "node_down w1")
		equal(t, n.counted("sandmesh_api_requests_total", "GET /v1/events"), 3)
	})
}

func TestEventLinesMatchTheOpenAPIFile(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		resp := n.open("GET /v1/events", "")
		defer resp.Body.Close()
		n.want(200, "PUT /v1/sandboxes/web", web)
		check(t, n.Store.Emit(n.ctx, catalog.Change{Event: client.EventUsage, Key: "gone", Payload: `{"bytes_in":0,"bytes_out":7}`}))
		n.want(200, "DELETE /v1/sandboxes/web", "")

		lines := bufio.NewScanner(resp.Body)
		for seen := map[string]bool{}; !seen["put web"] || !seen["usage gone"] || !seen["delete web"]; {
			if !lines.Scan() {
				t.Fatalf("the stream ended after %v", seen)
			}
			event := decodeAnswer(t, lines.Bytes())
			check(t, conforms(map[string]any(event), n.answerSchema(resp), "event"))
			seen[event.text("type")+" "+event.text("sandbox")] = true
			if event.text("sandbox") == "gone" {
				equal(t, event.at("bytes_in")+" "+event.at("bytes_out"), "0 7")
			}
		}
	})
}

func TestForeignCursorIsGone(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		foreign := found(t).want(200, "GET /v1/sandboxes", "").text("cursor")
		for _, cursor := range []string{foreign, "nonsense", n.feed.cursorAt(-1), n.feed.cursorAt(n.Store.Cursor() + 1)} {
			equal(t, n.want(410, "GET /v1/events?after="+cursor, "").text("error.code"), client.CodeCursorGone)
		}
	})
}

func TestCursorFromTheFutureIsCalledAhead(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		message := n.want(410, "GET /v1/events?after="+n.feed.cursorAt(n.Store.Cursor()+1), "").text("error.message")
		equal(t, message, "the cursor is ahead of this node's feed: list the sandboxes again, and go on from that list's cursor")
	})
}

func TestReaderThatStopsIsDroppedAndWritesGoOn(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		stopped, resuming := n.open("GET /v1/events", ""), n.follow("")
		defer stopped.Body.Close()
		began := time.Now()
		for _, id := range []string{"a", "b", "c"} {
			n.want(200, "PUT /v1/sandboxes/"+id, `{"state": "paused"}`)
		}
		equal(t, time.Since(began) < time.Second, true)

		time.Sleep(stallTimeout + time.Second)
		equal(t, n.counted("sandmesh_api_event_streams_dropped_total", "stalled"), 2)
		if _, err := io.ReadAll(stopped.Body); err == nil {
			t.Error("the dropped stream ended cleanly")
		}
		wantEvents(t, resuming, "put a", "put b", "put c")
	})
}

func TestEventStreamsAreBounded(t *testing.T) {
	story(t, func(t *testing.T, n *node) {
		var last *client.Events
		for range maxStreams {
			last = n.follow("")
		}
		_, err := n.Events(n.ctx, "")
		wantCode(t, err, client.CodeBusy)
		last.Close()
		synctest.Wait()
		n.follow("")
	})
}

func TestARefusedStreamHoldsNoSlot(t *testing.T) {
	var slots streamSlots
	for range maxProjectStreams {
		check(t, slots.take("acme"))
	}
	wantCode(t, slots.take("acme"), client.CodeBusy)
	for range maxStreams - maxProjectStreams {
		check(t, slots.take(""))
	}
	wantCode(t, slots.take("zed"), client.CodeBusy)

	slots.release("acme")
	check(t, slots.take("zed"))
	wantCode(t, slots.take("acme"), client.CodeBusy) // it is under its own bound, but the node is full

	slots.release("zed")
	for range maxProjectStreams - 1 {
		slots.release("acme")
	}
	equal(t, slots.total, maxStreams-maxProjectStreams)
	equal(t, len(slots.byProject), 1)
}
