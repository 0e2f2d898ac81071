package api

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// An eventFilter says which events a stream gets. The zero filter passes all.
type eventFilter struct {
	who              caller
	project, sandbox string
	types            []string
	since            int64 // see [caller.historyStart]
}

func filterOf(r *http.Request) (f eventFilter, err error) {
	f.who = callerOf(r)
	query := r.URL.Query()
	if f.sandbox = query.Get("sandbox"); query.Get("type") != "" {
		f.types = strings.Split(query.Get("type"), ",")
	}
	if err := CheckEventTypes(f.types); err != nil {
		return f, invalid("type", "%v", err)
	}
	f.project, err = f.who.narrow(r)
	return f, err
}

// CheckEventTypes refuses a type that no event has, since its subscriber would wait for ever.
func CheckEventTypes(types []string) error {
	known := []string{
		client.EventPut, client.EventDelete, client.EventIdle, client.EventWake, client.EventUsage,
		client.EventNodeUp, client.EventNodeDown, client.EventNodeRemoved,
	}
	for _, name := range types {
		if !slices.Contains(known, name) {
			return fmt.Errorf("%.40q is no type of event: use %s", name, strings.Join(known, ", "))
		}
	}
	return nil
}

// heartbeatOf returns how long a stream may be silent, or 0 if that is for ever.
func heartbeatOf(r *http.Request) (time.Duration, error) {
	if !r.URL.Query().Has("heartbeat") {
		return 0, nil
	}
	every, err := time.ParseDuration(r.URL.Query().Get("heartbeat"))
	if err != nil || every < minHeartbeat || every > maxHeartbeat {
		return 0, invalid("heartbeat", "must be a duration such as 15s, from %v to %v", minHeartbeat, maxHeartbeat)
	}
	return every, nil
}

// mayPass judges what is known of an event before its row is read.
func (f eventFilter) mayPass(e *eventJSON) bool {
	return (f.sandbox == "" || f.sandbox == e.Sandbox) && (f.types == nil || slices.Contains(f.types, e.Type))
}

// passes hides from a project's stream the events of nodes, and those whose project is not known.
func (f eventFilter) passes(e *eventJSON) bool { return f.project == "" || f.project == e.Project }

// predates reports whether an event is of a life that started too early. A payload that names a project says when.
func (f eventFilter) predates(payload string) bool {
	var life struct {
		Project string
		Started int64
	}
	return f.since != 0 && json.Unmarshal([]byte(payload), &life) == nil && life.Project != "" && life.Started < f.since
}
