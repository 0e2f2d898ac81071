package node_test

import (
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/node"
)

func (n *member) doctor() []node.Finding {
	findings, err := node.Doctor(n.mesh.t.Context(), node.StatusOptions{Dir: n.Dir, Network: n.host})
	check(n.mesh.t, err)
	return findings
}

func TestDoctorFindsWhatIsWrong(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker")
		squatter, err := worker.host.Listen(t.Context(), "tcp", ":7947")
		check(t, err)
		wantText(t, worker.doctor(), "Verdict:fail Detail:gossip.peer_port tcp :7947 is taken")
		squatter.Close()

		worker.up()
		time.Sleep(5 * time.Second)
		for _, f := range append(home.doctor(), worker.doctor()...) {
			if f.Failed() {
				t.Errorf("a healthy mesh has %+v", f)
			}
		}
		wantText(t, home.doctor(), "Verdict:warn Detail:mesh.test is not on this build's copy of the Public Suffix List")
		wantText(t, home.doctor(), "Verdict:ok Detail:the forwarder of worker shakes hands in 40ms")

		worker.down()
		worker.skew = time.Hour
		worker.start("node")
		time.Sleep(5 * time.Second)
		findings := home.doctor()
		wantText(t, findings, "Verdict:fail Detail:worker is 1h0m0s ahead of this node")
		wantText(t, findings, "Verdict:fail Detail:the forwarder of worker does not answer")

		worker.down()
		time.Sleep(15 * time.Second)
		wantText(t, home.doctor(), "Verdict:fail Detail:worker does not answer at 192.0.2.2")
	})
}
