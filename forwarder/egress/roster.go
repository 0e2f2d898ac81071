package egress

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/forwarder/egress/internal/answers"
	"github.com/sandmesh/sandmesh/forwarder/egress/internal/capture"
	"github.com/sandmesh/sandmesh/forwarder/internal/meter"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// answersDir, in the data directory, has a file or two for each sandbox that has looked up a name.
const answersDir = "egress-answers"

// A roster follows the catalog, and knows which sandbox owns each governed address.
// One goroutine applies changes; any may ask.
type roster struct {
	config Config
	ledger *meter.Ledger

	// These belong to the goroutine that applies changes.
	placed  map[string]placed // by id, running or not
	timed   int               // how many of them can fall idle
	members policy.Members
	change  capture.Change // that the tables have yet to get

	mu     sync.RWMutex // guards owners
	owners map[netip.Addr]*sandbox
}

// placed is a row with a governed target on this worker.
type placed struct {
	*sandbox
	target netip.Addr
	timed  bool
}

func newRoster(config Config, ledger *meter.Ledger) (*roster, error) {
	r := &roster{config: config, ledger: ledger, placed: map[string]placed{}, owners: map[netip.Addr]*sandbox{}}
	r.takeChange()
	if config.Dir == "" {
		return r, nil
	}
	return r, os.MkdirAll(filepath.Join(config.Dir, answersDir), 0o700)
}

// at returns the sandbox that may send from an address, or nil.
func (r *roster) at(addr netip.Addr) *sandbox {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.owners[addr]
}

func (r *roster) size() int {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return len(r.owners)
}

func (r *roster) idsAt(addrs []netip.Addr) (ids []string) {
	for _, addr := range addrs {
		if box := r.at(addr); box != nil {
			ids = append(ids, box.id)
		}
	}
	slices.Sort(ids)
	return ids
}

func (r *roster) takeChange() capture.Change {
	change := r.change
	r.change = capture.Change{Sandboxes: map[netip.Addr]*capture.Sandbox{}}
	return change
}

// apply costs the same for a row's change however many rows there are. A change of a project or of one of
// its secrets reads that project's rows again, and one of the members' addresses reads them all.
func (r *roster) apply(changes []catalog.Change) error {
	defer func() { r.ledger.SetHeartbeat(r.timed > 0) }()
	var everything, nodes bool
	for _, c := range changes {
		everything = everything || c.Table == catalog.Everything
		nodes = nodes || c.Table == catalog.Nodes
	}
	if everything || nodes {
		// A catalog that is refilling lacks rows that still exist. The feed says when it is whole.
		if ready, err := r.config.Reader.Ready(); err != nil || !ready {
			return err
		}
		changed, err := r.readMembers()
		if err != nil {
			return err
		}
		if everything || changed {
			return r.readAll()
		}
	}
	for _, c := range changes {
		for _, id := range r.affectedBy(c) {
			if err := r.readOne(id); err != nil {
				return fmt.Errorf("read %s: %w", id, err)
			}
		}
	}
	return nil
}

func (r *roster) affectedBy(c catalog.Change) (ids []string) {
	if c.Table == catalog.Sandboxes {
		return []string{c.Key}
	}
	if c.Table != catalog.Projects && !secrets.Changed(c) {
		return nil
	}
	for id, p := range r.placed {
		if c.Key == p.project || strings.Contains(c.Key, "/"+catalog.SecretKey(p.project, "")) {
			ids = append(ids, id)
		}
	}
	return ids
}

func (r *roster) readMembers() (changed bool, err error) {
	nodes, err := r.config.Reader.Nodes()
	if err != nil {
		return false, err
	}
	members := catalog.MembersOf(nodes, r.config.Worker)
	if r.members != nil && maps.EqualFunc(members, r.members, slices.Equal) {
		return false, nil
	}
	r.members, r.change.Members = members, slices.AppendSeq([]netip.Addr{}, maps.Keys(members))
	return true, nil
}

func (r *roster) readAll() error {
	rows, err := r.config.Reader.OnWorker(r.config.Worker)
	if err != nil {
		return err
	}
	claims, seen := map[netip.Addr][]*catalog.Sandbox{}, map[string]bool{}
	for _, p := range r.placed {
		claims[p.target] = nil
	}
	for _, row := range rows {
		if !r.governs(row) {
			continue
		}
		r.place(row.ID, row)
		seen[row.ID] = true
		if target := row.Placement.Target.Unmap(); !row.Displaced(0) {
			claims[target] = append(claims[target], row)
		}
	}
	for id := range r.placed {
		if !seen[id] {
			r.place(id, nil)
		}
	}
	for addr, rows := range claims {
		if err := r.settle(addr, rows); err != nil {
			return err
		}
	}
	r.removeStrayAnswers()
	return nil
}

