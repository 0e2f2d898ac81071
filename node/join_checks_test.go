package node_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node"
)

func TestJoinChecksTheAddressAndTheHost(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		token := home.invite(node.InviteOptions{Roles: "worker", Uses: 1})
		worker := m.newMember("worker")
		own := worker.Advertise

		worker.Advertise = home.Advertise // the same ports are open there, but it is another machine
		wantText(t, worker.join(token), "unreachable: the control node cannot reach this node at 192.0.2.1 on 7946/udp, 7946/tcp, 7947/tcp, 7443/tcp")
		worker.Advertise = own
		m.net.SetFilter(func(kind string, _, to netip.AddrPort) bool { return kind != "udp" || to.Addr() != own })
		err := worker.join(token)
		wantText(t, err, "on 7946/udp: open these ports")
		wantText(t, err, "--outbound-only")
		m.net.SetFilter(nil)

		squatter, err := worker.host.Listen(t.Context(), "tcp", ":7947")
		check(t, err)
		wantText(t, worker.join(token), "gossip.peer_port tcp :7947 is taken")
		check(t, squatter.Close())

		check(t, worker.join(token)) // no failure spent the invite
		worker.up().publish("web")
		wantText(t, home.visit("web"), "200 web")

		closed := m.newMember("closed")
		closed.Advertise = netip.MustParseAddr("192.0.2.200")
		_, err = node.Join(t.Context(), node.JoinOptions{Setup: closed.Setup, Token: home.invite(node.InviteOptions{Roles: "worker"}), Network: closed.host, SkipChecks: true})
		check(t, err)
	})
}

// A host with several addresses may answer from another than it was asked at, which a firewall drops.
func TestJoinNeedsNoAnswerToItsProbes(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		worker, token := m.newMember("worker"), home.invite(node.InviteOptions{Roles: "worker"})
		m.net.SetFilter(func(kind string, _, to netip.AddrPort) bool {
			return kind != "udp" || to.Addr() != home.Advertise || to.Port() == 7946
		})
		began := time.Now()
		check(t, worker.join(token))
		if took := time.Since(began); took > 2*time.Second {
			t.Errorf("the join took %v", took)
		}
	})
}

func TestJoinIsNoWindowOnTheControlNodesNetwork(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		token, other := home.invite(node.InviteOptions{Roles: "worker"}), m.newMember("other")
		try := func(addr netip.Addr) (time.Duration, error) {
			n, began := m.newMember("nosy"), time.Now()
			n.Advertise = addr
			err := n.join(token)
			return time.Since(began).Round(time.Second), err
		}
		_, err := try(netip.MustParseAddr("127.0.0.1"))
		wantText(t, err, "no other machine can reach this node at 127.0.0.1")

		closed, errClosed := try(other.Advertise)
		ln, err := other.host.Listen(t.Context(), "tcp", ":7947")
		check(t, err)
		defer ln.Close()
		open, errOpen := try(other.Advertise)
		wantText(t, errOpen, "7947/tcp")
		wantText(t, errClosed, errOpen.Error())
		if open != closed {
			t.Errorf("an open port took %v and a closed one %v", open, closed)
		}
	})
}

func TestNodeThatAnswersKeepsItsName(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		token, pod := home.invite(node.InviteOptions{Roles: "worker", Ephemeral: time.Hour}), m.newMember("pod")
		check(t, pod.join(token))
		pod.up()
		m.net.Partition([]netip.Addr{home.Advertise}, []netip.Addr{pod.Advertise})
		within(t, time.Minute, "gossip gives it up", func() bool { return home.sees("pod").Status == "down" })
		m.net.Partition() // which gossip has yet to notice
		wantText(t, m.newMember("pod").join(token), "name_taken")
	})
}

