package routes

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/sandmesh/sandmesh/catalog"
)

func TestARowThatChangesWhileItIsReadIsNotRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rows := make(chan string)
		m := newMemo(8, func() {}, func(string) (string, error) { return <-rows, nil })
		var readers sync.WaitGroup
		for range 3 {
			readers.Go(func() { _, _ = m.get("web") })
		}
		synctest.Wait()
		m.forget("web")
		rows <- "old" // once, for all three
		readers.Wait()

		go func() { rows <- "new" }()
		if got, _ := m.get("web"); got != "new" {
			t.Fatalf("got the %s row", got)
		}
	})
}

func TestAbsenceIsRememberedWithinTheBoundAndFailureIsNot(t *testing.T) {
	var reads int
	m := newMemo(2, func() { reads++ }, func(key string) (string, error) {
		if key == "broken" {
			return "", errors.New("disk error")
		}
		return "", catalog.ErrNotFound
	})
	for i, step := range []struct {
		key   string
		reads int
	}{{"a", 1}, {"a", 1}, {"broken", 2}, {"broken", 3}, {"b", 4}, {"c", 5}, {"a", 6}} {
		if _, err := m.get(step.key); err == nil || reads != step.reads {
			t.Errorf("step %d: %v after %d reads, want %d", i, err, reads, step.reads)
		}
	}
}

func TestAKeyThatNoRowCanHaveTakesNoMemory(t *testing.T) {
	m := newMemo(2, func() {}, func(string) (string, error) { return "", catalog.ErrNotFound })
	if _, err := m.get(strings.Repeat("a", maxKey+1)); !errors.Is(err, catalog.ErrNotFound) || !m.empty() {
		t.Errorf("got %v, and the memo is empty: %t", err, m.empty())
	}
}
