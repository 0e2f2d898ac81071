package client

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// The API's own tests drive this client against a real catalog. These cover what a sound node never does.

func serve(t *testing.T, handler http.HandlerFunc) *Client {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return New(Config{URL: server.URL})
}

func TestEventsResumeAfterTheLastWholeLine(t *testing.T) {
	asked := make(chan string, 10)
	c := serve(t, func(w http.ResponseWriter, r *http.Request) {
		after := r.URL.Query().Get("after")
		asked <- after
		w.Header().Set("X-Sandmesh-Cursor", after)
		switch len(asked) {
		case 1: // it ends before any event
			w.Header().Set("X-Sandmesh-Cursor", "f-1")
		case 2:
			fmt.Fprint(w, `{"cursor":"f-2","type":"put","new_field":1}`+"\n"+`{"cursor":"f-3","ty`)
		case 3:
			http.Error(w, `{"error":{"code":"not_ready"}}`, http.StatusServiceUnavailable)
		case 4:
			fmt.Fprintln(w, `{"cursor":"f-3","type":"delete"}`)
		default:
			http.Error(w, `{"error":{"code":"cursor_gone"}}`, http.StatusGone)
		}
	})
	events, err := c.Events(t.Context(), "")
	if err != nil {
		t.Fatal(err)
	}
	defer events.Close()
	for _, want := range []string{EventPut, EventDelete} {
		if event, err := events.Next(); err != nil || event.Type != want {
			t.Fatalf("Next = %+v, %v; want a %s", event, err, want)
		}
	}
	if _, err := events.Next(); !HasCode(err, CodeCursorGone) {
		t.Fatalf("Next = %v, want %s", err, CodeCursorGone)
	}
	for _, want := range []string{"", "f-1", "f-2", "f-2", "f-3"} {
		if got := <-asked; got != want {
			t.Errorf("asked for events after %q, want %q", got, want)
		}
	}
}

func TestAKeyStaysInItsPathSegment(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("/v1/sandboxes/{id}", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"id": %q}`, r.PathValue("id"))
	})
	c := serve(t, mux.ServeHTTP)
	for _, id := range []string{".", "..", "../nodes/a", "a?wait=1s", "a#b", "a b", "%2F"} {
		if got, err := c.Get(t.Context(), id); err != nil || got.ID != id {
			t.Errorf("Get(%q) reached %q, %v", id, got.ID, err)
		}
	}
}

func TestAnAnswerThatIsNoRefusalIsToldApart(t *testing.T) {
	_, err := serve(t, http.NotFound).Get(t.Context(), "web")
	if HasCode(err, CodeNotFound) || !strings.Contains(fmt.Sprint(err), "check the address") {
		t.Errorf("another server's 404 gave %v", err)
	}
	for name, handler := range map[string]http.HandlerFunc{
		"no answer": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"half of one": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "100")
			fmt.Fprint(w, "{")
		},
	} {
		if _, err := serve(t, handler).Delete(t.Context(), "web"); !errors.Is(err, ErrNoAnswer) {
			t.Errorf("%s gave %v, want ErrNoAnswer", name, err)
		}
	}
}

func FuzzPortRoundTrips(f *testing.F) {
	for _, seed := range []string{`80`, `"*"`, `-1`, `{"port":"*","wake":false}`, `{"port":22,"protocol":"ssh","keeps_awake":0}`, `null`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var first, second Port
		if json.Unmarshal(text, &first) != nil {
			return
		}
		once, _ := json.Marshal(first)
		err := json.Unmarshal(once, &second)
		if twice, _ := json.Marshal(second); err != nil || string(once) != string(twice) {
			t.Errorf("%s became %s, then %s (%v)", text, once, twice, err)
		}
	})
}
