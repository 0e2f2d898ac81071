// Package lab runs a scenario's nodes as real sandmesh processes, each in a network
// namespace of its own, on real WireGuard and in real time. Faults are nftables rules.
package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/sim/internal/play"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

const (
	maxNodes = 50
	// pollInterval is how often each catalog is looked at, and so the resolution of the lab's figures.
	pollInterval = 5 * time.Millisecond
	logTail      = 2 << 10
)

// Check refuses a scenario that is too large for the lab.
func Check(s *scenario.Scenario) error {
	if len(s.Nodes) > maxNodes {
		return s.Refuse("regions", fmt.Sprintf("the lab runs at most %d nodes and this mesh has %d: play it with `sandmesh-sim run`", maxNodes, len(s.Nodes)))
	}
	return nil
}

// Ignored lists the settings and steps of a scenario that the lab cannot honour.
func Ignored(s *scenario.Scenario) []string {
	var keys, notes []string
	n := s.Network
	for key, set := range map[string]bool{
		"delay":       n.Delay.Duration > 0 || slices.ContainsFunc(n.Links, func(l scenario.Link) bool { return l.Delay != nil }),
		"local_delay": s.Has("network.local_delay"), "jitter": n.Jitter.Duration > 0, "repeat": n.Repeat > 0, "reorder": n.Reorder > 0,
		"window": s.Has("network.window"),
	} {
		if set {
			keys = append(keys, "network."+key)
		}
	}
	slices.Sort(keys)
	if len(keys) > 0 {
		notes = append(notes, strings.Join(keys, ", ")+": the lab's links pass a packet at once, or drop it")
	}
	for _, step := range s.Steps {
		if step.Skew != nil {
			notes = append(notes, fmt.Sprintf("skew on line %d: all namespaces share one wall clock", step.Line))
		}
	}
	return notes
}

// A World is a [play.World] of network namespaces.
type World struct {
	scenario *scenario.Scenario
	rig      *rig.Rig
	machines []*machine
	internet *rig.Internet // nil without anycast
	cuts     [][2][]int
}

type machine struct {
	scenario.Node
	host      *rig.Host
	sandboxes *rig.Host // of a worker: it answers for every target
	internet  *rig.Host // of a worker that governs them: where their own connections lead
	node      *rig.Node
	processes map[string]*rig.Process // by service; one for all is under ""
	reader    *catalog.Reader
}

// New prepares a world that runs the given sandmesh program.
func New(s *scenario.Scenario, binary string) (*World, error) {
	r, err := rig.New(rig.Config{Binary: binary, Namespaces: true})
	if err != nil {
		return nil, err
	}
	return &World{scenario: s, rig: r}, nil
}

// Usable reports what this machine lacks for a lab.
func Usable() error {
	if runtime.GOOS != "linux" || os.Geteuid() != 0 {
		return errors.New("the lab makes network namespaces, and so needs root on Linux: use sudo, or `sandmesh-sim run`, which needs neither")
	}
	for program, pkg := range map[string]string{"nft": "nftables", "ip": "iproute2"} {
		if _, err := exec.LookPath(program); err != nil {
			return fmt.Errorf("the lab needs %s: install %s: %w", program, pkg, err)
		}
	}
	return nil
}

// Close ends every process, and removes the namespaces and the files.
func (w *World) Close() error {
	for _, m := range w.machines {
		if m.reader != nil {
			m.reader.Close()
		}
	}
	return w.rig.Close()
}

// Logs returns what each process has written.
func (w *World) Logs() string {
	var logs strings.Builder
	for _, p := range w.rig.Processes() {
		fmt.Fprintf(&logs, "--- %s\n%s", p.Name, p.Log())
	}
	return logs.String()
}

// Form implements [play.World].
func (w *World) Form(ctx context.Context, progress func(string)) ([]*play.Boot, error) {
	if err := w.wire(ctx); err != nil {
		return nil, err
	}
	var boots []*play.Boot
	for i, m := range w.machines {
		progress(fmt.Sprintf("forming the mesh: %d of %d nodes started", i, len(w.machines)))
		spec := rig.NodeSpec{Name: m.Name, Region: m.Region, Roles: m.Role(), Host: m.host, OutboundOnly: m.OutboundOnly}
		if m.Confined {
			spec.InviteFlags = []string{}
		}
		if m.Governs {
			spec.Set = play.EgressSettings()
		}
		if m.Edge && w.scenario.Anycast {
			spec.Set = map[string]string{"edge.anycast_ips": rig.AnycastIPs}
		}
		var err error
		if m.node, err = w.rig.AddNode(ctx, spec); err != nil {
			return nil, err
		}
		boot, err := w.Start(ctx, i)
		if err == nil && i == 0 {
			err = m.node.WaitReady(ctx) // the others join through it
		}
		if err != nil {
			return nil, err
		}
		boots = append(boots, boot)
	}
	return boots, w.loseSome(ctx)
}

// wire makes the machines and their cables.
func (w *World) wire(ctx context.Context) (err error) {
	edges := map[string][]*rig.Host{}
	for _, r := range w.scenario.Regions {
		edges[r.Name] = nil // a region without edges still has a client
	}
	for _, n := range w.scenario.Nodes {
		m := &machine{Node: n}
		if m.host, err = w.rig.AddHost(n.Name); err != nil {
			return err
		}
		w.machines = append(w.machines, m)
		if n.OutboundOnly {
			if err := m.host.Masquerade(ctx); err != nil {
				return err
			}
		}
		if n.Edge {
			edges[n.Region] = append(edges[n.Region], m.host)
			continue
		}
		if err := w.addSandboxes(ctx, m); err != nil {
			return err
		}
	}
	if w.scenario.Anycast {
		w.internet, err = w.rig.AddInternet(ctx, edges)
	}
	return err
}

