package adapter_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/deploy/adapter"
)

func want(t *testing.T, got any, text string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(got), text) {
		t.Fatalf("got %v, want it to hold %q", got, text)
	}
}

func (w *world) wantStates(name string, object adapter.State, row string) {
	w.t.Helper()
	if got, gotRow := w.state(name), w.rows()[name].State; got != object || gotRow != row {
		w.t.Fatalf("%s is in state %d and its row %q, want %d and %q", name, got, gotRow, object, row)
	}
}

func TestObjectSleepsAndWakes(t *testing.T) {
	inWorld(t, true, func(t *testing.T, w *world) {
		web := w.app("web")
		web.IdleTimeout, web.Wake = 15, true
		w.put(web)
		settle()
		want(t, w.outcome("web").URLs, "https://80-web.mesh.test")
		w.wantStates("web", adapter.Running, client.Running)
		settle()
		w.wantStates("web", adapter.Paused, client.Paused)
		want(t, w.visit("web", ""), "200 web")
		w.wantStates("web", adapter.Running, client.Running)

		t.Log("an adapter that was away finds the idle mark, and then the visitor")
		w.stopAdapter()
		time.Sleep(20 * time.Second)
		w.startAdapter()
		settle()
		w.wantStates("web", adapter.Paused, client.Paused)
		w.stopAdapter()
		restart := time.AfterFunc(3*time.Second, w.startAdapter)
		defer restart.Stop()
		want(t, w.visit("web", ""), "200 web")

		t.Log("a stopped object is not started, and its visitor gets it once someone has")
		stopped := web
		stopped.State, stopped.Target = adapter.Down, ""
		w.put(stopped)
		settle()
		w.wantStates("web", adapter.Down, client.Paused)
		time.AfterFunc(3*time.Second, func() { w.put(web) })
		want(t, w.visit("web", ""), "200 web")

		t.Log("one that cannot be paused goes on serving")
		w.with(func() { w.cannotPause = true })
		time.Sleep(20 * time.Second)
		w.wantStates("web", adapter.Running, client.Running)
	})
}

func TestRowFollowsItsLabelsAndItsObject(t *testing.T) {
	inWorld(t, true, func(t *testing.T, w *world) {
		open := w.app("web")
		closed := open
		closed.Access, closed.TokenSHA256 = client.Private, fmt.Sprintf("%x", sha256.Sum256([]byte("secret")))
		closed.AllowFrom, closed.RateLimit = []string{"127.0.0.1"}, 50
		w.put(closed)
		settle()
		want(t, w.visit("web", ""), "401")
		want(t, w.visit("web", "secret"), "200 web")
		life := w.rows()["web"].Life

		t.Log("an edit by hand is undone where a label speaks, and kept elsewhere")
		_, err := w.edge.Patch(t.Context(), "web", client.Patch{Access: new(client.Public), MaxConnections: new(int64(7))})
		check(t, err)
		settle()
		if row := w.rows()["web"]; row.Access != client.Private || row.MaxConnections != 7 {
			t.Fatalf("got %+v", row)
		}

		t.Log("a wrong label closes the row, and mending it opens the same one")
		wrong := closed
		wrong.Err = errors.New("mistyped")
		w.put(wrong)
		settle()
		want(t, w.visit("web", "secret"), "paused")
		w.put(open)
		settle()
		want(t, w.visit("web", ""), "200 web")
		if row := w.rows()["web"]; row.Life != life || row.TokenSHA256 != "" || len(row.AllowFrom) > 0 || row.RateLimit != 0 {
			t.Fatalf("want the life %s with no restriction left, got %+v", life, row)
		}

		t.Log("another object of that name gets nothing of it")
		open.UID = "second"
		w.put(open)
		settle()
		if row := w.rows()["web"]; row.Life == life || row.Life == "" || row.MaxConnections != 0 {
			t.Fatalf("got %+v", row)
		}
	})
}

