package play

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// writeTimeout bounds the wait for a node to answer a write.
const writeTimeout = 30 * time.Second

// write performs a step that writes to the catalog. A refusal fails the run, unless the step may fail.
func (p *player) write(ctx context.Context, step scenario.Step) {
	at := p.now()
	var text string
	var err error
	switch c := cmp.Or(step.Unpublish, step.Pause, step.Resume); step.Kind {
	case "publish":
		text, err = describePublish(step.Publish), p.publishAll(ctx, step.Publish)
	case "unpublish":
		text, err = fmt.Sprintf("unpublish %s, written on %s", c.ID, c.On), p.unpublish(ctx, p.Index(c.On), c.ID)
	case "pause", "resume":
		text, err = fmt.Sprintf("%s %s, written on %s", step.Kind, c.ID, c.On), p.setPaused(ctx, p.Index(c.On), c.ID, step.Pause != nil)
	case "move":
		m := step.Move
		text, err = fmt.Sprintf("move %s to %s, written on %s", m.ID, m.Worker, m.On), p.move(ctx, p.Index(m.On), m.ID, m.Worker)
	case "sql":
		text = fmt.Sprintf("on %s: %.100s", step.SQL.On, strings.Join(strings.Fields(step.SQL.Statement), " "))
		err = p.sql(ctx, p.Index(step.SQL.On), step.SQL.Statement)
	}
	entry := Entry{At: at, Kind: Action, Line: step.Line, Text: text}
	if err != nil {
		entry.Text, entry.Failed = fmt.Sprintf("%s: refused: %v", text, err), !step.MayFail
	}
	p.record(entry)
}

func (p *player) sql(ctx context.Context, on int, statement string) error {
	public := strings.Contains(statement, client.Public)
	return p.exposing("", public, func() error {
		return p.call(ctx, on, func(ctx context.Context, m *member) error {
			if _, err := m.API.SQL(ctx, []client.Statement{{SQL: statement}}); err != nil || !public {
				return err
			}
			// The next step may stop the node before its feed has told the ledger.
			ids, _ := m.Reader.SandboxIDs() // without them, the feed is left to do so
			for _, id := range ids {
				p.look(m, id)
			}
			return nil
		})
	})
}

// sightingDelay is how long the ledger may take to see a write on the node that has answered it.
const sightingDelay = 100 * time.Millisecond

// exposing runs a write. If that says "public", it tells the ledger for how long it may make a row so.
func (p *player) exposing(id string, public bool, write func() error) error {
	if !public {
		return write()
	}
	withdraw := p.ledger.AllowPublic(id)
	err := write()
	// After any other refusal the write has been made, or never will be. A node under chaos refuses
	// many, and each that stayed allowed would turn the check off for the rest of the run.
	mayLand := []string{client.CodeInternal, client.CodeOutcomeUnknown, client.CodeBusy}
	if refusal, answered := errors.AsType[*client.Error](err); err == nil || answered && !slices.Contains(mayLand, refusal.Code) {
		time.AfterFunc(sightingDelay, withdraw)
	}
	return err
}

func describePublish(p *scenario.Publish) string {
	text := fmt.Sprintf("publish %s on %s", p.ID, list(p.Worker))
	if p.Count > 0 {
		text = fmt.Sprintf("publish %s-1 to %[1]s-%d on %s", p.ID, p.Count, list(p.Worker))
	}
	if p.On != "" {
		text += ", written on " + p.On
	}
	return text
}

// publishers is how many writes of a publish with a count wait at once, so that nodes can group their commits.
const publishers = 64

func (p *player) publishAll(ctx context.Context, spec *scenario.Publish) error {
	workers, ids := p.Workers(spec.Worker), spec.IDs()
	errs := make([]error, publishers)
	var wg sync.WaitGroup
	for first := range min(publishers, len(ids)) {
		wg.Go(func() {
			for i := first; i < len(ids) && errs[first] == nil; i += publishers {
				worker := workers[i%len(workers)]
				on := worker
				if spec.On != "" {
					on = p.Index(spec.On)
				}
				errs[first] = p.publish(ctx, on, ids[i], p.Nodes[worker].Name, spec)
			}
		})
	}
	wg.Wait()
	return cmp.Or(errs...)
}

func (p *player) publish(ctx context.Context, on int, id, worker string, spec *scenario.Publish) error {
	place := ledger.Place{Worker: worker, Target: p.apps.start(id, worker, spec.Target)}
	row := client.Sandbox{
		ID: id, Worker: worker, Target: place.Target.String(), Ports: []client.Port{{Port: AppPort}},
		Access: client.Public, IdleTimeout: int64(spec.IdleTimeout.Seconds()), Wake: spec.Wake, Network: spec.Network,
	}
	if spec.Internal {
		row.Ports[0].Access = client.Internal
	}
	if spec.Egress != "" {
		var err error
		if row.Egress, err = client.ParseEgress([]byte(spec.Egress)); err != nil {
			return err
		}
	}
	if spec.Token != "" {
		row.Access, row.Token = client.Private, spec.Token
	}
	if spec.LabelBytes > 0 {
		row.Labels = client.Labels{"padding": strings.Repeat("x", spec.LabelBytes)}
	}
	if !p.ledger.View(on, id).Live() {
		p.apps.count(id, 0, 0)
	}
	return p.exposing(id, row.Access == client.Public, func() error {
		return p.change(ctx, on, id, placedAt(place), func(ctx context.Context, api *client.Client) error {
			// Saying that it creates lets a node that is cut off take the write at once.
			var err error
			if !spec.Upsert {
				_, err = api.Put(ctx, row, client.IfAbsent())
			}
			if spec.Upsert || client.HasCode(err, client.CodePreconditionFailed) {
				_, err = api.Put(ctx, row)
			}
			return err
		})
	})
}

