package gossip

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Member is a node of the mesh, as this node sees it.
type Member struct {
	Name  string
	Key   identity.Key
	Live  bool
	Since time.Time     // when Live last changed, or the member was first seen
	RTT   time.Duration // 0 until measured, and for this node
	Lag   uint64        // how many writes it was behind this node, when it last said

	// ClockOffset is how far its wall clock is ahead of this node's. Only [Mesh.Survey] sets it.
	ClockOffset time.Duration
}

// Members returns the current members in order of name, this node among them.
func (m *Mesh) Members() []Member {
	others := m.roster.Select(roster.Any)
	members := append(make([]Member, 0, len(others)+1), Member{Name: m.cfg.Self.Name, Key: m.cfg.Self.Key, Live: true, Since: m.started})
	for _, o := range others {
		members = append(members, Member{Name: o.Name, Key: o.Key, Live: o.Live, Since: o.Since, RTT: o.RTT, Lag: o.Lag})
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return members
}

// Live reports whether a member's node service answers. An edge notices within
// 7 s that a nearby member has stopped; see docs/replication.md for the rest.
func (m *Mesh) Live(name string) bool {
	member, _ := m.roster.Named(name)
	return member.Live || name == m.cfg.Self.Name
}

// RTT returns the round trip to a member, and whether it has been measured.
func (m *Mesh) RTT(name string) (time.Duration, bool) {
	member, _ := m.roster.Named(name)
	return member.RTT, member.RTT > 0 || name == m.cfg.Self.Name
}

// Changed returns a channel that is closed when the members or their liveness
// next change, or on an edge their round trips. Take it before reading them.
func (m *Mesh) Changed() <-chan struct{} { return m.roster.Changed() }

const (
	// maxSingleLookups is how many changed members are read one by one, before reading all is cheaper.
	maxSingleLookups = 128
	// followRetry is the pause after the catalog could not be read.
	followRetry = time.Second
)

// followMembers keeps the roster in step with the catalog's nodes.
func (m *Mesh) followMembers(ctx context.Context) {
	introduce := sync.OnceFunc(func() { close(m.introduced) })
	for ok := true; ok; ok = task.Sleep(ctx, followRetry) {
		following, fail := context.WithCancelCause(ctx)
		err := m.cfg.Store.Reader().Follow(following, m.cfg.Store.Wait, func(changes []catalog.Change) {
			if err := m.updateMembers(changes); err != nil {
				fail(err)
			} else if m.cfg.Store.Ready() {
				introduce()
			}
		})
		fail(err)
		if ctx.Err() == nil {
			m.log.Error("cannot read the members from the catalog", "error", context.Cause(following))
		}
	}
}

func (m *Mesh) updateMembers(changes []catalog.Change) error {
	var names []string
	for _, change := range changes {
		if change.Table == catalog.Nodes {
			names = append(names, change.Key)
		}
		if change.Table == catalog.Everything || len(names) > maxSingleLookups {
			return m.loadMembers()
		}
	}
	for _, name := range names {
		switch node, err := m.cfg.Store.Reader().Node(name); {
		case errors.Is(err, catalog.ErrNotFound):
			m.roster.Remove(name)
		case err != nil:
			return err
		default:
			m.putMember(node)
		}
		m.reuniting.membersChanged.Raise()
	}
	return nil
}

func (m *Mesh) loadMembers() error {
	nodes, err := m.cfg.Store.Reader().Nodes()
	if err != nil {
		return fmt.Errorf("read the members: %w", err)
	}
	current := make(map[string]bool, len(nodes))
	for _, node := range nodes {
		current[node.Name] = true
		m.putMember(node)
	}
	for _, gone := range m.roster.Select(func(p *roster.Peer, _ bool) bool { return !current[p.Name] }) {
		m.roster.Remove(gone.Name)
	}
	m.reuniting.membersChanged.Raise()
	return nil
}

func (m *Mesh) putMember(node catalog.Node) {
	if node.Key == m.cfg.Self.Key {
		return
	}
	m.roster.Put(roster.Peer{
		Key:        node.Key,
		Name:       strings.Clone(node.Name), // or it would keep the whole row in memory
		Addr:       node.Advertise,
		GossipPort: node.GossipPort,
		PeerPort:   node.PeerPort,
		Roles:      node.Roles,
		ReadOnly:   node.ReadOnly,
	})
}
