package edge_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
)

// An unreadConn leads to a process that may be stopped, whose kernel still takes connections and bytes.
type unreadConn struct {
	net.Conn
	stopped *atomic.Bool
}

func (c unreadConn) Write(p []byte) (int, error) {
	if c.stopped.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestAReplicaAnswersForAStoppedForwarder(t *testing.T) {
	var stopped atomic.Bool
	stoppable := func(_ *mesh, cfg *edge.Config) {
		dial := cfg.Dial
		cfg.Dial = func(ctx context.Context, worker catalog.Node) (net.Conn, error) {
			conn, err := dial(ctx, worker)
			if err == nil && worker.Name == "w1" {
				conn = unreadConn{conn, &stopped}
			}
			return conn, err
		}
	}
	simulate(t, func(t *testing.T, m *mesh) {
		m.delay(10 * time.Millisecond)
		m.publish("near", m.worker.serve(says("near")), row{"app": "shop"})
		m.publish("far", m.addWorker("w2", "sjc").serve(says("far")), row{"app": "shop", "worker": "w2"})
		m.node.setRTT("w1", time.Millisecond)
		m.node.setRTT("w2", 150*time.Millisecond)
		m.get(urlOf("shop")).wantBody("near") // which leaves a pooled tunnel
		time.Sleep(time.Second)

		stopped.Store(true)
		took(t, 0, 3*time.Second, func() { m.get(urlOf("shop")).wantBody("far") })
		took(t, 0, time.Second, func() { m.get(urlOf("shop")).wantBody("far") })
	}, stoppable)
}
