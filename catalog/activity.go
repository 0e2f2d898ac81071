package catalog

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// The values of [Change.Event] that activity adds to the feed. Their key is a sandbox's id.
const (
	IdleEvent  = activity.Idle
	WakeEvent  = activity.Wake
	UsageEvent = activity.Usage // its payload has life, bytes_in and bytes_out, and project, egress_in and egress_out if it has them
	TouchEvent = activity.Touch // on the sandbox's worker only, and not for the API
)

// Activity is a sandbox's row of the activity table. A zero time is NULL there.
type Activity struct {
	BytesIn, BytesOut                uint64
	LastActive, IdleSince, WakeSince time.Time
	EgressIn, EgressOut              uint64
}

// Activity reads a sandbox's activity.
func (r *Reader) Activity(id string) (Activity, error) {
	return read(r.pool, func(v *engine.View) (Activity, error) {
		t, found, err := activity.Read(v.Conn, id)
		v.Fail(err)
		if !found {
			return Activity{}, ErrNotFound
		}
		return Activity{
			uint64(t.In), uint64(t.Out), timeOf(t.LastActive), timeOf(t.IdleSince), timeOf(t.WakeSince), uint64(t.EgressIn), uint64(t.EgressOut),
		}, nil
	})
}

// LastIdle returns when a life was last declared idle, even if bytes or a pause have ended that; zero if never.
func (r *Reader) LastIdle(id string, life Stamp) (time.Time, error) {
	return readSnapshot(r.pool, func(v *engine.View) (time.Time, error) {
		if stored := v.Load(Sandboxes, id); !stored.Served() || stored.Life != life {
			return time.Time{}, nil
		}
		mark, err := activity.LastIdle(v.Conn, id)
		v.Fail(err)
		return timeOf(mark.At), nil
	})
}

func timeOf(millis int64) time.Time {
	if millis == 0 {
		return time.Time{}
	}
	return time.UnixMilli(millis)
}

// Usage is what one counter has seen of one life of a sandbox. The totals run
// from the counter's start, so a report that is lost or repeated does no harm.
type Usage struct {
	Sandbox    string
	Life       Stamp
	BytesIn    uint64    // towards the app
	BytesOut   uint64    // from the app
	LastActive time.Time // the last byte on a port that keeps the sandbox awake; zero if none

	// Of connections that the sandbox opened: towards it, and from it.
	EgressIn  uint64 `json:",omitempty"`
	EgressOut uint64 `json:",omitempty"`
}

// A UsageReport is what a forwarder hands its node about once a second. An
// empty one still tells the node that the forwarder is alive and saw no bytes.
type UsageReport struct {
	Counter uint64    // random for each forwarder process; two overlap in a handover
	AsOf    time.Time // every byte before this moment is in this report or an accepted one
	Usage   []Usage   // those that changed since the last accepted report
	Final   bool      // the process is ending
	Egress  bool      `json:",omitempty"` // it is the egress service's, and so says nothing of the forwarder
}

// A WakeRequest asks for one paused placement to be woken.
type WakeRequest struct {
	Sandbox   string
	Life      Stamp
	Placement Version
}

// An ActivityLog records what sandboxes do: their bytes, their idleness, and requests to wake them.
type ActivityLog struct {
	store  *activity.Store
	reader *Reader
}

