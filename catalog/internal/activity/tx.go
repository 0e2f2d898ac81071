package activity

import (
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A Catalog is the rest of the transaction that activity is written in.
type Catalog interface {
	// Placement returns a sandbox's, or false if the id has no live row.
	Placement(id string) (Placement, bool, error)
	// Ended reports whether a life that is not the present one is over, rather than yet to arrive.
	Ended(id string, life row.Stamp) (bool, error)
	// Emit adds an event to the change feed.
	Emit(event, id, payload string) error
	// EmitMark adds the event of a new idle or wake mark.
	EmitMark(event, id string, life row.Stamp, m Mark) error
	// Settled takes the totals of a life that has ended, and adds its usage event.
	Settled(id string, life row.Stamp, total Bytes) error
}

// A Tx reads and writes activity within one of the catalog's transactions.
// After a failure its steps do nothing, and each exported method returns that error.
type Tx struct {
	Now time.Time

	store    *Store
	conn     *sqlite.Conn
	catalog  Catalog
	reshaped bool // the digest has changed
	err      error
}

func (tx *Tx) exec(query string, args ...any) (changed bool) {
	tx.each(query, nil, args...)
	return tx.err == nil && tx.conn.Changed() > 0
}

func (tx *Tx) each(query string, visit func(*sqlite.Stmt), args ...any) {
	if tx.err != nil {
		return
	}
	tx.err = tx.conn.Each(query, func(s *sqlite.Stmt) bool {
		if visit != nil {
			visit(s)
		}
		return true
	}, args...)
}

// number runs a query for one integer; no row or NULL is not found.
func (tx *Tx) number(query string, args ...any) (n int64, found bool) {
	tx.each(query, func(s *sqlite.Stmt) { n, found = s.Value(0).(int64) }, args...)
	return n, found
}

func (tx *Tx) placement(id string) (p Placement, live bool) {
	if tx.err == nil {
		p, live, tx.err = tx.catalog.Placement(id)
	}
	return p, live
}

func (tx *Tx) emit(event, id, payload string) {
	if tx.err == nil {
		tx.err = tx.catalog.Emit(event, id, payload)
	}
}

// A standing is where a life is, as far as this node knows.
type standing int

const (
	awaited standing = iota
	living
	ended
)

func (tx *Tx) standing(id string, life row.Stamp) standing {
	if p, live := tx.placement(id); live && p.Life == life {
		return living
	}
	over := false
	if tx.err == nil {
		over, tx.err = tx.catalog.Ended(id, life)
	}
	if over {
		return ended
	}
	return awaited
}

func lifeKey(life row.Stamp) sqlite.Blob { return sqlite.Blob(row.AppendStamp(nil, life, row.Stamp{})) }

func decodeLife(key string) row.Stamp { return (&row.Decoder{Rest: key}).Stamp(row.Stamp{}) }
