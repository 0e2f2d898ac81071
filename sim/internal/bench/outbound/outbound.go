// Package outbound sets up the ways from sandboxes to a stand-in internet that `bench egress` compares.
package outbound

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/sim/internal/bench/hop"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// Active is how many of a worker's sandboxes send. Each has a destination of its own, so that no range of ports runs out.
const Active = 50

const (
	// name is the Host of [hop.Exchange].
	name     = "bench"
	patience = time.Minute
)

//go:embed haproxy.cfg
var haproxyConfig []byte

// A Bench owns the stand-in and the workers.
type Bench struct {
	rig     *rig.Rig
	outside *rig.Outside
	app     net.Listener
	scratch string
}

// New needs root, iproute2 and nft.
func New(ctx context.Context) (_ *Bench, err error) {
	b := new(Bench)
	defer func() {
		if err != nil {
			b.Close()
		}
	}()
	if b.scratch, err = os.MkdirTemp("", "sandmesh-bench-"); err != nil {
		return nil, err
	}
	binary, err := rig.FindBinary(ctx, b.scratch)
	if err != nil {
		return nil, err
	}
	if b.rig, err = rig.New(rig.Config{Binary: binary, Namespaces: true}); err != nil {
		return nil, err
	}
	if b.outside, err = b.rig.AddOutside(ctx); err != nil {
		return nil, err
	}
	var addrs []string
	for i := range Active {
		addrs = append(addrs, destination(i).Addr().String())
	}
	b.outside.Name(name, addrs...)
	if b.app, err = b.outside.Listen(ctx, "tcp", ":80"); err != nil {
		return nil, err
	}
	go hop.ServeApp(b.app)
	return b, nil
}

// Close ends all that the bench started.
func (b *Bench) Close() {
	if b.app != nil {
		b.app.Close()
	}
	if b.outside != nil {
		b.outside.Close()
	}
	if b.rig != nil {
		b.rig.Close()
	}
	os.RemoveAll(b.scratch)
}

func source(i int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 89, byte(1 + i/250), byte(1 + i%250)})
}

func destination(i int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 51, 100, byte(1 + i)}), 80)
}

// A Way is one worker, and what carries its sandboxes' traffic. The sandboxes are addresses in one namespace, behind one veth.
type Way struct {
	Process *rig.Process // nil for the bare route
	guest   *rig.Guest
	node    *rig.Node // nil without the egress service
}

func (b *Bench) way(ctx context.Context, worker *rig.Host) (*Way, error) {
	if err := b.outside.Connect(ctx, worker); err != nil {
		return nil, err
	}
	guest, err := worker.AddGuest(ctx, worker.Name+"-sandboxes")
	if err != nil {
		return nil, err
	}
	return &Way{guest: guest}, errors.Join(
		worker.Shell(ctx, "ip route add 10.89.0.0/16 via %s", guest.Addr), guest.Shell(ctx, "ip route add local 10.89.0.0/16 dev lo"))
}

// Bare forwards and masquerades in the kernel.
func (b *Bench) Bare(ctx context.Context) (*Way, error) {
	worker, err := b.rig.AddHost("bare")
	if err != nil {
		return nil, err
	}
	return b.way(ctx, worker)
}

// HAProxy has the same redirect as the egress service, to the given program.
func (b *Bench) HAProxy(ctx context.Context, program string) (*Way, error) {
	worker, err := b.rig.AddHost("haproxy")
	if err != nil {
		return nil, err
	}
	w, err := b.way(ctx, worker)
	if err != nil {
		return nil, err
	}
	config := filepath.Join(b.rig.Dir, "haproxy.cfg")
	err = errors.Join(os.WriteFile(config, haproxyConfig, 0o600), worker.Shell(ctx, `nft 'add table ip proxy
		add chain ip proxy in { type nat hook prerouting priority dstnat; }
		add rule ip proxy in ip saddr 10.89.0.0/16 meta l4proto tcp redirect to :7444'`))
	if err != nil {
		return nil, err
	}
	if w.Process, err = worker.Start(program, "-db", "-f", config); err != nil {
		return nil, err
	}
	return w, w.warmUp(ctx)
}

