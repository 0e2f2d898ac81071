package capture

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/google/nftables"

	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// checkEvery is how often the tables are looked for, and their byte counts read.
	checkEvery = time.Second

	// Each exception is two rules, and all rules must fit one transaction. A sandbox whose
	// exceptions are too many, by themselves or with the others', may send no datagram.
	maxSandboxExceptions = 128
	maxExceptions        = 8 << 10
)

// Tables keeps the kernel's tables in step with the sandboxes and the host's devices.
//
// Others can change them: a firewall's reload flushes the whole ruleset, and in a handover the
// successor installs its own. So each table holds an empty chain that is named for the process that
// installed it. Every transaction touches that chain, and so fails unless the tables are as this process
// left them. After any failure they are installed anew, whole, in one transaction.
type Tables struct {
	config Config
	owner  string

	mu        sync.Mutex // guards the rest; held while the kernel is asked, as the simulator has no Tables
	conn      *conn      // nil while the tables may differ from what follows
	alive     *guard     // nil once released
	failure   error      // of the last try to install them
	sandboxes map[netip.Addr]*Sandbox
	chains    chains
	members   []netip.Addr
	links     links
	pins      pins
	noted     map[element]time.Time // the kernel's notes, as last read
	counted   map[element]uint64    // the kernel's byte counts, as last read
}

// Install replaces the tables of any earlier process. Call [Tables.Release] when done with them.
func Install(config Config, initial Change) (_ *Tables, err error) {
	if err := errors.Join(Check(), checkUplinks(config.Networks)); err != nil {
		return nil, err
	}
	t := &Tables{config: config, owner: fmt.Sprintf("owner_%016x", rand.Uint64()), sandboxes: map[netip.Addr]*Sandbox{}, chains: chains{users: map[string]int{}}}
	t.pins = newPins()
	if t.links, err = scanLinks(config.Networks, links{}); err != nil {
		return nil, err
	}
	if t.alive, err = newGuard(config, t.links); err != nil {
		return nil, err
	}
	if err := t.Apply(initial); err != nil {
		t.Release()
		return nil, err
	}
	return t, nil
}

// Release leaves the tables as they are, for a successor or for none. Without one, no datagram leaves from then on.
func (t *Tables) Release() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget()
	if t.alive != nil {
		t.alive.close()
		t.alive = nil
	}
}

func (t *Tables) forget() {
	if t.conn != nil {
		t.conn.close()
		t.conn = nil
	}
}

// Err says why the tables are not in force.
func (t *Tables) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.failure
}

// Apply returns once the change is in force. After an error it is remembered, and any later call tries again.
func (t *Tables) Apply(change Change) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := delta{newChains: map[string][]Exception{}}
	if change.Members != nil {
		d.replace(memberElements(t.members), memberElements(change.Members))
		t.members = change.Members
	}
	var left []*Sandbox // chains are counted down last, so that one which only changes hands stays
	var moved []netip.Addr
	for addr, now := range change.Sandboxes {
		if !t.chains.use(now, &d) {
			t.config.Log.Warn("a sandbox may send no UDP, as the tables have no room for the addresses that it is denied", "address", addr, "rules", len(now.Except))
			now = &Sandbox{Device: now.Device, MAC: now.MAC}
		}
		old := t.sandboxes[addr]
		if !old.samePort(now) {
			moved = append(moved, addr)
		}
		d.replace(old.elements(addr), now.elements(addr))
		left = append(left, old)
		if now == nil {
			delete(t.sandboxes, addr)
		} else {
			t.sandboxes[addr] = now
		}
	}
	for _, old := range left {
		t.chains.leave(old, &d)
	}
	err := t.commit(d)
	t.repin(moved, nil)
	return err
}

// commit brings the kernel to the state that the fields describe, of which d is the news.
func (t *Tables) commit(d delta) error {
	if t.alive == nil || t.conn != nil && d.empty() {
		return nil
	}
	if t.conn != nil {
		err := t.send(func(b *batch) {
			b.FlushChain(&nftables.Chain{Table: inetTable, Name: t.owner})
			b.FlushChain(&nftables.Chain{Table: bridgeTable, Name: t.owner})
			b.addDelta(d)
		})
		if err == nil {
			return nil
		}
		t.config.Log.Warn("the nftables tables are not as they were left; installing them anew", "err", err)
	}
	t.failure = t.install()
	if t.failure != nil {
		t.failure = fmt.Errorf("install the nftables tables: %w", t.failure)
	}
	return t.failure
}

