package abuse

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog/client"
)

const (
	// visitEvery is the pause between two honest visits.
	visitEvery = 50 * time.Millisecond
	// minVisits is how many are made once a load is built up, however short its hold.
	minVisits = 6
	// streamsPerConn is how many requests go on one HTTP/2 connection.
	streamsPerConn = 1000
	// sendTimeout is how long a hostile client tries to get rid of its bytes.
	sendTimeout = 5 * time.Second
)

// A Result is what one load did to the edge.
type Result struct {
	Connections    int   // that the load opened
	Peak           int64 // the edge's resident bytes
	Evictions      float64
	Visits, Failed int
	Slowest        time.Duration // of the visits
	SocketsLost    int
	Broken         []error // the bounds that did not hold
}

// Run builds a load up, holds it, and takes it away. An error means that it could not be measured.
func (m *Mesh) Run(ctx context.Context, load Load) (r Result, _ error) {
	const evictions = "sandmesh_edge_evictions_total"
	evictedBefore, err := m.metric(ctx, evictions)
	if err != nil {
		return r, err
	}
	if err := os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", m.edgeProcess.PID), []byte("5"), 0); err != nil {
		return r, fmt.Errorf("reset the edge's peak memory: %w", err)
	}

	a := &attack{mesh: m}
	built := make(chan error, 1)
	go func() { built <- load.build(ctx, a) }()
	var firstFailure error
	visit := func() {
		began := time.Now()
		err := m.visit(ctx, r.Visits%2 == 1)
		r.Visits, r.Slowest = r.Visits+1, max(r.Slowest, time.Since(began))
		if err != nil {
			r.Failed, firstFailure = r.Failed+1, cmp.Or(firstFailure, err)
		}
		time.Sleep(visitEvery)
	}
	for len(built) == 0 {
		visit()
	}
	for n, end := 0, time.Now().Add(m.Hold); ctx.Err() == nil && (n < minVisits || time.Now().Before(end)); n++ {
		visit()
	}
	r.SocketsLost = m.pingSockets()
	a.end()

	usage, err := m.edgeProcess.Usage()
	evicted, errMetric := m.metric(ctx, evictions)
	if err := errors.Join(err, errMetric); err != nil {
		return r, fmt.Errorf("%w\nthe edge's log:\n%s", err, m.edgeProcess.Log())
	}
	r.Connections, r.Peak, r.Evictions = int(a.opened.Load()), usage.PeakResident, evicted-evictedBefore
	for _, err := range []error{
		<-built,
		unless(r.Connections > 0, "the load opened no connection"),
		unless(r.Peak <= m.maxResident(), "the edge took %d MiB, and may take %d", r.Peak>>20, m.maxResident()>>20),
		unless(r.Failed == 0 || load.outage, "%d of %d honest visits failed, the first with %v", r.Failed, r.Visits, firstFailure),
		unless(r.SocketsLost == 0, "%d honest WebSockets were cut", r.SocketsLost),
	} {
		if err != nil {
			r.Broken = append(r.Broken, err)
		}
	}
	_, err = m.api.SQL(ctx, []client.Statement{{SQL: "DELETE FROM sandboxes WHERE id NOT IN ('visited', 'office')"}}, client.Wait(patience))
	return r, err
}

func unless(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// An attack is the hostile client during one load. The edge may cut any of its connections, which is no error.
type attack struct {
	mesh    *Mesh
	opened  atomic.Int64
	readers sync.WaitGroup

	mu    sync.Mutex
	conns []net.Conn
}

// scale returns a number at the run's size.
func (a *attack) scale(n int) int { return max(1, int(float64(n)*a.mesh.Size)) }

// fit is scale, as far as there are descriptors. One whose app is in this process takes two.
func (a *attack) fit(n, descriptorsEach int) int {
	return min(a.scale(n), a.mesh.descriptors/descriptorsEach)
}

// keep holds a connection open until the load ends.
func (a *attack) keep(conn net.Conn) {
	a.opened.Add(1)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.conns = append(a.conns, conn)
}

func (a *attack) end() {
	for _, conn := range a.conns {
		conn.Close()
	}
	a.readers.Wait()
}

// each calls do n times, some at once.
func each(ctx context.Context, n, atOnce int, do func(i int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for i := 0; i < n && ctx.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

func send(conn net.Conn, text []byte) {
	_ = conn.SetWriteDeadline(time.Now().Add(sendTimeout))
	_, _ = conn.Write(text) // the edge need not take it
}

// sendPlain opens n connections to an address, sends a text on each, and reads nothing.
func (a *attack) sendPlain(ctx context.Context, n int, addr, text string) error {
	return each(ctx, n, dialers, func(int) error {
		if conn, err := dialFrom(ctx, hostile, addr); err == nil {
			a.keep(conn)
			send(conn, []byte(text))
		}
		return nil
	})
}

// sendTLS is sendPlain to the edge, inside TLS.
func (a *attack) sendTLS(ctx context.Context, n int, protocol string, text []byte, then func(*tls.Conn)) error {
	return each(ctx, n, dialers, func(int) error {
		if conn, err := a.mesh.dialTLS(ctx, hostile, protocol); err == nil {
			a.keep(conn.NetConn())
			if then != nil {
				a.readers.Go(func() { then(conn) })
			}
			send(conn, text)
		}
		return nil
	})
}

func (a *attack) sendHTTP1(ctx context.Context, n int, text string) error {
	return a.sendTLS(ctx, n, "http/1.1", []byte(text), nil)
}

// sendHTTP2 makes n requests on as few connections as it takes. It reads every frame, and never widens a window.
func (a *attack) sendHTTP2(ctx context.Context, n int, window uint32, host string, fields ...hpack.HeaderField) error {
	var text, block bytes.Buffer
	text.WriteString(http2.ClientPreface)
	framer, encoder := http2.NewFramer(&text, nil), hpack.NewEncoder(&block)
	err := errors.Join(framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: window}), framer.WriteSettingsAck())
	fields = append([]hpack.HeaderField{
		{Name: ":method", Value: "GET"}, {Name: ":scheme", Value: "https"}, {Name: ":authority", Value: host}, {Name: ":path", Value: "/"},
	}, fields...)
	for i := range uint32(min(n, streamsPerConn)) {
		block.Reset()
		for _, field := range fields {
			err = errors.Join(err, encoder.WriteField(field))
		}
		err = errors.Join(err, framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 2*i + 1, BlockFragment: block.Bytes(), EndStream: true, EndHeaders: true}))
	}
	if err != nil {
		return err
	}
	return a.sendTLS(ctx, (n+streamsPerConn-1)/streamsPerConn, "h2", text.Bytes(), func(conn *tls.Conn) { _, _ = io.Copy(io.Discard, conn) })
}
