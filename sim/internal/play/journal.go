package play

import (
	"fmt"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
)

// maxViolations is how many breaches of one check are described; a broken mesh repeats itself.
const maxViolations = 3

// open is the end of a span that has not ended.
const open = time.Duration(-1)

// A journal is what a run has seen so far. The player's lock guards it.
type journal struct {
	timeline   []Entry
	violations map[ledger.Check]int
	cuts       []Span
	downtimes  []Span
	heals      []heal
	requests   []Request

	failedTraffic []incident
	deaths        []incident // of nodes that were running
	signals       []signal

	sentAtStart []Traffic
	mark        mark
}

type heal struct {
	at      time.Duration
	running []int
}

type incident struct {
	at   time.Duration
	text string
}

// A signal is an idle or a wake event on the sandbox's own worker.
type signal struct {
	at      time.Duration
	sandbox string
	idle    bool
	late    time.Duration // how long after its deadline an idle came
}

// A mark is where the latest measure step, or else the run, began.
type mark struct {
	at      time.Duration
	traffic []Traffic
}

func (p *player) sample() []Traffic {
	all := make([]Traffic, len(p.Nodes))
	for node := range all {
		all[node] = p.world.Traffic(node)
	}
	return all
}

func (p *player) measure() {
	p.note(Action, "measure from here")
	sampled := p.sample()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.mark = mark{p.now(), sampled}
}

func (p *player) record(e Entry) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timeline = append(p.timeline, e)
}

func (p *player) note(kind Kind, format string, args ...any) {
	p.record(Entry{At: p.now(), Kind: kind, Text: fmt.Sprintf(format, args...)})
}

// violate records a broken check, unless v is nil.
func (p *player) violate(v *ledger.Violation) {
	if v == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.violations == nil {
		p.violations = map[ledger.Check]int{}
	}
	p.violations[v.Check]++
	if p.violations[v.Check] <= maxViolations {
		p.timeline = append(p.timeline, Entry{At: p.now(), Kind: Check, Text: v.Text, Failed: true})
	}
}

func (p *player) violatef(check ledger.Check, format string, args ...any) {
	p.violate(&ledger.Violation{Check: check, Text: fmt.Sprintf(format, args...)})
}

func (p *player) noteCut(text string, nodes []int) {
	p.note(Fault, "%s", text)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cuts = append(p.cuts, Span{From: p.now(), To: open, Nodes: nodes, Text: text})
}

func (p *player) isCut() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.cuts, func(s Span) bool { return s.To == open })
}

func (p *player) noteHeal(text string) {
	p.note(Repair, "%s", text)
	running := indexes(p.members())
	p.mu.Lock()
	defer p.mu.Unlock()
	p.heals = append(p.heals, heal{p.now(), running})
	for i := range p.cuts {
		if p.cuts[i].To == open {
			p.cuts[i].To = p.now()
		}
	}
}
