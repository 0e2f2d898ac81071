package play

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/sim/internal/ledger"
)

// bootTimeout bounds the wait for a started node to answer.
const bootTimeout = time.Minute

// A member is a running node, with the goroutines that watch it and serve its apps.
type member struct {
	*Boot
	node       int
	name       string
	web        *http.Transport // to its edge
	ctx        context.Context // ends when it is killed
	stop       context.CancelFunc
	tasks      sync.WaitGroup
	looking    chan struct{} // a lock that keeps sightings in the order they were read
	overwrites atomic.Int64  // rises as each restore in place begins and ends
}

// admit waits until a started node answers, and begins to watch it.
func (p *player) admit(ctx context.Context, node int, boot *Boot) error {
	if err := answers(ctx, boot); err != nil {
		return err
	}
	m := &member{Boot: boot, node: node, name: p.Nodes[node].Name, looking: make(chan struct{}, 1)}
	m.ctx, m.stop = context.WithCancel(ctx)
	if boot.DialEdge != nil {
		m.web = p.transport(boot.DialEdge)
	}
	if boot.Apps != nil {
		m.tasks.Go(func() { p.apps.serve(m) })
	}
	if boot.Outbound != nil {
		m.tasks.Go(func() { serveInternet(m) })
		m.tasks.Go(func() { serveNames(m) })
	}
	if p.hears[node] {
		m.tasks.Go(func() { p.hear(m) })
	}
	m.tasks.Go(func() { p.observe(m) })
	m.tasks.Go(func() {
		select {
		case err := <-boot.Stopped:
			if m.ctx.Err() == nil {
				p.violatef(ledger.Availability, "%s stopped: %v", m.name, err)
			}
		case <-m.ctx.Done():
		}
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	p.running[node] = m
	for i, span := range p.downtimes {
		if span.To == open && span.Nodes[0] == node {
			p.downtimes[i].To = p.now()
		}
	}
	return nil
}

// answers waits until a node's API and edge accept connections. It need not be ready.
func answers(ctx context.Context, boot *Boot) error {
	return eventually(ctx, bootTimeout, func() error {
		if _, err := boot.API.Status(ctx); err != nil || boot.DialEdge == nil {
			return err
		}
		conn, err := boot.DialEdge(ctx)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func (p *player) transport(dial func(context.Context) (net.Conn, error)) *http.Transport {
	return &http.Transport{
		DialContext:         func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		TLSClientConfig:     &tls.Config{RootCAs: p.roots, CurvePreferences: []tls.CurveID{tls.X25519}},
		MaxIdleConnsPerHost: maxInFlight,
		DisableCompression:  true,
	}
}

// leave ends the member's goroutines and connections.
func (m *member) leave() {
	m.stop()
	m.tasks.Wait()
	m.API.Close()
	if m.web != nil {
		m.web.CloseIdleConnections()
	}
}

// member returns a node if it runs, or nil.
func (p *player) member(node int) *member {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.running[node]
}

// members returns the running nodes among those given, or all that run.
func (p *player) members(among ...int) []*member {
	p.mu.Lock()
	defer p.mu.Unlock()
	members := slices.Clone(p.running)
	if len(among) > 0 {
		members = members[:0]
		for _, node := range among {
			members = append(members, p.running[node])
		}
	}
	return slices.DeleteFunc(members, func(m *member) bool { return m == nil })
}

func indexes(members []*member) []int {
	nodes := make([]int, len(members))
	for i, m := range members {
		nodes[i] = m.node
	}
	return nodes
}

// observe follows a node's change feed, as its edge does, and tells the ledger.
// What a node holds before it is ready is served to nobody, and so is not judged.
func (p *player) observe(m *member) {
	wasReady := false
	err := m.Reader.Follow(m.ctx, m.Signal, func(changes []catalog.Change) {
		if !m.ready() {
			wasReady = false
			return
		}
		var ids []string
		for _, change := range changes {
			if change.Table == catalog.Sandboxes {
				ids = append(ids, change.Key)
			}
			wasReady = wasReady && change.Table != catalog.Everything
		}
		if !wasReady {
			held, err := m.Reader.SandboxIDs()
			ids, wasReady = append(p.ledger.IDs(), held...), err == nil
		}
		slices.Sort(ids)
		for _, id := range slices.Compact(ids) {
			p.look(m, id)
		}
	})
	if m.ctx.Err() == nil {
		p.violatef(ledger.Availability, "the change feed of %s ended: %v", m.name, err)
	}
}

func (m *member) ready() bool {
	ready, err := m.Reader.Ready()
	return ready && err == nil
}

// look reads one row on one node into the ledger, and returns it.
func (p *player) look(m *member, id string) ledger.State {
	m.looking <- struct{}{}
	defer func() { <-m.looking }()
	entry, err := m.Reader.Lookup(id, catalog.Stamp{})
	if m.ctx.Err() != nil || p.Nodes[m.node].Overwritten && !m.ready() {
		return ledger.State{}
	} else if err != nil {
		p.violate(&ledger.Violation{Check: ledger.Availability, Text: fmt.Sprintf("%s cannot read %s: %v", m.name, id, err)})
		return ledger.State{}
	}
	state := ledger.StateOf(entry)
	p.violate(p.ledger.See(p.now(), m.node, id, state))
	if state.Live() {
		p.apps.adopt(m.name, id, state.Placement.Value)
	}
	return state
}
