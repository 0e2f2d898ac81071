package activity

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A read-only worker's totals count only for a life that has been placed on it. A writer needs no
// such proof, since it could place any sandbox on itself.
//
// The row names only its present worker, and a tombstone none. So each node notes for itself when it
// sees a life leave a read-only worker. A node may also miss a placement altogether: it syncs after two
// moves, or after the delete. So the writer that takes the life away says so in a page of holders,
// which spreads and is kept like the totals themselves.
//
// Either note is an entry with no totals, under a counter that names the worker. A page and its proof
// may arrive in any order, so an entry that has none yet is stored as unproven, and counts from the
// moment at which it gets one.

// holderCounter is the counter under which a worker's lives are noted. A forwarder's counters are odd.
func holderCounter(worker string) int64 {
	hash := sha256.Sum256([]byte(worker))
	return int64(binary.BigEndian.Uint64(hash[:])>>1&^1 | 2)
}

func isHolderCounter(counter int64) bool { return counter != 0 && counter&1 == 0 }

// needsProof reports whether an author's entries count only for the lives that it has held. A
// read-only edge asks for any sandbox to be woken, but a confined worker has no say in another's.
func needsProof(author identity.Grant, counter int64) bool {
	return author.Confined || author.ReadOnly && counter != 0
}

// held reports whether a life is known to have been on a worker.
func (tx *Tx) held(id string, life row.Stamp, worker string) bool {
	if p, live := tx.placement(id); live && p.Life == life && p.Worker == worker {
		return true
	}
	_, noted := tx.number(`SELECT 1 FROM _activity_entries WHERE sandbox = ? AND life = ? AND counter = ? LIMIT 1`, id, lifeKey(life), holderCounter(worker))
	return noted
}

// prove lets the entries count that were waiting for the note under a holder's counter.
func (tx *Tx) prove(id string, life row.Stamp, holder int64) {
	if _, waiting := tx.number(`SELECT 1 FROM _activity_entries WHERE sandbox = ? AND life = ? AND unproven = ? LIMIT 1`, id, lifeKey(life), holder); !waiting {
		return
	}
	alive := tx.standing(id, life) == living
	tx.exec(`UPDATE _activity_entries SET unproven = NULL, living = ? WHERE sandbox = ? AND life = ? AND unproven = ?`, alive, id, lifeKey(life), holder)
	if p, _ := tx.placement(id); alive {
		tx.settle(id, p)
	} else {
		tx.review(id, life, tx.Now.Add(settleTime))
	}
}

// Left is called when a life leaves a read-only worker, by a move or by its end. With tell, the other nodes hear of it too.
func (tx *Tx) Left(id string, life row.Stamp, worker string, tell bool) error {
	holder := holderCounter(worker)
	if tell {
		_, err := tx.Record(holder, Entry{Sandbox: id, Life: life})
		return err
	}
	// Like a shelved entry, this one is on no page.
	tx.exec(`REPLACE INTO _activity_entries (sandbox, life, page, counter, living, bytes_in, bytes_out, last_active, changed)
		VALUES (?1, ?2, ~?3, ?3, 0, 0, 0, 0, ?4)`, id, lifeKey(life), holder, tx.Now.UnixMilli())
	tx.prove(id, life, holder)
	return tx.err
}

// LateEnd is how old a delete may be when it arrives, for its writer's page of holders still to be of use.
// A writer that hears of one later was cut off, perhaps with the worker still serving, and must tell anew.
const LateEnd time.Duration = afterlife / 2