// Governed runs the egress service for so many sandboxes, which must be at least [Active].
func (b *Bench) Governed(ctx context.Context, sandboxes int) (*Way, error) {
	node, err := b.rig.AddNode(ctx, rig.NodeSpec{
		Name: fmt.Sprint("worker-", sandboxes), Region: "ams", Roles: "worker",
		Set: map[string]string{"egress.networks": rig.GuestNetworks, "egress.resolvers": rig.Resolver},
	})
	if err != nil {
		return nil, err
	}
	w, err := b.way(ctx, node.Host)
	if err != nil {
		return nil, err
	}
	w.node = node
	for _, service := range node.Services() {
		process, err := node.Serve(service)
		if err != nil {
			return nil, err
		}
		if service == "egress" {
			w.Process = process
		}
	}
	if err := node.WaitReady(ctx); err != nil {
		return nil, err
	}
	rows := make([]client.Statement, sandboxes)
	for i := range rows {
		rows[i] = client.Statement{
			SQL:  `INSERT INTO sandboxes (id, worker, target, ports, egress) VALUES (?, ?, ?, '[80]', ?)`,
			Args: []any{w.id(i), node.Name, source(i).String(), policyOf(true)},
		}
	}
	api := client.Local(node.Dir)
	defer api.Close()
	for batch := range slices.Chunk(rows, 500) {
		if _, err := api.SQL(ctx, batch, client.Wait(patience)); err != nil {
			return nil, err
		}
	}
	return w, w.warmUp(ctx)
}

func (w *Way) id(i int) string { return fmt.Sprintf("%s-%d", w.node.Name, i) }

// policyOf returns one of two policies that differ in what the kernel must know, too.
func policyOf(closed bool) *client.Egress {
	if closed {
		return &client.Egress{Default: "deny", Allow: []string{"pypi.org", "*.github.com", "github.com:22", name}}
	}
	return &client.Egress{Default: "allow"}
}

// warmUp waits until each active sandbox gets through.
func (w *Way) warmUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for i := 0; i < Active; {
		if err := w.Fetch(ctx, i, 1); err == nil {
			i++
		} else if !wait.Sleep(ctx, 50*time.Millisecond) {
			return fmt.Errorf("%w\n%s", err, w.Process.Log())
		}
	}
	return nil
}

// Dial opens a connection from a sandbox to its destination.
func (w *Way) Dial(ctx context.Context, sandbox int) (net.Conn, error) {
	return w.guest.DialFrom(ctx, source(sandbox), destination(sandbox))
}

// Fetch downloads so many bytes over a new connection, and checks them.
func (w *Way) Fetch(ctx context.Context, sandbox int, size int64) error {
	conn, err := w.Dial(ctx, sandbox)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience)) // fails only once closed
	return hop.Exchange(conn, 0, size)
}

// ChangePolicy returns once a change of one sandbox's policy is enforced.
func (w *Way) ChangePolicy(ctx context.Context, api *client.Client, closed bool) error {
	written, err := api.Patch(ctx, w.id(0), client.Patch{Egress: policyOf(closed)}, client.Wait(patience))
	if err == nil && len(written.Pending) > 0 {
		return fmt.Errorf("the change is still pending on %q", written.Pending)
	}
	return err
}

// API returns a client of the worker, for the caller to close.
func (w *Way) API() *client.Client { return client.Local(w.node.Dir) }

// Copied returns how many bytes of payload the egress service has copied, by its own count.
func (w *Way) Copied() (bytes float64, err error) {
	resp, err := (&http.Client{Transport: &http.Transport{DialContext: w.node.DialContext, DisableKeepAlives: true}}).Get("http://" + w.node.ListenAddr("admin.listen") + "/metrics")
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	scrape, err := io.ReadAll(resp.Body)
	_, value, _ := strings.Cut(string(scrape), "\nsandmesh_egress_copied_bytes_total ")
	_, errValue := fmt.Sscan(value, &bytes)
	return bytes, errors.Join(err, errValue)
}
