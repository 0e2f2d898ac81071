package e2e

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

var kills = flag.Int("kills", 4, "how often TestAcknowledgedWritesSurviveKill kills a node")

// absent is the value of a row that does not exist.
const absent = ""

// A scribe writes a few rows of its own, one write at a time, so it knows what each must hold.
type scribe struct {
	name   string
	random *rand.Rand
	serial int
	rows   map[string]string // the value of the last acknowledged write, by id
	// The write that got no answer may have happened or not.
	doubtID, doubtValue string
}

// writeUntilFailure inserts, updates and deletes, by the typed routes and by SQL.
func (s *scribe) writeUntilFailure(t *testing.T, api *client.Client, acknowledged *atomic.Int64) {
	const rowsEach = 100
	for ctx := t.Context(); ; acknowledged.Add(1) {
		s.serial++
		id, value := fmt.Sprintf("%s-%d", s.name, s.random.IntN(rowsEach)), strconv.Itoa(s.serial)
		labels := client.Labels{"value": value}
		var err error
		switch choice := s.random.IntN(4); {
		case s.rows[id] == absent || choice == 0:
			_, err = api.Put(ctx, client.Sandbox{ID: id, State: client.Paused, Labels: labels})
		case choice == 1:
			_, err = api.Patch(ctx, id, client.Patch{Labels: &labels})
		case choice == 2:
			_, err = api.SQL(ctx, []client.Statement{{SQL: "UPDATE sandboxes SET labels = ? WHERE id = ?", Args: []any{labels, id}}})
		default:
			value = absent
			_, err = api.Delete(ctx, id)
		}
		if err != nil {
			if refusal, ok := errors.AsType[*client.Error](err); ok {
				t.Errorf("write of %s refused: %v", id, refusal)
			}
			s.doubtID, s.doubtValue = id, value
			return
		}
		s.rows[id] = value
	}
}

func storedValues(t *testing.T, api *client.Client) map[string]string {
	t.Helper()
	values := map[string]string{}
	_, err := api.Each(t.Context(), client.Filter{}, func(s client.Sandbox) error {
		values[s.ID] = fmt.Sprint(s.Labels["value"])
		return nil
	})
	check(t, err)
	return values
}

func TestAcknowledgedWritesSurviveKill(t *testing.T) {
	m := onLoopback(t)
	peer := m.add(rig.NodeSpec{Name: "peer", Region: "ams", Roles: "edge"})
	victim := m.add(rig.NodeSpec{Name: "victim", Region: "sjc", Roles: "worker"})
	api, peerAPI := client.Local(victim.Dir), client.Local(peer.Dir)

	random := rand.New(rand.NewPCG(1, 1))
	scribes := make([]*scribe, 16)
	for i := range scribes {
		scribes[i] = &scribe{name: "s" + strconv.Itoa(i), random: rand.New(rand.NewPCG(2, uint64(i))), rows: map[string]string{}}
	}
	var acknowledged atomic.Int64
	for round := range *kills {
		var writers sync.WaitGroup
		before := acknowledged.Load()
		for _, s := range scribes {
			writers.Go(func() { s.writeUntilFailure(t, api, &acknowledged) })
		}
		eventually(t, func() error {
			if acknowledged.Load() == before {
				return errors.New("no write was acknowledged")
			}
			return nil
		})
		time.Sleep(time.Duration(random.Int64N(int64(200 * time.Millisecond)))) // the random moment
		victim.process[""].Kill()
		writers.Wait()
		m.start(victim, "")

		stored, want := storedValues(t, api), map[string]string{}
		for _, s := range scribes {
			if stored[s.doubtID] == s.doubtValue {
				s.rows[s.doubtID] = s.doubtValue
			}
			maps.Copy(want, s.rows)
		}
		if err := sameValues(stored, want); err != nil {
			t.Fatalf("after kill %d: %v", round+1, err)
		}
		eventually(t, func() error { return sameValues(storedValues(t, peerAPI), want) })
	}
	t.Logf("%d kills, %d acknowledged writes", *kills, acknowledged.Load())

	t.Run("the file is sound", func(t *testing.T) {
		verdict, err := victim.Run(t.Context(), testenv.Program(t, "sqlite3"), "-cmd", ".timeout 60000", victim.Dir+"/catalog.db", "PRAGMA integrity_check")
		if err != nil || verdict != "ok\n" {
			t.Fatalf("integrity_check = %q, %v", verdict, err)
		}
	})
}

func sameValues(got, want map[string]string) error {
	for _, ids := range []map[string]string{got, want} {
		for id := range ids {
			if got[id] != want[id] {
				return fmt.Errorf("%s holds %q, and its last acknowledged write was %q", id, got[id], want[id])
			}
		}
	}
	return nil
}
