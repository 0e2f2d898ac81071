package catalog

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

const (
	// crowded is the number of standing claims on one address from which they are indexed by port.
	crowded = 16
	// maxCrowds bounds the addresses that are indexed so.
	maxCrowds = 1024
	// maxContests bounds the rivals that are noted when one claim arrives. One is enough to close it.
	maxContests = 64

	// deadSuffix keeps a row that has lost all its claims apart from the others on its address, and still under its worker.
	deadSuffix = " displaced"
)

// addressKey is what the standing claims on one address are indexed under.
func addressKey(worker, target string) string { return worker + " " + target }

func (s *Sandbox) addressKey() string {
	return addressKey(s.Placement.Worker, s.Placement.Target.String())
}

// hasRivals reports whether a sandbox other than id has a standing claim on an address. That is rare, and this is quick.
func hasRivals(t txn, id, worker, target string) bool {
	return worker != "" && target != "" &&
		t.Number(`SELECT 1 FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner = ? AND key <> ? LIMIT 1`, addressKey(worker, target), id) != 0
}

// isShared reports whether sandboxes may share an address port by port. Of a worker that does not say, all are taken to.
func isShared(v *engine.View, worker string, addr netip.Addr) bool {
	if addr.IsLoopback() {
		return true
	}
	n, err := readNode(v, worker)
	return err != nil || n.Level < Level2 || slices.Contains(n.SharedAddrs, addr)
}

// A rival is a sandbox whose standing claims meet another's on some target ports.
type rival struct {
	*Sandbox
	ports []uint16
}

// rivalsOf finds up to limit rivals of a sandbox, which need not be stored.
func rivalsOf(t txn, s *Sandbox, limit int) (rivals []rival) {
	shared, key := isShared(&t.View, s.Placement.Worker, s.Placement.Target), s.addressKey()
	consider := func(r *row.Row) bool {
		if r != nil && r.Key != s.ID {
			other := sandboxOf(r)
			if ports := overlap(s, other, shared); len(ports) > 0 {
				rivals = append(rivals, rival{other, ports})
			}
		}
		return len(rivals) < limit
	}
	if shared && s.Access.Others == nil {
		if crowd := t.tables.crowds.of(t, key); crowd != nil {
			for _, id := range crowd.on(s.livePorts()) {
				if !consider(t.Load(Sandboxes, id).LiveRow()) {
					break
				}
			}
			return rivals
		}
	}
	t.While(`SELECT data FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner = ? ORDER BY key`, func(s *sqlite.Stmt) bool {
		return consider(t.Parse(s.Text(0)))
	}, key)
	return rivals
}

// crowds indexes the standing claims on the addresses that many sandboxes share, by address
// key, so that a write there need not read them all. It is a cache, which any rollback empties.
type crowds map[string]crowd

// A crowd holds ids by target port; under wholeAddress, those with all_ports.
type crowd map[uint16][]string

// of returns an address's index, or nil if it has too few claims to need one.
func (cs crowds) of(t txn, key string) crowd {
	if cs[key] != nil {
		return cs[key]
	}
	if t.Number(`SELECT 1 FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner = ? LIMIT 1 OFFSET ?`, key, crowded) == 0 {
		return nil
	}
	if len(cs) == maxCrowds {
		clear(cs)
	}
	cs[key] = crowd{}
	for _, r := range t.Owned(Sandboxes, key) {
		cs[key].add(sandboxOf(r))
	}
	t.Finally(nil, func() { clear(cs) })
	return cs[key]
}

// update follows a change of a sandbox's claims.
func (cs crowds) update(t txn, was, now engine.Stored) {
	if len(cs) == 0 {
		return
	}
	t.Finally(nil, func() { clear(cs) })
	if was.Served() {
		s := sandboxOf(was.Row)
		cs[s.addressKey()].remove(s)
	}
	if now.Served() {
		if s := sandboxOf(now.Row); cs[s.addressKey()] != nil {
			cs[s.addressKey()].add(s)
		}
	}
}

func (c crowd) add(s *Sandbox) {
	for _, port := range s.livePorts() {
		c[port] = append(c[port], s.ID)
	}
}

// remove does nothing to a nil crowd.
func (c crowd) remove(s *Sandbox) {
	for _, port := range s.livePorts() {
		if rest := slices.DeleteFunc(c[port], func(id string) bool { return id == s.ID }); len(rest) > 0 {
			c[port] = rest
		} else {
			delete(c, port)
		}
	}
}

