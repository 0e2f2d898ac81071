package tunnel

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/network"
)

// In direct mode a worker may come back at another address, as a machine does that reboots and gets a
// new lease. Nobody then resets the connections to the old one, and since the worker answers
// handshakes, a request on such a connection would pass for one to a slow app. But the worker may also
// have both addresses, and be finishing those requests. So the old address itself is tried.

// An endpoint is where a handshake found a worker.
type endpoint struct {
	node catalog.Node // as it was dialled
	addr netip.Addr
}

// remoteAddr is invalid for a connection of the netstack that has been reset.
func remoteAddr(conn net.Conn) netip.Addr { return network.AddrOf(conn.RemoteAddr()) }

// foundAt follows each handshake.
func (w *worker) foundAt(now endpoint) {
	if !now.addr.IsValid() {
		return
	}
	w.mu.Lock()
	was := w.endpoint
	w.endpoint = now
	w.mu.Unlock()
	if was.addr.IsValid() && was.addr != now.addr {
		w.d.spawn(func() {
			if w.hasLeft(was) {
				w.abandonAt(was.addr)
			}
		})
	}
}

// hasLeft reports whether no host is at an endpoint. One that is there resets what it does not know, even if it refuses the dial.
func (w *worker) hasLeft(old endpoint) bool {
	ctx, cancel := context.WithTimeout(w.d.ctx, maxHandshake)
	defer cancel()
	conn, err := w.d.cfg.Dial(ctx, old.node)
	if err != nil {
		return !errors.Is(err, syscall.ECONNREFUSED) && w.d.ctx.Err() == nil
	}
	defer conn.Close()
	return remoteAddr(conn) != old.addr
}

func (w *worker) abandonAt(addr netip.Addr) {
	w.outdate()
	w.mu.Lock()
	conns := slices.Collect(maps.Keys(w.conns))
	w.mu.Unlock()
	for _, c := range conns {
		if remoteAddr(c.records) == addr {
			c.abandon()
		}
	}
}
