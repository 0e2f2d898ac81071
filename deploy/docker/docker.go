// Package docker publishes a worker's labelled containers, from Docker or from Podman's
// service of the same API. It is an [adapter.Runtime]; docs/guides/docker.md is its manual.
package docker

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/moby/api/types/events"
	moby "github.com/moby/moby/client"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/deploy/adapter"
)

// DefaultHost is where Docker listens.
const DefaultHost = "unix:///var/run/docker.sock"

const (
	maxStart    = 30 * time.Second // for the first answers of the node and the engine
	redialPause = time.Second
	// settleTime is how long after an event the containers are listed once more. Docker announces a pause before its
	// listing shows it, and answers a request for events before it has subscribed to them.
	settleTime = time.Second
)

// Config says whose containers to publish, and where.
type Config struct {
	API     *client.Client // of the worker on which the containers run
	Host    string         // the engine's socket, as unix:///PATH
	Project string         // "" is the worker's own, or else the default project
	Domain  string         // "" is the mesh's first
	Log     *slog.Logger
}

// CheckHost refuses an engine that may be on another machine, whose addresses would lead to other containers here.
func CheckHost(host string) error {
	if !strings.HasPrefix(host, "unix:///") {
		return fmt.Errorf("%q is not a socket of this machine, such as %s: run this where the containers are", host, DefaultHost)
	}
	return nil
}

// Run publishes containers until ctx ends, and leaves their rows in place. It fails
// if the node or the engine does not answer at the start, and waits for them after that.
func Run(ctx context.Context, config Config) error {
	if err := CheckHost(config.Host); err != nil {
		return err
	}
	api, err := moby.New(moby.WithHost(config.Host))
	if err != nil {
		return err
	}
	defer api.Close()
	starting, cancel := context.WithTimeout(ctx, maxStart)
	defer cancel()
	site, err := locate(starting, config)
	if err != nil {
		return err
	}
	about, err := api.Info(starting, moby.InfoOptions{})
	if err != nil {
		return fmt.Errorf("%w; --host names another socket, such as Podman's unix:///run/podman/podman.sock", err)
	}
	// One worker may have both Docker and Podman. Where each keeps its containers tells them apart. Their
	// sockets do not: an engine may have several, and in the adapter's own container any has one path.
	owner := "docker:" + site.worker + ":" + about.Info.DockerRootDir
	lock, err := lockOwner(starting, owner)
	if err != nil {
		return err
	}
	defer lock.Close()

	reconciler := adapter.New(adapter.Config{
		API: config.API, Runtime: &engine{api: api, site: site, known: map[string]known{}},
		Owner: owner, Log: config.Log,
	})
	config.Log.Info("watching containers", "host", config.Host, "worker", site.worker, "project", site.project)
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { watch(ctx, api, reconciler.Changed) })
	return reconciler.Run(ctx)
}

// locate asks the node for what the rows have in common.
func locate(ctx context.Context, config Config) (site, error) {
	node, err := config.API.Status(ctx)
	if err != nil {
		return site{}, err
	}
	s := site{worker: node.Name, project: cmp.Or(config.Project, node.Project, "default"), domain: config.Domain}
	switch {
	case !slices.Contains(node.Roles, "worker"):
		return s, fmt.Errorf("%s is no worker, so it cannot serve containers: run this on a node with that role", node.Name)
	case node.ReadOnly && !node.Confined:
		return s, fmt.Errorf("%s is read-only: join it again with `sandmesh invite --roles worker`", node.Name)
	case node.Confined && s.project != cmp.Or(node.Project, "default"):
		return s, fmt.Errorf("%s may not write in the project %s: join it again with `sandmesh invite --roles worker --project %[2]s`", node.Name, s.project)
	case s.project == "default": // which has no prefix
		return s, nil
	}
	project, err := config.API.Project(ctx, s.project)
	s.prefix = project.Prefix
	return s, err
}

// watch calls changed for each event that may bear on a row, and whenever some may have been missed.
func watch(ctx context.Context, api *moby.Client, changed func()) {
	filters := make(moby.Filters).Add("type", string(events.ContainerEventType), string(events.NetworkEventType))
	for ctx.Err() == nil {
		stream := api.Events(ctx, moby.EventsListOptions{Filters: filters})
		changed()
		settled := time.After(settleTime)
		for open := true; open; {
			select {
			case event := <-stream.Messages:
				if !isChatter(event.Action) {
					changed()
					settled = time.After(settleTime)
				}
			case <-settled:
				changed()
			case <-stream.Err: //nolint:errcheck // the reconciler finds the engine gone too, and says so
				open = false
			}
		}
		select {
		case <-time.After(redialPause):
		case <-ctx.Done():
		}
	}
}

// isChatter picks out the frequent events that change no container's name, state or address.
func isChatter(action events.Action) bool {
	return strings.HasPrefix(string(action), "exec") || strings.HasPrefix(string(action), string(events.ActionHealthStatus))
}
