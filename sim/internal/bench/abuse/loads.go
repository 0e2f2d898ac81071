package abuse

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// defaultWindow is the window with which HTTP/2 begins.
const defaultWindow = 65535

// maxUnreadStreams keeps one load from using up the memory that the kernel has for all TCP sockets.
const maxUnreadStreams = 150

// A Load is one way to press an edge. The numbers in its function are those of size 1.
type Load struct {
	Name      string
	Anonymous bool // it reaches no sandbox

	build  func(context.Context, *attack) error
	outage bool // the edge is meant to refuse new requests for a moment
}

// Loads returns the named loads, or all.
func Loads(names []string) ([]Load, error) {
	all := []Load{
		{Name: "zero-window", Anonymous: true, build: zeroWindow},
		{Name: "unfinished-heads", Anonymous: true, build: unfinishedHeads},
		{Name: "silent", Anonymous: true, build: silent},
		{Name: "ssh-logins", Anonymous: true, build: sshLogins},
		{Name: "unknown-names", Anonymous: true, build: unknownNames},
		{Name: "unread-h2c", build: unreadH2C},
		{Name: "unread-streams", build: unreadStreams},
		{Name: "tiny-headers", build: tinyHeaders},
		{Name: "indexed-cookie", build: indexedCookie},
		{Name: "replicas", build: manyReplicas},
		{Name: "no-body", build: noBody},
		{Name: "no-keep-alive", build: noKeepAlive},
		{Name: "idle-peers", build: idlePeers},
		{Name: "stopped-forwarder", build: stoppedForwarder},
		{Name: "lost-catalog", build: lostCatalog, outage: true},
	}
	var known []string
	for _, l := range all {
		known = append(known, l.Name)
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("there is no load %q: choose from %s", name, strings.Join(known, ", "))
		}
	}
	return slices.DeleteFunc(all, func(l Load) bool { return len(names) > 0 && !slices.Contains(names, l.Name) }), nil
}

// zeroWindow asks for an unknown host on every stream of 50 connections, and leaves no room for the answers.
func zeroWindow(ctx context.Context, a *attack) error {
	return a.sendHTTP2(ctx, a.scale(50*streamsPerConn), 0, hostOf("unknown"))
}

// tinyFields is about size bytes of the smallest headers that differ.
func tinyFields(size int) string {
	var fields strings.Builder
	for i := 0; fields.Len() < size; i++ {
		fmt.Fprintf(&fields, "%x:\r\n", i)
	}
	return fields.String()
}

func head(method, name string) string {
	return method + " / HTTP/1.1\r\nHost: " + hostOf(name) + "\r\n"
}

func unfinishedHeads(ctx context.Context, a *attack) error {
	return a.sendHTTP1(ctx, a.fit(3000, 1), head("GET", "unknown")+tinyFields(60_000))
}

// silent begins no handshake.
func silent(ctx context.Context, a *attack) error {
	return a.sendPlain(ctx, a.fit(3000, 1), a.mesh.edge.ListenAddr("edge.https"), "")
}

// sshLogins announces the largest packet that SSH allows, and sends a quarter of it.
func sshLogins(ctx context.Context, a *attack) error {
	return a.sendPlain(ctx, a.fit(3000, 1), a.mesh.edge.ListenAddr("edge.ssh"), "SSH-2.0-bench\r\n\x00\x03\xff\xfc\x04"+strings.Repeat("x", 64<<10))
}

// unknownNames asks for more names than the edge remembers to be unknown.
func unknownNames(ctx context.Context, a *attack) error {
	transport := a.mesh.transport(hostile, false)
	defer transport.CloseIdleConnections()
	a.opened.Add(dialers)
	return each(ctx, a.scale(10_000), dialers, func(i int) error {
		if _, err := fetch(ctx, transport, "https://"+hostOf("unknown"), "Host", hostOf(fmt.Sprint("unknown", i))); err == nil {
			return errors.New("an unknown name was served")
		}
		return nil
	})
}

