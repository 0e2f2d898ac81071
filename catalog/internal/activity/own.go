package activity

import (
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Record stores what this node has seen, and returns the page that will carry it.
// Totals wait for their turn to spread; marks, holders and the last totals of an ended life, are urgent.
//
// Only this boot's pages take new entries. A node restored from a backup would
// otherwise sign versions that the others already hold.
func (tx *Tx) Record(counter int64, e Entry) (page int64, err error) {
	e.Changed = tx.Now.UnixMilli()
	page, known := tx.number(`SELECT page FROM _activity_entries e JOIN _activity_pages p ON p.id = page
		WHERE sandbox = ? AND life = ? AND e.counter = ? AND origin = ?`, e.Sandbox, lifeKey(e.Life), counter, tx.store.Origin[:])
	if !known {
		page = tx.pageWithRoom(counter)
	}
	kept, news, alive := tx.put(page, counter, tx.store.Self.Grant, e)
	switch {
	case news:
		due := tx.Now.UnixMilli()
		if counter == 0 || isHolderCounter(counter) || !alive {
			due = 0
		}
		tx.exec(`UPDATE _activity_pages SET due = ?1 WHERE id = ?2 AND (due IS NULL OR due > ?1)`, due, page)
		tx.store.wantSigned(due == 0)
	case !kept:
		tx.dropIfEmpty(page)
	}
	return page, tx.err
}

// pageWithRoom returns the counter's newest page, or begins another.
func (tx *Tx) pageWithRoom(counter int64) int64 {
	room := int64(totalsPerPage)
	if counter == 0 {
		room = marksPerPage
	}
	if page, ok := tx.number(`SELECT id FROM _activity_pages WHERE origin = ? AND counter = ? ORDER BY number DESC LIMIT 1`, tx.store.Origin[:], counter); ok {
		if used, _ := tx.number(`SELECT count(*) FROM _activity_entries WHERE page = ?`, page); used < room {
			return page
		}
	}
	// Numbers start from the time, so that a dropped page's is not used again with lower versions.
	last, _ := tx.number(`SELECT max(number) FROM _activity_pages WHERE origin = ?`, tx.store.Origin[:])
	number := max(last+1, tx.Now.UnixMilli())
	page := pageID(tx.store.Origin, number)
	tx.addAuthor(tx.store.Origin, tx.store.Self.Member)
	tx.exec(`INSERT INTO _activity_pages VALUES (?, ?, ?, ?, 0, NULL)`, page, tx.store.Origin[:], number, counter)
	return page
}

func (tx *Tx) addAuthor(origin vector.Origin, author identity.Member) {
	tx.exec(`INSERT OR IGNORE INTO _activity_authors VALUES (?, ?, ?, ?)`, origin[:], author.Name, int(author.Roles), author.Cert)
}

// maxSignedAtOnce keeps one transaction short, however many pages are urgent.
const maxSignedAtOnce = 64

// A Batch is this node's pages, signed anew.
type Batch struct {
	Pages   [][]byte
	Paced   int  // the bytes of those that were not urgent
	Waiting bool // other changed pages are left
	Urgent  bool // and some of them are urgent
}

// sign signs the urgent pages, then those that have waited longest until their bytes pass the allowance.
func (tx *Tx) sign(allowance int) (b Batch, err error) {
	type changed struct {
		Page
		urgent bool
	}
	var pages []changed
	tx.each(`SELECT origin, number, version + 1, counter, due = 0 FROM _activity_pages WHERE due IS NOT NULL ORDER BY due LIMIT ?`, func(s *sqlite.Stmt) {
		pages = append(pages, changed{Page{Origin: vector.Origin(s.Raw(0)), Number: s.Int(1), Version: s.Int(2), Counter: s.Int(3)}, s.Bool(4)})
	}, maxSignedAtOnce+1)
	for i, p := range pages {
		if i == maxSignedAtOnce || !p.urgent && b.Paced >= allowance {
			b.Waiting, b.Urgent = true, p.urgent
			break
		}
		id := p.ID()
		tx.each(`SELECT `+entryColumns+` FROM _activity_entries WHERE page = ?`, func(s *sqlite.Stmt) { p.Entries = append(p.Entries, scanEntry(s)) }, id)
		signed := p.sign(tx.store.Self.PrivateKey)
		tx.exec(`UPDATE _activity_pages SET version = ?, due = NULL WHERE id = ?`, p.Version, id)
		tx.exec(`REPLACE INTO _activity_bodies VALUES (?, ?)`, id, signed)
		tx.reshaped = true
		b.Pages = append(b.Pages, signed)
		if !p.urgent {
			b.Paced += len(signed)
		}
	}
	return b, tx.err
}
