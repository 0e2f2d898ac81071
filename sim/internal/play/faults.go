package play

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/sandmesh/sandmesh/internal/wait"
	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// disturb performs a step that changes the world under the mesh.
func (p *player) disturb(ctx context.Context, step scenario.Step) error {
	switch step.Kind {
	case "partition":
		return p.partition(ctx, step.Partition)
	case "cut":
		text := fmt.Sprintf("cut %s → %s", list(step.Cut.From), list(step.Cut.To))
		from, to := p.Select(step.Cut.From...), p.Select(step.Cut.To...)
		p.noteCut(text, append(from, to...))
		return p.cut(ctx, from, to)
	case "block":
		nodes := p.Select(step.Block...)
		p.noteCut("block the gossip ports of "+list(step.Block), nodes)
		return p.world.Block(ctx, nodes)
	case "freeze":
		return p.freeze(ctx, step.Freeze)
	case "heal":
		p.noteHeal("heal")
		clear(p.auditor.cut)
		return p.world.Heal(ctx)
	case "kill":
		p.note(Fault, "kill %s", list(step.Kill))
		return p.kill(ctx, p.Select(step.Kill...)...)
	case "restart":
		p.note(Repair, "restart %s", list(step.Restart))
		return p.reboot(ctx, nil, p.Select(step.Restart...)...)
	case "skew":
		p.note(Fault, "set the clock of %s off by %v", step.Skew.Node, step.Skew.By.Duration)
		p.world.Skew(p.Index(step.Skew.Node), step.Skew.By.Duration)
		return nil
	case "backup":
		p.note(Action, "back up %s", step.Backup)
		return p.tolerate(step, p.world.Backup(ctx, p.Index(step.Backup)))
	case "overwrite":
		return p.overwrite(ctx, step)
	case "lie":
		if node := p.Index(step.Lie); !p.Nodes[node].Confined {
			p.note(Fault, "restart %s, which then leaves signed rows out of its syncs", step.Lie)
			if err := p.reboot(ctx, nil, node); err != nil {
				return err
			}
			return p.hideRecords(ctx, node)
		}
		p.note(Fault, "restart %s with a vector that claims writes which it lacks", step.Lie)
		p.auditor.lying[p.Index(step.Lie)].Store(true)
		return p.reboot(ctx, p.inflateVector, p.Index(step.Lie))
	case "readdress":
		p.note(Fault, "restart %s at a new address", step.Readdress)
		return p.reboot(ctx, p.world.Readdress, p.Index(step.Readdress))
	}
	name, replace, text := step.Restore, p.world.Restore, "restore %s from its backup"
	if step.Wipe != "" {
		name, replace, text = step.Wipe, p.wipe, "restart %s without its catalog"
	}
	p.note(Fault, text, name)
	return p.reboot(ctx, func(ctx context.Context, node int) error {
		p.ledger.Forget(node)
		if step.Wipe != "" {
			p.auditor.lying[node].Store(false)
		}
		return p.tolerate(step, replace(ctx, node))
	}, p.Index(name))
}

func (p *player) freeze(ctx context.Context, f *scenario.Freeze) error {
	p.note(Fault, "freeze the %s service of %s for %v", f.Service, f.Node, f.For)
	thaw, err := p.world.Freeze(p.Index(f.Node), f.Service)
	if err != nil {
		return err
	}
	node := p.Index(f.Node)
	p.auditor.thaws[node] = max(p.auditor.thaws[node], p.now()+f.For.Duration)
	p.background.Go(func() {
		wait.Sleep(ctx, f.For.Duration)
		thaw()
	})
	return nil
}

// tolerate turns the error of a step that may fail into a note.
func (p *player) tolerate(step scenario.Step, err error) error {
	if err == nil || !step.MayFail {
		return err
	}
	p.note(Action, "%s: refused: %v", step.Kind, err)
	return nil
}

