package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// The times that this test logs are held to their goals in virtual time, in the packages backhaul and gossip.
func TestWorkersBehindNAT(t *testing.T) {
	tcpdump := testenv.Program(t, "tcpdump")
	for _, program := range []string{"ip", "nft", "conntrack"} {
		testenv.Program(t, program)
	}
	m, ctx := inNamespaces(t), t.Context()
	ams := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	sjc := m.add(rig.NodeSpec{Name: "sjc-edge", Region: "sjc", Roles: "edge"})

	var nats [2]*rig.NAT
	var captures [2]*rig.Process
	for i := range nats {
		var err error
		nats[i], err = m.AddNAT(ctx, fmt.Sprint("nat-", i))
		check(t, err)
		captures[i], err = nats[i].Start(tcpdump, "-Z", "root", "-i", "eth0", "-s", "96", "--immediate-mode", "-lnqt", "ip and (tcp or udp) and host "+nats[i].Addr.String())
		check(t, err)
		eventually(t, func() error { return holds(captures[i].Log(), "listening on") })
	}
	const size = 1 << 20
	halfway, urls := make(gate), map[string]string{}
	behind := func(nat *rig.NAT, name, mode string) *member {
		host, err := nat.AddMachine(ctx, name)
		check(t, err)
		worker := m.add(rig.NodeSpec{
			Name: name, Region: "ams", Roles: "worker", Host: host, OutboundOnly: true, InviteFlags: []string{}, Set: map[string]string{"backhaul.mode": mode},
		})
		urls[name] = m.publish(worker, name, transfers(size, halfway), "--wait", "60s")
		return worker
	}
	one, two, three := behind(nats[0], "one", "tun"), behind(nats[0], "two", "netstack"), behind(nats[1], "three", "tun")
	if one.Addr != three.Addr {
		t.Fatalf("the two NATs give out %s and %s, not the same addresses", one.Addr, three.Addr)
	}
	serveAll := func(what string, edges ...*member) {
		t.Helper()
		var visitors []*http.Client
		for _, edge := range edges {
			visitors = append(visitors, m.client(edge))
		}
		took := eventually(t, func() error {
			for _, visitor := range visitors {
				for _, url := range urls {
					if err := answers(visitor, url, http.StatusOK, "hello"); err != nil {
						return err
					}
				}
			}
			return nil
		})
		t.Logf("%s: all serve after %v", what, took)
	}
	serveAll("published", ams, sjc)
	says := func(n *member, text string, args ...string) {
		t.Helper()
		eventually(t, func() error {
			out, err := n.Sandmesh(ctx, args...)
			if err != nil {
				return fmt.Errorf("%w\n%s", err, out)
			}
			return holds(out, text)
		})
	}
	says(two, "outbound-only, through ams-edge and sjc-edge", "doctor")
	says(ams, "the forwarder of three shakes hands", "doctor")
	says(one, "the WireGuard session that three opens", "explain", urls["three"])
	for i, capture := range captures {
		check(t, capture.Signal(syscall.SIGINT))
		check(t, capture.Wait(ctx))
		wantOnlyOutbound(t, capture.Log(), nats[i].Addr.String())
	}

	// Advertising the NAT's address is the mistake that join is there to catch.
	mistaken, err := nats[1].AddMachine(ctx, "mistaken")
	check(t, err)
	_, err = m.AddNode(ctx, rig.NodeSpec{Name: "mistaken", Region: "ams", Roles: "worker", Host: mistaken, Advertise: nats[1].Addr})
	check(t, holds(fmt.Sprint(err), "on 7946/udp, 7946/tcp, 7947/tcp, 51820/udp"))
	check(t, holds(fmt.Sprint(err), "joins with --outbound-only"))

	downloads := []<-chan string{m.download(m.client(ams), urls["one"]+"/down"), m.download(m.client(sjc), urls["two"]+"/down")}
	check(t, nats[0].Forget(ctx))
	serveAll("the NAT forgot its mappings", ams, sjc)
	check(t, nats[0].Readdress(ctx))
	serveAll("the NAT changed its address", ams, sjc)
	close(halfway)
	for _, download := range downloads {
		check(t, holds(<-download, summary(noise(size))))
	}

	sjc.process[""].Kill()
	eventually(t, func() error { // refused only if the machine is too slow for a call
		_, err := three.Sandmesh(ctx, "sql", `UPDATE sandboxes SET labels = '{"written":"meanwhile"}' WHERE id = 'three'`)
		return err
	})
	says(one, "meanwhile", "sql", "SELECT labels FROM sandboxes")
	serveAll("a carrier was killed", ams)
	m.start(sjc, "")
	serveAll("an edge restarted", sjc)
	serveAll("an edge joined", m.add(rig.NodeSpec{Name: "syd-edge", Region: "syd", Roles: "edge"}))

	api := client.Local(ams.Dir)
	defer api.Close()
	check(t, nats[1].Nft(ctx, "flush chain inet nat through\nadd rule inet nat through drop"))
	t.Logf("a worker that vanished is down after %v", eventually(t, func() error {
		nodes, err := api.Nodes(ctx)
		if !slices.ContainsFunc(nodes, func(n client.Node) bool { return n.Name == "three" && n.Status == "down" }) {
			return errors.Join(err, fmt.Errorf("three is not down: %+v", nodes))
		}
		return nil
	}))
}

var capturedPacket = regexp.MustCompile(`(?m)^IP (\S+) > (\S+): (tcp|UDP)`)

// wantOnlyOutbound checks that every flow in tcpdump's output began at the NAT.
func wantOnlyOutbound(t *testing.T, capture, nat string) {
	t.Helper()
	opened, answers := map[[3]string]bool{}, map[string]int{}
	for _, packet := range capturedPacket.FindAllStringSubmatch(capture, -1) {
		switch from, to, kind := packet[1], packet[2], packet[3]; {
		case strings.HasPrefix(from, nat+"."):
			opened[[3]string{from, to, kind}] = true
		case opened[[3]string{to, from, kind}]:
			answers[kind]++
		default:
			t.Fatalf("%s opened a %s flow towards %s", from, kind, to)
		}
	}
	if answers["tcp"] == 0 || answers["UDP"] == 0 {
		t.Fatalf("the capture holds too little to judge: %.1000s", capture)
	}
	t.Logf("%s opened all of %d flows, which brought %v packets back", nat, len(opened), answers)
}
