package catalog

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// raisedPair returns two writers of a mesh at the top level. The first is the worker w1, which shares 10.0.0.5.
func raisedPair(t *testing.T) (m *testMesh, w1, sjc *testNode) {
	m = newMesh(t)
	w1 = m.writer("w1")
	w1.ok(w1.SetNodeInfo(t.Context(), NodeInfo{Level: TopLevel, SharedAddrs: []netip.Addr{netip.MustParseAddr("10.0.0.5")}}))
	w1.ok(w1.RaiseLevel(t.Context()))
	return m, w1, m.writer("sjc")
}

func (n *testNode) place(id, target, ports string) {
	n.t.Helper()
	n.ok(n.tryPut(SandboxRow{ID: id, Worker: "w1", Target: target, Ports: ports}))
}

// wantServed checks on which of their listed ports a node would serve its sandboxes.
func (n *testNode) wantServed(want ...string) {
	n.t.Helper()
	var got []string
	for _, id := range must(n.Reader().SandboxIDs()) {
		s := n.sandbox(id)
		for _, p := range s.Access.Ports {
			if _, lost := s.Lost(p.TargetPort); !lost {
				got = append(got, fmt.Sprint(id, ":", p.Port))
			}
		}
	}
	if !slices.Equal(got, want) {
		n.t.Fatalf("%s serves %q, want %q", n.cfg.Self.Name, got, want)
	}
}

func TestADisplacedClaimStaysDeadUntilItsTargetIsWrittenAnew(t *testing.T) {
	_, w1, sjc := raisedPair(t)
	sjc.skew = year
	sjc.place("old", "10.9.0.2", "[80]")
	w1.pull(sjc)
	w1.place("new", "10.9.0.2", "[81]")
	sjc.pull(w1)
	sjc.wantServed("new:81")

	w1.unpublish("new")
	sjc.place("old", "10.9.0.2", "[80,82]")
	converge(w1, sjc)
	collect(w1, sjc)
	w1.wantServed()
	if loss, _ := sjc.sandbox("old").Lost(80); loss != (Loss{Rival: "new"}) {
		t.Errorf("the loss is %+v", loss)
	}

	sjc.ok(sjc.tryPut(sjc.row("old"), "target"))
	w1.pull(sjc)
	w1.wantServed("old:80", "old:82")
}

func TestAWholeRowThatResumesASandboxTakesBackOnlyAFreeAddress(t *testing.T) {
	_, w1, _ := raisedPair(t)
	resume := func(named ...string) {
		w1.edit("old", func(c *SandboxRow) { c.State = "paused" })
		c := w1.row("old")
		c.State = "running"
		w1.ok(w1.tryPut(c, named...))
	}
	w1.place("old", "10.9.0.2", "[80]")
	w1.place("new", "10.9.0.2", "[80]")
	resume()
	w1.wantServed("new:80")
	w1.unpublish("new")
	resume("state")
	w1.wantServed()
	resume()
	w1.wantServed("old:80")
}

func TestClaimsThatKnewNothingOfEachOtherAreBothClosed(t *testing.T) {
	for name, settle := range map[string]func(*testNode){
		"delete": func(n *testNode) { n.unpublish("old") },
		"claim":  func(n *testNode) { n.ok(n.tryPut(n.row("new"), "target")) },
	} {
		t.Run(name, func(t *testing.T) {
			m, w1, sjc := raisedPair(t)
			sjc.skew = 30 * time.Second
			sjc.place("old", "10.9.0.2", "[80]")
			w1.place("new", "10.9.0.2", "[81]")
			before := sjc.Cursor()
			converge(w1, sjc)
			if !slices.ContainsFunc(must(sjc.Changes(before, 0)), func(c Change) bool { return c.Key == "old" }) {
				t.Error("an edge that has cached the old row is not told")
			}
			late := m.member(identity.Grant{Name: "late", Roles: identity.Edge})
			for _, n := range []*testNode{w1, sjc, late} {
				n.wantServed()
				if got := n.Status().Contests; !slices.Equal(got, []Contest{{"new", "old"}}) {
					t.Errorf("the status lists %v", got)
				}
			}

			w1.restart()
			settle(w1)
			converge(w1, sjc, late)
			for _, n := range []*testNode{w1, sjc, late} {
				n.wantServed("new:81")
				if got := n.Status().Contests; len(got) > 0 {
					t.Errorf("the status still lists %v", got)
				}
			}
		})
	}
}

