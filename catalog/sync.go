package catalog

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A sync is one request and the frames that answer it, all from one snapshot:
//
//	request = version flags vector
//	header  = 'h' version flags clock total string(vector) string(floor)
//	rows    = 'r' string(row)...
//	end     = 'e'
//
// An answer holds the rows with a write that the request's vector lacks, and its
// header only the origins in which the sender has seen more. A full copy holds
// every row, in the order of table and key, and the sender's whole vector and floor.
const (
	syncVersion = 1

	frameHeader = 'h'
	frameRows   = 'r'
	frameEnd    = 'e'

	flagFull  = 1 << 0 // asks for a full copy, or announces one
	flagReady = 1 << 1 // the sender has finished its own first sync
	flagShort = 1 << 2 // see shortrequest.go

	// The upper half of the flags is the level of the sender's build, less one.
	levelShift = 4
	flagsLevel = byte(TopLevel-1) << levelShift
)

const (
	frameTarget = 256 << 10 // a frame is sent once it is this full
	// A receiver commits this much at a time. Until it is ready no other write
	// waits for it, and larger transactions write each index page less often.
	syncCommit      = 256 << 10
	firstSyncCommit = 8 << 20
)

var errMalformedSync = errors.New("malformed sync message")

// Request returns what a peer's [Replica.Send] needs to bring this node up to date.
func (r *Replica) Request() []byte {
	request := []byte{syncVersion, flagsLevel}
	if !r.Ready() {
		request[1] |= flagFull
	}
	return r.Vector().Append(request)
}

func checkSyncVersion(version byte) error {
	if version != syncVersion {
		return fmt.Errorf("the peer syncs in format %d and this build in %d: upgrade sandmesh", version, syncVersion)
	}
	return nil
}

// checkLevel refuses a sync with a build that is below the mesh's level.
func checkLevel(v *engine.View, flags byte) error {
	if peer, mesh := Level(flags>>levelShift)+1, readLevel(v); peer < mesh {
		return fmt.Errorf("the peer's build has level %d and the mesh %d: upgrade sandmesh there", peer, mesh)
	}
	return nil
}

type syncHeader struct {
	flags       byte
	clock       uint64
	total       uint64 // rows in a full copy
	seen, floor vector.Vector
}

func (h syncHeader) encode() []byte {
	b := binary.AppendUvarint([]byte{frameHeader, syncVersion, h.flags}, h.clock)
	b = row.AppendString(binary.AppendUvarint(b, h.total), string(h.seen.Append(nil)))
	return row.AppendString(b, string(h.floor.Append(nil)))
}

func parseSyncHeader(frame []byte) (h syncHeader, err error) {
	if len(frame) < 3 || frame[0] != frameHeader {
		return h, errMalformedSync
	}
	if err := checkSyncVersion(frame[1]); err != nil {
		return h, err
	}
	d := row.Decoder{Rest: string(frame[3:])}
	h = syncHeader{flags: frame[2], clock: d.Uint(row.MaxClock), total: d.Uint(math.MaxInt64)}
	var errSeen, errFloor error
	h.seen, errSeen = vector.Parse([]byte(d.Text()))
	h.floor, errFloor = vector.Parse([]byte(d.Text()))
	if d.Failed || errSeen != nil || errFloor != nil {
		return h, errMalformedSync
	}
	return h, nil
}

// keepOwn strips a header of all that a read-only member cannot vouch for.
func (h *syncHeader) keepOwn(key identity.Key) {
	maps.DeleteFunc(h.seen, func(o Origin, _ vector.Spans) bool { return !originOf(o, key) })
	h.flags, h.clock, h.floor = 0, 0, nil
}

// Send answers a peer's request. Emit must not keep a frame, and may block.
func (r *Replica) Send(ctx context.Context, request []byte, emit func(frame []byte) error) error {
	if len(request) < 2 || request[1]&flagShort != 0 {
		return errMalformedSync
	}
	if err := checkSyncVersion(request[0]); err != nil {
		return err
	}
	has, err := vector.Parse(request[2:])
	if err != nil {
		return err
	}
	return r.stream(ctx, emit, func(out *sender) error {
		if err := checkLevel(out.View, request[1]); err != nil {
			// A header in a format that no build reads has the old one tell its operator to upgrade.
			out.send([]byte{frameHeader, syncVersion + 1, 0})
			return err
		}
		h := out.header(has, request[1]&flagFull != 0, r.self.Member)
		h.flags |= flagsLevel
		out.send(h.encode())
		if h.flags&flagFull != 0 {
			out.Each(`SELECT data FROM _rows ORDER BY tbl, key`, func(s *sqlite.Stmt) { out.add(s.Raw(0)) })
		} else {
			out.changesSince(has, r.self.Member)
		}
		return nil
	})
}

// stream sends the rows that fill adds, from one snapshot, and then the end. A removed node sends nothing.
func (r *Replica) stream(ctx context.Context, emit func([]byte) error, fill func(*sender) error) error {
	return r.engine.Readers.Stream(func(v *engine.View) error {
		if isRemoved(v, r.self.Key.String()) {
			return ErrRemoved
		}
		out := &sender{View: v, ctx: ctx, emit: emit, frame: []byte{frameRows}}
		if err := fill(out); err != nil {
			return err
		}
		out.flush()
		out.send([]byte{frameEnd})
		return nil
	})
}

