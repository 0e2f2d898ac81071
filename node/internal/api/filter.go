package api

import (
	"net/http"
	"sync"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// An eventFilter says which events a stream gets. The zero filter passes all.
type eventFilter struct {
	who     caller
	project string
}

func filterOf(r *http.Request) (f eventFilter, err error) {
	f.who = callerOf(r)
	f.project, err = f.who.narrow(r)
	return f, err
}

// passes hides from a project's stream the events of nodes, and those whose project is not known.
func (f eventFilter) passes(e *eventJSON) bool { return f.project == "" || f.project == e.Project }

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
