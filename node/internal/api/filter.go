package api

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// An eventFilter says which events a stream gets. The zero filter passes all.
type eventFilter struct {
	who              caller
	project, sandbox string
	types            []string
	since            int64 // see [Server.historyStart]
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

// streamCounts bounds the open event streams of each project's keys. The zero value is ready.
type streamCounts struct {
	mu   sync.Mutex
	open map[string]int
}

func (c *streamCounts) enter(project string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if project != "" && c.open[project] == maxProjectStreams {
		return refuse(client.CodeBusy, "this node already serves %d event streams of the project %s: close some", maxProjectStreams, project)
	}
	if c.open == nil {
		c.open = map[string]int{}
	}
	c.open[project]++
	return nil
}

func (c *streamCounts) leave(project string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open[project]--; c.open[project] == 0 {
		delete(c.open, project)
	}
}
