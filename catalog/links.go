package catalog

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// AllPorts is the Port of a link that opens every port which its sandbox publishes.
const AllPorts = 0

// A Link admits the bearer of a token to one port or to all, until it expires or its sandbox's life ends.
type Link struct {
	TokenSHA256 string
	Sandbox     string
	Life        Stamp
	Port        int64 // wide, so that a number out of range is never read as AllPorts
	Expires     time.Time
	Label       string // for its maker's own use
}

// linkLife is the field that holds the life which a link was made for. It is no column.
const linkLife = 1

var linkCodec = newCodec("links", nil,
	col("token_sha256", keySlot, text, check.Hash, func(l *Link) *string { return &l.TokenSHA256 }),
	col("sandbox", slot{0, 0}, text, check.ID, func(l *Link) *string { return &l.Sandbox }),
	col("port", slot{0, 2}, integer, between[int64](AllPorts, math.MaxUint16), func(l *Link) *int64 { return &l.Port }),
	col("expires", slot{0, 3}, unixMillis, checkExpiry, func(l *Link) *time.Time { return &l.Expires }),
	col("label", slot{0, 4}, text, checkLinkLabel, func(l *Link) *string { return &l.Label }),
)

var linksTable = &descriptor{
	id:          Links,
	materialize: materializeLink,
	retract:     linkCodec.deleteSQL,
	relog:       linkCodec.relogSQL,
	drain:       linkCodec.drainBy(putLink),
	bulk:        true,
}

func checkExpiry(expires time.Time) string {
	if check.Between(expires.UnixMilli(), 1, check.MaxExpiry) != "" {
		return "must be a time in Unix milliseconds"
	}
	return ""
}

const maxLinkLabel = 256

func checkLinkLabel(label string) string {
	if len(label) > maxLinkLabel || !utf8.ValidString(label) || strings.ContainsFunc(label, unicode.IsControl) {
		return "must be one line of at most 256 bytes"
	}
	return ""
}

func linkOf(r *row.Row) Link {
	l := linkCodec.decode(r)
	life := row.Decoder{Rest: r.Fields(0).At[linkLife]}
	l.Life = life.Stamp(Stamp{})
	return *l
}

// materializeLink indexes a link under its sandbox and its expiry.
func materializeLink(t txn, r *row.Row) (engine.Index, error) {
	l := linkOf(r)
	if err := linkCodec.check(&l); err != nil {
		return engine.Index{}, err
	}
	t.tables.hasLinks.Store(true)
	t.tables.linkCount.note(l.Sandbox)
	listLink(t, l)
	return engine.Index{Owner: sqlite.Nullable(l.Sandbox), Tag: sqlite.Nullable(expiryTag(l.Expires))}, nil
}

// expiryTag spells a time so that the tag column sorts by it.
func expiryTag(t time.Time) string { return fmt.Sprintf("%015d", t.UnixMilli()) }

// listLink has the public table show a link only while the life that it was made for is here, and reports whether it is.
func listLink(t txn, l Link) bool {
	if !opens(&t.View, l) {
		t.tables.Retract(t.Txn, Links, l.TokenSHA256)
		return false
	}
	linkCodec.replace(t, &l)
	return true
}

// relistLinks follows the beginning or the end of a sandbox's life.
func relistLinks(t txn, id string) {
	if !t.tables.hasLinks.Load() {
		return
	}
	// Only the first release let a sandbox have so many. Their rows go later, a few at a time.
	if !t.tables.keepPublic && !t.Load(Sandboxes, id).Served() && len(someLinksOf(&t.View, id, maxLinks+1)) > maxLinks {
		t.Exec(`DELETE FROM links WHERE sandbox = ?`, id)
		t.Feed(Change{Table: Everything})
		return
	}
	for _, r := range t.Owned(Links, id) {
		listed := listLink(t, linkOf(r))
		feed(t, Change{Table: Links, Key: r.Key, Deleted: !listed})
	}
}

// someLinksOf returns up to limit of the links that name a sandbox's id.
func someLinksOf(v *engine.View, id string, limit int) []*row.Row {
	return v.Rows(`SELECT data FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 4 AND owner = ? LIMIT ?`, id, limit)
}

// opens reports whether the life that a link was made for goes on.
func opens(v *engine.View, l Link) bool {
	sandbox := v.Load(Sandboxes, l.Sandbox)
	return sandbox.Served() && sandbox.Life == l.Life
}

func readLink(v *engine.View, tokenSHA256 string) (Link, error) {
	if stored := v.Load(Links, tokenSHA256); stored.Served() {
		if l := linkOf(stored.Row); opens(v, l) {
			return l, nil
		}
	}
	return Link{}, ErrNotFound
}