// unreadH2C starts 1,000 endless downloads from an h2c app on one connection.
func unreadH2C(ctx context.Context, a *attack) error {
	if err := a.mesh.publish(ctx, "h2c", pours, client.Sandbox{Ports: []client.Port{{Protocol: "h2c"}}}); err != nil {
		return err
	}
	return a.sendHTTP2(ctx, a.scale(1000), defaultWindow, hostOf("h2c"))
}

// unreadStreams opens WebSockets whose app talks without end. Each fills megabytes of the kernel's buffers
// on its way, and all ends of it are on this machine, so their number is bounded at any size.
func unreadStreams(ctx context.Context, a *attack) error {
	if err := a.mesh.publish(ctx, "talker", upgraded(func(conn net.Conn) { pour(conn) }), client.Sandbox{}); err != nil {
		return err
	}
	return a.sendHTTP1(ctx, min(a.fit(100, 2), maxUnreadStreams), upgradeRequest("talker"))
}

// tinyHeaders leaves requests with the largest heads waiting for their answers.
func tinyHeaders(ctx context.Context, a *attack) error {
	if err := a.mesh.publish(ctx, "slow", neverAnswers, client.Sandbox{}); err != nil {
		return err
	}
	return a.sendHTTP1(ctx, a.fit(359, 2), head("GET", "slow")+tinyFields(64_000)+"\r\n")
}

// indexedCookie leaves requests waiting that each repeat one large cookie, at a byte a time.
func indexedCookie(ctx context.Context, a *attack) error {
	if err := a.mesh.publish(ctx, "slow", neverAnswers, client.Sandbox{}); err != nil {
		return err
	}
	cookie := hpack.HeaderField{Name: "cookie", Value: "a=" + strings.Repeat("x", 3500)}
	return a.sendHTTP2(ctx, a.fit(2000, 1), defaultWindow, hostOf("slow"), slices.Repeat([]hpack.HeaderField{cookie}, 17)...)
}

