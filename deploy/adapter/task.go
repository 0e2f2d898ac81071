package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// errRefused ends a task whose refusal has been reported, and may not hold for ever.
var errRefused = errors.New("refused")

// A task brings one id into step.
type task struct {
	Config
	*entry
	id   string
	owns func(*client.Sandbox) bool
	row  *client.Sandbox // as last read or written; nil if there is none
}

func (t *task) run(ctx context.Context, listed []Object) error {
	if err := t.read(ctx, listed); err != nil {
		return err
	}
	if t.row != nil && !t.owns(t.row) {
		t.version, t.written = "", nil
		err := t.refuseAll(ctx, t.objects, fmt.Errorf("the sandbox %s exists and is not this adapter's: choose another name, or run `sandmesh unpublish %[1]s`", t.id))
		if err == nil && len(t.objects) > 0 {
			return errRefused
		}
		return err
	}
	holder := slices.IndexFunc(t.objects, func(o Object) bool { return holds(o, t.row) })
	if holder < 0 {
		if err := t.unpublish(ctx); err != nil || len(t.objects) == 0 {
			return err
		}
		holder = max(0, slices.IndexFunc(t.objects, func(o Object) bool { return o.Err == nil }))
	}
	others := slices.Delete(slices.Clone(t.objects), holder, holder+1)
	taken := fmt.Errorf("its id, %s, is also that of %s: choose another name", t.id, t.objects[holder].Name)
	return cmp.Or(t.converge(ctx, &t.objects[holder]), t.refuseAll(ctx, others, taken))
}

// holds reports whether the row was made for that object, and can go on serving it.
func holds(o Object, row *client.Sandbox) bool {
	return row != nil && row.Labels[UIDLabel] == o.UID && cmp.Or(o.Project, row.Project) == row.Project
}

// read fetches the row, and then the objects.
func (t *task) read(ctx context.Context, listed []Object) error {
	row, err := t.API.Get(ctx, t.id)
	var refusal *client.Error
	switch {
	case err == nil:
		t.row = &row
	case !errors.As(err, &refusal) || refusal.Code != client.CodeNotFound && refusal.Code != client.CodeInvalid:
		return fmt.Errorf("read the row: %w", err)
	}
	var objects []Object
	reported := map[string]string{}
	for _, before := range listed {
		o, err := t.Runtime.Get(ctx, before)
		if err != nil && !errors.Is(err, ErrGone) {
			return fmt.Errorf("read %s: %w", before.Name, err)
		}
		if err == nil && o.ID == t.id {
			objects, reported[o.UID] = append(objects, o), t.reported[o.UID]
		}
	}
	t.objects, t.reported = objects, reported
	return nil
}

func (t *task) unpublish(ctx context.Context) error {
	if t.row != nil {
		if _, err := t.API.Delete(ctx, t.id, client.IfMatch(t.row.Version)); err != nil {
			return fmt.Errorf("delete the row: %w", err)
		}
		t.Log.Info("unpublished", "sandbox", t.id)
	}
	t.row, t.version, t.written = nil, "", nil
	return nil
}

// A move is what an object must do for its row.
type move int

const (
	stay move = iota
	toPaused
	toRunning
)

// decide reads idle and wake from the row, where they last for as long as they hold. In all else
// the row follows the object: one that a user pauses or unpauses by hand stays so.
func decide(o Object, row *client.Sandbox) move {
	switch {
	case row == nil:
		return stay
	case o.State == Running && o.IdleTimeout > 0 && row.State == client.Running && row.Target == o.Target && row.Activity.IdleSince != 0:
		return toPaused
	case o.State == Paused && row.State == client.Paused && row.Activity.WakeSince != 0:
		return toRunning
	}
	return stay
}

// converge moves the object if it must, and then writes the row as the object is.
func (t *task) converge(ctx context.Context, o *Object) error {
	if o.Err != nil {
		return cmp.Or(t.withdraw(ctx), t.report(ctx, *o, Outcome{Err: o.Err}))
	}
	if m := decide(*o, t.row); m != stay {
		if err := t.move(ctx, *o, m); err != nil {
			return err
		}
		now, err := t.Runtime.Get(ctx, *o)
		if err != nil || now.Err != nil || now.ID != o.ID || now.UID != o.UID {
			return fmt.Errorf("read %s again: %w", o.Name, cmp.Or(err, errors.New("it has changed")))
		}
		*o = now
	}

	err := t.publish(ctx, *o)
	var refusal *client.Error
	switch {
	case err == nil:
		return t.report(ctx, *o, Outcome{URLs: t.row.URLs})
	case !errors.As(err, &refusal) || refusal.Status >= http.StatusInternalServerError || refusal.Code == client.CodePreconditionFailed:
		return fmt.Errorf("write the row: %w", err)
	case refusal.Row == nil: // the row is as it was, and its target may be another's by now
		err = t.withdraw(ctx)
	default:
		err = nil
	}
	return cmp.Or(err, t.report(ctx, *o, Outcome{Err: explain(*o, refusal)}), errRefused)
}

