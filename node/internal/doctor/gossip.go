package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

func (e *exam) checkGossip(ctx context.Context) {
	const check = "gossip"
	ctx, cancel := context.WithTimeout(ctx, maxAsk)
	defer cancel()
	var list struct{ Nodes []client.Node }
	if s, _ := e.service(ipc.Node); !s.Ready || e.Ask(ctx, ipc.Node, http.MethodGet, "/v1/nodes", nil, &list) != nil {
		return // the node's own finding says why
	}
	var blocked []string
	if err := e.Ask(ctx, ipc.Node, http.MethodPost, ipc.PortsPath, nil, &blocked); err == nil && len(blocked) > 0 {
		e.note(fail(check, "other members cannot reach this node on "+strings.Join(blocked, ", "),
			"open these ports inbound, and check that `advertise` is this host's address; behind a NAT, forward them one to one"))
	}
	var findings []Finding
	for _, n := range list.Nodes {
		row, err := e.reader.Node(n.Name)
		switch {
		case err != nil || n.Self:
		case answered(n):
			findings = append(findings, ok(check, "%s answers in %.1f ms, and is %d writes behind", n.Name, n.RTTMillis, n.Lag))
		case n.OutboundOnly:
			findings = append(findings, fail(check, n.Name+" is outbound-only, and does not answer through its sessions", fmt.Sprintf(
				"start its node, let it open TCP to the writers' gossip.peer_port, or use `sandmesh nodes rm %s` if it is gone", n.Name)))
		case e.Config.OutboundOnly:
			findings = append(findings, fail(check, fmt.Sprintf("%s does not answer at %s", n.Name, n.Address), fmt.Sprintf(
				"run `sandmesh doctor` there, and let this node open TCP to its port %d", row.PeerPort)))
		default:
			findings = append(findings, fail(check, fmt.Sprintf("%s does not answer at %s", n.Name, n.Address), fmt.Sprintf(
				"start its node, open UDP and TCP port %d and TCP port %d both ways, or use `sandmesh nodes rm %s` if it is gone",
				row.GossipPort, row.PeerPort, n.Name)))
		}
	}
	e.noteEach(findings)
	e.note(judgeClocks(list.Nodes)...)
}

// answered reports whether a member answered a ping. One that is up may be known only by others' word, or over TCP.
func answered(n client.Node) bool { return n.Status == "up" && n.RTTMillis > 0 }

// Replication takes no notice of clocks, but links expire and certificates begin by them.
const (
	clockWarning = 2 * time.Second
	clockFailure = time.Minute
)

func judgeClocks(nodes []client.Node) []Finding {
	const check = "clock"
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n client.Node) bool { return n.Self || !answered(n) })
	if len(nodes) == 0 {
		return nil
	}
	offset := func(n client.Node) time.Duration { return time.Duration(n.ClockOffsetMillis) * time.Millisecond }
	worst := slices.MaxFunc(nodes, func(a, b client.Node) int { return cmp.Compare(offset(a).Abs(), offset(b).Abs()) })
	apart, side := offset(worst).Abs(), "ahead of"
	if offset(worst) < 0 {
		side = "behind"
	}
	detail := fmt.Sprintf("%s is %s %s this node", worst.Name, apart, side)
	fix := `run an NTP client on both ("timedatectl set-ntp true"): links expire by each edge's clock`
	switch {
	case apart >= clockFailure:
		return []Finding{fail(check, detail, fix)}
	case apart >= clockWarning:
		return []Finding{warn(check, detail, fix)}
	}
	return []Finding{ok(check, "every peer is within %s of this node", apart)}
}
