package gossip

import (
	"context"
	"encoding/binary"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// remove does what `nodes rm` does, and returns the members that did not confirm.
func (n *node) remove(gone *node) []string {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	n.w.check(n.db.RemoveKey(ctx, gone.self.Name, gone.self.Key))
	n.w.check(n.RotateKey(gone.self.Key))
	return must(n.Removals.Deliver(ctx, gone.self.Key))
}

// claim has a node tell another, in a sync with no row, that it has seen the given writes.
func (n *node) claim(to *node, seen vector.Vector) {
	conn := must(n.port.Dial(context.Background(), netip.AddrPortFrom(to.addr, 7947)))
	defer conn.Close()
	n.w.check(conn.Call("offer", nil))
	must(conn.Read())
	header := binary.AppendUvarint([]byte{'h', 1, 0xf0, 0}, 0)
	n.w.check(conn.Write(row.AppendString(row.AppendString(header, string(seen.Append(nil))), "")))
	n.w.check(conn.Write([]byte{'e'}))
	must(conn.Read())
}

func TestAWriterThatClaimsTheControlNodesFutureIsRemovedAllTheSame(t *testing.T) {
	inWorld(t, "control edge away thief", func(w *world) {
		control, edge, away, thief := w.node("control"), w.node("edge"), w.node("away"), w.node("thief")
		ctx := context.Background()
		w.check(control.db.PutRecord(ctx, catalog.Record{Kind: catalog.APIKeyRecord, Key: "revoked"}))
		w.converge(time.Second)
		for _, victim := range []*node{edge, away} {
			thief.claim(victim, vector.Vector{control.replica.Head().Origin: {{First: 1, Last: 1000}}})
		}
		w.partition("away", "control edge")
		w.check(control.db.DeleteRecord(ctx, catalog.APIKeyRecord, "revoked"))
		if unconfirmed := control.remove(thief); !slices.Equal(unconfirmed, []string{"away"}) {
			t.Errorf("unconfirmed: %q", unconfirmed)
		}
		if !must(edge.db.Reader().Removed(thief.self.Key)) {
			t.Error("the edge confirmed a removal that it does not hold")
		}
		thief.stop()
		w.net.Heal()
		w.within(30*time.Second, "both hold the removal and the revocation", func() bool {
			return !slices.ContainsFunc([]*node{edge, away}, func(n *node) bool {
				return !must(n.db.Reader().Removed(thief.self.Key)) || len(must(n.db.Reader().Records(catalog.APIKeyRecord, ""))) > 0
			})
		})
	})
}

func TestRoutesOfANodeWhoseFutureWasClaimedSpreadAgainWithinSeconds(t *testing.T) {
	inWorld(t, "control edge thief", func(w *world) {
		control := w.node("control")
		w.node("thief").claim(w.node("edge"), vector.Vector{control.replica.Head().Origin: {{First: 1, Last: 1000}}})
		w.converge(10 * time.Second)
		control.publish("web")
		w.within(2*oneWay, "the row is pushed", w.everywhere("web"))
		w.converge(time.Second)
	})
}

func TestAMemberThatWasDownTakesNothingFromARemovedNode(t *testing.T) {
	inWorld(t, "control edge down gone", func(w *world) {
		control, down, gone := w.node("control"), w.node("down"), w.node("gone")
		web := w.published(control, "web")
		down.stop()
		w.partition("control edge", "down gone")
		if unconfirmed := control.remove(gone); !slices.Equal(unconfirmed, []string{"down"}) {
			t.Errorf("unconfirmed: %q", unconfirmed)
		}
		gone.publish("synced")
		down.start()
		time.Sleep(10 * time.Second)
		gone.publish("pushed")
		gone.report(1, 100, web)
		time.Sleep(time.Minute)
		if problem := down.Status().Problem; !strings.Contains(problem, "who was removed") {
			t.Errorf("its status says %q", problem)
		}

		w.net.Heal()
		w.within(30*time.Second, "the removed node knows", func() bool { return !gone.db.Ready() })
		gone.stop()
		w.converge(30 * time.Second)
		w.wantAbsent("synced")
		w.wantAbsent("pushed")
		time.Sleep(10 * time.Second)
		w.within(0, "none of its byte counts are taken", w.shows("bytes_out", "0"))
	})
}

func TestAControlNodeRestoredFromBeforeARemovalDoesNotRefillFromTheRemoved(t *testing.T) {
	for _, told := range []bool{false, true} {
		inWorld(t, "control edge gone", func(w *world) {
			control, edge, gone := w.node("control"), w.node("edge"), w.node("gone")
			control.publish("web")
			w.converge(time.Second)
			backup, key := t.TempDir()+"/backup.db", must(os.ReadFile(control.dir+"/"+KeyFile))
			w.check(catalog.Backup(control.dbPath(), backup))
			if !told {
				gone.stop()
			}
			control.remove(gone)
			time.Sleep(5 * time.Second)
			gone.stop()
			control.exec("UPDATE sandboxes SET access = 'private'")
			w.converge(time.Second)

			control.stop()
			control.restore(backup)
			w.check(os.WriteFile(control.dir+"/"+KeyFile, key, 0o600))
			w.partition("edge", "control gone")
			control.start()
			gone.start()
			time.Sleep(time.Minute)
			if control.db.Ready() || gone.db.Ready() == told {
				t.Errorf("told %t: the control node is ready: %t; the removed one: %t", told, control.db.Ready(), gone.db.Ready())
			}
			w.net.Heal()
			w.within(30*time.Second, "it refills", control.db.Ready)
			if control.sandbox("web").Access.Public || !must(control.db.Reader().Removed(gone.self.Key)) || edge.sandbox("web").Access.Public {
				t.Error("the row is public again, or the removal is forgotten")
			}
		})
	}
}

func TestNothingIsPushedToAMemberBelowTheMeshsLevel(t *testing.T) {
	inWorld(t, "control edge", func(w *world) {
		control, edge := w.node("control"), w.node("edge")
		ctx := context.Background()
		w.check(control.db.RaiseLevel(ctx))
		info := must(edge.db.Reader().Node("edge")).NodeInfo
		info.Level = catalog.Level1
		w.check(edge.db.SetNodeInfo(ctx, info))
		w.converge(time.Second)
		pushed := edge.counted("received_writes_total", "push")
		control.publish("web")
		time.Sleep(5 * time.Second)
		if edge.counted("received_writes_total", "push") != pushed {
			t.Error("the row was pushed")
		}
	})
}
