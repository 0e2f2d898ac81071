package node_test

import (
	"database/sql"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestAWorkerAnnouncesOnlyWhatItsEgressServiceGoverns(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker", "egress.networks=10.8.0.0/16")
		rows := 0
		publish := func() error {
			time.Sleep(10 * time.Second) // for the worker's row to arrive
			rows++
			_, err := home.Put(t.Context(), client.Sandbox{
				ID: fmt.Sprint("agent", rows), Worker: "worker", Target: fmt.Sprint("10.8.0.", rows), Egress: &client.Egress{Default: "deny"},
			})
			return err
		}
		const refusal = "nothing would enforce it: the worker worker governs no address"
		worker.start("node")
		worker.start("forwarder")
		wantText(t, publish(), refusal)
		worker.start("egress")
		worker.awaitReady()
		check(t, publish())

		// The rules outlive the service, and a restart of the node beside it changes nothing.
		worker.stop("egress")
		check(t, publish())
		worker.start("egress")
		worker.stop("node")
		worker.start("node")
		check(t, publish())
		if warnings := fmt.Sprint(worker.status(time.Minute).Warnings); strings.Contains(warnings, "nothing enforces") {
			t.Errorf("a worker that governs warns: %s", warnings)
		}

		// They do not outlive a reboot.
		worker.down()
		worker.start("node")
		wantText(t, publish(), refusal)
		wantText(t, worker.status(0).Warnings, "nothing enforces the egress policy, ceiling or network of agent2, agent3, agent4:")
		wantText(t, home.doctor(), "Verdict:fail Detail:nothing enforces the egress policy, ceiling or network of 3 running sandboxes: agent2, agent3, agent4")
	})
}

// Another program's lock stands in for a full disk.
func TestAWorkerThatCannotStoreANewPolicyLetsNothingOut(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker", "egress.networks=10.8.0.0/16").up()
		time.Sleep(10 * time.Second) // for the worker's row to arrive
		set := func(policy string) {
			_, err := home.Put(t.Context(), client.Sandbox{ID: "agent", Worker: "worker", Target: "10.8.0.2", Egress: &client.Egress{Default: policy}})
			check(t, err)
		}
		serves := func(what, sandboxes string) {
			t.Helper()
			within(t, time.Minute, what, func() bool { return strings.Contains(fmt.Sprint(worker.status(0).Services), sandboxes+" sandboxes") })
		}
		set("allow")
		serves("the row is served", "1")
		db, err := sql.Open("sqlite", worker.path("catalog.db")+"?_txlock=immediate")
		check(t, err)
		defer db.Close()
		lock, err := db.Begin()
		check(t, err)
		set("deny")
		serves("the row is withheld", "0")
		check(t, lock.Rollback())
		serves("the row is back", "1")
	})
}

func TestDoctorTriesTheEdgesPortsForWorkers(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		home.admit("taken", "edge", "edge.health=:7445").up()
		findings := home.admit("worker", "worker", "egress.networks=10.8.0.0/16").up().doctor()
		wantText(t, findings, "Verdict:ok Detail:home takes this worker's tunnels")
		wantText(t, findings, "Verdict:fail Detail:taken carries no private names and no secrets for this worker")
	})
}