func (p *player) move(ctx context.Context, on int, id, worker string) error {
	place := ledger.Place{Worker: worker, Target: p.apps.start(id, worker, netip.Addr{})}
	p.apps.count(id, 0, 0)
	return p.change(ctx, on, id, placedAt(place), func(ctx context.Context, api *client.Client) error {
		_, err := api.Patch(ctx, id, client.Patch{Worker: &worker, Target: new(place.Target.String()), State: new(client.Running)})
		return err
	})
}

func placedAt(place ledger.Place) func(ledger.State) bool {
	return func(s ledger.State) bool { return s.Placement.Value == place }
}

func (p *player) setPaused(ctx context.Context, on int, id string, paused bool) error {
	state := client.Paused
	if !paused {
		state = client.Running
		p.apps.count(id, 0, 0)
	}
	done := func(s ledger.State) bool { return s.Live() && s.Placement.Value.Paused == paused }
	return p.change(ctx, on, id, done, func(ctx context.Context, api *client.Client) error {
		_, err := api.Patch(ctx, id, client.Patch{State: &state})
		return err
	})
}

func (p *player) unpublish(ctx context.Context, on int, id string) error {
	err := p.change(ctx, on, id, func(s ledger.State) bool { return !s.Live() }, func(ctx context.Context, api *client.Client) error {
		_, err := api.Delete(ctx, id)
		return err
	})
	if err == nil {
		p.apps.vacate(id)
	}
	return err
}

// change makes one write of one row. Once the node has acknowledged it, the row
// must be as done asks, unless another write has changed it meanwhile.
func (p *player) change(ctx context.Context, on int, id string, done func(ledger.State) bool, write func(context.Context, *client.Client) error) error {
	return p.call(ctx, on, func(ctx context.Context, m *member) error {
		before, overwrites := p.ledger.View(on, id), m.overwrites.Load()
		if err := write(ctx, m.API); err != nil {
			return err
		}
		after := p.look(m, id)
		// A node that claims to have seen a write does not store it, and a restore takes it away.
		excused := p.auditor.lying[on].Load() || m.overwrites.Load() != overwrites || m.ctx.Err() != nil
		if after == before && !done(after) && !excused {
			p.violatef(ledger.Durability, "%s acknowledged a write of %s, and still holds %s", m.name, id, after)
		}
		return nil
	})
}

// call uses a node's API, for a bounded time.
func (p *player) call(ctx context.Context, node int, use func(context.Context, *member) error) error {
	m := p.member(node)
	if m == nil {
		return fmt.Errorf("%s is dead", p.Nodes[node].Name)
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	return use(ctx, m)
}

// load writes as a fleet of orchestrators would: each sandbox through one node.
// Of the writes to a node that has sandboxes, half are new, and the rest move or delete one.
func (p *player) load(ctx context.Context, step scenario.Step) {
	var (
		among, workers = p.Select(step.Load.On...), p.Workers(nil)
		mu             sync.Mutex
		owned          = map[int][]string{} // by writer; without those being written
		total, refused int
		refusal        error
	)
	p.repeat(ctx, step.At.Duration, step.Load.WritesPerSecond, step.Load.For.Duration, func(int) {
		writers := p.members(among...)
		if len(writers) == 0 {
			return
		}
		on, worker := writers[p.intN(len(writers))].node, p.Nodes[workers[p.intN(len(workers))]].Name
		id, choice := fmt.Sprint("load-", p.serial.Add(1)), p.intN(4)
		if p.Nodes[on].Confined {
			worker = p.Nodes[on].Name
		}
		mu.Lock()
		if len(owned[on]) == 0 {
			choice = 0
		} else if choice >= 2 {
			id, owned[on] = owned[on][0], owned[on][1:]
		}
		mu.Unlock()
		var err error
		switch choice {
		case 2:
			err = p.move(ctx, on, id, worker)
		case 3:
			err = p.unpublish(ctx, on, id)
		default:
			err = p.publish(ctx, on, id, worker, &scenario.Publish{})
		}
		mu.Lock()
		defer mu.Unlock()
		total++
		if err != nil {
			refused, refusal = refused+1, err
		} else if choice != 3 {
			owned[on] = append(owned[on], id)
		}
	})
	if refused > 0 {
		p.note(Action, "the load ends: %d of %d writes were refused, the last with: %v", refused, total, refusal)
	}
}