func TestRefusalIsNamedAndHarmsNoOther(t *testing.T) {
	inWorld(t, true, func(t *testing.T, w *world) {
		for id, owner := range map[string]client.Labels{"by-hand": nil, "other": {adapter.OwnerLabel: "another adapter"}} {
			_, err := w.worker.Put(t.Context(), client.Sandbox{ID: id, Worker: "worker", State: client.Paused, Labels: owner})
			check(t, err)
		}
		w.put(w.app("web"))
		settle()
		before := w.rows()

		twin, app, port, far := w.object("twin", 1), w.object("app", 2), w.object("port", 3), w.object("far", 4)
		twin.ID, app.App, port.Ports[0].Protocol, far.Target = "web", "shop", "gopher", "10.9.0.1"
		w.put(twin, app, port, far, w.object("by-hand", 5), w.object("Not_An_Id", 6))
		time.Sleep(2 * time.Minute)
		for name, text := range map[string]string{
			"twin":      "its id, web, is also that of web",
			"app":       "sandmesh.app: a worker may set this only if it joined with `sandmesh invite --roles worker --project default`",
			"port":      "sandmesh.ports: ",
			"far":       "cannot be served",
			"by-hand":   "is not this adapter's",
			"Not_An_Id": "id: ",
		} {
			want(t, w.outcome(name).Err, text)
		}
		after := w.rows()
		delete(after, "far") // stored, for the day that the worker may dial it
		wantSameVersions(t, before, after)
		want(t, w.visit("web", ""), "200 web")

		t.Log("an id that comes free is taken")
		_, err := w.worker.Delete(t.Context(), "by-hand")
		check(t, err)
		settle()
		want(t, w.outcome("by-hand").URLs, "80-by-hand")
	})
}

func wantSameVersions(t *testing.T, before, after map[string]client.Sandbox) {
	t.Helper()
	if !maps.EqualFunc(before, after, func(a, b client.Sandbox) bool { return a.Version == b.Version }) {
		t.Fatalf("rows were written: %.2000s\nthen: %.2000s", fmt.Sprint(before), fmt.Sprint(after))
	}
}

// churn starts, moves, stops or removes one of a few objects, which share fewer addresses.
func (w *world) churn(random *rand.Rand) {
	o := w.object(fmt.Sprint("box", random.IntN(8)), random.IntN(6))
	w.with(func() {
		defer w.changed()
		if old, ok := w.objects[o.Name]; ok && random.IntN(3) > 0 {
			o.UID = old.UID
		} else {
			o.UID = fmt.Sprint(random.Int())
		}
		delete(w.objects, o.Name)
		taken := slices.ContainsFunc(slices.Collect(maps.Values(w.objects)), func(other adapter.Object) bool { return other.Target == o.Target })
		if taken {
			o.State, o.Target = adapter.Down, ""
		}
		if random.IntN(4) > 0 {
			w.objects[o.Name] = o
		}
	})
}

// wantExactRows checks that there is a row for each object and no other, and that each owns its address.
func (w *world) wantExactRows() {
	w.t.Helper()
	rows, objects := w.rows(), map[string]adapter.Object{}
	w.with(func() { maps.Copy(objects, w.objects) })
	if !maps.EqualFunc(rows, objects, func(row client.Sandbox, o adapter.Object) bool {
		return row.Target == o.Target && (row.State == client.Running) == (o.State == adapter.Running) && row.Labels["sandmesh.uid"] == o.UID
	}) {
		w.t.Fatalf("rows: %+v\nobjects: %+v", rows, objects)
	}
	for _, row := range rows {
		_, err := w.edge.Put(w.t.Context(), row, client.Wait(5*time.Second)) // changes nothing, and says if it cannot be served
		check(w.t, err)
	}
}