func TestRepeatedJoinTakesANewAddress(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		token := home.invite(node.InviteOptions{Roles: "worker", Uses: 1, TTL: time.Minute})
		worker := m.newMember("worker")
		check(t, worker.join(token))
		worker.up().down()
		edited := "# mine\r\n" + strings.ReplaceAll(string(worker.read(datadir.ConfigFile)), "\n", "\r\n")
		check(t, os.WriteFile(worker.path(datadir.ConfigFile), []byte("\ufeff"+edited), 0o644))
		time.Sleep(time.Minute)

		moved := m.newMember("worker")
		moved.Dir = worker.Dir
		right := moved.Advertise
		moved.Advertise = netip.MustParseAddr("192.0.2.200")
		wantText(t, moved.join(token), "unreachable")
		moved.Advertise = right
		check(t, moved.join(token))
		if got, want := string(moved.read(datadir.ConfigFile)), strings.Replace(edited, "192.0.2.2", "192.0.2.3", 1); strings.ReplaceAll(got, "\r", "") != strings.ReplaceAll(want, "\r", "") {
			t.Errorf("the config is now:\n%s", got)
		}
		moved.up()
		within(t, 10*time.Second, "the mesh has the new address", func() bool { return home.sees("worker").Address == "192.0.2.3" })

		moved.Region = "sjc"
		wantText(t, moved.join(token), "set up with other options")
	})
}

func TestEmptyDirectoryTakesADeadEphemeralsName(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		terms := node.InviteOptions{Roles: "worker", Uses: 1, Ephemeral: time.Hour}
		token := home.invite(terms)
		check(t, m.newMember("pod").join(token)) // it dies before it has run
		first := m.newMember("pod")
		check(t, first.join(token))
		first.up()

		second := m.newMember("pod")
		wantText(t, second.join(token), "name_taken")
		first.down()
		wantText(t, second.join(home.invite(terms)), "name_taken")
		check(t, second.join(token)) // at once, while the mesh still takes the first for live
		second.up().publish("web")
		wantText(t, home.visit("web"), "200 web")
		wantText(t, m.newMember("other").join(token), "invite_used_up")

		first.start()
		within(t, 20*time.Second, "the first learns that it is out", func() bool {
			return strings.Contains(first.status(0).Services[0].Detail, "was removed")
		})

		lasting := home.invite(node.InviteOptions{Roles: "worker"})
		check(t, m.newMember("lasting").join(lasting))
		time.Sleep(time.Minute)
		wantText(t, m.newMember("lasting").join(lasting), "name_taken")
	})
}

func TestOutboundOnlyIsRefusedWhereItCannotWork(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		outbound := func(name string, set ...string) *member {
			n := m.newMember(name, set...)
			n.Advertise, n.OutboundOnly = netip.Addr{}, true
			return n
		}
		token := home.invite(node.InviteOptions{Roles: "worker"})
		wantText(t, outbound("direct").join(token), `--outbound-only: with backhaul.mode "direct" edges open a connection`)
		wantText(t, outbound("netstack", "backhaul.mode=netstack").join(token), `the edge home has backhaul.mode "direct"`)
		wantText(t, outbound("edge", "backhaul.mode=netstack").join(home.invite(node.InviteOptions{Roles: "edge"})), "just a worker")

		moving := m.newMember("moving", "backhaul.mode=netstack")
		check(t, moving.join(token))
		before := string(moving.read(datadir.ConfigFile))
		moving.Advertise, moving.OutboundOnly = netip.Addr{}, true
		wantText(t, moving.join(token), `the edge home has backhaul.mode "direct"`)
		if after := string(moving.read(datadir.ConfigFile)); after != before {
			t.Errorf("a refused move left the config as:\n%s", after)
		}

		edited := []string{"SANDMESH_OUTBOUND_ONLY=true"}
		wantText(t, node.Check(node.Options{Dir: home.Dir, Environ: edited}), "just a worker")
		wantText(t, node.Check(node.Options{Dir: home.admit("worker", "worker").Dir, Environ: edited}), `with backhaul.mode "direct"`)
	})
}

func TestOutboundOnlyWaitsForTheLevel(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		m := newMesh(t)
		home := m.newMember("home")
		check(t, unpack(filepath.Join(releases, "v1", "home.zip"), home.Dir))
		home.up()
		worker := m.newMember("worker", "backhaul.mode=netstack")
		worker.Advertise, worker.OutboundOnly = netip.Addr{}, true
		err := worker.join(home.invite(node.InviteOptions{Roles: "worker"}))
		wantText(t, err, "an outbound-only worker needs mesh level 2: upgrade all services on absent")
	})
}
