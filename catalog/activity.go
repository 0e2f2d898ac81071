package catalog

import (
	"context"
	"errors"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// The values of [Change.Event] that activity adds to the feed. Their key is a sandbox's id.
const (
	IdleEvent  = activity.Idle
	WakeEvent  = activity.Wake
	UsageEvent = activity.Usage // its payload has life, bytes_in and bytes_out
	TouchEvent = activity.Touch // on the sandbox's worker only, and not for the API
)

// Activity is a sandbox's row of the activity table. A zero time is NULL there.
type Activity struct {
	BytesIn, BytesOut                uint64
	LastActive, IdleSince, WakeSince time.Time
}

// Activity reads a sandbox's activity.
func (r *Reader) Activity(id string) (Activity, error) {
	return read(r, func(v *view) (Activity, error) {
		t, found, err := activity.Read(v.conn, id)
		if v.fail(err); !found {
			return Activity{}, ErrNotFound
		}
		return Activity{uint64(t.BytesIn), uint64(t.BytesOut), timeOf(t.LastActive), timeOf(t.IdleSince), timeOf(t.WakeSince)}, nil
	})
}

// LastIdle returns when a life was last declared idle, even if bytes or a pause have ended that; zero if never.
func (r *Reader) LastIdle(id string, life Stamp) (time.Time, error) {
	return readSnapshot(r, func(v *view) (time.Time, error) {
		if h := v.load(Sandboxes, id); !h.served() || Stamp(h.Life) != life {
			return time.Time{}, nil
		}
		mark, err := activity.LastIdle(v.conn, id)
		v.fail(err)
		return timeOf(mark.At), nil
	})
}

func timeOf(millis int64) time.Time {
	if millis == 0 {
		return time.Time{}
	}
	return time.UnixMilli(millis)
}

// RecordUsage stores a forwarder's totals, and returns once they are on disk.
func (s *Store) RecordUsage(ctx context.Context, report UsageReport) error {
	if len(report.Usage) == 0 {
		return nil
	}
	counter := int64(report.Counter | 1) // never 0, which is for marks
	return s.activity.Update(ctx, func(tx *activity.Tx) error {
		for _, u := range report.Usage {
			_, err := tx.Record(counter, activity.Entry{
				Sandbox: u.Sandbox, Life: row.Stamp(u.Life),
				BytesIn: int64(u.BytesIn), BytesOut: int64(u.BytesOut), LastActive: max(0, u.LastActive.UnixMilli()),
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Touch counts as activity of a sandbox, on whichever node it is called.
func (s *Store) Touch(ctx context.Context, id string) error {
	sandbox, err := s.reader.Sandbox(id)
	if err != nil {
		return err
	}
	return s.mark(ctx, sandbox, activity.Entry{LastActive: s.now().UnixMilli()})
}

// Wish asks for a paused placement to be woken. Repeating it causes no second
// event, but sends it to the worker again. A wish that is out of date does nothing.
func (s *Store) Wish(ctx context.Context, wish Wish) error {
	sandbox, err := s.reader.Sandbox(wish.Sandbox)
	switch {
	case errors.Is(err, ErrNotFound):
		return nil
	case err != nil || sandbox.Life != wish.Life || sandbox.Placement.Version != wish.Placement || !sandbox.Placement.Paused:
		return err
	}
	return s.mark(ctx, sandbox, activity.Entry{Wake: placementOf(sandbox).Mark(s.now())})
}

// mark records news that the sandbox's worker must hear at once.
func (s *Store) mark(ctx context.Context, sandbox *Sandbox, e activity.Entry) error {
	e.Sandbox, e.Life = sandbox.ID, row.Stamp(sandbox.Life)
	var page int64
	err := s.activity.Update(ctx, func(tx *activity.Tx) (err error) {
		page, err = tx.Record(0, e)
		return err
	})
	if err == nil {
		s.activity.Hurry(page, sandbox.Placement.Worker)
	}
	return err
}

// Idleness is a worker's word that a placement of its own has been idle since some time, or no longer is.
type Idleness struct {
	Sandbox *Sandbox
	Since   time.Time
	Ended   bool
}

// SetIdle records what the worker has decided.
func (s *Store) SetIdle(ctx context.Context, news []Idleness) error {
	return s.activity.Update(ctx, func(tx *activity.Tx) error {
		for _, n := range news {
			mark := placementOf(n.Sandbox).Mark(n.Since)
			mark.Ended = n.Ended
			if _, err := tx.Record(0, activity.Entry{Sandbox: n.Sandbox.ID, Life: row.Stamp(n.Sandbox.Life), Idle: mark}); err != nil {
				return err
			}
		}
		return nil
	})
}

// A Call is an idle or wake event that still holds, and that worker.hook has not yet answered.
type Call struct {
	Sandbox string
	Event   string
	mark    activity.Mark
}

// Unhandled returns the open call of a sandbox that is placed on this node, or [ErrNotFound].
func (s *Store) Unhandled(id string) (Call, error) {
	return readSnapshot(s.reader, func(v *view) (Call, error) {
		if h := v.load(Sandboxes, id); !h.served() || sandboxOf(h.Row).Placement.Worker != s.self.Name {
			return Call{}, ErrNotFound
		}
		event, mark, err := activity.Unhandled(v.conn, id)
		if v.fail(err); event == "" {
			return Call{}, ErrNotFound
		}
		return Call{id, event, mark}, nil
	})
}

// SetHandled closes a call.
func (s *Store) SetHandled(ctx context.Context, call Call) error {
	return s.activity.Update(ctx, func(tx *activity.Tx) error { return tx.Handled(call.Sandbox, call.Event, call.mark) })
}

// Activity returns the pages that catalog/gossip trades.
func (r *Replica) Activity() *activity.Book { return r.activity }

func (s *Store) newBook() *activity.Book {
	return activity.NewBook(activity.Config{
		Self: s.self, Origin: s.origin, Now: s.now, Log: s.log,
		Write: func(ctx context.Context, f func(*sqlite.Conn, activity.Catalog) error) error {
			_, err := s.submit(ctx, &job{run: func(t *txn) error {
				t.fail(f(t.conn, bookView{t}))
				return nil
			}})
			return err
		},
		Read: func(f func(*sqlite.Conn) error) error {
			_, err := read(s.reader, func(v *view) (struct{}, error) {
				v.fail(f(v.conn))
				return struct{}{}, nil
			})
			return err
		},
	})
}

// lifeEnded runs in the transaction that ends a sandbox's life.
func (t *txn) lifeEnded(id string, life row.Stamp) {
	if t.err == nil {
		t.fail(t.store.activity.In(t.conn, bookView{t}).LifeEnded(id, life))
	}
}

// placementChanged runs in the transaction that changes the placement of a life.
func (t *txn) placementChanged(id string) {
	if t.err == nil {
		t.fail(t.store.activity.In(t.conn, bookView{t}).Moved(id))
	}
}

// bookView is a transaction as an [activity.Catalog].
type bookView struct{ t *txn }

func (b bookView) Placement(id string) (activity.Placement, bool, error) {
	h := b.t.load(Sandboxes, id)
	if !h.served() {
		return activity.Placement{}, false, b.t.err
	}
	return placementOf(sandboxOf(h.Row)), true, nil
}

func (b bookView) Ended(id string, life row.Stamp) (bool, error) {
	h := b.t.load(Sandboxes, id)
	return h.Row != nil && !life.After(h.Life) || b.t.spansOf(life.Origin).Has(life.Number), b.t.err
}

func (b bookView) Emit(event, id, payload string) error {
	b.t.feed(Change{Table: Events, Key: id, Event: event, Payload: payload})
	return b.t.err
}

func placementOf(s *Sandbox) activity.Placement {
	p := s.Placement
	return activity.Placement{
		Life: row.Stamp(s.Life), Generation: p.Version.Generation, Stamp: row.Stamp(p.Version.Stamp), Worker: p.Worker, Paused: p.Paused,
	}
}
