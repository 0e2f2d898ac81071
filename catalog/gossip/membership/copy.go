package membership

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/task"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	callCopy = "copy"
	// maxCopies bounds the addresses that are being tried, and the calls that are being answered.
	maxCopies = 4
	// copyPatience is how long a node that has moved holds back its new address, while it tries its old one.
	copyPatience = 1500 * time.Millisecond
	// copyTie is the difference in age below which neither copy counts as the older.
	copyTie = time.Second
	// maxFlips is how often one other address may come back into the row before that alone proves a copy.
	// An earlier boot's last words can beat this boot's only once or twice.
	maxFlips = 8
)

// ErrCopy means that another process has this node's key, and stays.
var ErrCopy = errors.New("another copy of this data directory is running")

// A CopyCheck keeps two copies of one data directory from running at once. Each would
// keep writing its own address into the one row that they share.
//
// A node that finds another address in its row, when it starts or later, calls that
// address. If its own key answers there, the copy that started later stops. Two copies
// that cannot call each other keep overwriting the row, and then the higher address stops.
type CopyCheck struct {
	cfg     Config
	path    string // of a file that holds the other copy's address, if this one had to stop
	started time.Time
	boot    uint64
	before  []netip.AddrPort // where the node was, or its copy is, by the files at the start
	calls   *task.Slots[netip.AddrPort]
	alone   chan struct{}
	stop    chan error

	// These are used only by Tick.
	rival netip.AddrPort
	flips int
}

// NewCopyCheck returns the part. It must be made before the node writes its own row.
func NewCopyCheck(cfg Config, path string) *CopyCheck {
	c := &CopyCheck{
		cfg: cfg, path: path, started: time.Now(), boot: rand.Uint64(), calls: task.NewSlots[netip.AddrPort](cfg.Tasks, maxCopies),
		alone: make(chan struct{}), stop: make(chan error, 1),
	}
	c.before, _ = readPeers(path) // without it the row leads to the copy as well, only later
	if own, err := cfg.Store.Reader().Node(cfg.Self.Name); err == nil && own.Key == cfg.Self.Key && !own.OutboundOnly {
		c.before = append(c.before, netip.AddrPortFrom(own.Advertise, own.PeerPort))
	}
	cfg.Port.Handle(callCopy, maxCopies, c.answer)
	return c
}

// Alone returns a channel that is closed once the node may announce its address.
func (c *CopyCheck) Alone() <-chan struct{} { return c.alone }

// Run returns nil when ctx ends, or an [ErrCopy] if this copy must stop.
func (c *CopyCheck) Run(ctx context.Context) error {
	var calls sync.WaitGroup
	brief, cancel := context.WithTimeout(ctx, copyPatience)
	for _, addr := range c.before {
		calls.Go(func() { c.try(brief, addr) })
	}
	calls.Wait()
	cancel()
	if len(c.stop) == 0 {
		_ = os.Remove(c.path) // if it stays, the next start only tries that address again
		close(c.alone)
	}
	select {
	case err := <-c.stop:
		return err
	case <-ctx.Done():
		return nil
	}
}

// Tick tries the address that another origin has last written into this node's row.
func (c *CopyCheck) Tick() {
	info, ok := c.cfg.Store.TakeRival()
	if !ok {
		return
	}
	addr := netip.AddrPortFrom(info.Advertise, info.PeerPort)
	if addr != c.rival {
		c.rival, c.flips = addr, 0
	}
	c.flips++
	if _, own := c.cfg.Port.Contact().Addrs(); c.flips >= maxFlips && own.Compare(addr) > 0 {
		c.yield(addr)
	}
	c.calls.Go(addr, func(ctx context.Context) { c.try(ctx, addr) })
}

func (c *CopyCheck) try(ctx context.Context, addr netip.AddrPort) {
	if _, own := c.cfg.Port.Contact().Addrs(); addr == own {
		return
	}
	conn, err := c.cfg.Port.DialSelf(ctx, addr)
	if err != nil {
		return // as expected of a node that has only moved
	}
	uptime := wire.Uptime{Boot: c.boot, For: time.Since(c.started), Contact: c.cfg.Port.Contact()}
	if mustStop, err := peer.Ask[bool](conn, callCopy, wire.Marshal(uptime)); err == nil && mustStop {
		c.yield(addr)
	}
}

// answer decides for both copies, so that they cannot both stop.
func (c *CopyCheck) answer(_ context.Context, from identity.Member, request []byte, s wire.Stream) error {
	theirs, err := wire.Unmarshal[wire.Uptime](request)
	if err != nil || from.Key != c.cfg.Self.Key {
		return errors.Join(err, fmt.Errorf("%s is no copy of this node", from.Name))
	}
	if theirs.Boot == c.boot { // the old address leads to this very process
		return s.Write(wire.Marshal(false))
	}
	_, addr := theirs.Contact.Addrs()
	// Two calls may cross, and each sees the other's age a little late. Near a tie, chance decides alike for both.
	lead := time.Since(c.started) - theirs.For
	stays := lead > 0
	if lead.Abs() < copyTie {
		stays = c.boot < theirs.Boot
	}
	if stays {
		c.cfg.Metrics.Log.Warn("a copy of this node's data directory was started elsewhere, and is told to stop", "copy", addr)
	} else {
		defer c.yield(addr)
	}
	return s.Write(wire.Marshal(stays))
}

// FoundBy stops this copy of an outbound-only worker. Such copies cannot call each other, but their carrier sees both.
func (c *CopyCheck) FoundBy(carrier string) {
	select {
	case c.stop <- fmt.Errorf("%w: %s has a session with an older %s. Stop that one to move the node here; for a second node, join from an empty directory",
		ErrCopy, carrier, c.cfg.Self.Name):
	default:
	}
}

// yield notes where the other copy is, so that a supervisor's restart finds it before it disturbs the row.
func (c *CopyCheck) yield(to netip.AddrPort) {
	noted := writePeers(c.path, []netip.AddrPort{to})
	select {
	case c.stop <- errors.Join(fmt.Errorf("%w: %s is at %s already. Stop that one to move the node here; for a second node, join from an empty directory",
		ErrCopy, c.cfg.Self.Name, to), noted):
	default:
	}
}