// on lists the sandboxes that may reach any of some target ports.
func (c crowd) on(ports []uint16) []string {
	ids := slices.Clone(c[wholeAddress])
	for _, port := range ports {
		ids = append(ids, c[port]...)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// claimsChanged keeps _contests in step with a change of a sandbox, and feeds the rivals that it opens or closes.
// Contests follow from the rows alone, so all nodes find the same. During the first sync they are left to its end.
func claimsChanged(t txn, id string, was, now engine.Stored) {
	if was.Served() && now.Served() && was.Life == now.Life && len(was.Parts) == len(now.Parts) {
		differs := func(part int) bool { return part < len(now.Parts) && was.Parts[part].Stamp != now.Parts[part].Stamp }
		if !differs(placementPart) && !differs(accessPart) && !differs(lossesPart) {
			return
		}
	}
	t.tables.crowds.update(t, was, now)
	if !t.Ready() || t.tables.level < Level2 {
		return
	}
	if t.tables.hasContests {
		var rivals []string
		t.Each(`DELETE FROM _contests WHERE sandbox = ? RETURNING rival`, func(s *sqlite.Stmt) { rivals = append(rivals, s.Text(0)) }, id)
		for _, rival := range slices.Compact(rivals) {
			t.Exec(`DELETE FROM _contests WHERE sandbox = ? AND rival = ?`, rival, id)
			feed(t, Change{Table: Sandboxes, Key: rival})
		}
	}
	if now.Served() && !was.Served() && now.Life.Origin == t.tables.engine.Origin {
		return // this node has just displaced its rivals
	}
	if placement := now.LiveRow().Fields(placementPart); now.Served() && hasRivals(t, id, placement.At[fieldWorker], placement.At[fieldTarget]) {
		noteContests(t, sandboxOf(now.Row))
	}
}

func noteContests(t txn, s *Sandbox) {
	if s.dead() {
		return
	}
	for _, rival := range rivalsOf(t, s, maxContests) {
		if !s.Placement.displaces && !rival.Placement.displaces {
			continue
		}
		for _, port := range rival.ports {
			t.Exec(`REPLACE INTO _contests VALUES (?1, ?2, ?3), (?2, ?1, ?3)`, s.ID, rival.ID, int(port))
		}
		t.tables.hasContests = true
		feed(t, Change{Table: Sandboxes, Key: rival.ID})
	}
}

// findContests looks anew at all addresses of one worker, or with the empty name, of all.
func findContests(t txn, worker string) {
	if !t.Ready() || t.tables.level < Level2 {
		return
	}
	from, to := worker+" ", worker+"!"
	if worker == "" {
		from, to = "", "\xff"
	}
	var keys []string
	t.Each(`SELECT owner FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner >= ? AND owner < ? GROUP BY owner HAVING count(*) > 1`, func(s *sqlite.Stmt) {
		if key := s.Text(0); !strings.HasSuffix(key, deadSuffix) && !strings.HasSuffix(key, " ") {
			keys = append(keys, key)
		}
	}, from, to)
	for _, key := range keys {
		sandboxes := convert(t.Owned(Sandboxes, key), sandboxOf)
		for _, s := range sandboxes {
			t.Exec(`DELETE FROM _contests WHERE sandbox = ?`, s.ID)
			if t.Conn.Changed() > 0 {
				feed(t, Change{Table: Sandboxes, Key: s.ID})
			}
		}
		for _, s := range sandboxes {
			if s.Placement.displaces {
				noteContests(t, s)
			}
			if t.Number(`SELECT 1 FROM _contests WHERE sandbox = ? LIMIT 1`, s.ID) != 0 {
				feed(t, Change{Table: Sandboxes, Key: s.ID})
			}
		}
	}
}

// readContests adds a sandbox's contests to its losses.
func (s *Sandbox) readContests(v *engine.View) {
	if readLevel(v) < Level2 {
		return // there are none, and a node of the first release may be keeping the file
	}
	v.Each(`SELECT port, rival FROM _contests WHERE sandbox = ?`, func(st *sqlite.Stmt) {
		s.Losses = append(s.Losses, Loss{Port: portOf(st.Int(0)), Rival: st.Text(1), Contested: true})
	}, s.ID)
}

// A Contest is two sandboxes that claim one target, neither in knowledge of the other.
type Contest struct{ Sandbox, Rival string }

// maxListedContests bounds [Status.Contests].
const maxListedContests = 100

func listContests(v *engine.View) (contests []Contest) {
	v.Each(`SELECT DISTINCT sandbox, rival FROM _contests WHERE sandbox < rival LIMIT ?`, func(s *sqlite.Stmt) {
		contests = append(contests, Contest{s.Text(0), s.Text(1)})
	}, maxListedContests)
	return contests
}
