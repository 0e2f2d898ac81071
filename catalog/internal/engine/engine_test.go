package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// notes is a table that the engine has never heard of. It refuses the value "bad".
type notes struct{}

const notesTable row.Table = 100

func (notes) Migrate(*View, int64)            {}
func (notes) Synced(*Txn)                     {}
func (notes) Load(*View)                      {}
func (notes) Begin(*Txn) error                { return nil }
func (notes) Retract(*Txn, row.Table, string) {}

func (notes) Materialize(_ *Txn, r *row.Row) (Index, error) {
	if r.Parts[0].Value == "bad" {
		return Index{}, errors.New("a bad note")
	}
	return Index{Owner: sqlite.Nullable(r.Parts[0].Value)}, nil
}

func (notes) Changed(t *Txn, table row.Table, key string, _, now Stored) {
	t.Feed(Change{Table: table, Key: key, Deleted: !now.Served()})
}

func (notes) Replaced(*Txn, row.Table, string, *row.Row, *row.Row) {}
func (notes) KeepsTombstone(row.Table, string) bool                { return false }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func open(t *testing.T) *Engine {
	t.Helper()
	e := New(Config{
		Path: filepath.Join(t.TempDir(), "catalog.db"), Tables: notes{}, Volatile: true, Now: time.Now, Log: slog.New(slog.DiscardHandler),
		Self: must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "ams", Roles: identity.Control})),
	})
	if err := e.Open(true); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(e.Close)
	return e
}

func put(key, value string) func(*Txn) error {
	return func(t *Txn) error {
		was := t.Load(notesTable, key)
		stamp := t.NextStamp(was.Row)
		w, err := NewLocalWrite(was, &row.Row{Table: notesTable, Key: key, Life: stamp, Parts: []row.Part{{Stamp: stamp, Value: value}}}, nil)
		if err == nil {
			t.Originate(w)
		}
		return err
	}
}

func wantKeys(t *testing.T, e *Engine, want ...string) {
	t.Helper()
	var got []string
	err := e.Readers.Read(func(v *View) error {
		for _, r := range v.All(notesTable) {
			got = append(got, r.Key)
		}
		return nil
	})
	if err != nil || !slices.Equal(got, want) {
		t.Fatalf("the engine serves %q, %v; want %q", got, err, want)
	}
}

func TestARowThatItsTableRefusesIsKeptButNotServed(t *testing.T) {
	e := open(t)
	must(e.Write(t.Context(), put("a", "good")))
	receipt := must(e.Write(t.Context(), put("a", "bad")))
	wantKeys(t, e)
	if writes := e.Take(); len(writes) != 2 || !slices.Equal(receipt.Stamps, []row.Stamp{writes[1].Stamp}) || receipt.Cursor != 2 {
		t.Errorf("the outbox holds %+v, and the receipt is %+v", writes, receipt)
	}
}

func TestAFailedWriteDoesNotDisturbItsGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := open(t)
		outcomes, hooks := make([]error, 4), make([]string, 4)
		e.turn <- struct{}{} // all four queue up behind this
		for i := range outcomes {
			go func() {
				_, outcomes[i] = e.Write(t.Context(), func(t *Txn) error {
					err := put(fmt.Sprint("s", i), "good")(t)
					t.Finally(func() { hooks[i] += "committed" }, func() { hooks[i] += "undone" })
					if i%2 == 0 {
						return errors.New("changed its mind")
					}
					return err
				})
			}()
			synctest.Wait()
		}
		<-e.turn
		synctest.Wait()
		if got := fmt.Sprint(outcomes, hooks); got != "[changed its mind <nil> changed its mind <nil>] [undone committed undone committed]" {
			t.Errorf("got %s", got)
		}
		wantKeys(t, e, "s1", "s3")
		if writes := e.Take(); len(writes) != 2 || writes[1].Stamp.Number != 2 || e.Spans(e.Origin).Head() != 2 {
			t.Errorf("the undone writes left a gap: %+v", writes)
		}
	})
}

func TestAPanickingWriteStrandsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := open(t)
		outcomes := make(chan error)
		e.turn <- struct{}{}
		for range 2 {
			go func() {
				var err error
				defer func() { _ = recover(); outcomes <- err }() // as net/http does for a handler
				_, err = e.Write(t.Context(), func(t *Txn) error { panic(fmt.Sprint(put("lost", "good")(t))) })
			}()
		}
		synctest.Wait()
		<-e.turn
		if err := errors.Join(<-outcomes, <-outcomes); !errors.Is(err, errAbandoned) {
			t.Errorf("got %v", err)
		}
		must(e.Write(t.Context(), put("next", "good")))
		wantKeys(t, e, "next")
	})
}

func TestEachWriteWaitsFiveSecondsForAnotherProgramsLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := open(t)
		holder := must(sqlite.Open(e.Path, sqlite.ReadWrite))
		defer holder.Close()
		if err := holder.Exec(`BEGIN IMMEDIATE`); err != nil {
			t.Fatal(err)
		}
		for i := range 6 {
			go func() {
				start := time.Now()
				_, err := e.WriteAlone(context.Background(), put("a", "good"))
				if waited := time.Since(start); !errors.Is(err, ErrLocked) || waited < lockWait || waited > lockWait+2*maxLockPause {
					t.Errorf("write %d ended after %s with %v", i, waited, err)
				}
			}()
			time.Sleep(300 * time.Millisecond)
		}
		time.Sleep(time.Minute)
	})
}

func TestTheFeedIsBoundedAndAnOldCursorIsRefused(t *testing.T) {
	e := open(t)
	old := must(e.Write(t.Context(), put("a", "good"))).Cursor
	last := must(e.Write(t.Context(), func(t *Txn) error {
		t.Feed(Change{Table: notesTable})
		t.state.Cursor += maxFeed + feedSlack // as many changes would
		t.Feed(Change{Table: notesTable})
		return nil
	})).Cursor
	err := e.Readers.Snapshot(func(v *View) error {
		for _, cursor := range []int64{old, last + 1, -5} {
			if _, err := v.Changes(cursor, 10); !errors.Is(err, ErrCursor) {
				t.Errorf("the cursor %d gives %v", cursor, err)
			}
		}
		changes, err := v.Changes(last-1, 10)
		if len(changes) != 1 || v.Number(`SELECT count(*) FROM _feed`) != 1 {
			t.Errorf("the feed ends with %+v", changes)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestAFileThatWasMovedAsideIsNeverOverwritten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "catalog.db")
	for _, name := range []string{".old", ".old.2", ".old.3"} {
		if err := os.WriteFile(path, []byte(name), 0o600); err != nil {
			t.Fatal(err)
		}
		if kept := must(MoveAside(path, ".old")); kept != path+name || string(must(os.ReadFile(path+".old"))) != ".old" {
			t.Errorf("the file was kept as %s", kept)
		}
	}
	if kept := must(MoveAside(path, ".old")); kept != "" {
		t.Errorf("a missing file was kept as %s", kept)
	}
}