// RecordUsage stores a forwarder's totals, and returns once they are on disk.
func (a *ActivityLog) RecordUsage(ctx context.Context, report UsageReport) error {
	if len(report.Usage) == 0 {
		return nil
	}
	counter := int64(report.Counter | 1) // odd: the even ones are for marks and holders
	return a.store.Update(ctx, func(tx *activity.Tx) error {
		for _, u := range report.Usage {
			_, err := tx.Record(counter, activity.Entry{
				Sandbox: u.Sandbox, Life: u.Life,
				BytesIn: int64(u.BytesIn), BytesOut: int64(u.BytesOut), LastActive: max(0, u.LastActive.UnixMilli()),
				EgressIn: int64(u.EgressIn), EgressOut: int64(u.EgressOut),
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Touch counts as activity of a sandbox, on whichever node it is called.
func (a *ActivityLog) Touch(ctx context.Context, id string) error {
	sandbox, err := a.reader.Sandbox(id)
	if err != nil {
		return err
	}
	return a.mark(ctx, sandbox, activity.Entry{LastActive: a.store.Now().UnixMilli()})
}

// RequestWake asks for a paused placement to be woken. Repeating it causes no second
// event, but sends it to the worker again. A request that is out of date does nothing.
func (a *ActivityLog) RequestWake(ctx context.Context, request WakeRequest) error {
	sandbox, err := a.reader.Sandbox(request.Sandbox)
	switch {
	case errors.Is(err, ErrNotFound):
		return nil
	case err != nil || sandbox.Life != request.Life || sandbox.Placement.Version != request.Placement || !sandbox.Placement.Paused:
		return err
	}
	return a.mark(ctx, sandbox, activity.Entry{Wake: placementOf(sandbox).Mark(a.store.Now())})
}

// mark records news that the sandbox's worker must hear at once.
func (a *ActivityLog) mark(ctx context.Context, sandbox *Sandbox, e activity.Entry) error {
	e.Sandbox, e.Life = sandbox.ID, sandbox.Life
	var page int64
	err := a.store.UpdateUrgently(ctx, func(tx *activity.Tx) (err error) {
		page, err = tx.Record(0, e)
		return err
	})
	if err == nil {
		a.store.Hurry(page, sandbox.Placement.Worker)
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
func (a *ActivityLog) SetIdle(ctx context.Context, news []Idleness) error {
	return a.store.Update(ctx, func(tx *activity.Tx) error {
		for _, n := range news {
			mark := placementOf(n.Sandbox).Mark(n.Since)
			mark.Ended = n.Ended
			if _, err := tx.Record(0, activity.Entry{Sandbox: n.Sandbox.ID, Life: n.Sandbox.Life, Idle: mark}); err != nil {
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
func (a *ActivityLog) Unhandled(id string) (Call, error) {
	return readSnapshot(a.reader.pool, func(v *engine.View) (Call, error) {
		if stored := v.Load(Sandboxes, id); !stored.Served() || sandboxOf(stored.Row).Placement.Worker != a.store.Self.Name {
			return Call{}, ErrNotFound
		}
		event, mark, err := activity.Unhandled(v.Conn, id)
		v.Fail(err)
		if event == "" {
			return Call{}, ErrNotFound
		}
		return Call{id, event, mark}, nil
	})
}

// SetHandled closes a call.
func (a *ActivityLog) SetHandled(ctx context.Context, call Call) error {
	return a.store.Update(ctx, func(tx *activity.Tx) error { return tx.Handled(call.Sandbox, call.Event, call.mark) })
}

func newActivityStore(ts *tables) *activity.Store {
	e := ts.engine
	return activity.NewStore(activity.Config{
		Self: e.Self, Origin: e.Origin, Now: e.Now, Log: e.Log,
		Write: func(ctx context.Context, urgent bool, f func(*sqlite.Conn, activity.Catalog) error) error {
			run := func(t txn) error {
				t.Fail(f(t.Conn, activityView{t}))
				return nil
			}
			if !urgent {
				return ts.writeInBackground(ctx, run)
			}
			_, err := ts.write(ctx, run)
			return err
		},
		Read: func(f func(*sqlite.Conn) error) error {
			return e.Readers.Read(func(v *engine.View) error { return engine.StorageError(f(v.Conn)) })
		},
	})
}

// noteHolder runs in each transaction that changes a served sandbox. If that takes a life from a
// read-only worker, it keeps the proof that the worker's byte counts need. Now may be nil.
func noteHolder(t txn, was, now *row.Row) {
	worker := was.Fields(placementPart).At[fieldWorker]
	if worker == "" || now.Live() && now.Life == was.Life && now.Fields(placementPart).At[fieldWorker] == worker {
		return
	}
	if node, err := readNode(&t.View, worker); err == nil && !node.ReadOnly || t.Err != nil {
		return
	}
	e, write := t.tables.engine, now.Newest()
	late := now != nil && !now.Live() && e.Now().Sub(time.UnixMilli(int64(write.Clock>>16))) > activity.LateEnd
	// The first release would refuse a page of holders, and ask for it again and again.
	tell := (write.Origin == e.State().Head.Origin || late) && !e.Self.ReadOnly && readLevel(&t.View) >= Level2
	t.Fail(t.tables.activity.In(t.Conn, activityView{t}).Left(was.Key, was.Life, worker, tell))
}

// lifeEnded runs in the transaction that ends a sandbox's life.
func lifeEnded(t txn, id string, life Stamp) {
	if t.Err == nil {
		t.Fail(t.tables.activity.In(t.Conn, activityView{t}).LifeEnded(id, life))
	}
}

// placementChanged runs in the transaction that changes the placement of a life.
func placementChanged(t txn, id string) {
	if t.Err == nil {
		t.Fail(t.tables.activity.In(t.Conn, activityView{t}).Moved(id))
	}
}

// activityView is a transaction as an [activity.Catalog].
type activityView struct{ t txn }

func (av activityView) Placement(id string) (activity.Placement, bool, error) {
	stored := av.t.Load(Sandboxes, id)
	if !stored.Served() {
		return activity.Placement{}, false, av.t.Err
	}
	return placementOf(sandboxOf(stored.Row)), true, nil
}

func (av activityView) Ended(id string, life Stamp) (bool, error) {
	stored := av.t.Load(Sandboxes, id)
	return stored.Row != nil && !life.After(stored.Life) || av.t.Vector.Has(life.Origin, life.Number), av.t.Err
}

func (av activityView) Emit(event, id, payload string) error {
	av.t.Feed(Change{Table: Events, Key: id, Event: event, Payload: payload})
	return av.t.Err
}

// EmitMark gives the event an id that every node derives alike from the mark.
func (av activityView) EmitMark(event, id string, life row.Stamp, m activity.Mark) error {
	name := event + "-" + LifeName(m.Placement)
	if event == IdleEvent { // a placement may fall idle many times, but is woken once
		name += "-" + strconv.FormatInt(m.At, 10)
	}
	return av.Emit(event, id, fmt.Sprintf(`{"id":%q,"life":%q}`, name, LifeName(life)))
}

func placementOf(s *Sandbox) activity.Placement {
	p := s.Placement
	return activity.Placement{
		Life: s.Life, Generation: p.Version.Generation, Stamp: p.Version.Stamp, Worker: p.Worker, Paused: p.Paused,
	}
}
