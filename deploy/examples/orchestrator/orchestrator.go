package main

import (
	"context"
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

var errUnpublished = errors.New("someone else unpublished the sandbox")

type orchestrator struct {
	api *client.Client
	box *box
	id  string
}

// run keeps one sandbox published until ctx or the command ends.
func run(ctx context.Context, api *client.Client, network netip.Prefix, command []string, row client.Sandbox) error {
	node, err := api.Status(ctx)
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

	row.Worker, row.Target = node.Name, box.addr.String()
	published, err := api.Put(ctx, row, client.Wait(edgeWait))
	if err != nil {
		return fmt.Errorf("publish: %w", err)
	}
	o := &orchestrator{api: api, box: box, id: row.ID}
	defer o.unpublish()
	for _, url := range published.URLs {
		fmt.Println(url)
	}

	for {
		err := o.follow(ctx)
		if errors.Is(err, errUnpublished) {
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
	row, err := o.api.Get(ctx, o.id)
	if client.HasCode(err, client.CodeNotFound) {
		return errUnpublished
	} else if err != nil {
		return err
	}
	switch {
	case row.State == client.Running && row.Activity.IdleSince != 0:
		// Pause the row first, so that visitors are held at the edge from now on.
		if _, err := o.api.Patch(ctx, o.id, client.Patch{State: new(client.Paused)}, client.Wait(edgeWait)); err != nil {
			return err
		}
		return o.box.freeze()
	case row.State == client.Paused && row.Activity.WakeSince != 0:
		if err := o.box.thaw(); err != nil {
			return err
		}
		_, err := o.api.Patch(ctx, o.id, client.Patch{State: new(client.Running)})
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
	if _, err := o.api.Delete(ctx, o.id, client.Wait(edgeWait)); err != nil && !client.HasCode(err, client.CodeNotFound) {
		log.Printf("%v; when the node is back, run: sandmesh unpublish %s", err, o.id)
	}
}
