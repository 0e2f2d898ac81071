package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

const (
	workers       = 32 // ids in work at once
	defaultResync = 30 * time.Second
	heartbeat     = 15 * time.Second // of the event stream
	edgeWait      = 2 * time.Second  // for the edges to act on a write
	maxStep       = time.Minute      // for one survey, or the work on one id

	// The pause before another try doubles from minRetry. A refusal may end too, as when a quota is raised, but seldom soon.
	minRetry        = 100 * time.Millisecond
	maxRetry        = 3 * time.Second
	maxRefusalRetry = time.Minute

	// minReclaim slows two objects that both insist on one address, and take it from each other.
	minReclaim = 5 * time.Second
)

// Config is what a [Reconciler] needs.
type Config struct {
	API     *client.Client
	Runtime Runtime
	// Owner is the value of [OwnerLabel] on its rows. It must outlast restarts, and differ
	// from that of every adapter that sees other objects: the two would delete each other's rows.
	Owner  string
	Log    *slog.Logger
	Resync time.Duration // how often all is compared though nothing seems to have changed; 0 is 30 s
}

// A Reconciler keeps one row for each of a runtime's objects.
//
// A survey lists the objects, and queues the ids that may be out of step. So does an event about
// a row. A worker then reads that row and that object afresh, and takes the step that they call for.
// A wake thus never waits for a listing, nor for another object's pause.
type Reconciler struct {
	config  Config
	queue   *queue
	changed chan struct{} // the objects need a survey
	lost    chan struct{} // the rows do too

	mu      sync.Mutex          // guards the rest; never held across I/O
	listed  map[string][]Object // by id, as of the last survey; nil if that failed
	entries map[string]entry
}

// An entry is what a worker last found and did for an id. It only saves work: a reconciler
// without it repeats each PUT once, and a PUT that changes nothing writes nothing.
type entry struct {
	objects []Object // as read
	version string   // of the row as it was left; "" if there is none

	written   *Object           // what that version was made from, if it is served as it should be
	reported  map[string]string // each object's last outcome, by UID
	reclaimed time.Time         // when it last took its address back

	failure string // logged already
	pause   time.Duration
	retry   *time.Timer
}

// New returns a reconciler that does nothing until it runs.
func New(config Config) *Reconciler {
	config.Resync = cmp.Or(config.Resync, defaultResync)
	config.Log = cmp.Or(config.Log, slog.Default())
	return &Reconciler{
		config: config, queue: newQueue(), entries: map[string]entry{},
		changed: make(chan struct{}, 1), lost: make(chan struct{}, 1),
	}
}

// Changed says that some object may have. It never blocks, and calls in quick succession cost one survey.
func (r *Reconciler) Changed() { raise(r.changed) }

// Run works until ctx ends, through any absence of the node or the runtime. The rows stay when it returns.
func (r *Reconciler) Run(ctx context.Context) error {
	var tasks sync.WaitGroup
	tasks.Go(func() { r.follow(ctx) })
	tasks.Go(func() { r.surveyAll(ctx) })
	for range workers {
		tasks.Go(func() { r.work(ctx) })
	}
	tasks.Wait()
	for _, e := range r.entries {
		if e.retry != nil {
			e.retry.Stop()
		}
	}
	return nil
}

// follow queues the ids that the node's events are about.
func (r *Reconciler) follow(ctx context.Context) {
	filter := client.EventFilter{
		Types:     []string{client.EventPut, client.EventDelete, client.EventIdle, client.EventWake},
		Heartbeat: heartbeat,
	}
	for failure := ""; ctx.Err() == nil; sleep(ctx, time.Second) {
		events, err := r.config.API.FilteredEvents(ctx, "", filter)
		if err == nil {
			failure = ""
			raise(r.lost) // the stream is open, so nothing falls between it and the survey
			for err == nil {
				var event client.Event
				if event, err = events.Next(); err == nil {
					r.hear(event)
				}
			}
			events.Close()
		}
		if ctx.Err() == nil && err.Error() != failure {
			failure = err.Error()
			r.config.Log.Warn("cannot follow the node; trying again", "err", err)
		}
	}
}

func (r *Reconciler) hear(event client.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	id := event.Sandbox
	switch {
	case r.listed[id] == nil && !r.owns(event.Row):
	case event.Type == client.EventWake:
		r.queue.add(id, urgent)
	case event.Type != client.EventPut || event.Row == nil || event.Row.Version != r.entries[id].version:
		r.queue.add(id, ordinary)
	}
}

func (r *Reconciler) owns(row *client.Sandbox) bool {
	return row != nil && row.Labels[OwnerLabel] == r.config.Owner
}

