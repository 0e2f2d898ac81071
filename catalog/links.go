package catalog

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A link has one part. The positions of its fields are stored.
const (
	linkSandbox = iota
	linkLife
	linkPort
	linkExpires
)

func linkOf(r *row.Row) Link {
	f := r.Fields(0)
	life := row.Decoder{Rest: f.At[linkLife]}
	return Link{
		TokenSHA256: r.Key,
		Sandbox:     f.At[linkSandbox],
		Life:        Stamp(life.Stamp(row.Stamp{})),
		Port:        portOf(f.Int(linkPort)),
		Expires:     time.UnixMilli(f.Int(linkExpires)),
	}
}

func (l Link) check() error {
	var f faults
	f.add("token_sha256", check.Hash(l.TokenSHA256))
	f.add("sandbox", check.ID(l.Sandbox))
	f.add("port", check.Between(int64(l.Port), 1, math.MaxUint16))
	if check.Between(l.Expires.UnixMilli(), 1, check.MaxExpiry) != "" {
		f.add("expires", "must be a time in Unix milliseconds")
	}
	return f.err
}

func (l Link) encode(f *row.Fields) {
	f.At[linkSandbox] = l.Sandbox
	f.At[linkLife] = string(row.AppendStamp(nil, row.Stamp(l.Life), row.Stamp{}))
	f.SetInt(linkPort, int64(l.Port))
	f.SetInt(linkExpires, l.Expires.UnixMilli())
}

// expiryTag spells a time so that the tag column sorts by it.
func expiryTag(t time.Time) string { return fmt.Sprintf("%015d", t.UnixMilli()) }

// opens reports whether the life that a link was made for goes on.
func (v *view) opens(l Link) bool {
	sandbox := v.load(Sandboxes, l.Sandbox)
	return sandbox.served() && Stamp(sandbox.Life) == l.Life
}

func (v *view) link(tokenSHA256 string) (Link, error) {
	if h := v.load(Links, tokenSHA256); h.served() {
		if l := linkOf(h.Row); v.opens(l) {
			return l, nil
		}
	}
	return Link{}, ErrNotFound
}

const (
	// linkGrace is how long an expired link stays, so that its bearer learns why it fails.
	linkGrace = time.Hour
	maxSweep  = 4096
)

// sweepLinks deletes links that expired a while ago. Each is deleted by the
// node that wrote it, by whose clock it expires; so a node whose clock is ahead
// harms no other's links. The first writer by name acts for those who have left.
func (s *Store) sweepLinks(ctx context.Context) {
	if st := s.snapshot(); !st.hasLinks || !st.ready || s.self.ReadOnly {
		return
	}
	cutoff := expiryTag(s.now().Add(-linkGrace))
	due, err := read(s.reader, func(v *view) (due []string, _ error) {
		var ours func(Origin) bool
		v.while(`SELECT data FROM _rows INDEXED BY _rows_by_tag WHERE tbl = 4 AND tag < ?`, func(st *sqlite.Stmt) bool {
			if ours == nil {
				ours = answersFor(s.self.Key, v.nodes())
			}
			if r := v.parse(st.Text(0)); r != nil && ours(r.Newest().Origin) {
				due = append(due, r.Key)
			}
			return len(due) < maxSweep
		}, cutoff)
		return due, nil
	})
	if err != nil || len(due) == 0 {
		return
	}
	_, _ = s.submit(ctx, &job{run: func(t *txn) error { // faults are logged, and it is tried again
		for _, key := range due {
			if h := t.load(Links, key); h.served() && expiryTag(linkOf(h.Row).Expires) < cutoff {
				if err := t.delete(Links, key); err != nil {
					return err
				}
			}
		}
		return nil
	}})
}

// answersFor returns a test of whether the node with the given key looks after an origin's rows.
func answersFor(self identity.Key, nodes []Node) func(Origin) bool {
	members, heir := map[[originKeyBytes]byte]bool{}, identity.Key{}
	for _, n := range nodes {
		members[[originKeyBytes]byte(n.Key[:])] = true
		if heir == (identity.Key{}) && !n.ReadOnly {
			heir = n.Key
		}
	}
	return func(o Origin) bool {
		return originOf(o, self) || heir == self && !members[[originKeyBytes]byte(o[:])]
	}
}
