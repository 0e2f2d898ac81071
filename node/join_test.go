package node_test

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

func TestBadInvitesAreRefusedByName(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		expired := home.invite(node.InviteOptions{Roles: "worker", TTL: time.Second})
		spent := home.invite(node.InviteOptions{Roles: "worker", Uses: 1})
		revoked := home.invite(node.InviteOptions{Roles: "worker"})
		good := home.invite(node.InviteOptions{Roles: "worker", Uses: 1})
		check(t, m.newMember("first").join(spent))
		check(t, node.RevokeInvite(home.Dir, revoked))
		time.Sleep(time.Second)

		stranger := m.newMember("stranger")
		stranger.Advertise = home.Advertise // as if the address had passed from one mesh to another
		_, err := node.Init(t.Context(), node.InitOptions{Setup: stranger.Setup, Domain: domain})
		check(t, err)

		late := m.newMember("late")
		wantText(t, late.join(expired), "invite_expired")
		wantText(t, late.join(spent), "invite_used_up")
		wantText(t, late.join(revoked), "invite_unknown")
		wantText(t, late.join(stranger.invite(node.InviteOptions{Roles: "worker"})), "wrong invite")
		wantText(t, m.newMember("home").join(good), "name_taken")
		wantText(t, m.newMember("first").join(good), "name_taken") // though it has never run

		// No refusal spent the invite, or spoiled the directory.
		check(t, late.join(good))
		late.up()
		wantText(t, home.admin("/metrics"), `sandmesh_node_joins_total{outcome="name_taken"} 2`)
	})
}

func TestInviteAdmitsNoMoreThanItsUses(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		token := home.invite(node.InviteOptions{Roles: "worker", Uses: 2})
		var admitted atomic.Int64
		var joining sync.WaitGroup
		for i := range 6 {
			n := m.newMember(fmt.Sprint("worker-", i))
			joining.Go(func() {
				if n.join(token) == nil {
					admitted.Add(1)
				}
			})
		}
		joining.Wait()
		if admitted.Load() != 2 {
			t.Errorf("an invite with 2 uses admitted %d", admitted.Load())
		}
	})
}

func TestJoinThatWasInterruptedIsRepeated(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		token := home.invite(node.InviteOptions{Roles: "worker", Uses: 1, TTL: time.Second})
		worker := m.newMember("worker")
		// A folder in the way makes it fail after the control node has said yes.
		check(t, os.MkdirAll(worker.path("mesh.crt"), 0o700))
		wantText(t, worker.join(token), "mesh.crt")
		check(t, os.Remove(worker.path("mesh.crt")))

		time.Sleep(2 * time.Second)
		check(t, worker.join(token))
		worker.up()
		home.down()
		check(t, worker.join(token)) // needs nobody now
	})
}

func TestNewcomerSyncsThoughItsControlNodeIsGone(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		worker := m.newMember("worker")
		check(t, worker.join(home.invite(node.InviteOptions{Roles: "worker", Writer: true}))) // only a writer can fill a catalog
		worker.up().publish("web")
		edge := home.admit("edge", "edge")
		home.down()
		wantText(t, edge.up().visit("web"), "200 web")
	})
}

func TestSecondControlNodeOutlivesTheFirst(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		second := home.admit("second", "control,worker").up()
		home.down()

		_, err := second.RemoveNode(t.Context(), "home")
		check(t, err)
		second.publish("web")
		wantText(t, second.admit("edge", "edge").up().visit("web"), "200 web")
	})
}

func TestOnlyControlNodesAdmitAndRemove(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		_, err := node.Invite(node.InviteOptions{Dir: worker.Dir, Roles: "control"})
		wantText(t, err, "worker is not a control node")
		if _, err := worker.RemoveNode(t.Context(), "home"); !client.HasCode(err, client.CodeForbidden) {
			t.Errorf("a worker's removal got %v", err)
		}
		_, err = home.RemoveNode(t.Context(), "home")
		wantText(t, err, "cannot remove itself")
		_, err = home.RemoveNode(t.Context(), "workr")
		wantText(t, err, `did you mean "worker"?`)
	})
}