func (t *Tables) install() (err error) {
	if t.conn, err = dial(); err != nil {
		return err
	}
	all := delta{newChains: map[string][]Exception{}}
	all.replace(nil, slices.Concat(memberElements(t.members), t.links.elements()))
	for addr, s := range t.sandboxes {
		all.add = append(all.add, s.elements(addr)...)
		if name := s.chain(); name != "" {
			all.newChains[name] = s.Except
		}
	}
	t.counted = nil
	return t.send(func(b *batch) {
		b.addInetTable(t.config.Port)
		b.addBridgeTable()
		b.chain(inetTable, t.owner)
		b.chain(bridgeTable, t.owner)
		b.addDelta(all)
	})
}

func (t *Tables) send(fill func(*batch)) error {
	b := &batch{Conn: t.conn.Conn, networks: t.config.Networks}
	fill(b)
	t.conn.extendDeadline()
	if b.err == nil {
		b.err = b.Flush()
	}
	if b.err != nil {
		t.forget() // answers to the failed batch may still be waiting on it
	}
	return firstCause(b.err)
}

// firstCause cuts short the error of a batch, in which every message after a failed one may fail too.
func firstCause(err error) error {
	var joined interface{ Unwrap() []error }
	for errors.As(err, &joined) {
		err = joined.Unwrap()[0]
	}
	return err
}

// Run follows the host's devices, and restores the tables if they go missing, until ctx ends.
// It passes on what each address has moved by UDP and ping since it last did, and the kernel's new notes.
func (t *Tables) Run(ctx context.Context, moved func(netip.Addr, Count), noted func(Note)) {
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() { t.watchLinks(ctx) })
	for wait.Sleep(ctx, checkEvery) {
		for addr, count := range t.check() {
			moved(addr, count)
		}
		for _, note := range t.readNotes() {
			noted(note)
		}
	}
}

func (t *Tables) check() map[netip.Addr]Count {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.conn != nil {
		t.conn.extendDeadline()
		_, errInet := t.conn.ListChain(inetTable, t.owner)
		_, errBridge := t.conn.ListChain(bridgeTable, t.owner)
		if errInet == nil && errBridge == nil {
			return t.readCounts()
		}
		t.config.Log.Warn("another program has removed or replaced the nftables tables; installing them anew")
		t.forget()
	}
	wasFailing := t.failure != nil
	if err := t.commit(delta{}); err != nil && !wasFailing {
		t.config.Log.Error("sandboxes' traffic may not be governed", "err", err)
	}
	return nil
}

// readCounts costs nothing for a silent sandbox, as the sets hold only the addresses that were active lately.
func (t *Tables) readCounts() map[netip.Addr]Count {
	news, totals := map[netip.Addr]Count{}, map[element]uint64{}
	for _, f := range families {
		for _, set := range []string{sent, received} {
			entries, err := t.conn.GetSetElements(&nftables.Set{Table: inetTable, Name: set + f.suffix})
			if err != nil {
				return nil // the next reading has these bytes too
			}
			for _, entry := range entries {
				addr, ok := netip.AddrFromSlice(entry.Key)
				if !ok || entry.Counter == nil {
					continue
				}
				e, bytes := addressElement(inetTable, set, addr), entry.Counter.Bytes
				totals[e] = bytes
				if last := t.counted[e]; last <= bytes { // or else the entry has expired, and begun again
					bytes -= last
				}
				count := news[addr]
				if set == sent {
					count.Out = bytes
				} else {
					count.In = bytes
				}
				if count != (Count{}) {
					news[addr] = count
				}
			}
		}
	}
	t.counted = totals
	return news
}

// Stopped returns how many packets the tables have stopped since they were installed, by reason.
func (t *Tables) Stopped() map[string]uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.conn == nil {
		return nil
	}
	t.conn.extendDeadline()
	packets := map[string]uint64{}
	for _, table := range []*nftables.Table{inetTable, bridgeTable} {
		objects, _ := t.conn.GetObjects(table) // the next check finds out if it is gone
		for _, object := range objects {
			if counter, ok := object.(*nftables.CounterObj); ok && slices.Contains(reasons, counter.Name) {
				packets[counter.Name] += counter.Packets
			}
		}
	}
	return packets
}

// Unbound lists the addresses that get nothing, because they lie on a bridge and name no device.
func (t *Tables) Unbound() (addrs []netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for addr, s := range t.sandboxes {
		if s.Device == "" && t.links.bridged(addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
