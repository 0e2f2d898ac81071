package ipc

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/internal/wait"
)

// awayPoll is how often the socket is tried, and the feed read, while the node is away.
const awayPoll = 250 * time.Millisecond

// Run keeps a session as the named service until ctx ends.
func (c *Client) Run(ctx context.Context, service string, log *slog.Logger) {
	for warned := false; ; {
		opened, err := c.session(ctx, service)
		if ctx.Err() != nil {
			return
		}
		if opened || !warned {
			log.Warn("the node is away; serving from its catalog file until it returns", "err", err)
			warned = true
		}
		c.moved.Raise()
		if !wait.Sleep(ctx, awayPoll) {
			return
		}
	}
}

func (c *Client) session(ctx context.Context, service string) (opened bool, err error) {
	conn, err := c.dial(ctx, "", "")
	if err != nil {
		return false, err
	}
	group, ctx := errgroup.WithContext(ctx)
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	in, err := upgrade(conn, service)
	if err != nil {
		_ = group.Wait() // releases ctx; nothing runs yet
		return false, err
	}
	// The catalog may be another file by now, so the last cursor says nothing of it.
	c.tell(func(up *Up) { up.Acted = -1 })
	c.moved.Raise()
	defer c.forgetLiveness()

	group.Go(func() error { return c.send(ctx, conn, service == Edge) })
	group.Go(func() error { return c.receive(conn, in, service == Edge) })
	return true, group.Wait()
}

func upgrade(conn net.Conn, service string) (*bufio.Reader, error) {
	_ = conn.SetDeadline(time.Now().Add(MaxQuiet)) // fails only once closed, and so does the write
	defer func() { _ = conn.SetDeadline(time.Time{}) }()
	_, err := fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: sandmesh\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", SessionPath+service, Protocol)
	if err != nil {
		return nil, err
	}
	in := bufio.NewReader(conn)
	resp, err := http.ReadResponse(in, nil)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusSwitchingProtocols {
		return nil, fmt.Errorf("the node refused %s with %s", Protocol, resp.Status)
	}
	return in, nil
}

func (c *Client) send(ctx context.Context, conn net.Conn, heartbeat bool) error {
	var beat <-chan time.Time
	if heartbeat {
		beat = time.Tick(Heartbeat)
	}
	for out := json.NewEncoder(conn); ; {
		c.mu.RLock()
		up := c.up
		c.mu.RUnlock()
		if err := out.Encode(up); err != nil {
			return err
		}
		select {
		case <-c.unsent:
		case <-beat:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *Client) receive(conn net.Conn, in *bufio.Reader, heartbeat bool) error {
	for messages, first := json.NewDecoder(in), true; ; first = false {
		if heartbeat {
			_ = conn.SetReadDeadline(time.Now().Add(MaxQuiet)) // fails only once closed, and so does the read
		}
		var down Down
		if err := messages.Decode(&down); err != nil {
			return err
		}
		if first || len(down.Members)+len(down.Gone) > 0 {
			c.learn(down, first)
		}
		if len(down.Withheld) > 0 && c.Withhold != nil {
			c.Withhold(down.Withheld)
			down.Feed = true
		}
		if down.Feed {
			c.moved.Raise()
		}
	}
}

func (c *Client) learn(down Down, first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if first {
		c.members = make(map[string]Peer, len(down.Members))
	}
	for name, peer := range down.Members {
		if old, known := c.members[name]; !known || old.Live != peer.Live {
			c.changed.Raise()
		}
		c.members[name] = peer
	}
	for _, name := range down.Gone {
		delete(c.members, name)
		c.changed.Raise()
	}
}

// forgetLiveness counts every member as live. The last round trips are still the best guess.
func (c *Client) forgetLiveness() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name, peer := range c.members {
		c.members[name] = Peer{Live: true, RTT: peer.RTT}
	}
	c.changed.Raise()
}
