// Package play performs a scenario on a world of real nodes, and checks what they
// do. It acts as their users would: through the API, and with HTTPS requests.
package play

import (
	"context"
	"crypto/x509"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

const (
	// formTimeout bounds the wait for a new mesh's nodes to see each other.
	formTimeout = 10 * time.Minute
	// settleTimeout bounds the wait for agreement once every fault has ended.
	settleTimeout = 3 * time.Minute
	// retryInterval is how often a condition that is waited for is tried.
	retryInterval = 100 * time.Millisecond
)

// Progress says how far a run is. It may be read from any goroutine, also from outside a bubble.
type Progress struct{ text atomic.Pointer[string] }

func (p *Progress) set(text string) { p.text.Store(&text) }

func (p *Progress) String() string {
	if text := p.text.Load(); text != nil {
		return *text
	}
	return "starting"
}

// A player is one run.
type player struct {
	*scenario.Scenario
	world    World
	progress *Progress
	ledger   *ledger.Ledger
	apps     *apps
	auditor  auditor
	roots    *x509.CertPool
	start    time.Time // of the scenario's clock

	background sync.WaitGroup // what steps leave running: loads, traffic, expectations
	serial     atomic.Int64   // numbers POSTs and the sandboxes of loads
	hears      []bool         // by node: whether its events are followed

	mu      sync.Mutex // guards the rest; never held across a wait
	rand    *rand.Rand
	running []*member // by node; nil while it is dead
	// unanswered has a channel for each request of traffic that is under way. It closes when that ends.
	unanswered map[chan struct{}]bool
	journal
}

// Run plays a scenario to its end. A broken expectation or check is in the
// result; an error means that the scenario could not be played.
func Run(ctx context.Context, s *scenario.Scenario, world World, progress *Progress) (*Result, error) {
	names := make([]string, len(s.Nodes))
	for i, n := range s.Nodes {
		names[i] = n.Name
	}
	p := &player{
		Scenario: s, world: world, progress: progress, ledger: ledger.New(names),
		rand: rand.New(rand.NewPCG(uint64(s.Seed), 1)), running: make([]*member, len(s.Nodes)), hears: listeners(s),
		unanswered: map[chan struct{}]bool{}, auditor: newAuditor(len(s.Nodes)),
	}
	p.ledger.ReadOnly = map[int]bool{}
	for i, n := range s.Nodes {
		p.ledger.ReadOnly[i] = n.Confined
	}
	p.apps = newApps(p)
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		p.background.Wait()
		for _, m := range p.members() {
			m.leave()
		}
	}()
	if err := p.form(ctx); err != nil {
		return nil, fmt.Errorf("form the mesh: %w", err)
	}
	probing, stopProbes := context.WithCancel(ctx)
	var probes sync.WaitGroup
	probes.Go(func() { p.probe(probing) })
	probes.Go(func() { p.tellTime(probing) })
	err := p.playSteps(ctx)
	if err == nil {
		p.background.Wait()
		err = p.settle(ctx)
	}
	stopProbes()
	probes.Wait()
	if err != nil {
		return nil, err
	}
	return p.result(), nil
}

// now is the scenario's clock.
func (p *player) now() time.Duration { return time.Since(p.start) }

// sleepUntil waits for a time on the scenario's clock, and reports whether ctx is still live.
func (p *player) sleepUntil(ctx context.Context, at time.Duration) bool {
	return wait.Sleep(ctx, at-p.now())
}

// eventually tries until try succeeds or the time is up, and returns the last error.
// It tries less often as the wait grows.
func eventually(ctx context.Context, within time.Duration, try func() error) error {
	for start := time.Now(); ; {
		err, waited := try(), time.Since(start)
		if err == nil || waited >= within {
			return err
		}
		if !wait.Sleep(ctx, min(max(retryInterval, waited/20), within-waited)) {
			return ctx.Err()
		}
	}
}

func (p *player) form(ctx context.Context) error {
	boots, err := p.world.Form(ctx, p.progress.set)
	if err != nil {
		return err
	}
	for node, boot := range boots {
		err := eventually(ctx, formTimeout, func() error {
			p.progress.set(fmt.Sprintf("forming the mesh: %d of %d nodes see all others", node, len(boots)))
			return p.formed(ctx, node, boot, len(boots))
		})
		if err != nil {
			return err
		}
	}
	ca, err := os.ReadFile(p.world.Dir(0).Path(datadir.CAFile))
	if err != nil {
		return err
	}
	p.roots = x509.NewCertPool()
	p.roots.AppendCertsFromPEM(ca)
	p.start = time.Now()
	p.sentAtStart = p.sample()
	p.mark = mark{traffic: p.sentAtStart}
	for node, boot := range boots {
		if err := p.admit(ctx, node, boot); err != nil {
			return err
		}
	}
	return nil
}