type sender struct {
	*engine.View
	ctx   context.Context
	emit  func([]byte) error
	frame []byte
}

func (out *sender) send(frame []byte) {
	out.Fail(out.ctx.Err())
	if out.Err == nil {
		out.Fail(out.emit(frame))
	}
}

func (out *sender) flush() {
	if len(out.frame) > 1 {
		out.send(out.frame)
		out.frame = out.frame[:1]
	}
}

func (out *sender) add(data []byte) {
	out.frame = append(binary.AppendUvarint(out.frame, uint64(len(data))), data...)
	if len(out.frame) >= frameTarget {
		out.flush()
	}
}

func (out *sender) header(has vector.Vector, wantsFull bool, self identity.Member) (h syncHeader) {
	out.Each(`SELECT clock, ready FROM _meta`, func(s *sqlite.Stmt) {
		h.clock = uint64(s.Int(0))
		if s.Bool(1) {
			h.flags = flagReady
		}
	})
	h.seen, h.floor = out.Vectors()
	if self.ReadOnly {
		h.keepOwn(self.Key)
	} else if wantsFull || !has.Covers(h.floor) {
		h.flags |= flagFull
		h.total = uint64(out.Number(`SELECT count(*) FROM _rows`))
		return h
	}
	maps.DeleteFunc(h.seen, func(o Origin, spans vector.Spans) bool { return has[o].Lacks(spans) == 0 })
	h.floor = nil
	return h
}

// changesSince sends each row that shows a write which has lacks. It walks
// _writes, and leaps over each span that the peer holds.
func (out *sender) changesSince(has vector.Vector, self identity.Member) {
	if self.ReadOnly { // its own rows are few, and may be under its floor
		for _, r := range out.Rows(`SELECT data FROM _rows WHERE tbl IN (?, ?, ?)`, int(Nodes), int(Records), int(removals)) {
			if originOf(r.Life.Origin, self.Key) && !shownBy(r, has.Has) {
				out.add(r.Append(nil))
			}
		}
		return
	}
	var origin Origin
	var number uint64
	for leapt := true; leapt; {
		leapt = false
		out.While(`SELECT origin, number, tbl, key FROM _writes WHERE (origin, number) > (?, ?) ORDER BY origin, number`, func(s *sqlite.Stmt) bool {
			copy(origin[:], s.Raw(0))
			number = uint64(s.Int(1))
			if span, ok := has[origin].Find(number); ok {
				number, leapt = span.Last, true
				return false
			}
			// A row that shows several such writes is sent for the first of them.
			r := out.Load(Table(s.Int(2)), s.Text(3))
			stamps := slices.DeleteFunc(r.Stamps(), func(w Stamp) bool { return has.Has(w.Origin, w.Number) })
			if len(stamps) > 0 && stamps[0].Origin == origin && stamps[0].Number == number {
				out.add(r.Append(nil))
			}
			return out.Err == nil
		}, slices.Clone(origin[:]), int64(number))
	}
}

// Receive merges the answer to a [Replica.Request], which next returns frame by
// frame. Rows are kept as they come, but the peer's vector is adopted only at
// the end, so a sync that is cut skips nothing. The first full copy from a
// ready writer makes the store ready.
func (r *Replica) Receive(ctx context.Context, peer identity.Member, next func() ([]byte, error)) (Applied, error) {
	return r.receiveSync(ctx, &receiver{Replica: r, peer: peer, limit: syncCommit}, next)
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
	r.bound(peer, r.Vector, in.header.seen)
	r.bound(peer, r.Floor, in.header.floor)
	in.full = in.header.flags&flagFull != 0
	if in.full {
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

type receiver struct {
	*Replica
	peer     identity.Member
	stranded vector.Vector // if set, the writes to give up
	header   syncHeader
	full     bool
	limit    int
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
			t.RaiseFloor(in.header.floor)
			if in.stranded != nil {
				in.replaceStranded(t)
			}
			in.dropMissing(t)
		}
		// One search spares a first copy one for each sandbox. Its keys rise, and no merge writes another sandbox.
		vacant := in.full && t.Number(`SELECT 1 FROM _rows WHERE tbl = 1 AND key > ? LIMIT 1`, in.lastSandbox()) == 0
		t.Batch(func() {
			for _, a := range in.pending {
				a.unheld = vacant && a.Table == Sandboxes
				if in.merge(t, in.peer, a) {
					fresh++
				}
			}
		})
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
		in.setProgress(Progress{Rows: in.rows, Total: int64(in.header.total)})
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
		t.Forget(in.givenUp())
	}
	for o, spans := range in.header.seen {
		t.See(o, spans)
	}
	if in.full && in.header.flags&flagReady != 0 && !isRemoved(&t.View, in.self.Key.String()) {
		t.BecomeReady()
	}
}