func TestKillsAndALostRuntimeEndWithTheRightRows(t *testing.T) {
	inWorld(t, true, func(t *testing.T, w *world) {
		random := rand.New(rand.NewPCG(1, 2))
		for range 4 {
			for range 30 {
				w.churn(random)
				time.Sleep(time.Duration(random.IntN(80)) * time.Millisecond)
				if random.IntN(6) == 0 {
					w.stopAdapter()
					w.churn(random)
					w.startAdapter()
				}
			}
			time.Sleep(20 * time.Second)
			w.wantExactRows()
		}

		before := w.rows()
		w.with(func() { w.away = true })
		for i := range 12 {
			w.churn(random)
			time.Sleep(5 * time.Second)
			if i == 6 {
				w.stopAdapter()
				w.startAdapter()
			}
		}
		wantSameVersions(t, before, w.rows())
		w.with(func() { w.away = false })
		time.Sleep(20 * time.Second)
		w.wantExactRows()
	})
}

func TestDisplacedRowTakesItsAddressBack(t *testing.T) {
	inWorld(t, false, func(t *testing.T, w *world) {
		web := w.object("web", 1)
		w.put(web)
		settle()
		w.stopAdapter()
		_, err := w.edge.Put(t.Context(), client.Sandbox{ID: "late", Worker: web.Worker, Target: web.Target, Labels: client.Labels{adapter.OwnerLabel: "test"}})
		check(t, err)
		w.startAdapter()
		settle()
		w.wantExactRows()
	})
}

func TestThousandsOfObjectsTakeOnePassAndThenNoWrite(t *testing.T) {
	inWorld(t, false, func(t *testing.T, w *world) {
		const count = 2000
		w.stopAdapter()
		for i := range count {
			w.put(w.object(fmt.Sprint("box", i), i))
		}
		w.with(func() { w.lists = 0 })
		w.startAdapter()
		time.Sleep(20 * time.Second)
		rows := w.rows()
		w.with(func() {
			if len(rows) != count || w.lists != 1 {
				t.Errorf("%d rows after %d listings", len(rows), w.lists)
			}
			w.gets = 0
		})

		w.put() // an event that changes nothing, and then a resync
		time.Sleep(15 * time.Second)
		w.with(func() {
			if w.lists != 3 || w.gets != 0 {
				t.Errorf("at rest: %d listings in all, and %d objects were read", w.lists, w.gets)
			}
		})
		wantSameVersions(t, rows, w.rows())
	})
}

func TestRestartWritesNothing(t *testing.T) {
	inWorld(t, true, func(t *testing.T, w *world) {
		web, asleep := w.object("web", 1), w.object("asleep", 2)
		web.AllowFrom = []string{"198.51.100.7"}              // which the node respells
		asleep.Device, asleep.State = "veth2", adapter.Paused // a running row would need the device to exist
		w.put(web, asleep)
		settle()
		w.wantExactRows()
		before := w.rows()
		w.stopAdapter()
		w.startAdapter()
		settle()
		wantSameVersions(t, before, w.rows())
	})
}

func TestRemovedLabelLiftsItsPolicyAndNetwork(t *testing.T) {
	inWorld(t, false, func(t *testing.T, w *world) {
		plain := w.object("web", 1)
		plain.State = adapter.Paused // a running row would need a worker that governs it
		ruled := plain
		ruled.Egress, ruled.Network, ruled.Device = []byte(`{"default":"deny"}`), "back", "veth1"
		w.put(ruled)
		settle()
		if row := w.rows()["web"]; row.Egress == nil || row.Network != "back" || row.Device != "veth1" {
			t.Fatalf("got %+v", row)
		}
		w.put(plain)
		settle()
		if row := w.rows()["web"]; row.Egress != nil || row.Network != "" || row.Device != "" {
			t.Fatalf("got %+v", row)
		}

		t.Log("a policy that nobody would enforce closes the row")
		ruled.State = adapter.Running
		w.put(ruled)
		settle()
		want(t, w.outcome("web").Err, "sandmesh.egress: ")
		if row := w.rows()["web"]; row.State != client.Paused || row.Target != "" {
			t.Fatalf("got %+v", row)
		}
	})
}
