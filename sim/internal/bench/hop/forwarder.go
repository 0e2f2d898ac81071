package hop

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/record"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// A worker is a mesh of one running node, with the app published. The bench is its edge.
type worker struct {
	rig   *rig.Rig
	node  *rig.Node
	self  *identity.Self
	route preamble.Route
}

// Forwarder starts `sandmesh run forwarder` in direct mode, beside a node that takes
// its byte counts. The setting is that of forwarder.ktls.
func (b *Bench) Forwarder(ctx context.Context, setting string) (*Hop, error) {
	w, err := b.worker(ctx, setting)
	if err != nil {
		return nil, fmt.Errorf("set up a worker: %w", err)
	}
	process, err := w.node.Serve("forwarder")
	if err != nil {
		return nil, err
	}
	hop := &Hop{Process: process, Dial: w.dial}
	return hop, hop.await(ctx)
}

func (b *Bench) worker(ctx context.Context, setting string) (_ *worker, err error) {
	for _, w := range b.workers {
		if w.node.Set["forwarder.ktls"] == setting {
			return w, nil
		}
	}
	binary, err := rig.FindBinary(ctx, b.rig.Dir)
	if err != nil {
		return nil, err
	}
	w := new(worker)
	if w.rig, err = rig.New(rig.Config{Binary: binary}); err != nil {
		return nil, err
	}
	b.workers = append(b.workers, w)
	spec := rig.NodeSpec{Name: "worker", Region: "bench", Roles: "edge,worker", Set: map[string]string{"forwarder.ktls": setting}}
	if w.node, err = w.rig.AddNode(ctx, spec); err != nil {
		return nil, err
	}
	if _, err := w.node.Serve("node"); err != nil {
		return nil, err
	}
	if w.self, err = identity.Load(w.node.Dir); err != nil {
		return nil, err
	}
	return w, w.publish(ctx, uint16(b.app.Addr().(*net.TCPAddr).Port))
}

func (w *worker) publish(ctx context.Context, port uint16) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	insert := `REPLACE INTO sandboxes (id, worker, target, ports) VALUES ('app', 'worker', '127.0.0.1', '[` + strconv.Itoa(int(port)) + `]')`
	for { // until the node listens, and has announced itself as a worker
		if _, err := w.node.Sandmesh(ctx, "sql", insert); err == nil {
			break
		} else if ctx.Err() != nil {
			return err
		}
	}
	reader := catalog.OpenReader(datadir.Dir(w.node.Dir).Path("catalog.db"))
	defer reader.Close()
	sandbox, err := reader.Sandbox("app")
	if err != nil {
		return err
	}
	options, _ := sandbox.Port(port)
	w.route = preamble.NewRoute(sandbox, options)
	return nil
}

func (w *worker) dial(ctx context.Context) (net.Conn, error) {
	conn, state, err := dialTLS(ctx, "127.0.0.1:"+w.node.Set["forwarder.port"], w.self.PinnedTLS(w.self.Key))
	if err != nil {
		return nil, err
	}
	binding, err := preamble.Bind(state)
	if err == nil {
		err = w.open(conn, binding)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (w *worker) open(conn *record.Conn, binding preamble.Binding) error {
	frame, err := preamble.Append(nil, w.route, w.self.PrivateKey, binding)
	if err != nil {
		return err
	}
	if _, err := conn.Write(frame); err != nil {
		return err
	}
	status, err := preamble.ReadStatus(conn)
	if err == nil && status != preamble.OK {
		err = fmt.Errorf("the forwarder answered %s", status)
	}
	return err
}