// move keeps one order: the object runs whenever its row says that it does. So the row is paused
// before the object, and the edges hold visitors from then on. If the adapter dies
// between the two, the next one finds a running object, and lets its row run again.
func (t *task) move(ctx context.Context, o Object, m move) error {
	if m == toRunning {
		if err := t.Runtime.Resume(ctx, o); err != nil {
			return fmt.Errorf("resume %s: %w", o.Name, err)
		}
		t.Log.Info("woken", "sandbox", t.id)
		return nil
	}
	if err := t.patch(ctx, client.Patch{State: new(client.Paused)}); err != nil {
		return fmt.Errorf("pause the row: %w", err)
	}
	if err := t.Runtime.Pause(ctx, o); err != nil {
		// Not tried again until the row, which now runs anew, has been idle for as long again.
		t.Log.Warn("cannot pause", "sandbox", t.id, "err", err)
		return nil
	}
	t.Log.Info("paused", "sandbox", t.id)
	return nil
}

// publish writes the row, unless it is known to be right.
func (t *task) publish(ctx context.Context, o Object) error {
	condition := client.IfNew()
	if t.row != nil {
		if t.written != nil && t.written.equal(o) && t.version == t.row.Version {
			return nil
		}
		condition = client.IfMatch(t.row.Version)
	}
	var written client.Written
	err := t.API.Do(ctx, http.MethodPut, sandboxPath(t.id), rowFor(o, t.Owner, t.row), &written, condition, client.Wait(edgeWait))
	if err = t.stored(written, err); client.HasCode(err, client.CodeTargetTaken) {
		err = t.reclaim(ctx, o, err)
	}
	if err == nil {
		t.written = &o
	}
	return err
}

// reclaim takes back an address that the runtime says is this object's. Its last holder's row can
// displace this one, if that was read before the address changed hands and written after.
// Displacing changes this row's version, which is how it comes to be looked at.
func (t *task) reclaim(ctx context.Context, o Object, taken error) error {
	now, err := t.Runtime.Get(ctx, o)
	if err != nil || !now.equal(o) {
		return fmt.Errorf("read %s again: %w", o.Name, cmp.Or(err, errors.New("it has changed")))
	}
	if time.Since(t.reclaimed) < minReclaim {
		return taken
	}
	t.reclaimed = time.Now()
	return t.patch(ctx, client.Patch{Target: &o.Target})
}

// withdraw closes the row of an object that is refused.
func (t *task) withdraw(ctx context.Context) error {
	t.version, t.written = "", nil
	if t.row == nil {
		return nil
	}
	t.version = t.row.Version
	if t.row.State == client.Paused && t.row.Target == "" && !t.row.Wake {
		return nil
	}
	if err := t.patch(ctx, client.Patch{State: new(client.Paused), Target: new(""), Wake: new(false)}); err != nil {
		return fmt.Errorf("close the row: %w", err)
	}
	return nil
}

func (t *task) patch(ctx context.Context, p client.Patch) error {
	return t.stored(t.API.Patch(ctx, t.id, p, client.IfMatch(t.row.Version), client.Wait(edgeWait)))
}

// stored notes the row that a write has left, which may come with an error.
func (t *task) stored(written client.Written, err error) error {
	t.written = nil
	if refusal := new(client.Error); errors.As(err, &refusal) && refusal.Row != nil {
		written = *refusal.Row
	} else if err != nil {
		return err
	}
	t.row, t.version = &written.Sandbox, written.Version
	return err
}

func (t *task) refuseAll(ctx context.Context, objects []Object, why error) (err error) {
	for _, o := range objects {
		err = errors.Join(err, t.report(ctx, o, Outcome{Err: cmp.Or(o.Err, why)}))
	}
	return err
}

// report tells the log and the runtime of an outcome that is new.
func (t *task) report(ctx context.Context, o Object, outcome Outcome) error {
	text := describe(outcome)
	if t.reported[o.UID] == text {
		return nil
	}
	if err := t.Runtime.Report(ctx, o, outcome); err != nil {
		return fmt.Errorf("report on %s: %w", o.Name, err)
	}
	t.reported[o.UID] = text
	if outcome.Err != nil {
		t.Log.Warn("refused", "name", o.Name, "err", outcome.Err)
		return nil
	}
	t.Log.Info("published", "name", o.Name, "sandbox", t.id, "urls", slices.Sorted(maps.Values(outcome.URLs)))
	return nil
}

func describe(outcome Outcome) string { return fmt.Sprint(outcome.URLs, outcome.Err) }
