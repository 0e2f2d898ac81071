// Package virtual runs a scenario's nodes in this process, on an in-memory network.
// Inside a synctest bubble their time is virtual too. The nodes are the real
// ones, set up and run as the sandmesh command does, each with its own files.
package virtual

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/vnet"
	"github.com/sandmesh/sandmesh/node"
	"github.com/sandmesh/sandmesh/sim/internal/play"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

const (
	// joiners is how many nodes enrol at once.
	joiners = 16
	// joinAttempts gets a node enrolled over a lossy link.
	joinAttempts = 5
	// The defaults of forwarder.port and egress.port.
	forwarderPort, egressPort = 7443, 7444
)

// settings depart from the defaults only where a virtual host has no kernel to offer.
var settings = []string{"backhaul.mode=direct", "forwarder.ktls=off", "forwarder.networks=" + scenario.Targets.String(), "edge.http=", "admin.listen="}

// A World is a [play.World] of virtual machines.
type World struct {
	scenario *scenario.Scenario
	dir      string
	log      *slog.Logger
	net      *vnet.Net
	proofs   *catalog.ProofCache // shared, so that each signature is checked once and not by every node
	machines []*machine
	cut      []bool // by from*len(machines)+to; replaced, never changed
	blocked  []int  // likewise
}

type machine struct {
	scenario.Node
	index int
	dir   datadir.Dir
	moves atomic.Int32 // how often its address has changed
	skew  atomic.Int64

	*boot // the latest; nil before the first
}

// addrAt is a machine's address after some moves. Its last two bytes are the machine's number.
func (m *machine) addrAt(moves int32) netip.Addr {
	return netip.AddrFrom4([4]byte{100, 64 + byte(moves%64), byte((m.index + 1) >> 8), byte(m.index + 1)})
}

func (m *machine) addr() netip.Addr { return m.addrAt(m.moves.Load()) }

func indexOf(addr netip.Addr) int {
	b := addr.As4()
	return int(b[2])<<8 + int(b[3]) - 1
}

func (m *machine) now() time.Time { return time.Now().Add(time.Duration(m.skew.Load())) }

// Check refuses what only the lab can play.
func Check(s *scenario.Scenario) error {
	if s.Anycast {
		return s.Refuse("anycast", "anycast needs real routers: play this with `sandmesh-sim lab`")
	}
	return nil
}

// New prepares a world that keeps its files below dir, and sends the nodes' logs to log.
func New(s *scenario.Scenario, dir string, log *slog.Logger) *World {
	w := &World{scenario: s, dir: dir, log: log, net: vnet.New(uint64(s.Seed)), proofs: catalog.NewProofCache()}
	regions := make([]int, len(s.Nodes))
	for i, n := range s.Nodes {
		w.machines = append(w.machines, &machine{Node: n, index: i, dir: datadir.Dir(filepath.Join(dir, n.Name))})
		regions[i] = slices.IndexFunc(s.Regions, func(r scenario.Region) bool { return r.Name == n.Region })
	}
	links := make([][]vnet.Link, len(s.Regions))
	for i, from := range s.Regions {
		for _, to := range s.Regions {
			n := s.Network.Between(from.Name, to.Name)
			links[i] = append(links[i], vnet.Link{Delay: n.Delay.Duration, Jitter: n.Jitter.Duration, Loss: n.Loss, Repeat: n.Repeat, Reorder: n.Reorder})
		}
	}
	w.net.SetWindow(s.Network.Window)
	w.net.SetLinks(func(from, to netip.Addr) vnet.Link { return links[regions[indexOf(from)]][regions[indexOf(to)]] })
	return w
}

// Close kills every node, and waits until each has ended.
func (w *World) Close() {
	for _, m := range w.machines {
		m.kill()
	}
	for i := range w.machines {
		w.Ended(i)
	}
}

// Form implements [play.World].
func (w *World) Form(ctx context.Context, progress func(string)) ([]*play.Boot, error) {
	founder := w.machines[0]
	_, err := node.Init(ctx, node.InitOptions{Setup: founder.setup(), Roles: "control," + founder.Role(), Domain: play.Domain})
	if err != nil {
		return nil, err
	}
	boots := make([]*play.Boot, len(w.machines))
	if boots[0], err = w.Start(ctx, 0); err != nil {
		return nil, err
	}
	if err := w.enrol(ctx, progress); err != nil {
		return nil, err
	}
	if len(boots) > maxGrown {
		if err := w.seed(ctx, progress); err != nil {
			return nil, err
		}
		return boots, w.startAll(ctx, boots, progress)
	}
	for i := 1; i < len(boots); i++ {
		progress(fmt.Sprintf("forming the mesh: %d of %d nodes started", i, len(boots)))
		if boots[i], err = w.Start(ctx, i); err != nil {
			return nil, err
		}
	}
	return boots, nil
}

