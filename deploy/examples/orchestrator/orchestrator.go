package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

const (
	edgeWait   = 2 * time.Second // for the edges to act on a write
	retryPause = time.Second
)

// ownerLabel marks the row that this program wrote, with a value that is new in each run.
// It touches no row without that: the id may be, or may become, someone else's.
const ownerLabel = "example-orchestrator"

var errNotOurs = errors.New("someone else unpublished or replaced the sandbox")

type orchestrator struct {
	api *client.Client
	box *box
	id  string
	run string // the value of ownerLabel
}

// run keeps one sandbox published until ctx or the command ends.
func run(ctx context.Context, api *client.Client, network netip.Prefix, command []string, row client.Sandbox) error {
	node, err := api.Status(ctx)
	if err != nil {
		return err
	}
	unchanged, err := claim(ctx, api, row.ID, node.Name)
	if err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	box, err := startBox(network, command, end)
	if err != nil {
		return err
	}
	defer box.kill()

	o := &orchestrator{api: api, box: box, id: row.ID, run: rand.Text()}
	defer o.unpublish() // also after an error, which may come with the row stored
	row.Worker, row.Target, row.Labels = node.Name, box.addr.String(), client.Labels{ownerLabel: o.run}
	published, err := api.Put(ctx, row, unchanged, client.Wait(edgeWait))
	if err != nil {
		return fmt.Errorf("publish: %w", err)
	}
	box.release() // a governed address reaches nothing before it has a row
	for _, url := range published.URLs {
		fmt.Println(url)
	}

	for {
		err := o.follow(ctx)
		if errors.Is(err, errNotOurs) {
			return err
		}
		if ctx.Err() == nil {
			log.Printf("starting over: %v", err)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(retryPause):
		}
	}
}

// claim checks that an id is free, or was left by an earlier run on this worker.
// It returns the condition under which a write finds that still true.
func claim(ctx context.Context, api *client.Client, id, worker string) (client.Option, error) {
	row, err := api.Get(ctx, id)
	switch {
	case client.HasCode(err, client.CodeNotFound):
		return client.IfNew(), nil
	case err != nil:
		return nil, err
	case row.Labels[ownerLabel] == nil || row.Worker != worker:
		return nil, fmt.Errorf("the sandbox %s exists and is not this program's: choose another id with -id", id)
	}
	return client.IfMatch(row.Version), nil
}

// ownRow reads the row, if this run wrote it.
func (o *orchestrator) ownRow(ctx context.Context) (client.Sandbox, error) {
	row, err := o.api.Get(ctx, o.id)
	if client.HasCode(err, client.CodeNotFound) || err == nil && row.Labels[ownerLabel] != o.run {
		return row, errNotOurs
	}
	return row, err
}

// follow opens the event stream first and looks at the row second, so nothing
// falls between them. That also makes it the way to recover from any error.
func (o *orchestrator) follow(ctx context.Context) error {
	events, err := o.api.Events(ctx, "")
	if err != nil {
		return err
	}
	defer events.Close()
	for {
		if err := o.reconcile(ctx); err != nil {
			return err
		}
		for event := (client.Event{}); event.Sandbox != o.id; {
			if event, err = events.Next(); err != nil {
				return err
			}
		}
	}
}

// reconcile acts on the row, not on the event that pointed to it, so a late or
// repeated event does no harm. The box runs whenever the row says that it does.
func (o *orchestrator) reconcile(ctx context.Context) error {
	row, err := o.ownRow(ctx)
	if err != nil {
		return err
	}
	unchanged := client.IfMatch(row.Version)
	switch {
	case row.State == client.Running && row.Activity.IdleSince != 0:
		// Pause the row first, so that visitors are held at the edge from now on.
		if _, err := o.api.Patch(ctx, o.id, client.Patch{State: new(client.Paused)}, unchanged, client.Wait(edgeWait)); err != nil {
			return err
		}
		return o.box.freeze()
	case row.State == client.Paused && row.Activity.WakeSince != 0:
		if err := o.box.thaw(); err != nil {
			return err
		}
		_, err := o.api.Patch(ctx, o.id, client.Patch{State: new(client.Running)}, unchanged)
		return err
	case row.State == client.Paused:
		return o.box.freeze()
	}
	return o.box.thaw()
}

// unpublish comes before the box's end, so that its address is no longer routed when it is used again.
func (o *orchestrator) unpublish() {
	ctx, cancel := context.WithTimeout(context.Background(), 5*edgeWait)
	defer cancel()
	row, err := o.ownRow(ctx)
	if err == nil {
		_, err = o.api.Delete(ctx, o.id, client.IfMatch(row.Version), client.Wait(edgeWait))
	}
	if err != nil && !errors.Is(err, errNotOurs) {
		log.Printf("%v; when the node is back, run: sandmesh unpublish %s", err, o.id)
	}
}
