package catalog

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// maxClock is as far as another node can push this one's clock: some time after
// the year 3000. A row that is stamped beyond it can still be outbid, but only it.
const maxClock = row.MaxClock / 2

// nextStamp returns the stamp that a local write over the row was would get.
func (t *txn) nextStamp(was *row.Row) row.Stamp {
	wall := min(uint64(max(t.store.now().UnixMilli(), 0)), maxClock>>16) << 16
	clock := max(wall, t.clock+1, was.Newest().Clock+1)
	if was != nil {
		clock = max(clock, was.Life.Clock+1)
	}
	return row.Stamp{Clock: clock, Origin: t.store.origin, Number: t.head.Number + 1}
}

// observe raises the hybrid clock.
func (t *txn) observe(clock uint64) { t.clock = max(t.clock, min(clock, maxClock)) }

// originate stores a local write, which carries the next stamp, and queues it for the peers.
func (t *txn) originate(was held, now *row.Row) error {
	stamp, data := now.Newest(), now.Append(make([]byte, 0, 256))
	switch {
	case len(data) > row.MaxSize:
		return fmt.Errorf("%w: the row takes %d bytes, and may take %d", ErrTooLarge, len(data), row.MaxSize)
	case stamp.Clock > row.MaxClock:
		return fmt.Errorf("%s was last written at the end of time and cannot change; use another name", now.Key)
	}
	t.mark()
	t.head = Stamp(stamp)
	t.observe(stamp.Clock)
	t.save(was, now, string(data))

	write := Write{Stamp: t.head, Table: Table(now.Table), Data: data, Workers: workersOf(was.Row, now)}
	if len(t.writes) < maxOutbox {
		t.writes = append(t.writes, write)
	}
	t.report(write.Workers, stamp)
	return t.err
}

// unchanged reports a row that a write left as it was.
func (t *txn) unchanged(h held) {
	t.report(workersOf(h.Row), h.Stamps()...)
	if t.draining { // the public row may differ all the same, in its spelling or defaults
		t.show(h, h.Row)
	}
}

func (t *txn) report(workers []string, stamps ...row.Stamp) {
	if t.result == nil {
		return
	}
	for _, s := range stamps {
		t.result.Stamps = append(t.result.Stamps, Stamp(s))
	}
	for _, w := range workers {
		if i, found := slices.BinarySearch(t.result.Workers, w); !found {
			t.result.Workers = slices.Insert(t.result.Workers, i, w)
		}
	}
}

func workersOf(rows ...*row.Row) (workers []string) {
	for _, r := range rows {
		if r.Live() && Table(r.Table) == Sandboxes {
			if w := r.Fields(placementPart).At[fieldWorker]; w != "" && !slices.Contains(workers, w) {
				workers = append(workers, w)
			}
		}
	}
	return workers
}

// save replaces was by now, whose encoding is data. Every change of a row, local or remote, passes here.
func (t *txn) save(was held, now *row.Row, data string) {
	t.reindex(was.Row, now)
	e := t.show(was, now)
	if e.state == tombstone {
		t.deletes++
	}
	t.exec(`REPLACE INTO _rows (tbl, key, state, owner, tag, login, data) VALUES (?, ?, ?, ?, ?, ?, ?)`,
		int(now.Table), now.Key, int(e.state), e.owner, e.tag, e.login, sqlite.Blob(data))
	t.saved(Table(now.Table), now.Key, was, held{now, e.state})
}

// drop forgets a row and leaves no tombstone.
func (t *txn) drop(was held) {
	table := Table(was.Table)
	t.reindex(was.Row, nil)
	t.hide(table, was.Key)
	t.exec(`DELETE FROM _rows WHERE tbl = ? AND key = ?`, int(table), was.Key)
	t.saved(table, was.Key, was, held{})
}

// reindex keeps _writes in step with the writes that a row shows.
func (t *txn) reindex(was, now *row.Row) {
	before, after := was.Stamps(), now.Stamps()
	for _, s := range before {
		if !slices.Contains(after, s) {
			t.exec(`DELETE FROM _writes WHERE origin = ? AND number = ?`, s.Origin[:], int64(s.Number))
		}
	}
	for _, s := range after {
		// A tombstone is indexed even under the floor, since collection finds it here.
		if !slices.Contains(before, s) && (!now.Live() || !t.floor.Has(s.Origin, s.Number)) {
			t.exec(`REPLACE INTO _writes VALUES (?, ?, ?, ?, ?)`, s.Origin[:], int64(s.Number), int(now.Table), now.Key, !now.Live())
		}
	}
}

// An entry is the columns of _rows that are derived from its data.
type entry struct {
	state             rowState
	owner, tag, login sqlite.Nullable
}

// show checks a row and brings its public table in step with it.
func (t *txn) show(was held, now *row.Row) entry {
	e, table := entry{state: tombstone}, Table(now.Table)
	if now.Live() {
		var err error
		if e, err = t.showLive(now); err == nil {
			return e
		}
		e = entry{state: unserved}
		t.store.metrics.refused("unserved_row")
		t.store.log.Warn("a row is kept and relayed, but not served", "table", now.Table, "key", now.Key, "err", err)
	}
	if was.served() {
		t.hide(table, now.Key)
	}
	return e
}

