package catalog

import (
	"context"
	"encoding/binary"
	"maps"
	"slices"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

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
