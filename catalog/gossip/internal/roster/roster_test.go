package roster

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

func fleet(n int, roles identity.Roles) []Peer {
	random := rand.NewChaCha8([32]byte{byte(roles)})
	peers := make([]Peer, n)
	for i := range peers {
		addr := netip.AddrFrom4([4]byte{10, byte(roles), byte(i >> 8), byte(i)})
		peers[i] = Peer{Name: fmt.Sprint(roles, i), Addr: addr, GossipPort: 1, Roles: roles}
		_, _ = random.Read(peers[i].Key[:])
	}
	slices.SortFunc(peers, func(a, b Peer) int { return a.ID().Compare(b.ID()) })
	return peers
}

func rosterOf(peers []Peer) *Roster {
	r := New()
	for _, p := range peers {
		r.Put(p)
		r.List(p.ID(), true)
	}
	return r
}

func TestTreeReachesAThousandInThreeHopsAroundTheDead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		peers := fleet(1000, identity.Worker)
		r, origin := rosterOf(peers), peers[501]
		dead := map[netip.AddrPort]bool{}
		for i := 3; i < len(peers); i += 7 {
			r.List(peers[i].ID(), false)
			dead[peers[i].GossipAddr()] = true
		}
		time.Sleep(Silence)
		r.Age()
		for salt := range uint64(20) {
			reached, messages := map[netip.AddrPort]bool{}, 0
			spans := []Span{Everyone()}
			for range 3 {
				var next []Span
				for _, span := range spans {
					for _, hop := range r.Relay(span, origin.ID(), salt) {
						messages++
						if !dead[hop.To] {
							reached[hop.To], next = true, append(next, hop.Span)
						}
					}
				}
				spans = next
			}
			// Here every relay has itself in its roster, which costs some copies that a real one saves.
			if want := len(peers) - len(dead) - 1; len(reached) != want || reached[origin.GossipAddr()] || messages > 1300 {
				t.Fatalf("salt %d: reached %d of %d with %d messages", salt, len(reached), want, messages)
			}
		}
	})
}

// pingFor plays an edge's beat, with an answer from each member that up accepts. It returns the pings a second.
func pingFor(r *Roster, d time.Duration, up func(Peer) bool) float64 {
	pings := 0
	for range d / time.Second {
		time.Sleep(time.Second)
		r.Age()
		for _, m := range r.Due() {
			pings++
			if up(m.Peer) {
				r.Answered(m.ID(), time.Millisecond*(1+time.Duration(m.Key[20])))
			}
		}
	}
	return float64(pings) / d.Seconds()
}

func TestEdgeOfALargeFleetJudgesAheadOfMemberlist(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		edges, workers := fleet(29, identity.Edge), fleet(970, identity.Worker)
		r := rosterOf(slices.Concat(edges, workers))
		everyone := func(Peer) bool { return true }
		wantLive := func(when string, want int) {
			t.Helper()
			if got := r.Count(Live); got != want {
				t.Fatalf("%s: %d live, want %d", when, got, want)
			}
		}

		pingFor(r, 20*time.Second, everyone)
		if i := slices.IndexFunc(r.Select(Any), func(m Member) bool { return m.RTT == 0 }); i >= 0 {
			t.Fatalf("member %d is unmeasured after 20 s", i)
		}
		if rate := pingFor(r, 2*time.Minute, everyone); rate > 18 {
			t.Errorf("%.1f pings a second at rest", rate)
		}
		wantLive("at rest", 999)

		pingFor(r, 7*time.Second, func(p Peer) bool { return p != edges[3] })
		wantLive("an edge died", 998)

		pingFor(r, 8*time.Second, func(Peer) bool { return false })
		wantLive("cut off", 0)

		pingFor(r, 2*time.Second, everyone)
		wantLive("healed", 999)
	})
}

func TestNameReusedByAnotherKeyReplacesTheMember(t *testing.T) {
	peers := fleet(2, identity.Worker)
	peers[1].Name = peers[0].Name
	r := rosterOf(peers)
	if m, _ := r.Named(peers[0].Name); m.Key != peers[1].Key || r.Count(Any) != 1 {
		t.Errorf("%d members, and the name is held by %v", r.Count(Any), m.Key)
	}
}

func TestNobodyIsGivenUpWhileMemberlistIsStillFindingMembers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		peers, r := fleet(10, identity.Worker), New()
		for _, p := range peers {
			r.Put(p)
		}
		for _, p := range peers[1:] {
			time.Sleep(Silence / 2)
			r.List(p.ID(), true)
			r.Age()
			if r.Count(notLive) > 0 {
				t.Fatalf("%v were given up", r.Select(notLive))
			}
		}
		time.Sleep(Silence)
		r.Age()
		if r.Count(notLive) != 1 {
			t.Errorf("%d are given up, want the one that was never found", r.Count(notLive))
		}
	})
}

func notLive(_ *Peer, live bool) bool { return !live }
