// Package dev runs a mesh of two regions inside one process, without root.
// Its nodes are ordinary ones, joined by real WireGuard on the loopback device.
package dev

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// Domain is the dev mesh's domain. Browsers and curl take every name under it for this host.
const Domain = "sandmesh.localhost"

// A member is one of the four nodes.
type member struct {
	name, region, roles string
	portOffset          int // of an edge's HTTPS port
}

// founder is the node that commands talk to. It is the control node, so that all of them work.
var (
	founder = member{datadir.DevWorker, "sjc", "control,worker", 0}
	joiners = []member{{"ams-edge", "ams", "edge", 0}, {"sjc-edge", "sjc", "edge", 1}, {"ams-worker", "ams", "worker", 0}}
)

// settings are written to each node's file when it is made, and are the user's from then on.
var settings = []string{
	"bind=127.0.0.1", "gossip.port=0", "gossip.peer_port=0", "admin.listen=127.0.0.1:0",
	"backhaul.mode=netstack", "backhaul.port=0", "forwarder.ktls=off",
	"forwarder.networks=127.0.0.0/8,::1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16",
	"edge.http=127.0.0.1:0", "edge.http_mode=serve",
}

// Options says where and how to run.
type Options struct {
	Dir     string    // holds a data directory for each node; empty is a folder in the user's cache
	Port    uint16    // HTTPS port of ams-edge; sjc-edge takes the next. 0 takes two free ones.
	Dialect string    // empty keeps the mesh's
	Environ []string  // as for [node.Options], for every node
	Errors  io.Writer // takes the log's errors; all of the log goes to [Mesh.LogFile]

	Ready  func(Mesh) // called once the demo answers through both edges
	Asleep func(bool) // called when the sleepy sandbox is paused or resumed
}

// A Mesh describes a running dev mesh.
type Mesh struct {
	Dir, CAFile, LogFile string
	Edges                []Edge // ams-edge, then sjc-edge
	Backhaul, Relay      string // the paths in use
	Dashboard            string // a URL that signs in to the first edge's; empty if admin.listen is off
	DemoHost, SleepyHost string
	SleepAfter           time.Duration
}

// An Edge is where one edge listens.
type Edge struct {
	Name        string
	HTTPS, HTTP netip.AddrPort
}

// maxStart is how long the mesh has to come up, on a machine that may be very busy.
const maxStart = 2 * time.Minute

// A run is one start of the mesh.
type run struct {
	Options
	root      datadir.Dir
	log       *slog.Logger
	tasks     *errgroup.Group
	ctx       context.Context // of the tasks
	up        atomic.Bool     // the demo has answered through both edges
	plainPort atomic.Uint32   // of the first edge's HTTP listener, once that is known
}

// pending keeps a script's `status --wait` from returning when the first node is ready and no edge is.
func (r *run) pending() string {
	if r.up.Load() {
		return ""
	}
	return "the rest of the dev mesh is still starting"
}

