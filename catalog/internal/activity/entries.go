package activity

import (
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const entryColumns = `sandbox, life, bytes_in, bytes_out, last_active, changed, idle, wake, egress_in, egress_out`

func scanEntry(s *sqlite.Stmt) Entry {
	return Entry{s.Text(0), decodeLife(s.Text(1)), s.Int(2), s.Int(3), s.Int(4), s.Int(5), decodeMark(s.Text(6)), decodeMark(s.Text(7)), s.Int(8), s.Int(9)}
}

// merged returns the entry that says all that e and got say, and whether that is more than e said.
func (e Entry) merged(got Entry) (_ Entry, news bool) {
	m := e
	m.BytesIn, m.BytesOut, m.LastActive = max(e.BytesIn, got.BytesIn), max(e.BytesOut, got.BytesOut), max(e.LastActive, got.LastActive)
	m.EgressIn, m.EgressOut = max(e.EgressIn, got.EgressIn), max(e.EgressOut, got.EgressOut)
	if got.Idle.supersedes(e.Idle, Idle) {
		m.Idle = got.Idle
	}
	if got.Wake.supersedes(e.Wake, Wake) {
		m.Wake = got.Wake
	}
	news = m != e
	m.Changed = max(e.Changed, got.Changed)
	return m, news
}

// put merges an author's entry into a page. It reports whether the page holds the entry,
// whether that was news, and whether its life is the present one.
func (tx *Tx) put(page, counter int64, author identity.Grant, got Entry) (kept, news, alive bool) {
	held, life, proven := Entry{Sandbox: got.Sandbox, Life: got.Life}, lifeKey(got.Life), false
	tx.each(`SELECT `+entryColumns+`, living, unproven IS NULL FROM _activity_entries WHERE sandbox = ? AND life = ? AND page = ?`,
		func(s *sqlite.Stmt) { held, alive, proven, kept = scanEntry(s), s.Bool(10), s.Bool(11), true }, got.Sandbox, life, page)
	e, news := held.merged(got)
	if !news && (kept || !isHolderCounter(counter)) {
		return kept, false, alive
	}
	proven = proven || !needsProof(author, counter) || tx.held(got.Sandbox, got.Life, author.Name)
	if !alive {
		standing := tx.standing(got.Sandbox, got.Life)
		if standing == ended && !kept && tx.forgotten(got) || standing == awaited && tx.givenUp(got) {
			return false, false, false
		}
		if standing == ended && !proven { // a review that begins here has no zero totals to tell of
			tx.exec(`INSERT OR IGNORE INTO _activity_reviews VALUES (?, ?, ?, 0)`, got.Sandbox, life, tx.Now.Add(settleTime).UnixMilli())
		}
		alive = standing == living
		if !alive {
			tx.review(got.Sandbox, got.Life, tx.Now.Add(settleTime))
		}
	}
	tx.store.noteTimes(e)
	var unproven int64
	if !proven {
		unproven = holderCounter(author.Name)
	}
	tx.exec(`INSERT INTO _activity_entries (`+entryColumns+`, page, counter, living, unproven)
		VALUES (?1, ?2, ?3, ?4, ?5, ?6, nullif(?7, x''), nullif(?8, x''), ?13, ?14, ?9, ?10, ?11, nullif(?12, 0))
		ON CONFLICT DO UPDATE SET bytes_in = ?3, bytes_out = ?4, last_active = ?5, changed = ?6, egress_in = ?13, egress_out = ?14,
			idle = excluded.idle, wake = excluded.wake, living = ?11, unproven = excluded.unproven`,
		e.Sandbox, life, e.BytesIn, e.BytesOut, e.LastActive, e.Changed,
		sqlite.Blob(e.Idle.encode()), sqlite.Blob(e.Wake.encode()), page, counter, alive && proven, unproven, e.EgressIn, e.EgressOut)
	switch {
	case isHolderCounter(counter):
		tx.prove(e.Sandbox, e.Life, counter)
	case counter == 0 && alive && proven:
		p, _ := tx.placement(e.Sandbox)
		if e.LastActive > held.LastActive && p.Worker == tx.store.Self.Name {
			tx.emit(Touch, e.Sandbox, "")
		}
		tx.settle(e.Sandbox, p)
	}
	return true, true, alive
}

// settle brings a sandbox's idle_since and wake_since in line with its marks and
// its placement, and tells of each new mark once.
func (tx *Tx) settle(id string, p Placement) {
	newest := map[string]Mark{}
	tx.each(`SELECT idle, wake, name, roles FROM _activity_entries
		JOIN _activity_pages p ON p.id = page JOIN _activity_authors USING (origin)
		WHERE sandbox = ? AND life = ? AND unproven IS NULL AND (idle IS NOT NULL OR wake IS NOT NULL)`, func(s *sqlite.Stmt) {
		author := identity.Grant{Name: s.Text(2), Roles: identity.Roles(s.Int(3))}
		for column, event := range []string{Idle, Wake} {
			if m := decodeMark(s.Text(column)); p.heeds(event, m, author) && m.supersedes(newest[event], event) {
				newest[event] = m
			}
		}
	}, id, lifeKey(p.Life))

	for _, event := range []string{Idle, Wake} {
		m, marked := newest[event]
		if !marked {
			continue
		}
		var told Mark
		tx.each(`SELECT mark FROM _activity_marks WHERE sandbox = ? AND event = ?`, func(s *sqlite.Stmt) { told = decodeMark(s.Text(0)) }, id, event)
		if !m.supersedes(told, event) {
			if !p.holds(event, told) {
				tx.exec(`UPDATE _activity_marks SET since = NULL WHERE sandbox = ? AND event = ? AND since IS NOT NULL`, id, event)
			}
			continue
		}
		tx.exec(`REPLACE INTO _activity_marks VALUES (?, ?, ?, iif(?, ?, NULL), 0)`, id, event, sqlite.Blob(m.encode()), p.holds(event, m), m.At)
		if p.newsworthy(event, m, tx.Now) && tx.err == nil {
			tx.err = tx.catalog.EmitMark(event, id, p.Life, m)
		}
	}
}

// Moved is called when a live sandbox's placement has changed.
func (tx *Tx) Moved(id string) error {
	if _, some := tx.number(`SELECT 1 FROM _activity_entries WHERE sandbox = ? AND (counter = 0 OR unproven IS NOT NULL) LIMIT 1`, id); some {
		p, _ := tx.placement(id)
		tx.prove(id, p.Life, holderCounter(p.Worker))
		tx.settle(id, p)
	}
	return tx.err
}

// LifeEnded is called when a sandbox has been deleted, or replaced by a later life.
func (tx *Tx) LifeEnded(id string, life row.Stamp) error {
	if tx.exec(`UPDATE _activity_entries SET living = 0 WHERE sandbox = ? AND life = ?`, id, lifeKey(life)) {
		tx.exec(`DELETE FROM _activity_marks WHERE sandbox = ?`, id)
		// The usage event on other nodes cannot wait for these totals' turn.
		if tx.exec(`UPDATE _activity_pages SET due = 0
			WHERE id IN (SELECT page FROM _activity_entries WHERE sandbox = ? AND life = ?) AND due > 0`, id, lifeKey(life)) {
			tx.store.wantSigned(true)
		}
	}
	tx.review(id, life, tx.Now.Add(settleTime))
	return tx.err
}

// A Totals is a sandbox's row of the activity table. Times are 0 for never.
type Totals struct {
	Bytes
	LastActive, IdleSince, WakeSince int64
}

// Bytes is what has moved to and from a sandbox: on its ports, and on connections that it opened.
type Bytes struct{ In, Out, EgressIn, EgressOut int64 }

// Read returns a sandbox's row of the activity table, or false if it has none.
func Read(conn *sqlite.Conn, id string) (t Totals, found bool, err error) {
	err = conn.Each(`SELECT bytes_in, bytes_out, egress_in, egress_out, last_active, idle_since, wake_since FROM activity WHERE sandbox = ?`, func(s *sqlite.Stmt) bool {
		t, found = Totals{Bytes{s.Int(0), s.Int(1), s.Int(2), s.Int(3)}, s.Int(4), s.Int(5), s.Int(6)}, true
		return false
	}, id)
	return t, found, err
}

// LastIdle returns a sandbox's latest idle mark, whether or not it still holds.
func LastIdle(conn *sqlite.Conn, id string) (m Mark, err error) {
	err = conn.Each(`SELECT mark FROM _activity_marks WHERE sandbox = ? AND event = 'idle'`, func(s *sqlite.Stmt) bool {
		m = decodeMark(s.Text(0))
		return false
	}, id)
	return m, err
}

// Unhandled returns the event that still holds for a sandbox and that no hook has run for, if any.
func Unhandled(conn *sqlite.Conn, id string) (event string, m Mark, err error) {
	err = conn.Each(`SELECT event, mark FROM _activity_marks WHERE sandbox = ? AND since IS NOT NULL AND NOT handled`, func(s *sqlite.Stmt) bool {
		event, m = s.Text(0), decodeMark(s.Text(1))
		return false
	}, id)
	return event, m, err
}

// Handled notes that the hook has run for a mark.
func (tx *Tx) Handled(id, event string, m Mark) error {
	tx.exec(`UPDATE _activity_marks SET handled = 1 WHERE sandbox = ? AND event = ? AND mark = ?`, id, event, sqlite.Blob(m.encode()))
	return tx.err
}