func (r *Reconciler) surveyAll(ctx context.Context) {
	resync := time.NewTicker(r.config.Resync)
	defer resync.Stop()
	select {
	case <-r.lost: // without the node there is nothing to compare with
	case <-ctx.Done():
	}
	for rowsToo, failure, pause := true, "", minRetry; ctx.Err() == nil; {
		if err := r.survey(ctx, rowsToo); err != nil {
			if ctx.Err() == nil && err.Error() != failure {
				r.config.Log.Warn("leaving the rows as they are; trying again", "err", err)
			}
			sleep(ctx, pause)
			rowsToo, failure, pause = true, err.Error(), min(2*pause, maxRetry)
			continue
		}
		if failure != "" {
			r.config.Log.Info("the runtime and the node answer again")
		}
		failure, pause = "", minRetry
		select {
		case <-r.changed:
			rowsToo = false // events tell of those
		case <-r.lost:
			rowsToo = true
		case <-resync.C:
			rowsToo = true
		case <-ctx.Done():
		}
	}
}

// survey queues each id whose objects, or with rowsToo whose row, are not as a worker left them.
func (r *Reconciler) survey(ctx context.Context, rowsToo bool) error {
	ctx, cancel := context.WithTimeout(ctx, maxStep)
	defer cancel()
	objects, err := r.config.Runtime.List(ctx)
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.listed = nil
		return fmt.Errorf("list the runtime's objects: %w", err)
	}
	r.compareObjects(objects)
	if !rowsToo {
		return nil
	}
	rows := map[string]client.Sandbox{}
	_, err = r.config.API.Each(ctx, client.Filter{Label: OwnerLabel}, func(row client.Sandbox) error {
		if r.owns(&row) {
			rows[row.ID] = row
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("list the rows: %w", err)
	}
	r.compareRows(rows)
	return nil
}

func (r *Reconciler) compareObjects(objects []Object) {
	listed := make(map[string][]Object, len(objects))
	for _, o := range objects {
		listed[o.ID] = append(listed[o.ID], o)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	// What has gone comes first, since its address may be the next one's. An id that a worker
	// has in hand may have no entry yet, so both the last listing and the entries are looked at.
	for id := range r.entries {
		if listed[id] == nil {
			r.queue.add(id, ordinary)
		}
	}
	for id := range r.listed {
		if listed[id] == nil {
			r.queue.add(id, ordinary)
		}
	}
	for id, now := range listed {
		slices.SortFunc(now, func(a, b Object) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.UID, b.UID)) })
		if !slices.EqualFunc(now, r.entries[id].objects, Object.equal) || !slices.EqualFunc(now, r.listed[id], Object.equal) {
			r.queue.add(id, ordinary)
		}
	}
	r.listed = listed
}

func (r *Reconciler) compareRows(rows map[string]client.Sandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, row := range rows {
		switch {
		case row.Activity.WakeSince != 0:
			r.queue.add(id, urgent)
		case row.Activity.IdleSince != 0, row.Version != r.entries[id].version:
			r.queue.add(id, ordinary)
		}
	}
	for id, e := range r.entries {
		if _, held := rows[id]; !held && e.version != "" {
			r.queue.add(id, ordinary)
		}
	}
}

func (r *Reconciler) work(ctx context.Context) {
	for {
		id, ok := r.queue.take(ctx)
		if !ok {
			return
		}
		r.mu.Lock()
		listed, e, blind := r.listed[id], r.entries[id], r.listed == nil
		r.mu.Unlock()
		if !blind { // or else the next survey that succeeds queues everything
			step, cancel := context.WithTimeout(ctx, maxStep)
			err := (&task{Config: r.config, id: id, entry: &e, owns: r.owns}).run(step, listed)
			cancel()
			if ctx.Err() == nil {
				r.record(id, e, err)
			}
		}
		r.queue.done(id)
	}
}

// record keeps what a task found, and sees to another try if it failed.
func (r *Reconciler) record(id string, e entry, err error) {
	if e.retry != nil {
		e.retry.Stop()
	}
	if err == nil {
		e.failure, e.pause, e.retry = "", 0, nil
	} else {
		limit := maxRetry
		switch {
		case errors.Is(err, errRefused):
			limit = maxRefusalRetry
		case err.Error() != e.failure && !client.HasCode(err, client.CodePreconditionFailed):
			r.config.Log.Warn("trying again", "sandbox", id, "err", err)
		}
		e.failure, e.pause = err.Error(), min(max(2*e.pause, minRetry), limit)
		e.retry = time.AfterFunc(e.pause, func() { r.queue.add(id, ordinary) })
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.entries[id] = e
	if err == nil && len(e.objects) == 0 {
		delete(r.entries, id)
	}
}

func sleep(ctx context.Context, pause time.Duration) {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
}