func TestOnASharedAddressEachPortIsAClaim(t *testing.T) {
	for _, target := range []string{"127.0.0.1", "10.0.0.5"} {
		_, w1, sjc := raisedPair(t)
		w1.place("a", target, "[80,81]")
		w1.place("b", target, `[{"port":1,"target_port":81},82]`)
		sjc.place("c", target, "[82,83]")
		converge(w1, sjc)
		sjc.wantServed("a:80", "b:1", "c:83")
		sjc.place("c", target, "[80,83]")
		sjc.wantServed("b:1", "b:82", "c:80", "c:83")
		sjc.ok(sjc.tryPut(SandboxRow{ID: "d", Worker: "w1", Target: target, Ports: "[9]", AllPorts: true}))
		sjc.place("e", target, "[9]")
		sjc.wantServed("e:9")
	}
}

func TestADisplacementLosesNoUndrainedWriteOfTheLoser(t *testing.T) {
	_, w1, _ := raisedPair(t)
	w1.place("a", "10.9.0.1", "[80]")
	w1.place("b", "10.9.0.2", "[80]")
	w1.sql(`UPDATE sandboxes SET target = iif(id = 'a', '10.9.0.2', '10.9.0.1'), access = 'public'`)
	w1.wantServed("a:80", "b:80")
	if b := w1.row("b"); b.Target != "10.9.0.1" || b.Access != "public" {
		t.Errorf("b is %+v", b)
	}
}

func TestClaimsFromBeforeTheRaiseKeepTheirOrder(t *testing.T) {
	ams, sjc := pair(t)
	sjc.skew = time.Minute
	ams.place("old", "10.9.0.2", "[80]")
	sjc.place("new", "10.9.0.2", "[80]")
	converge(ams, sjc)
	ams.ok(ams.RaiseLevel(t.Context()))
	ams.wantServed("new:80", "old:80", "web:3000") // the worker tells those two apart by their stamps
	ams.unpublish("new")
	ams.wantServed("web:3000")
}

// Whatever is written where, under whatever clocks, no node ever serves two sandboxes on one target, and all end alike.
func TestNoTargetIsEverServedTwice(t *testing.T) {
	for seed := range uint64(3) {
		m, w1, sjc := raisedPair(t)
		nodes, random := []*testNode{w1, sjc}, rand.New(rand.NewPCG(seed, 0))
		owners := func(n *testNode) map[string]string {
			owners := map[string]string{}
			for _, s := range must(n.Reader().OnWorker("w1")) {
				target, port := s.Placement.Target.String(), s.Access.Ports[0].TargetPort
				if s.Placement.Target.IsLoopback() {
					target += fmt.Sprint(":", port)
				}
				if _, lost := s.Lost(port); !lost {
					if other, taken := owners[target]; taken {
						t.Fatalf("seed %d: %s serves both %s and %s on %s", seed, n.cfg.Self.Name, other, s.ID, target)
					}
					owners[target] = s.ID
				}
			}
			return owners
		}
		for range 200 {
			i, id := random.IntN(2), fmt.Sprint("s", random.IntN(60))
			n := nodes[i]
			n.skew = time.Duration(random.IntN(60)) * time.Second
			_, err := n.Reader().Row(id)
			switch roll := random.IntN(10); {
			case roll == 0:
				n.pull(nodes[1-i])
			case roll == 1 && err == nil:
				n.unpublish(id)
			case roll < 4:
				n.place(id, fmt.Sprint("10.9.0.", random.IntN(3)), fmt.Sprintf("[%d]", 1+random.IntN(2)))
			default:
				n.place(id, "127.0.0.1", fmt.Sprintf("[%d]", 1+random.IntN(3*crowded)))
			}
			owners(n)
		}
		converge(w1, sjc)
		if a, b, c := fmt.Sprint(owners(w1)), fmt.Sprint(owners(sjc)), fmt.Sprint(owners(m.writer("late"))); a != b || a != c {
			t.Errorf("seed %d: the nodes serve\n%s\n%s\n%s", seed, a, b, c)
		}
	}
}
