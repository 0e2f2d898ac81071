package ipc

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// maxCall bounds a call to a node that hangs.
const maxCall = 15 * time.Second

// A Client is one service's end of the protocol. The calls work at once; all else needs [Client.Run].
type Client struct {
	// Withhold is given the rows that the service must not serve. Set it before Run.
	Withhold func([]catalog.Withheld)

	dial network.DialFunc
	api  *client.Client

	moved   wait.Signal // the feed may have moved
	changed wait.Signal // members changed
	unsent  wait.Signal // up changed

	mu      sync.RWMutex
	up      Up
	retired bool
	members map[string]Peer
}

// New returns a client of the node in dir.
func New(dir datadir.Dir, nw network.Network) *Client {
	dial := Dialer(dir, nw, datadir.APISocket)
	return &Client{
		dial: dial, api: client.New(client.Config{Socket: dir.Path(datadir.APISocket), Dial: dial}),
		moved: wait.NewSignal(), changed: wait.NewSignal(), unsent: wait.NewSignal(),
		up: Up{Acted: -1, Level: catalog.TopLevel},
	}
}

// Dialer connects to one socket of a directory, whatever address it is asked for.
func Dialer(dir datadir.Dir, nw network.Network, socket string) network.DialFunc {
	return func(ctx context.Context, _, _ string) (net.Conn, error) { return dir.Dial(ctx, nw, socket) }
}

// Close releases the connections that calls left open.
func (c *Client) Close() error {
	c.api.Close()
	return nil
}

// Signal is the service's [catalog.Signal].
func (c *Client) Signal(ctx context.Context, cursor int64) {
	c.tell(func(up *Up) { up.Acted = cursor })
	select {
	case <-c.moved:
	case <-ctx.Done():
	}
}

// SetServing tells the node whether this edge is healthy.
func (c *Client) SetServing(serving bool) {
	c.tell(func(up *Up) { up.Serving = serving && !c.retired })
}

// SetGoverns tells the node what this egress service has installed rules for.
func (c *Client) SetGoverns(w policy.Worker) { c.tell(func(up *Up) { up.Governs = &w }) }

// Retire says for good that this service takes no new clients, so that it cannot speak for a successor.
func (c *Client) Retire() {
	c.tell(func(up *Up) { up.Serving, up.Governs, c.retired = false, nil, true })
}

func (c *Client) tell(change func(*Up)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.up
	change(&c.up)
	if c.up != before {
		c.unsent.Raise()
	}
}

// Live reports whether a member is alive, as far as anyone can tell.
func (c *Client) Live(name string) bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	peer, known := c.members[name]
	return peer.Live || !known
}

// RTT returns the measured round trip to a member.
func (c *Client) RTT(name string) (time.Duration, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	rtt := c.members[name].RTT
	return rtt, rtt > 0
}

// Changed delivers a value, to one receiver, after the answers of Live have changed.
func (c *Client) Changed() <-chan struct{} { return c.changed }

// Report hands the node a forwarder's byte counts.
func (c *Client) Report(ctx context.Context, report catalog.UsageReport) error {
	return c.post(ctx, UsagePath, report)
}

// Wake asks for a paused sandbox to be woken.
func (c *Client) Wake(ctx context.Context, request catalog.WakeRequest) error {
	return c.post(ctx, WakePath, request)
}

// Touch counts as activity of a sandbox.
func (c *Client) Touch(ctx context.Context, id string) error { return c.api.Touch(ctx, id) }

// PutRecord has the node sign and write a record.
func (c *Client) PutRecord(ctx context.Context, record catalog.Record) error {
	return c.post(ctx, RecordPath, RecordWrite{Kind: record.Kind, Key: record.Key, Value: record.Value})
}

// DeleteRecord has the node delete a record.
func (c *Client) DeleteRecord(ctx context.Context, kind catalog.RecordKind, key string) error {
	return c.post(ctx, RecordPath, RecordWrite{Kind: kind, Key: key, Delete: true})
}

func (c *Client) post(ctx context.Context, path string, body any) error {
	ctx, cancel := context.WithTimeout(ctx, maxCall)
	defer cancel()
	return c.api.Do(ctx, http.MethodPost, path, body, nil)
}