// Run starts the mesh, making it first if need be, and stops it when ctx ends.
func Run(ctx context.Context, options Options) (err error) {
	r := &run{Options: options}
	if err := r.check(); err != nil {
		return err
	}
	lock, err := r.root.Lock("dev")
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := r.checkPorts(); err != nil {
		return err
	}
	logFile, err := os.Create(r.root.Path("dev.log"))
	if err != nil {
		return err
	}
	defer logFile.Close()
	r.log = r.newLogger(logFile)

	r.tasks, r.ctx = errgroup.WithContext(ctx)
	r.tasks.Go(func() error {
		starting, cancel := context.WithTimeoutCause(r.ctx, maxStart, fmt.Errorf("the mesh did not come up in %s: see %s", maxStart, logFile.Name()))
		defer cancel()
		mesh := Mesh{Dir: string(r.root), CAFile: r.root.Path(founder.name, datadir.CAFile), LogFile: logFile.Name(), SleepAfter: sleepAfter}
		if err := r.start(starting, &mesh); err != nil {
			return errors.Join(context.Cause(starting), err)
		}
		if err := datadir.MarkDev(string(r.root)); err != nil {
			r.log.Error("other commands need --dir to find this mesh", "err", err)
		}
		r.up.Store(true)
		if r.Ready != nil {
			r.Ready(mesh)
		}
		return nil
	})
	if err := r.tasks.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

func (r *run) check() (err error) {
	if r.Port == 65535 {
		return &node.OptionError{Option: "port", Err: errors.New("the second edge takes the next port, so 65534 is the highest")}
	}
	if r.Dialect != "" {
		if r.Dialect, err = node.ParseDialect(r.Dialect); err != nil {
			return err
		}
	}
	if r.Dir == "" {
		if r.Dir, err = datadir.DevDefault(); err != nil {
			return fmt.Errorf("%w: name a folder with --dir", err)
		}
	}
	abs, err := filepath.Abs(r.Dir)
	if err != nil {
		return err
	}
	r.root = datadir.Dir(abs)
	if _, err := os.Stat(r.root.Path(datadir.ConfigFile)); err == nil {
		return fmt.Errorf("%s is a node's own directory: give the dev mesh another with --dir", abs)
	}
	return os.MkdirAll(abs, 0o700)
}

func (r *run) httpsAddr(m member) string {
	if r.Port == 0 {
		return "127.0.0.1:0"
	}
	return fmt.Sprintf("127.0.0.1:%d", int(r.Port)+m.portOffset)
}

// checkPorts fails before anything has started, and in the terms of the command line.
func (r *run) checkPorts() error {
	for _, m := range joiners {
		if m.roles != "edge" {
			continue
		}
		ln, err := net.Listen("tcp", r.httpsAddr(m))
		if errno, ok := errors.AsType[syscall.Errno](err); ok {
			return fmt.Errorf("%s cannot listen on %s: %w; choose another pair of ports with --port", m.name, r.httpsAddr(m), errno)
		} else if err != nil {
			return err
		}
		ln.Close()
	}
	return nil
}

func (r *run) newLogger(file io.Writer) *slog.Logger {
	level := slog.LevelInfo
	for _, entry := range r.Environ {
		if name, ok := strings.CutPrefix(entry, config.EnvName("log.level")+"="); ok {
			_ = level.UnmarshalText([]byte(name)) // the nodes refuse a bad one
		}
	}
	handlers := []slog.Handler{slog.NewTextHandler(file, &slog.HandlerOptions{Level: level})}
	if r.Errors != nil {
		handlers = append(handlers, slog.NewTextHandler(r.Errors, &slog.HandlerOptions{Level: slog.LevelError}))
	}
	return slog.New(slog.NewMultiHandler(handlers...))
}

func (r *run) start(ctx context.Context, mesh *Mesh) error {
	if !r.isEnrolled(founder) {
		options := node.InitOptions{Setup: r.setup(founder), Roles: founder.roles, Domain: Domain, Dialect: r.Dialect}
		if _, err := node.Init(ctx, options); err != nil {
			return err
		}
	}
	home, err := r.launch(ctx, founder)
	if err != nil {
		return err
	}
	mesh.Backhaul, mesh.Relay = home[ipc.Backhaul].Path, home[ipc.Forwarder].Path

	// The gossip ports are new at each start, so the others are told where the founder is now.
	seed := config.EnvName("gossip.seeds") + "=" + home[ipc.Node].Listeners["gossip.peer_port"]
	edges := make([]Edge, 2)
	group, groupCtx := errgroup.WithContext(ctx)
	for _, m := range joiners {
		group.Go(func() error {
			if err := r.join(groupCtx, m); err != nil {
				return err
			}
			services, err := r.launch(groupCtx, m, seed)
			if edge, ok := services[ipc.Edge]; ok {
				https, _ := netip.ParseAddrPort(edge.Listeners["edge.https"])
				http, _ := netip.ParseAddrPort(edge.Listeners["edge.http"]) // invalid if the user turned it off
				edges[m.portOffset] = Edge{m.name, https, http}
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	mesh.Edges = edges
	r.plainPort.Store(uint32(edges[0].HTTP.Port()))
	api := r.client(joiners[0])
	defer api.Close()
	signIn, _ := node.SignInToDashboard(ctx, api) // none if the user turned admin.listen off
	mesh.Dashboard = signIn.URL
	return r.publishDemos(ctx, mesh)
}

func (r *run) isEnrolled(m member) bool {
	_, err := identity.Load(r.root.Path(m.name))
	return !errors.Is(err, identity.ErrNotEnrolled)
}

func (r *run) setup(m member) node.Setup {
	return node.Setup{
		Dir: r.root.Path(m.name), Name: m.name, Region: m.region, Advertise: netip.AddrFrom4([4]byte{127, 0, 0, 1}),
		Set: slices.Concat(settings, []string{"edge.https=" + r.httpsAddr(m)}),
	}
}

func (r *run) join(ctx context.Context, m member) error {
	if r.isEnrolled(m) {
		return nil
	}
	home := r.root.Path(founder.name)
	token, err := node.Invite(node.InviteOptions{Dir: home, Roles: m.roles, Writer: true, TTL: maxStart, Uses: 1})
	if err != nil {
		return err
	}
	if _, err := node.Join(ctx, node.JoinOptions{Setup: r.setup(m), Token: token}); err != nil {
		return fmt.Errorf("join %s: %w; to start afresh, delete %s", m.name, err, r.root)
	}
	return node.RevokeInvite(home, token)
}

// launch runs a node until the mesh stops, and returns its services once they are ready.
func (r *run) launch(ctx context.Context, m member, environ ...string) (map[string]client.Service, error) {
	ready := make(chan struct{})
	options := node.Options{
		Dir: r.root.Path(m.name), Log: r.log.With("node", m.name), Ready: func() { close(ready) }, Pending: r.pending,
		PlainPort: func() uint16 { return uint16(r.plainPort.Load()) },
		Environ:   slices.Concat(r.Environ, environ, r.lastAddresses(m), []string{config.EnvName("edge.https") + "=" + r.httpsAddr(m)}),
	}
	r.tasks.Go(func() error {
		if err := node.Run(r.ctx, options); err != nil {
			return fmt.Errorf("%s: %w", m.name, err)
		}
		return nil
	})
	select {
	case <-ready:
	case <-ctx.Done():
	}
	api := r.client(m)
	defer api.Close()
	status, err := api.Status(context.WithoutCancel(ctx))
	services := map[string]client.Service{}
	for _, s := range status.Services {
		services[s.Name] = s
		if !s.Ready && ctx.Err() != nil {
			err = fmt.Errorf("%s: %s: %s", m.name, s.Name, s.Detail)
		}
	}
	if err := cmp.Or(err, ctx.Err()); err != nil {
		return services, err
	}
	return services, r.saveAddresses(m, services)
}

func (r *run) client(m member) *client.Client {
	return probe.Prober{Dir: datadir.Dir(r.root.Path(m.name)), Network: new(network.System)}.Client(ipc.Node)
}
