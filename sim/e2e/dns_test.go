package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestDigReturnsTheHealthyEdges(t *testing.T) {
	dig := testenv.Program(t, "dig")
	t.Parallel()
	m := inNamespaces(t)
	edgeIn := func(name, region string) *member {
		host, err := m.AddHost(name)
		check(t, err)
		set := map[string]string{"edge.dns": ":53", "edge.public_ips": host.Addr.String() + "," + host.Addr6.String()}
		return m.addSplit(rig.NodeSpec{Name: name, Region: region, Roles: "edge", Host: host, Set: set})
	}
	ams1, ams2, sjc, syd := edgeIn("ams-1", "ams"), edgeIn("ams-2", "ams"), edgeIn("sjc", "sjc"), edgeIn("syd", "syd")

	ask := func(server *member, args ...string) (string, error) {
		return m.visitor.Run(t.Context(), dig, append([]string{"-r", "@" + server.Addr.String(), "+tries=1"}, args...)...)
	}
	returns := func(server *member, edges ...*member) time.Duration {
		t.Helper()
		var want []string
		for _, e := range edges {
			want = append(want, e.Addr.String(), e.Addr6.String())
		}
		slices.Sort(want)
		return eventually(t, func() error {
			out, err := ask(server, "+short", anySandbox, "A", anySandbox, "AAAA", "+tcp")
			if got := slices.Sorted(strings.FieldsSeq(out)); err == nil && !slices.Equal(got, want) {
				time.Sleep(100 * time.Millisecond) // each try is a process
				return fmt.Errorf("%s returns %v, want %v", server.Name, got, want)
			}
			return err
		})
	}
	returns(ams1, ams1, ams2)
	returns(sjc, sjc)

	for question, want := range map[string]string{
		rig.Domain + " NS":  "syd.ns." + rig.Domain,
		rig.Domain + " SOA": "flags: qr aa rd; QUERY: 1, ANSWER: 1",
		anySandbox + " MX":  "ANSWER: 0, AUTHORITY: 1",
		"example.org A":     "status: REFUSED",
	} {
		eventually(t, func() error {
			if out, err := ask(syd, strings.Fields(question)...); !strings.Contains(out, want) {
				return fmt.Errorf("dig %s lacks %q (%v):\n%s", question, want, err, out) //nolint:errorlint // err may be nil
			}
			return nil
		})
	}

	m.sandmesh(sjc, "drain", "ams-2")
	report(t, "leaving DNS when drained", returns(ams1, ams1))
	m.sandmesh(sjc, "undrain", "ams-2")
	returns(ams1, ams1, ams2)

	for _, p := range ams2.process {
		p.Kill()
	}
	report(t, "leaving DNS when dead", returns(ams1, ams1))
	m.start(ams2, ams2.Services()...)
	returns(ams1, ams1, ams2)

	// Gossip goes on when only the edge service hangs, so its node must notice.
	check(t, ams2.process["edge"].Signal(syscall.SIGSTOP))
	report(t, "leaving DNS when hung", returns(ams1, ams1))
	check(t, ams2.process["edge"].Signal(syscall.SIGCONT))
	returns(ams1, ams1, ams2)

	// A region with no healthy edge sends its clients to the others.
	m.sandmesh(sjc, "drain")
	returns(sjc, ams1, ams2, syd)
}
