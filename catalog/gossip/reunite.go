package gossip

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	callHello = "hello"

	// maxReunions bounds the attempts under way; each may spend connectTimeout on a dead address.
	maxReunions = 6
	// joinPause spaces a node's joins, each of which carries the whole list of members both ways.
	joinPause = time.Second
	// maxKnownPeers bounds the addresses kept outside the catalog, and saveInterval how often they are written.
	maxKnownPeers = 32
	saveInterval  = 5 * time.Second
	peersVersion  = 1
)

// reuniting is the state of the search for members that memberlist has lost.
// memberlist never looks for them itself, so without it a long partition would last for good.
type reuniting struct {
	attempts       task.Slots[netip.AddrPort]
	joins          task.Slots[netip.AddrPort]
	membersChanged task.Signal
	known          []netip.AddrPort // as the file had them at the start
	beats          int              // used only by the beat
}

type peersRecord struct {
	Version int              `json:"version"`
	Peers   []netip.AddrPort `json:"peers"`
}

func (m *Mesh) setUpReuniting() {
	r := &m.reuniting
	r.attempts.Limit, r.joins.Limit, r.membersChanged = maxReunions, 1, task.NewSignal()
	var err error
	if r.known, err = readPeers(filepath.Join(m.cfg.Dir, PeersFile)); err != nil {
		m.log.Warn("ignoring the file of known peers", "error", err)
	}
	m.loops = append(m.loops, m.rememberPeers)
	m.calls[callHello] = callHandler{serve: func(context.Context, identity.Member, []byte, wire.Stream) error { return nil }}
}

// seekLost tries one address. A node that is alone or has never synced tries any
// that it knows. Others try a random member if it is lost, so a mesh makes
// about one attempt a second for each lost member, whatever its size.
func (m *Mesh) seekLost() {
	r := &m.reuniting
	r.beats++
	for _, member := range m.roster.Doubtful() {
		m.ping(member, false)
	}
	if m.cfg.Store.Ready() && !m.roster.Lonely() {
		if lost, ok := m.roster.Lost(); ok {
			m.reunite(lost.PeerAddr())
		}
		return
	}
	for _, addrs := range [][]netip.AddrPort{m.cfg.Seeds, r.known} {
		if len(addrs) > 0 {
			m.reunite(addrs[(r.beats-1)%len(addrs)])
		}
	}
	if member, ok := m.roster.Pick(roster.Any); ok {
		m.reunite(member.PeerAddr())
	}
}

// reunite meets the member at a peer address, in the background: they trade the
// gossip key, then what they know of members, then digests.
func (m *Mesh) reunite(addr netip.AddrPort) {
	m.reuniting.attempts.Go(&m.tasks, addr, func(ctx context.Context) {
		if err := m.meet(ctx, addr); ctx.Err() == nil {
			m.noteTrouble(err)
		}
	})
}

func (m *Mesh) meet(ctx context.Context, addr netip.AddrPort) error {
	l, err := m.dial(ctx, addr)
	if err != nil {
		return err
	}
	err = m.call(l, callHello, nil)
	if l.close(); err != nil {
		return err
	}
	id := roster.IDOf(l.peer.Key)
	m.roster.Answered(id, 0)
	if unready := func() bool { return !m.cfg.Store.Ready() }; unready() && !l.peer.ReadOnly {
		m.pullFrom(addr, unready)
	}
	gossipAddr, _ := l.contact.Addrs()
	if !gossipAddr.IsValid() {
		return fmt.Errorf("%s gave no address", l.peer.Name)
	}
	m.join(id, gossipAddr)
	if m.cfg.Store.Ready() {
		send(m, wire.KindDigest, m.digest(), gossipAddr)
	}
	return nil
}

// join trades lists with a member that has been heard from, in the background, if memberlist does not know of it.
func (m *Mesh) join(id roster.ID, addr netip.AddrPort) {
	if m.roster.Listed(id) {
		return
	}
	m.reuniting.joins.Go(&m.tasks, addr, func(ctx context.Context) {
		if _, err := m.list.Load().Join([]string{addr.String()}); err != nil && ctx.Err() == nil {
			m.noteTrouble(fmt.Errorf("a member's gossip port does not answer over TCP: %w", errors.Unwrap(err)))
		}
		task.Sleep(ctx, joinPause)
	})
}

// rememberPeers keeps some members' addresses in a file, for the day that the catalog is lost.
func (m *Mesh) rememberPeers(ctx context.Context) {
	saved, retry := m.reuniting.known, time.Duration(0)
	for m.reuniting.membersChanged.Wait(ctx, retry) {
		retry = 0
		peers := m.peersToRemember()
		if len(peers) == 0 || slices.Equal(peers, saved) {
			continue
		}
		if err := writePeers(filepath.Join(m.cfg.Dir, PeersFile), peers); err != nil {
			m.warn("cannot save the known peers", err)
			retry = saveRetry
		} else {
			saved = peers
		}
		if len(peers) == maxKnownPeers {
			task.Sleep(ctx, saveInterval)
		}
	}
}

// peersToRemember takes writers, since only they can refill a catalog, starting at this node's own place so that nodes differ.
func (m *Mesh) peersToRemember() []netip.AddrPort {
	writers := m.roster.Select(roster.Writers)
	start, _ := slices.BinarySearchFunc(writers, m.id, func(w roster.Member, id roster.ID) int { return w.ID().Compare(id) })
	peers := make([]netip.AddrPort, min(len(writers), maxKnownPeers))
	for i := range peers {
		peers[i] = writers[(start+i)%len(writers)].PeerAddr()
	}
	return peers
}

func readPeers(path string) ([]netip.AddrPort, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var record peersRecord
	if err := json.Unmarshal(text, &record); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if record.Version != peersVersion {
		return nil, fmt.Errorf("%s has format %d and this build reads %d", path, record.Version, peersVersion)
	}
	return record.Peers, nil
}

func writePeers(path string, peers []netip.AddrPort) error {
	text, err := json.Marshal(peersRecord{peersVersion, peers})
	if err != nil {
		return err
	}
	return durable.WriteFile(path, text, 0o644)
}
