package routes

import (
	"errors"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/sandmesh/sandmesh/catalog"
)

func TestARowThatChangesWhileItIsReadIsNotRemembered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rows := make(chan string)
		m := NewMemo(8, nil, func(string) (string, error) { return <-rows, nil })
		var readers sync.WaitGroup
		for range 3 {
			readers.Go(func() { _, _ = m.Get("web") })
		}
		synctest.Wait()
		m.Forget("web")
		rows <- "old" // once, for all three
		readers.Wait()

		go func() { rows <- "new" }()
		if got, _ := m.Get("web"); got != "new" {
			t.Fatalf("got the %s row", got)
		}
	})
}

func TestAbsenceIsRememberedWithinTheBoundAndFailureIsNot(t *testing.T) {
	var reads int
	m := NewMemo(2, nil, func(key string) (string, error) {
		reads++
		if key == "broken" {
			return "", errors.New("disk error")
		}
		return "", catalog.ErrNotFound
	})
	for i, step := range []struct {
		key   string
		reads int
	}{{"a", 1}, {"a", 1}, {"broken", 2}, {"broken", 3}, {"b", 4}, {"c", 5}, {"a", 6}} {
		if _, err := m.Get(step.key); err == nil || reads != step.reads {
			t.Errorf("step %d: %v after %d reads, want %d", i, err, reads, step.reads)
		}
	}
}

func TestAFloodOfUnknownNamesEvictsNoRow(t *testing.T) {
	var reads int
	m := NewMemo(2, strings.Clone, func(key string) (string, error) {
		if key != "web" {
			return "", catalog.ErrNotFound
		}
		reads++
		return "row", nil
	})
	for i := range 100 {
		if row, err := m.Get("web"); row != "row" || reads != 1 {
			t.Fatalf("got %q, %v after %d reads", row, err, reads)
		}
		for j := range 10 {
			_, _ = m.Get(strconv.Itoa(10*i + j))
		}
	}
}

func TestAKeyThatNoRowCanHaveTakesNoMemory(t *testing.T) {
	c, key := New(nil, nil), strings.Repeat("a", MaxKey+1)
	_, sandbox := c.Sandbox(key)
	_, host := c.Host(key)
	if !errors.Is(sandbox, catalog.ErrNotFound) || !errors.Is(host, catalog.ErrNotFound) || !c.sandboxes.Empty() || !c.hosts.Empty() {
		t.Errorf("got %v and %v, or the key was kept", sandbox, host)
	}
}
