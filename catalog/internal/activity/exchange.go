package activity

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"math"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// Merge stores verified pages, except those that this node holds in as new a version.
func (st *Store) Merge(ctx context.Context, pages []*Signed) error {
	return st.Update(ctx, func(tx *Tx) error {
		for _, p := range pages {
			tx.merge(p)
		}
		return tx.err
	})
}

func (tx *Tx) merge(p *Signed) {
	id := p.ID()
	if held, _ := tx.number(`SELECT version FROM _activity_pages WHERE id = ?`, id); held >= p.Version {
		return
	}
	tx.addAuthor(p.Origin, p.Author)
	tx.exec(`REPLACE INTO _activity_pages VALUES (?, ?, ?, ?, ?, NULL)`, id, p.Origin[:], p.Number, p.Counter, p.Version)
	tx.exec(`REPLACE INTO _activity_bodies VALUES (?, ?)`, id, p.Bytes)
	for _, e := range p.Entries {
		tx.put(id, p.Counter, p.Author.Grant, e)
	}
	tx.dropIfEmpty(id)
	tx.reshaped = true
}

// Buckets is how many parts a [Digest] has. A page's bucket is the top of its id.
const (
	Buckets     = 1 << bucketBits
	bucketBits  = 7
	bucketShift = 63 - bucketBits
)

// A Head is a page's id and version.
type Head struct{ ID, Version int64 }

// A Digest sums up the pages that a node holds, so that two can find where they differ.
type Digest [Buckets]uint64

// Sum is equal for equal digests, and 0 for a node with no page.
func (d *Digest) Sum() (sum uint64) {
	for _, part := range d {
		sum ^= part
	}
	return sum
}

// Digest sums up the signed pages. It reads nothing while none has changed.
func (st *Store) Digest() (*Digest, error) {
	shape := st.shape.Load()
	st.mu.Lock()
	d, current := st.digest, st.digestShape == shape
	st.mu.Unlock()
	if d != nil && current {
		return d, nil
	}
	d = new(Digest)
	err := st.eachHead(0, math.MaxInt64, func(h Head) {
		hash := sha256.Sum256(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(make([]byte, 0, 16), uint64(h.ID)), uint64(h.Version)))
		d[h.ID>>bucketShift] ^= binary.BigEndian.Uint64(hash[:])
	})
	if err != nil {
		return nil, err
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	st.digest, st.digestShape = d, shape
	return d, nil
}

// Heads lists the signed pages of one bucket.
func (st *Store) Heads(bucket int) (heads []Head, err error) {
	first := int64(bucket) << bucketShift
	err = st.eachHead(first, first|(1<<bucketShift-1), func(h Head) { heads = append(heads, h) })
	return heads, err
}

func (st *Store) eachHead(first, last int64, visit func(Head)) error {
	return st.Read(func(conn *sqlite.Conn) error {
		return conn.Each(`SELECT id, version FROM _activity_pages WHERE id BETWEEN ? AND ? AND version > 0`, func(s *sqlite.Stmt) bool {
			visit(Head{s.Int(0), s.Int(1)})
			return true
		}, first, last)
	})
}

// Lacking returns the ids of the heads that are newer than what this node holds.
func (st *Store) Lacking(heads []Head) (ids []int64, err error) {
	err = st.Read(func(conn *sqlite.Conn) error {
		for _, head := range heads {
			var held int64
			err := conn.Each(`SELECT version FROM _activity_pages WHERE id = ?`, func(s *sqlite.Stmt) bool {
				held = s.Int(0)
				return false
			}, head.ID)
			if err != nil {
				return err
			}
			if held < head.Version {
				ids = append(ids, head.ID)
			}
		}
		return nil
	})
	return ids, err
}

// Page returns a signed page and its author's certificate, or nil if it is gone.
func (st *Store) Page(id int64) (signed, cert []byte, err error) {
	err = st.Read(func(conn *sqlite.Conn) (err error) {
		signed, cert, err = readPage(conn, id)
		return err
	})
	return signed, cert, err
}

func readPage(conn *sqlite.Conn, id int64) (signed, cert []byte, err error) {
	err = conn.Each(`SELECT signed, cert FROM _activity_bodies
		JOIN _activity_pages ON id = page JOIN _activity_authors USING (origin) WHERE page = ?`, func(s *sqlite.Stmt) bool {
		signed, cert = []byte(s.Text(0)), []byte(s.Text(1))
		return false
	}, id)
	return signed, cert, err
}