// manyReplicas sends 800 requests at once to an app with 3,000 replicas. A hundred of them run, and the rest could be woken.
func manyReplicas(ctx context.Context, a *attack) error {
	const running, batch = 100, 5000
	m := a.mesh
	var statements []client.Statement
	for i := range running {
		port, err := m.apps.start(neverAnswers)
		if err != nil {
			return err
		}
		statements = append(statements, client.Statement{SQL: fmt.Sprintf(`INSERT INTO sandboxes (id, app, access, worker, target, ports)
			VALUES ('running%d', 'many', 'public', '%s', '127.0.0.1', '[{"port": 80, "target_port": %d}]')`, i, m.worker.Name, port)})
	}
	for first, all := running, a.scale(3000); first < all; first += batch {
		statements = append(statements, client.Statement{SQL: fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT %d UNION ALL SELECT i + 1 FROM n WHERE i + 1 < %d)
			INSERT INTO sandboxes (id, app, access, state, wake, ports) SELECT 'paused' || i, 'many', 'public', 'paused', 1, '[80]' FROM n`, first, min(all, first+batch))})
	}
	// Each batch is a request of its own, to stay within SQL's time limit on a busy machine.
	requests := append([][]client.Statement{statements[:running]}, slices.Collect(slices.Chunk(statements[running:], 1))...)
	for _, request := range requests {
		if _, err := m.api.SQL(ctx, request, client.Wait(patience)); err != nil {
			return err
		}
	}
	return a.sendHTTP2(ctx, a.fit(800, 1), defaultWindow, hostOf("many"))
}

// noBody sends as many heads of a POST as a sandbox has slots, and no body. A full run waits until the slots are free again.
func noBody(ctx context.Context, a *attack) error {
	m, n := a.mesh, a.fit(10, 2)
	if err := m.publish(ctx, "limited", answers, client.Sandbox{MaxConnections: int64(n)}); err != nil {
		return err
	}
	if err := a.sendHTTP1(ctx, n, head("POST", "limited")+"Content-Length: 5\r\n\r\n"); err != nil || m.Hold == 0 {
		return err
	}
	transport := m.transport(visitor, false)
	defer transport.CloseIdleConnections()
	time.Sleep(time.Second)
	return eventually(ctx, 2*patience, func() error {
		_, err := fetch(ctx, transport, "https://"+hostOf("limited"))
		return err
	})
}

// noKeepAlive sends requests to an app that closes its connection after each.
func noKeepAlive(ctx context.Context, a *attack) error {
	if err := a.mesh.publish(ctx, "closer", closes, client.Sandbox{}); err != nil {
		return err
	}
	transport := a.mesh.transport(hostile, false)
	defer transport.CloseIdleConnections()
	a.opened.Add(dialers)
	return each(ctx, a.scale(3000), dialers, func(int) error {
		_, err := fetch(ctx, transport, "https://"+hostOf("closer"))
		return err
	})
}

// idlePeers begins no handshake at the edge's peer port and at the forwarder. A new sandbox must be served all the same.
func idlePeers(ctx context.Context, a *attack) error {
	m := a.mesh
	for _, port := range []string{m.edge.Set["gossip.peer_port"], m.worker.Set["forwarder.port"]} {
		if err := a.sendPlain(ctx, a.fit(1000, 2), "127.0.0.1:"+port, ""); err != nil {
			return err
		}
	}
	if err := m.publish(ctx, "new", answers, client.Sandbox{}); err != nil {
		return err
	}
	transport := m.transport(visitor, false)
	defer transport.CloseIdleConnections()
	return each(ctx, dialers, dialers, func(int) error {
		_, err := fetch(ctx, transport, "https://"+hostOf("new"))
		return err
	})
}

// stoppedForwarder freezes a forwarder that has a pooled tunnel. The replica on the other worker must answer.
func stoppedForwarder(ctx context.Context, a *attack) error {
	m := a.mesh
	err := errors.Join(
		m.publish(ctx, "frozen", answers, client.Sandbox{App: "pair", Worker: m.second.Name}),
		m.publish(ctx, "healthy", answers, client.Sandbox{App: "pair"}),
	)
	if err != nil {
		return err
	}
	transport := m.transport(visitor, false)
	defer transport.CloseIdleConnections()
	a.opened.Add(1)
	ask := func(via http.RoundTripper) error {
		_, err := fetch(ctx, via, "https://"+hostOf("pair"), "X-Sandmesh-Prefer-Sandbox", "frozen")
		return err
	}
	if err := ask(transport); err != nil {
		return err
	}
	if err := m.secondForwarder.Signal(syscall.SIGSTOP); err != nil {
		return err
	}
	return errors.Join(ask(transport), m.secondForwarder.Signal(syscall.SIGCONT))
}

// lostCatalog deletes the edge's catalog under an open stream, which must outlast the refill.
func lostCatalog(ctx context.Context, a *attack) error {
	m := a.mesh
	stream, err := m.openSocket(ctx)
	if err != nil {
		return err
	}
	a.keep(stream)
	file := filepath.Join(m.edge.Dir, "catalog.db")
	if err := errors.Join(os.Remove(file), os.Remove(file+"-wal"), os.Remove(file+"-shm")); err != nil {
		return err
	}
	// Only a refilled catalog can tell the edge of a new sandbox.
	err = eventually(ctx, patience, func() error {
		_, err := os.Stat(file)
		return err
	})
	if err == nil {
		err = eventually(ctx, patience, func() error { return m.publish(ctx, "new", answers, client.Sandbox{}) })
	}
	if err == nil {
		err = eventually(ctx, patience, func() error { return m.visit(ctx, false) })
	}
	return errors.Join(err, ping(stream))
}