func (r *roster) readOne(id string) error {
	row, err := r.config.Reader.Sandbox(id)
	switch {
	case errors.Is(err, catalog.ErrNotFound), err == nil && !r.governs(row):
		row = nil
	case err != nil:
		return err
	}
	was, wasHere := r.placed[id]
	if !wasHere && row == nil {
		return nil
	}
	if ready, err := r.config.Reader.Ready(); err != nil || !ready {
		return err
	}
	r.place(id, row)
	for _, addr := range slices.Compact([]netip.Addr{was.target, r.placed[id].target}) {
		if !addr.IsValid() {
			continue
		}
		claims, err := r.config.Reader.OnTarget(r.config.Worker, addr)
		if err == nil {
			err = r.settle(addr, claims)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *roster) governs(row *catalog.Sandbox) bool {
	return row.Placement.Worker == r.config.Worker && r.config.Settings.Governs(row.Placement.Target)
}

// place notes the row that an id now has here, or with nil that it has none.
func (r *roster) place(id string, row *catalog.Sandbox) {
	p, known := r.placed[id]
	if p.timed {
		r.timed--
	}
	if known && (row == nil || row.Life != p.life) {
		p.setGrant(nil)
		p.answers.Remove()
		r.ledger.Retire(id, func(life catalog.Stamp) bool { return r.hasEnded(id, life) })
		delete(r.placed, id)
		known = false
	}
	if row == nil {
		return
	}
	if !known {
		p.sandbox = &sandbox{
			id: id, project: row.Project, life: row.Life,
			answers: answers.New(r.answersPath(id, row.Life)), lookups: rate.NewLimiter(lookupsPerSecond, lookupBurst),
			rereads: rate.NewLimiter(rereadsPerSecond, rereadsPerSecond), crowded: rate.Sometimes{Interval: overloadEvery},
		}
	}
	p.target, p.timed = row.Placement.Target.Unmap(), !row.Placement.Paused && row.Settings.IdleTimeout > 0
	if p.timed {
		r.timed++
	}
	r.placed[id] = p
}

// hasEnded tells an end from a move, and from a row that is withheld. The totals of a life that comes back must go on from where they were.
func (r *roster) hasEnded(id string, life catalog.Stamp) bool {
	ended, err := r.config.Reader.HasEnded(id, life)
	return ended && err == nil
}

// settle gives an address to its owner among the rows with a standing claim on it, or to nobody.
func (r *roster) settle(addr netip.Addr, claims []*catalog.Sandbox) error {
	g, err := r.grantFor(claims)
	if err != nil {
		return err
	}
	var box *sandbox
	if g != nil {
		// A row that the feed has yet to name will be settled when it does.
		if p := r.placed[g.row.ID]; p.target == addr && p.life == g.row.Life {
			box = p.sandbox
		}
	}
	if old := r.at(addr); old != nil && old != box {
		if was := old.grant.Load(); was != nil && was.address() == addr { // or else it has its next address already
			old.setGrant(nil)
		}
	}
	r.change.Sandboxes[addr] = reserved(claims)
	if box != nil {
		r.change.Sandboxes[addr] = g.forKernel()
		box.setGrant(g)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if box == nil {
		delete(r.owners, addr)
	} else {
		r.owners[addr] = box
	}
	return nil
}

// grantFor returns nil unless one row alone claims the address, and may be served.
func (r *roster) grantFor(claims []*catalog.Sandbox) (*grant, error) {
	if len(claims) != 1 {
		return nil, nil
	}
	row := claims[0]
	if row.Placement.Paused || row.Misnamed || len(row.Losses) > 0 {
		return nil, nil
	}
	project, err := r.config.Reader.Project(row.Project)
	if err != nil {
		return nil, unlessNotFound(err)
	}
	g := &grant{row: row, judge: catalog.JudgeOf(row, project, r.config.Settings, r.members), since: time.Now()}
	if row.Egress.Policy == nil {
		return g, nil
	}
	for _, name := range row.Egress.Policy.Secrets {
		// One that is missing or unreadable has no hosts, and must not hold up the other rows.
		if secret, err := secrets.Describe(r.config.Reader, row.Project, name); err == nil {
			g.secrets = append(g.secrets, secret)
		} else if unlessNotFound(err) != nil {
			r.config.Log.Warn("cannot read a secret's hosts", "sandbox", row.ID, "secret", name, "err", err)
		}
	}
	return g, nil
}

func unlessNotFound(err error) error {
	if errors.Is(err, catalog.ErrNotFound) {
		return nil
	}
	return err
}

// revokeAll cuts every connection, once no more changes will be applied.
func (r *roster) revokeAll() {
	for _, p := range r.placed {
		p.setGrant(nil)
	}
}

func (r *roster) answersPath(id string, life catalog.Stamp) string {
	if r.config.Dir == "" {
		return ""
	}
	return filepath.Join(r.config.Dir, answersDir, fmt.Sprintf("%s.%x", id, life.Clock))
}

// removeStrayAnswers deletes those of the sandboxes that left while the service was not running.
func (r *roster) removeStrayAnswers() {
	if r.config.Dir == "" {
		return
	}
	dir := filepath.Join(r.config.Dir, answersDir)
	files, _ := os.ReadDir(dir) // they only take up room
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		id, _, _ := strings.Cut(file.Name(), ".")
		if p, here := r.placed[id]; !here || r.answersPath(id, p.life) != strings.TrimSuffix(path, answers.OldSuffix) {
			_ = os.Remove(path)
		}
	}
}
