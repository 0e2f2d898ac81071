package roster

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"
)

// Each relay cuts its span by a roster that lacks itself, which must neither lose a subscriber nor make a loop.
func TestTreeReachesOutboundOnlyWorkersThroughTheirCarriers(t *testing.T) {
	const workers = 40
	for _, reachable := range []int{1, 2, 17, 18, 100} {
		random := rand.NewChaCha8([32]byte{byte(reachable)})
		peers := make([]Peer, reachable+workers)
		for i := range peers {
			p := &peers[i]
			_, _ = random.Read(p.Key[:])
			addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), 7946)
			if i >= reachable {
				addr = SessionAddr(p.ID())
			}
			p.Name, p.Addr, p.GossipPort, p.PeerPort = fmt.Sprint(i), addr.Addr(), addr.Port(), addr.Port()
		}
		rosters := map[netip.AddrPort]*Roster{}
		for _, self := range peers {
			r := New()
			for _, other := range peers {
				if other != self {
					r.Put(other)
				}
			}
			rosters[self.GossipAddr()] = r
		}
		for i, worker := range peers[reachable:] {
			rosters[peers[i%reachable].GossipAddr()].Subscribe(worker.ID(), true)
		}
		for _, origin := range []Peer{peers[0], peers[reachable]} {
			copies := map[netip.AddrPort]int{}
			for hops := rosters[origin.GossipAddr()].Relay(Everyone(), origin.ID(), 7); len(hops) > 0; hops = hops[1:] {
				hop := hops[0]
				copies[hop.To]++
				if copies[hop.To] > 4 {
					t.Fatalf("with %d reachable members, %s is sent copy after copy", reachable, hop.To)
				}
				hops = append(hops, rosters[hop.To].Relay(hop.Span, origin.ID(), 7)...)
			}
			if len(copies) != len(peers)-1 || copies[origin.GossipAddr()] > 0 {
				t.Errorf("with %d reachable members, a message from %s reached %d of %d", reachable, origin.Name, len(copies), len(peers)-1)
			}
		}
	}
}