func list(names scenario.Names) string { return strings.Join(names, ", ") }

func (p *player) cut(ctx context.Context, from, to []int) error {
	p.auditor.noteCut(p.now(), from, to)
	return p.world.Cut(ctx, from, to)
}

// partition cuts each side off from every other, on top of the cuts in force.
func (p *player) partition(ctx context.Context, sides []scenario.Names) error {
	var texts []string
	var groups [][]int
	var all []int
	for _, side := range sides {
		group := p.Select(side...)
		texts, groups, all = append(texts, list(side)), append(groups, group), append(all, group...)
	}
	p.noteCut("partition "+strings.Join(texts, " | "), all)
	for i, from := range groups {
		for j, to := range groups {
			if i == j {
				continue
			}
			if err := p.cut(ctx, from, to); err != nil {
				return err
			}
		}
	}
	return nil
}

// kill kills those of the nodes that run.
func (p *player) kill(ctx context.Context, nodes ...int) error {
	for _, node := range nodes {
		p.mu.Lock()
		m := p.running[node]
		if m != nil {
			p.running[node] = nil
			p.downtimes = append(p.downtimes, Span{From: p.now(), To: open, Nodes: []int{node}})
		}
		p.mu.Unlock()
		if m == nil {
			continue
		}
		p.auditor.dead[node] = p.now()
		m.stop()
		err := p.world.Kill(ctx, node)
		m.leave()
		if err != nil {
			return fmt.Errorf("kill %s: %w", p.Nodes[node].Name, err)
		}
	}
	return nil
}

// reboot starts the nodes afresh. While each is down, meanwhile may alter it.
func (p *player) reboot(ctx context.Context, meanwhile func(context.Context, int) error, nodes ...int) error {
	if err := p.kill(ctx, nodes...); err != nil {
		return err
	}
	for _, node := range nodes {
		p.world.Ended(node)
		if meanwhile != nil {
			if err := meanwhile(ctx, node); err != nil {
				return err
			}
		}
		delete(p.auditor.dead, node)
		boot, err := p.world.Start(ctx, node)
		if err == nil {
			err = p.admit(ctx, node, boot)
		}
		if err != nil {
			return fmt.Errorf("start %s: %w", p.Nodes[node].Name, err)
		}
	}
	return nil
}

// settle ends every fault, waits for the mesh to agree, and makes the final checks.
func (p *player) settle(ctx context.Context) error {
	if p.isCut() {
		p.noteHeal("heal, for the final checks")
		if err := p.world.Heal(ctx); err != nil {
			return err
		}
	}
	var dead, all []int
	var names scenario.Names
	for node, n := range p.Nodes {
		all = append(all, node)
		if p.member(node) == nil {
			dead, names = append(dead, node), append(names, n.Name)
		}
	}
	if len(dead) > 0 {
		p.note(Repair, "restart %.200s, for the final checks", list(names))
		if err := p.reboot(ctx, nil, dead...); err != nil {
			return err
		}
	}
	whole := 0 // nodes known to see all others
	err := eventually(ctx, settleTimeout, func() error {
		for ; whole < len(all); whole++ {
			if err := p.formed(ctx, whole, p.member(whole).Boot, len(all)); err != nil {
				return err
			}
		}
		if wrong := cmp.Or(p.ledger.Undeleted(all), p.ledger.Lost(all)); wrong != nil {
			return errors.New(wrong.Text)
		}
		return p.agree(ctx)
	})
	if ctx.Err() != nil || err == nil {
		return ctx.Err()
	}
	p.violate(p.ledger.Undeleted(all))
	p.violate(p.ledger.Lost(all))
	if err = p.agree(ctx); err == nil && whole < len(all) {
		err = p.formed(ctx, whole, p.member(whole).Boot, len(all))
	}
	if err != nil {
		p.violatef(ledger.Agreement, "%v after the last fault ended, %v", settleTimeout, err)
	}
	return nil
}
