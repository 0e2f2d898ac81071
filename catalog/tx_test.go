package catalog

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestATransactionReadsItsOwnPuts(t *testing.T) {
	ams, sjc := pair(t)
	ams.update(func(tx *Tx) error {
		put := must(tx.PutSandbox(sample("a")))
		if got := must(tx.Sandbox("a")); got.ETag != put.ETag || got.Life != put.Life {
			t.Errorf("put %+v, and read %+v", put, got)
		}
		must(tx.PutSandbox(sample("b")))
		must(tx.PutSandbox(sample("c")))
		return errors.Join(tx.PutLink(Link{TokenSHA256: someHash, Sandbox: "c", Port: 3000, Expires: time.Now()}), tx.DeleteSandbox("b"))
	})
	sjc.apply(ams, ams.take()...)
	sjc.wantIDs("a", "c", "web")
}

func TestACallThatFailsAfterItsPutsLeavesNothingInASharedCommit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, sjc := pair(t)
		before, release := ams.Replica().Cursor(), make(chan struct{})
		go ams.update(func(*Tx) error { <-release; return nil }) // the others queue up behind this
		synctest.Wait()
		errChangedMind := errors.New("changed its mind")
		for _, call := range []struct {
			ids []string
			err error
		}{{[]string{"a"}, nil}, {[]string{"x"}, errChangedMind}, {[]string{"b", "c"}, nil}, {[]string{"y", "z"}, errChangedMind}, {[]string{"d"}, nil}} {
			go func() {
				_, err := ams.Update(t.Context(), func(tx *Tx) error {
					for _, id := range call.ids {
						must(tx.PutSandbox(sample(id)))
					}
					return call.err
				})
				if !errors.Is(err, call.err) {
					t.Errorf("%s: got %v", call.ids, err)
				}
			}()
			synctest.Wait()
		}
		close(release)
		synctest.Wait()

		ams.wantIDs("a", "b", "c", "d", "web")
		sjc.pull(ams) // which goes by _writes
		sjc.wantIDs("a", "b", "c", "d", "web")
		var fed []string
		for _, c := range must(ams.Changes(before, 0)) {
			fed = append(fed, c.Key)
		}
		if !slices.Equal(fed, []string{"a", "b", "c", "d"}) {
			t.Errorf("the feed has %q", fed)
		}
	})
}
