package catalog

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Receive merges the answer to a [Replica.Request], which next returns frame by
// frame. Rows are kept as they come, but the peer's vector is adopted only at
// the end, so a sync that is cut skips nothing. The first full copy from a
// ready writer makes the store ready.
func (r *Replica) Receive(ctx context.Context, peer identity.Member, next func() ([]byte, error)) (Applied, error) {
	return r.receiveSync(ctx, &receiver{merger: r.merger, peer: peer, limit: syncCommit}, next)
}

func (r *Replica) receiveSync(ctx context.Context, in *receiver, next func() ([]byte, error)) (Applied, error) {
	peer := in.peer
	frame, err := next()
	if err != nil {
		return Applied{}, err
	}
	if in.header, err = parseSyncHeader(frame); err != nil {
		return Applied{}, err
	}
	if err := r.engine.Readers.Read(func(v *engine.View) error { return checkLevel(v, in.header.flags) }); err != nil {
		return Applied{}, err
	}
	if peer.ReadOnly {
		in.header.keepOwn(peer.Key)
	}
	in.applied.FromReady = in.header.flags&flagReady != 0
	if in.stranded != nil {
		if both := byte(flagFull | flagReady); in.header.flags&both != both {
			return Applied{}, fmt.Errorf("%s gave no full copy of a ready catalog", peer.Name)
		}
		in.stranded = vector.Without(in.stranded, in.header.seen)
	}
	if r.engine.EscapeClaim(in.header.seen) {
		r.engine.Metrics.Refused("false_vector")
		r.engine.Log.Error("a peer's vector holds writes that this node never made, so some writer lies; its latest writes may have been skipped", "peer", peer.Name)
	}
	r.merger.bound(peer, r.Vector, in.header.seen)
	r.merger.bound(peer, r.Floor, in.header.floor)
	in.full = in.header.flags&flagFull != 0
	if in.full {
		in.progress = r.setProgress
		defer r.setProgress(Progress{})
		r.setProgress(Progress{Total: int64(in.header.total)})
		if !r.Ready() {
			in.limit = firstSyncCommit
		}
	}
	if err = in.readRows(ctx, next); err == nil && in.full {
		// The copy raised the floor, perhaps over tombstones that this node still held.
		_, err = r.Collect(ctx, in.header.floor, in.header.seen)
	}
	return in.applied, err
}

// readRows merges the frames that follow the header.
func (in *receiver) readRows(ctx context.Context, next func() ([]byte, error)) error {
	for {
		frame, err := next()
		switch {
		case err != nil:
			return err
		case len(frame) == 1 && frame[0] == frameEnd:
			err := in.commit(ctx, true)
			return cmp.Or(err, in.unstored)
		case len(frame) == 0 || frame[0] != frameRows:
			return errMalformedSync
		}
		if err = in.read(string(frame[1:])); err == nil && in.size >= in.limit {
			err = in.commit(ctx, false)
		}
		if err != nil {
			return err
		}
	}
}

// Progress counts the rows of a full copy.
type Progress struct{ Rows, Total int64 }

// Progress is that of the full copy which is under way; otherwise zero.
func (r *Replica) Progress() Progress {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.progress
}

func (r *Replica) setProgress(p Progress) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.progress = p
}

// A receiver merges the frames of one sync.
type receiver struct {
	*merger
	peer     identity.Member
	stranded vector.Vector // if set, the writes to give up
	header   syncHeader
	full     bool
	limit    int
	progress func(Progress)      // of a full copy
	only     func(*row.Row) bool // if set, any other row is an error
	applied  Applied
	unstored error // why a commit failed; the rest is then read only for what it closes

	// Of a worker that gives up writes: the writes of the rows that it keeps closed, and the edits that close them elsewhere.
	kept []Stamp
	redo []Edit

	pending []remoteRow
	size    int   // of pending, in bytes
	rows    int64 // so far

	// In a full copy: the last row that was read, and the last that was committed.
	last, committed place
}

// A place is a position in the order of _rows.
type place struct {
	table int
	key   string
}

func (p place) compare(q place) int {
	return cmp.Or(cmp.Compare(p.table, q.table), cmp.Compare(p.key, q.key))
}

func placeOf(r *row.Row) place { return place{int(r.Table), r.Key} }