func (w *World) addSandboxes(ctx context.Context, m *machine) (err error) {
	if m.sandboxes, err = w.rig.AddIsland(m.Name + "-sandboxes"); err != nil {
		return err
	}
	here, there := netip.MustParsePrefix("192.168.255.1/30"), netip.MustParsePrefix("192.168.255.2/30")
	if err := m.host.Link(m.sandboxes, []netip.Prefix{here}, []netip.Prefix{there}); err != nil {
		return err
	}
	if _, err := m.sandboxes.Run(ctx, "ip", "route", "add", "local", scenario.Targets.String(), "dev", "lo"); err != nil {
		return err
	}
	if _, err := m.host.Run(ctx, "ip", "route", "add", scenario.Targets.String(), "via", there.Addr().String()); err != nil || !m.Governs {
		return err
	}
	if _, err := m.sandboxes.Run(ctx, "ip", "route", "add", "default", "via", here.Addr().String()); err != nil {
		return err
	}
	if m.internet, err = w.rig.AddIsland(m.Name + "-internet"); err != nil {
		return err
	}
	return m.host.Link(m.internet, []netip.Prefix{netip.PrefixFrom(play.InternetAddr.Next(), 30)}, []netip.Prefix{netip.PrefixFrom(play.InternetAddr, 30)})
}

// Dir implements [play.World].
func (w *World) Dir(i int) datadir.Dir { return datadir.Dir(w.machines[i].node.Dir) }

// Start implements [play.World].
func (w *World) Start(ctx context.Context, i int) (*play.Boot, error) {
	m := w.machines[i]
	if err := m.host.Nft(ctx, replaceTable("unplugged", "")); err != nil {
		return nil, err
	}
	m.reader = catalog.OpenReader(w.Dir(i).Path(datadir.CatalogFile))
	services := []string{""}
	if m.Freezes {
		services = m.node.Services()
	}
	stopped := make(chan error, len(services))
	boot := &play.Boot{API: client.Local(m.node.Dir), Reader: m.reader, Signal: poll, Stopped: stopped}
	var err error
	if m.Edge {
		boot.DialEdge = func(ctx context.Context) (net.Conn, error) { return m.host.DialContext(ctx, "tcp", "127.0.0.1:443") }
	} else if boot.Apps, err = m.sandboxes.Listen(ctx, "tcp", fmt.Sprint(":", play.AppPort)); err != nil {
		return nil, err
	}
	if m.Governs {
		boot.Outbound = &play.Outbound{Dial: m.sandboxes.DialFrom}
		if err := boot.Outbound.ListenAsInternet(ctx, m.internet); err != nil {
			return nil, err
		}
	}
	m.processes = map[string]*rig.Process{}
	for _, service := range services {
		run := m.node.Command(context.Background(), strings.Fields("run "+service)...)
		run.Env = append(run.Env, "SANDMESH_ADVERTISE="+m.host.Addr.String())
		process, err := m.host.StartCommand(run)
		if err != nil {
			return nil, err
		}
		m.processes[service] = process
		go func() {
			err, log := process.Wait(context.Background()), process.Log()
			stopped <- errors.Join(err, errors.New(log[max(len(log)-logTail, 0):]))
		}()
	}
	return boot, nil
}

// Freeze implements [play.World].
func (w *World) Freeze(i int, service string) (thaw func(), _ error) {
	process := w.machines[i].processes[service]
	return func() {
		_ = process.Signal(syscall.SIGCONT) // it may have been killed meanwhile
	}, process.Signal(syscall.SIGSTOP)
}

func poll(context.Context, int64) { time.Sleep(pollInterval) }

// Kill implements [play.World]. The cable goes first, so that the kernel cannot tell the peers.
func (w *World) Kill(ctx context.Context, i int) error {
	m := w.machines[i]
	err := m.host.Nft(ctx, replaceTable("unplugged", `
		chain in { type filter hook input priority -20; iifname "eth0" drop; }
		chain out { type filter hook output priority -20; oifname "eth0" drop; }`))
	m.kill()
	return err
}

func (m *machine) kill() {
	for _, process := range m.processes {
		process.Kill()
	}
}

// Ended implements [play.World].
func (w *World) Ended(i int) {
	m := w.machines[i]
	m.kill()
	m.reader.Close()
	m.reader = nil
}

// Backup implements [play.World].
func (w *World) Backup(ctx context.Context, i int) error {
	next := w.BackupFile(i) + ".next"
	if _, err := w.machines[i].node.Sandmesh(ctx, "backup", next); err != nil {
		return err
	}
	return os.Rename(next, w.BackupFile(i))
}

// Restore implements [play.World].
func (w *World) Restore(ctx context.Context, i int) error {
	_, err := w.machines[i].node.Sandmesh(ctx, "restore", w.BackupFile(i))
	return err
}

// BackupFile implements [play.World].
func (w *World) BackupFile(i int) string {
	return filepath.Join(w.rig.Dir, w.machines[i].Name+".backup")
}

// Skew implements [play.World], by doing nothing: see [Ignored].
func (w *World) Skew(int, time.Duration) {}

// DialAnycast implements [play.World].
func (w *World) DialAnycast(ctx context.Context, region string) (net.Conn, error) {
	return w.internet.Client(region).DialContext(ctx, "tcp", net.JoinHostPort(rig.Anycast4, "443"))
}
