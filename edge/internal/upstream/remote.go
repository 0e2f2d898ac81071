package upstream

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

// remoteCost is what a silent connection to a remote host takes, with its TLS and the host's certificates.
const remoteCost = 64 << 10

// errNoHTTP2 means that a remote host has chosen HTTP/1.1, and has been sent nothing.
var errNoHTTP2 = errors.New("the host does not speak HTTP/2")

// A DialFunc connects to a remote host, offers it the protocols in a TLS handshake, and returns the one that it chose.
type DialFunc func(ctx context.Context, protocols []string) (conn *pipe.Stream, chosen string, err error)

// A Remote sends requests to one HTTPS host outside the mesh, by the same code and with the same
// care as a [Client] sends them to an app. Each goes in the version of HTTP in which it came, if the host has that.
type Remote struct {
	client    Client
	dial      DialFunc
	hold      *budget.Holder
	onlyHTTP1 atomic.Bool
}

// NewRemote returns a Remote, which must be closed. Its connections are charged to hold.
func NewRemote(dial DialFunc, hold *budget.Holder) *Remote {
	r := &Remote{dial: dial, hold: hold}
	r.client = Client{connect: r.connect, pool: newPool()}
	return r
}

// Close closes the idle connections. No exchange may be under way.
func (r *Remote) Close() { r.client.Close() }

// Do is as [Client.Do].
func (r *Remote) Do(x *Exchange) error {
	if err := x.prefetch(); err != nil {
		return err
	}
	dest := &Dest{Protocol: catalog.HTTPS}
	if x.Request.Proto == httpmsg.HTTP2 && !r.onlyHTTP1.Load() {
		if err := r.client.doHTTP2(x, dest); !errors.Is(err, errNoHTTP2) {
			return err
		}
		r.onlyHTTP1.Store(true)
	}
	return r.client.doHTTP1(x, dest)
}

func (r *Remote) connect(ctx context.Context, _ *Exchange, _ Dest, _ []byte, protocol string) (carrier, appConn, error) {
	offer := []string{"http/1.1"}
	if protocol == "h2" {
		offer = []string{"h2", "http/1.1"} // a host that lacks all that is offered would fail the handshake
	}
	r.hold.Grow(remoteCost)
	release := sync.OnceFunc(func() { r.hold.Shrink(remoteCost) })
	stream, chosen, err := r.dial(ctx, offer)
	if err != nil {
		release()
		return nil, nil, err
	}
	conn := &remoteConn{Stream: stream, release: release}
	if protocol == "h2" && chosen != protocol {
		conn.Close()
		return nil, nil, errNoHTTP2
	}
	return conn, conn, nil
}

// A remoteConn is its own [carrier].
type remoteConn struct {
	*pipe.Stream
	release func()
}

func (c *remoteConn) Expect()       {}
func (c *remoteConn) Quiet() bool   { return !c.Buffered() }
func (c *remoteConn) Current() bool { return true }
func (c *remoteConn) Finish()       { c.Close() }

func (c *remoteConn) Close() error {
	c.release()
	return c.Stream.Close()
}

func (c *remoteConn) Abort() {
	c.release()
	c.Stream.Abort()
}
