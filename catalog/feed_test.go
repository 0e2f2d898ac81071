package catalog

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

// follow returns a function that lets a second pass, and checks the changes that came in it.
func follow(t *testing.T, r *Reader, signal Signal) func(want ...string) {
	ctx, cancel := context.WithCancel(t.Context())
	changes, ended := make(chan string, 100), make(chan error)
	go func() {
		ended <- r.Follow(ctx, signal, func(batch []Change) {
			for _, c := range batch {
				changes <- fmt.Sprintf("%d %s %t", c.Table, c.Key, c.Deleted)
			}
		})
	}()
	t.Cleanup(func() {
		cancel()
		if <-ended != nil {
			t.Error("Follow failed")
		}
	})
	return func(want ...string) {
		t.Helper()
		time.Sleep(time.Second)
		synctest.Wait()
		var got []string
		for len(changes) > 0 {
			got = append(got, <-changes)
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got the changes %q, want %q", got, want)
		}
	}
}

const everything = "0  false"

func TestAFollowerHearsOfEachRowAndOfNoEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, sjc := pair(t)
		want := follow(t, sjc.Reader(), sjc.Wait)
		want(everything)
		ams.link(someHash, time.Hour)
		ams.ok(ams.SetNodeInfo(t.Context(), NodeInfo{}))
		sjc.apply(ams, ams.take()...)
		sjc.ok(sjc.Emit(t.Context(), Change{Event: "node_up", Key: "ams"}))
		want("4 "+someHash+" false", "5 ams false")

		ams.unpublish("web")
		ams.publish("web")
		sjc.apply(ams, ams.take()[2])
		want("1 web true", "1 web false", "4 "+someHash+" true")
	})
}

func TestAReaderStartsBeforeItsFileAndFollowsItsReplacement(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMesh(t)
		ams := m.writer("ams")
		ams.publish("web")
		n := m.unsynced(identity.Grant{Name: "edge", Roles: identity.Edge})
		n.loseFile()
		edge := OpenReader(n.cfg.Path)
		t.Cleanup(func() { edge.Close() })
		want := follow(t, edge, nil)
		want(everything)
		_, err := edge.Sandbox("web")
		wantError(t, err, ErrNotReady)

		n.start()
		want(everything)
		n.pull(ams)
		want("2 example.test false", everything)

		backup := filepath.Join(t.TempDir(), "backup")
		n.ok(Backup(n.cfg.Path, backup))
		n.unpublish("web")
		want("1 web true")
		n.Close()
		must(Restore(n.cfg.Path, backup, n.cfg.Self, true))
		want(everything)
		n.start()
		n.publish("next")
		want("1 next false")
		must(edge.Sandbox("web"))
	})
}

func TestAReaderBesideANewStoreIsOnlyEverNotReady(t *testing.T) {
	self := newMesh(t).writer("ams").cfg.Self
	for range 10 {
		path := filepath.Join(t.TempDir(), "catalog.db")
		opened := make(chan *Store)
		go func() { opened <- must(Open(Config{Path: path, Self: self, Founder: true, Volatile: true})) }()
		edge := OpenReader(path)
		var err error
		for ready := false; !ready && err == nil; {
			ready, err = edge.Ready()
		}
		if err = errors.Join(err, edge.Close(), (<-opened).Close()); err != nil {
			t.Fatal(err)
		}
	}
}

func TestListingPagesAndFilters(t *testing.T) {
	ams := newMesh(t).writer("ams")
	ams.sql(`WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 9)
		INSERT INTO sandboxes (id, worker, target, app, labels)
		SELECT 's' || i, iif(i % 2, 'w', 'w-2'), '10.0.0.' || (9 - i), iif(i < 2, 'app', NULL), json_object('n', i % 3, 'k' || i, 'a=b') FROM n`)
	for q, want := range map[*Query]string{
		{Limit: 5}:                  "[[s0 s1 s2 s3 s4] [s5 s6 s7 s8 s9]]",
		{Limit: 3, Worker: "w"}:     "[[s1 s3 s5] [s7 s9]]",
		{Label: "n=0", Worker: "w"}: "[[s3 s9]]",
		{Label: "k4"}:               "[[s4]]",
		{Label: "k4=a=b"}:           "[[s4]]",
		{Search: "7"}:               "[[s7]]",
		{Worker: "none"}:            "[[]]",
	} {
		var pages [][]string
		for more := true; more; more = q.After != "" {
			page := must(ams.Reader().List(*q))
			var ids []string
			for _, c := range page.Rows {
				ids = append(ids, c.ID)
			}
			pages, q.After = append(pages, ids), page.Next
		}
		if got := fmt.Sprint(pages); got != want {
			t.Errorf("%+v gives %s, want %s", q, got, want)
		}
	}
	if replicas := must(ams.Reader().Replicas("app")); len(replicas) != 2 {
		t.Errorf("the app has %d replicas", len(replicas))
	}
}
