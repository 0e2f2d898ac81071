package node_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// offers reports whether this edge's DNS server sends clients to a member.
func (n *member) offers(other *member) bool {
	t := n.mesh.t
	t.Helper()
	conn, err := n.host.DialContext(t.Context(), "tcp", "127.0.0.1:53")
	check(t, err)
	defer conn.Close()
	reply, _, err := new(dns.Client).ExchangeWithConn(new(dns.Msg).SetQuestion("80-web."+domain+".", dns.TypeA), &dns.Conn{Conn: conn})
	check(t, err)
	if len(reply.Answer) == 0 {
		t.Fatalf("no answer: %v", reply)
	}
	return slices.ContainsFunc(reply.Answer, func(rr dns.RR) bool { return rr.(*dns.A).A.String() == other.Advertise.String() })
}

func TestDNSDropsAnEdgeInTime(t *testing.T) {
	inMesh(t, "control,edge,worker", func(t *testing.T, m *mesh, home *member) {
		edge := home.admit("edge", "edge")
		edge.start("node")
		edge.start("edge")
		leaves := func(why string, limit time.Duration, fault func()) {
			t.Helper()
			within(t, time.Minute, "offered before it is "+why, func() bool { return home.offers(edge) })
			began := time.Now()
			fault()
			within(t, limit-time.Since(began), "dropped when "+why, func() bool { return !home.offers(edge) })
		}
		drain := func(draining bool) {
			_, err := edge.SetDraining(t.Context(), "edge", draining)
			check(t, err)
		}
		leaves("drained", time.Second, func() { drain(true) })
		drain(false)

		leaves("dead", 10*time.Second, func() { m.net.Partition([]netip.Addr{home.Advertise}, []netip.Addr{edge.Advertise}) })
		m.net.Heal()

		// An edge service that hangs keeps its session open, and says no more.
		leaves("hung", 10*time.Second, func() {
			session, err := datadir.Dir(edge.Dir).Dial(t.Context(), edge.host, datadir.APISocket)
			check(t, err)
			t.Cleanup(func() { session.Close() })
			_, err = fmt.Fprintf(session, "GET %s HTTP/1.1\r\nHost: sandmesh\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n{\"serving\":true}\n",
				ipc.SessionPath+ipc.Edge, ipc.Protocol)
			check(t, err)
			edge.stop("edge")
			time.Sleep(time.Second)
			if !home.offers(edge) {
				t.Fatal("the silent session did not stand in for the edge")
			}
		})
	}, "edge.dns=:53")
}

func TestOnlyAnEdgeThatIsCutOffWithdraws(t *testing.T) {
	inMesh(t, "control,edge,worker", func(t *testing.T, m *mesh, home *member) {
		near, worker, alone := home.admit("near", "edge").up(), home.admit("worker", "worker").up(), home.admit("alone", "edge").up()
		healthy := func(n *member) bool { return n.admin("/readyz") == "200 ok\n" }
		within(t, time.Minute, "all are healthy", func() bool { return healthy(home) && healthy(near) && healthy(alone) })
		time.Sleep(10 * time.Second) // for gossip to settle

		m.net.Partition([]netip.Addr{home.Advertise}, []netip.Addr{near.Advertise, worker.Advertise}, []netip.Addr{alone.Advertise})
		// Routers get the last of the 15 seconds that are promised.
		within(t, 14*time.Second, "withdrawn", func() bool { return strings.Contains(alone.admin("/readyz"), "cut off") })
		for range 20 {
			time.Sleep(time.Second)
			if !healthy(home) || !healthy(near) || healthy(alone) {
				t.Fatalf("home: %s, near: %s, alone: %s", home.admin("/readyz"), near.admin("/readyz"), alone.admin("/readyz"))
			}
		}
		m.net.Heal()
		within(t, 15*time.Second, "announced again", func() bool { return healthy(alone) })
	})
}