func (m *machine) setup() node.Setup {
	set := slices.Clone(settings)
	if m.Governs {
		for key, value := range play.EgressSettings() {
			set = append(set, key+"="+value)
		}
	}
	if m.OutboundOnly { // join refuses direct mode, which the machine's environment brings back
		set = append(set, "backhaul.mode=netstack")
		return node.Setup{Dir: string(m.dir), Name: m.Name, Region: m.Region, OutboundOnly: true, Set: set}
	}
	return node.Setup{Dir: string(m.dir), Name: m.Name, Region: m.Region, Advertise: m.addr(), Set: set}
}

func (w *World) enrol(ctx context.Context, progress func(string)) error {
	kinds, tokens := []scenario.Node{{Edge: true}, {}, {Confined: true}}, map[scenario.Node]string{}
	for _, kind := range kinds {
		token, err := node.Invite(node.InviteOptions{Dir: string(w.Dir(0)), Roles: kind.Role(), Writer: !kind.Confined})
		if err != nil {
			return err
		}
		tokens[kind] = token
	}
	var enrolled atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(joiners)
	for _, m := range w.machines[1:] {
		group.Go(func() (err error) {
			options := node.JoinOptions{Setup: m.setup(), Token: tokens[scenario.Node{Edge: m.Edge, Confined: m.Confined}], Network: w.net.Host(m.addr())}
			options.SkipChecks = true // a lossy link would fail them
			for range joinAttempts {
				if _, err = node.Join(ctx, options); err == nil {
					progress(fmt.Sprintf("forming the mesh: %d of %d nodes enrolled", enrolled.Add(1)+1, len(w.machines)))
					return nil
				}
			}
			return fmt.Errorf("enrol %s: %w", m.Name, err)
		})
	}
	return group.Wait()
}

// Dir implements [play.World].
func (w *World) Dir(i int) datadir.Dir { return w.machines[i].dir }

// Backup implements [play.World].
func (w *World) Backup(ctx context.Context, i int) error {
	m := w.machines[i]
	next := w.BackupFile(i) + ".next"
	if err := node.Backup(ctx, node.BackupOptions{Dir: string(m.dir), File: next}); err != nil {
		return err
	}
	return os.Rename(next, w.BackupFile(i))
}

// Restore implements [play.World].
func (w *World) Restore(ctx context.Context, i int) error {
	m := w.machines[i]
	_, err := node.Restore(ctx, node.RestoreOptions{Dir: string(m.dir), File: w.BackupFile(i)})
	return err
}

// BackupFile implements [play.World].
func (w *World) BackupFile(i int) string {
	return filepath.Join(w.dir, w.machines[i].Name+".backup")
}

// Readdress implements [play.World].
func (w *World) Readdress(_ context.Context, i int) error {
	w.machines[i].moves.Add(1)
	return nil
}

// Skew implements [play.World].
func (w *World) Skew(i int, by time.Duration) { w.machines[i].skew.Store(int64(by)) }

// Cut implements [play.World]. A cut is between machines, whatever addresses they take.
func (w *World) Cut(_ context.Context, from, to []int) error {
	n := len(w.machines)
	cut := make([]bool, n*n)
	copy(cut, w.cut)
	for _, f := range from {
		for _, t := range to {
			cut[f*n+t] = true
		}
	}
	w.setFaults(cut, w.blocked)
	return nil
}

// Block implements [play.World].
func (w *World) Block(_ context.Context, nodes []int) error {
	w.setFaults(w.cut, slices.Concat(w.blocked, nodes))
	return nil
}

// Heal implements [play.World].
func (w *World) Heal(context.Context) error {
	w.setFaults(nil, nil)
	return nil
}

func (w *World) setFaults(cut []bool, blocked []int) {
	w.cut, w.blocked = cut, blocked
	w.net.SetFilter(func(_ string, from, to netip.AddrPort) bool {
		if (to.Port() == play.GossipPort || to.Port() == play.PeerPort) && slices.Contains(blocked, indexOf(to.Addr())) {
			return false
		}
		return cut == nil || !cut[indexOf(from.Addr())*len(w.machines)+indexOf(to.Addr())]
	})
}

// Traffic implements [play.World].
func (w *World) Traffic(i int) (total play.Traffic) {
	m := w.machines[i]
	for moves := range min(m.moves.Load()+1, 64) {
		t := w.net.Traffic(m.addrAt(moves))
		total.Sent += t.Sent
		total.Received += t.Received
		total.Tunnelled += w.net.PortTraffic(m.addrAt(moves), forwarderPort)
	}
	return total
}

// DialAnycast implements [play.World]. [Check] refuses the scenarios that would call it.
func (w *World) DialAnycast(context.Context, string) (net.Conn, error) {
	return nil, errors.ErrUnsupported
}
