package lab

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/sim/internal/play"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// replaceTable is an nftables script that gives a table new contents, whether it exists or not.
func replaceTable(name, contents string) string {
	return fmt.Sprintf("add table inet %[1]s\ndelete table inet %[1]s\ntable inet %[1]s {\n%[2]s\n}\n", name, contents)
}

// loseSome makes each machine drop its share of what arrives from other regions.
func (w *World) loseSome(ctx context.Context) error {
	const million = 1_000_000
	for _, to := range w.machines {
		var rules strings.Builder
		for _, from := range w.machines {
			if loss := w.scenario.Network.Between(from.Region, to.Region).Loss; loss > 0 {
				fmt.Fprintf(&rules, "ip saddr %s numgen random mod %d < %d drop\n", from.host.Addr, million, int(loss*million))
			}
		}
		if rules.Len() == 0 {
			continue
		}
		chain := "chain in {\ntype filter hook input priority -5;\n" + rules.String() + "}"
		if err := to.host.Nft(ctx, replaceTable("loss", chain)); err != nil {
			return fmt.Errorf("set up network.loss: %w", err)
		}
	}
	return nil
}

// Cut implements [play.World].
func (w *World) Cut(ctx context.Context, from, to []int) error {
	w.cuts = append(w.cuts, [2][]int{from, to})
	return w.rig.Cut(ctx, w.hosts(from), w.hosts(to))
}

func (w *World) hosts(nodes []int) []*rig.Host {
	hosts := make([]*rig.Host, len(nodes))
	for i, node := range nodes {
		hosts[i] = w.machines[node].host
	}
	return hosts
}

// Block implements [play.World].
func (w *World) Block(ctx context.Context, nodes []int) error {
	for _, host := range w.hosts(nodes) {
		if err := host.Drop(ctx, fmt.Sprintf("meta l4proto { tcp, udp } th dport { %d, %d }", play.GossipPort, play.PeerPort)); err != nil {
			return err
		}
	}
	return nil
}

// Heal implements [play.World].
func (w *World) Heal(ctx context.Context) error {
	w.cuts = nil
	return w.rig.Heal(ctx)
}

// Readdress implements [play.World]. The faults in force follow the machine.
func (w *World) Readdress(ctx context.Context, i int) error {
	if err := w.machines[i].host.Readdress(ctx); err != nil {
		return err
	}
	for _, cut := range w.cuts {
		if err := w.rig.Cut(ctx, w.hosts(cut[0]), w.hosts(cut[1])); err != nil {
			return err
		}
	}
	return w.loseSome(ctx)
}

// Traffic implements [play.World], from the counters of the underlay's interface.
func (w *World) Traffic(i int) (t play.Traffic) {
	const sentField = 8
	table, _ := w.machines[i].host.Run(context.Background(), "cat", "/proc/net/dev") // without it, no bytes are reported
	_, line, _ := strings.Cut(table, "eth0:")
	if fields := strings.Fields(line); len(fields) > sentField {
		t.Received, _ = strconv.ParseInt(fields[0], 10, 64)
		t.Sent, _ = strconv.ParseInt(fields[sentField], 10, 64)
	}
	return t
}