func (in *receiver) read(rows string) error {
	for d := (row.Decoder{Rest: rows}); d.Rest != ""; {
		a := remoteRow{data: d.Text()}
		var err error
		if a.Row, err = row.Parse(a.data); err != nil {
			return err // adopting the vector would hide the row for good
		}
		if in.full && placeOf(a.Row).compare(in.last) <= 0 || in.only != nil && !in.only(a.Row) {
			return errMalformedSync
		}
		in.last = placeOf(a.Row)
		in.rows++
		if in.admit(in.peer, a) {
			in.pending, in.size = append(in.pending, a), in.size+len(a.data)
		} else {
			in.applied.Refused++
		}
	}
	return nil
}

// commit merges the pending rows; at the end of the sync, it also adopts the vector.
func (in *receiver) commit(ctx context.Context, end bool) error {
	if in.unstored != nil {
		in.withhold(in.pending)
		in.pending, in.size = nil, 0
		return nil
	}
	if end && !in.full && len(in.pending) == 0 && len(in.header.seen) == 0 && in.header.clock <= in.engine.State().Clock {
		return nil
	}
	if end {
		in.last = place{table: math.MaxInt32}
	}
	fresh := 0
	err := in.receive(ctx, in.peer, in.pending, func(t txn) {
		if in.full {
			// The floor rises first, so that the writes under it need no index. Until the
			// vector has caught up with it, this node both asks for and gives full copies.
			t.Vector.RaiseFloor(in.header.floor)
			if in.stranded != nil {
				in.replaceStranded(t)
			}
			in.dropMissing(t)
		}
		// One search spares a first copy one for each sandbox. Its keys rise, and no merge writes another sandbox.
		vacant := in.full && t.Number(`SELECT 1 FROM _rows WHERE tbl = 1 AND key > ? LIMIT 1`, in.lastSandbox()) == 0
		for _, a := range in.pending {
			a.unheld = vacant && a.Table == Sandboxes
			if in.merge(t, in.peer, a) {
				fresh++
			}
		}
		if end {
			in.adopt(t)
		}
	})
	if unstorable(ctx, err) {
		in.unstored, in.pending, in.size = err, nil, 0
		return nil
	}
	if err != nil {
		return err
	}
	in.applied.Fresh += fresh
	clear(in.pending)
	in.pending, in.size, in.committed = in.pending[:0], 0, in.last
	if in.full {
		in.progress(Progress{Rows: in.rows, Total: int64(in.header.total)})
	}
	return nil
}

// lastSandbox is a key that all the pending sandboxes of a full copy follow.
func (in *receiver) lastSandbox() string {
	if in.committed.table < int(Sandboxes) {
		return ""
	}
	return in.committed.key
}

// dropMissing drops the rows, in the stretch that pending spans, whose life the
// peer has seen and no longer holds: it was deleted, and its tombstone collected.
func (in *receiver) dropMissing(t txn) {
	var gone []place
	t.Each(`SELECT tbl, key, data FROM _rows WHERE (tbl, key) > (?, ?) AND (tbl, key) <= (?, ?) AND state <> 1`, func(s *sqlite.Stmt) {
		at := place{int(s.Int(0)), s.Text(1)}
		if guarded(Table(at.table), at.key) {
			return // it goes only by a signed write
		}
		i, sent := slices.BinarySearchFunc(in.pending, at, func(a remoteRow, p place) int { return placeOf(a.Row).compare(p) })
		r := t.Parse(s.Text(2))
		if r != nil && (!sent || r.Life.After(in.pending[i].Life)) && in.header.seen.Has(r.Life.Origin, r.Life.Number) {
			gone = append(gone, at)
		}
	}, in.committed.table, in.committed.key, in.last.table, in.last.key)
	for _, at := range gone {
		if h := t.Load(Table(at.table), at.key); h.Row != nil {
			t.Drop(h)
		}
	}
}

func (in *receiver) adopt(t txn) {
	t.Observe(in.header.clock)
	if in.stranded != nil {
		t.Vector.Forget(in.givenUp())
	}
	for o, spans := range in.header.seen {
		t.Vector.See(o, spans)
	}
	if in.full && in.header.flags&flagReady != 0 && !isRemoved(&t.View, in.self.Key.String()) {
		t.BecomeReady()
	}
}
