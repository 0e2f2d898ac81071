package viaedge

import (
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/socket"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// watchEvery is how often gossip is asked about the edges that carry tunnels.
const watchEvery = 2 * time.Second

// keep notes an open tunnel, and reports whether its edge is still a member. Apply may have missed it.
func (d *Dialer) keep(conn *Conn) bool {
	d.mu.Lock()
	if d.open[conn.edge.Key] == nil {
		d.open[conn.edge.Key] = make(map[*Conn]struct{})
	}
	d.open[conn.edge.Key][conn] = struct{}{}
	d.mu.Unlock()
	return !d.edges.removed(conn.edge)
}

func (d *Dialer) forget(conn *Conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.open[conn.edge.Key], conn)
	if len(d.open[conn.edge.Key]) == 0 {
		delete(d.open, conn.edge.Key)
	}
}

// inUse lists the edges that carry a tunnel.
func (d *Dialer) inUse() (edges []catalog.Node) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, conns := range d.open {
		for conn := range conns {
			edges = append(edges, conn.edge)
			break
		}
	}
	return edges
}

// cut aborts the tunnels that an edge carries.
func (d *Dialer) cut(edge identity.Key) {
	d.mu.Lock()
	conns := d.open[edge]
	delete(d.open, edge)
	d.mu.Unlock()
	for conn := range conns {
		conn.Conn.Abort()
	}
}

// Apply acts on a batch of the change feed. It cuts the tunnels to edges that have left the mesh.
func (d *Dialer) Apply(changes []catalog.Change) {
	if !slices.ContainsFunc(changes, func(c catalog.Change) bool { return c.Table == catalog.Nodes || c.Table == catalog.Everything }) {
		return
	}
	d.edges.forget()
	for _, edge := range d.inUse() {
		if d.edges.removed(edge) {
			d.cut(edge.Key)
		}
	}
}

// Run cuts the tunnels to edges that have vanished, until ctx ends. TCP alone would
// keep a sandbox waiting for up to a quarter of an hour, where it could reconnect through another.
//
// Gossip's word is not enough, since it also loses an edge whose node service alone has stopped. So
// the edge is tried. One that refuses the connection is there, and may be draining: only silence counts.
func (d *Dialer) Run(ctx context.Context) {
	for wait.Sleep(ctx, watchEvery) {
		var trials sync.WaitGroup
		for _, edge := range d.inUse() {
			if !d.cfg.Live(edge.Name) {
				trials.Go(func() { d.cutIfSilent(ctx, edge) })
			}
		}
		trials.Wait()
	}
}

func (d *Dialer) cutIfSilent(ctx context.Context, edge catalog.Node) {
	trial, cancel := context.WithTimeout(ctx, reachTimeout)
	defer cancel()
	conn, err := d.handshake(trial, edge)
	switch {
	case err == nil:
		conn.Close()
	case ctx.Err() == nil && (trial.Err() != nil || socket.IsTimeout(err) || errors.Is(err, syscall.EHOSTUNREACH)):
		d.edges.shun(edge, err)
		d.cut(edge.Key)
	}
}