func putLink(t txn, l Link) error {
	if err := linkCodec.check(&l); err != nil {
		return err
	}
	if l.Port == AllPorts { // the first release would not take the row
		if err := requireLevel(&t.View, Level2, "a link to all ports"); err != nil {
			return err
		}
	}
	sandbox := t.Load(Sandboxes, l.Sandbox)
	if !sandbox.Served() {
		return cmp.Or[error](t.Err, &FieldError{"sandbox", "no such sandbox"})
	}
	e := beginEdit(t, Links, l.TokenSHA256)
	if !e.was.Served() || linkOf(e.was.Row).Sandbox != l.Sandbox {
		if err := countNewLink(t, l.Sandbox); err != nil {
			return err
		}
	}
	e.fields = linkCodec.encode(t, &l, e.was.LiveRow())
	e.fields[0].At[linkLife] = string(row.AppendStamp(nil, sandbox.Life, Stamp{}))
	return e.apply(t)
}

// maxLinks bounds the links of one sandbox, and so the time for which its delete holds up other writes.
const maxLinks = 10_000

// countNewLink refuses a link to a sandbox that has too many.
func countNewLink(t txn, sandbox string) error {
	if t.tables.linkCount.reached(t, Links, sandbox, maxLinks) {
		return fmt.Errorf("%w: a sandbox may have %d links, those that expired within the hour included; revoke some", ErrTooLarge, maxLinks)
	}
	return nil
}

// deleteLinksOf precedes the delete of a sandbox. If that has more links than one may have
// now, they are left to the sweep. They open nothing meanwhile, since their life has ended.
func deleteLinksOf(t txn, sandbox engine.Stored) error {
	if !t.tables.hasLinks.Load() {
		return nil
	}
	links := someLinksOf(&t.View, sandbox.Key, maxLinks+1)
	if len(links) <= maxLinks {
		_, err := deleteLinksUpTo(t, links, sandbox.Life)
		return err
	}
	t.Finally(func() {
		select {
		case t.tables.overlinked <- sandbox.Row:
		default: // each link then goes when it expires, as after a restart
		}
	}, nil)
	return nil
}

// deleteLinksUpTo deletes those of some links that were made for a life or an earlier
// one, and returns how many. A link to a later life that has not arrived here is left alone.
func deleteLinksUpTo(t txn, links []*row.Row, life Stamp) (deleted int, err error) {
	for _, r := range links {
		if linkOf(r).Life.After(life) {
			continue
		}
		if err := originateDelete(t, engine.Stored{Row: r}); err != nil {
			return deleted, err
		}
		deleted++
	}
	return deleted, nil
}

// maxOverlinked bounds the deleted sandboxes whose links wait for the sweep.
const maxOverlinked = 64

// deleteLeftLinks deletes the links that [deleteLinksOf] has left, in many short transactions.
func deleteLeftLinks(ctx context.Context, ts *tables) (err error) {
	for err == nil && len(ts.overlinked) > 0 { // nothing else receives
		sandbox := <-ts.overlinked
		for deleted := 1; deleted > 0 && err == nil; {
			err = ts.writeInBackground(ctx, func(t txn) (err error) {
				deleted, err = deleteLinksUpTo(t, someLinksOf(&t.View, sandbox.Key, maxSweep), sandbox.Life)
				return err
			})
		}
	}
	return err
}

const (
	// linkGrace is how long an expired link stays, so that its bearer learns why it fails.
	linkGrace = time.Hour
)

// deleteExpiredLinks deletes those that this node answers for. Each link is deleted
// by the node that wrote it, by whose clock it expires; so a node whose clock is ahead
// harms no other's links. The first writer by name acts for those who have left.
func deleteExpiredLinks(ctx context.Context, ts *tables) error {
	if !ts.hasLinks.Load() {
		return nil
	}
	cutoff := expiryTag(ts.engine.Now().Add(-linkGrace))
	due, err := read(ts.engine.Readers, func(v *engine.View) (due []string, _ error) {
		var ours func(Origin) bool
		v.While(`SELECT data FROM _rows INDEXED BY _rows_by_tag WHERE tbl = 4 AND tag < ?`, func(s *sqlite.Stmt) bool {
			if ours == nil {
				ours = answersFor(ts.self.Key, readNodes(v))
			}
			if r := v.Parse(s.Text(0)); r != nil && ours(r.Newest().Origin) {
				due = append(due, r.Key)
			}
			return len(due) < maxSweep
		}, cutoff)
		return due, nil
	})
	if err != nil || len(due) == 0 {
		return err
	}
	return ts.writeInBackground(ctx, func(t txn) error {
		for _, key := range due {
			if stored := t.Load(Links, key); stored.Served() && expiryTag(linkOf(stored.Row).Expires) < cutoff {
				if err := originateDelete(t, stored); err != nil {
					return err
				}
			}
		}
		return nil
	})
}