func (t *txn) showLive(r *row.Row) (e entry, err error) {
	switch Table(r.Table) {
	case Sandboxes:
		return t.showSandbox(r)
	case Domains:
		d := domainOf(r)
		if err = d.check(); err == nil {
			t.exec(`REPLACE INTO domains (name, dialect, origins) VALUES (?, ?, ?)`, d.Name, d.Dialect, check.JoinLines(d.Origins))
		}
	case Hosts:
		h := hostOf(r)
		if err = h.check(); err == nil {
			t.exec(`REPLACE INTO hosts (name, sandbox, app, port) VALUES (?, ?, ?, ?)`,
				h.Name, sqlite.Nullable(h.Sandbox), sqlite.Nullable(h.App), int(h.Port))
		}
	case Links:
		l := linkOf(r)
		if err = l.check(); err == nil {
			t.hasLinks = true
			t.showLink(l)
			e.owner, e.tag = sqlite.Nullable(l.Sandbox), sqlite.Nullable(expiryTag(l.Expires))
		}
	case Nodes:
		e.owner = sqlite.Nullable(r.Fields(0).At[nodeName])
	case Records, drains, removals:
	default:
		err = fmt.Errorf("this build knows no table %d: upgrade sandmesh", r.Table)
	}
	return e, err
}

func (t *txn) showSandbox(r *row.Row) (e entry, err error) {
	if len(r.Parts) < sandboxParts {
		return e, row.ErrMalformed
	}
	c := columnsOf(r)
	ports, err := c.check()
	if err != nil {
		return e, err
	}
	t.exec(`REPLACE INTO sandboxes (`+sandboxColumns+`) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)`,
		c.ID, sqlite.Nullable(c.Worker), sqlite.Nullable(c.Target), c.State, c.Generation, c.Ports, c.AllPorts, c.Access,
		sqlite.Nullable(c.TokenSHA256), check.JoinLines(c.SSHKeys), sqlite.Nullable(c.Domain), sqlite.Nullable(c.App),
		c.IdleTimeout, c.Wake, c.MaxConnections, c.Labels)
	if e.tag = sqlite.Nullable(c.App); c.Worker != "" {
		e.owner = sqlite.Nullable(c.Worker + " " + c.Target)
	}
	if slices.ContainsFunc(ports, func(p check.Port) bool { return p.Protocol == string(SSH) }) {
		e.login = sqlite.Nullable(c.TokenSHA256)
	}
	return e, nil
}

const sandboxColumns = `id, worker, target, state, generation, ports, all_ports, access,
	token_sha256, ssh_keys, domain, app, idle_timeout, wake, max_connections, labels`

// showLink lists a link only while the life that it was made for is here.
func (t *txn) showLink(l Link) {
	if !t.opens(l) {
		t.hide(Links, l.TokenSHA256)
		return
	}
	t.exec(`REPLACE INTO links (token_sha256, sandbox, port, expires) VALUES (?, ?, ?, ?)`,
		l.TokenSHA256, l.Sandbox, int(l.Port), l.Expires.UnixMilli())
}

// hide takes a row out of its public table.
func (t *txn) hide(table Table, key string) {
	if t.keepPublic {
		return
	}
	switch table {
	case Sandboxes:
		t.exec(`DELETE FROM sandboxes WHERE id = ?`, key)
	case Domains:
		t.exec(`DELETE FROM domains WHERE name = ?`, key)
	case Hosts:
		t.exec(`DELETE FROM hosts WHERE name = ?`, key)
	case Links:
		t.exec(`DELETE FROM links WHERE token_sha256 = ?`, key)
	}
}

// saved tells the feed, and the rows that depend on this one, of a change.
func (t *txn) saved(table Table, key string, was, now held) {
	if !was.served() && !now.served() {
		return
	}
	switch table {
	case Sandboxes:
		t.sandboxSaved(key, was, now)
		return
	case Nodes, drains, removals:
		t.memberSaved(table, key, cmp.Or(now.live(), was.Row))
		return
	case Domains:
		t.rename()
	}
	t.feed(Change{Table: table, Key: key, Deleted: !now.served()})
}

func (t *txn) sandboxSaved(id string, was, now held) {
	sameLife := was.served() && now.served() && was.Life == now.Life
	if was.served() && !sameLife {
		t.feed(Change{Table: Sandboxes, Key: id, Deleted: true})
		t.lifeEnded(id, was.Life)
	}
	if now.served() {
		t.feed(Change{Table: Sandboxes, Key: id})
	}
	if sameLife && was.Parts[placementPart].Stamp != now.Parts[placementPart].Stamp {
		t.placementChanged(id)
	}
	if !sameLife && t.hasLinks {
		for _, r := range t.owned(Links, id) {
			l := linkOf(r)
			t.showLink(l)
			t.feed(Change{Table: Links, Key: l.TokenSHA256, Deleted: !t.opens(l)})
		}
	}
}

// rename notes a change of the domains or of the edges' port.
func (t *txn) rename() {
	t.naming = t.readNaming()
	first, _ := t.naming.domain("")
	t.exec(`UPDATE _meta SET first_domain = ?`, sqlite.Nullable(first.Name))
}