// formed requires that a node is ready and sees all the others alive.
func (p *player) formed(ctx context.Context, node int, boot *Boot, want int) error {
	name := p.Nodes[node].Name
	status, err := boot.API.Status(ctx)
	if err != nil {
		return fmt.Errorf("%s does not answer: %w", name, err)
	}
	for _, service := range status.Services {
		if !service.Ready {
			return fmt.Errorf("%s is not ready on %s: %s", service.Name, name, service.Detail)
		}
	}
	if status.LiveMembers != want {
		return fmt.Errorf("%s sees %d of %d nodes alive", name, status.LiveMembers, want)
	}
	return nil
}

func (p *player) tellTime(ctx context.Context) {
	end := p.Duration()
	p.progress.set(fmt.Sprintf("playing: 0s of %v", end))
	for tick := min(max(end/1000, retryInterval), time.Minute); wait.Sleep(ctx, tick); {
		if now := p.now(); now <= end {
			p.progress.set(fmt.Sprintf("playing: %v of %v", now.Truncate(time.Second), end))
		} else {
			p.progress.set(fmt.Sprintf("settling: %v after the last step", (now - end).Truncate(time.Second)))
		}
	}
}

// playSteps starts each step at its time. Of steps with the same time, each
// waits for the one before; otherwise a slow expectation holds up nothing.
func (p *player) playSteps(ctx context.Context) error {
	for i, step := range p.Steps {
		if !p.sleepUntil(ctx, step.At.Duration) {
			return ctx.Err()
		}
		p.audit(ctx)
		if step.Expect != nil && !p.actionFollows(i) {
			if i == 0 || p.Steps[i-1].At.Duration != step.At.Duration || p.Steps[i-1].Expect == nil {
				p.background.Go(func() { p.expectFrom(ctx, i) })
			}
		} else if err := p.perform(ctx, step); err != nil {
			return fmt.Errorf("%s:%d: %s: %w", p.Name, step.Line, step.Kind, err)
		}
	}
	return ctx.Err()
}

// actionFollows reports whether a later step of the same time does more than expect.
func (p *player) actionFollows(i int) bool {
	for _, later := range p.Steps[i+1:] {
		if later.At.Duration != p.Steps[i].At.Duration {
			break
		}
		if later.Expect == nil {
			return true
		}
	}
	return false
}

// expectFrom judges the run of expectations that ends the steps of one time.
func (p *player) expectFrom(ctx context.Context, i int) {
	for _, step := range p.Steps[i:] {
		if step.At.Duration != p.Steps[i].At.Duration {
			return
		}
		p.expect(ctx, step)
	}
}

func (p *player) perform(ctx context.Context, step scenario.Step) error {
	switch step.Kind {
	case "publish", "unpublish", "move", "pause", "resume", "sql":
		p.write(ctx, step)
	case "load":
		p.note(Action, "load: %v writes a second for %v", step.Load.WritesPerSecond, step.Load.For.Duration)
		p.background.Go(func() { p.load(ctx, step) })
	case "traffic":
		t := step.Traffic
		p.note(Action, "traffic: %v %ss a second to %s for %v", t.RequestsPerSecond, t.Method, t.Sandbox, t.For.Duration)
		p.background.Go(func() { p.traffic(ctx, step) })
	case "measure":
		p.measure()
	case "expect":
		p.expect(ctx, step)
	default:
		return p.disturb(ctx, step)
	}
	return nil
}

// intN draws from the scenario's seed.
func (p *player) intN(n int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rand.IntN(n)
}

// maxInFlight bounds the writes of one load, and the requests of one traffic step, that wait at once.
const maxInFlight = 2000

// repeat calls do at a steady rate, each time in a goroutine, and waits for them all.
func (p *player) repeat(ctx context.Context, from time.Duration, rate float64, lasts time.Duration, do func(n int)) {
	var calls sync.WaitGroup
	defer calls.Wait()
	slots := make(chan struct{}, maxInFlight)
	for n := range int(rate * lasts.Seconds()) {
		if !p.sleepUntil(ctx, from+time.Duration(float64(n)/rate*float64(time.Second))) {
			return
		}
		slots <- struct{}{}
		calls.Go(func() {
			do(n)
			<-slots
		})
	}
}
