package ledger

import (
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
)

const ams, sjc, syd = 0, 1, 2

var everyone = []int{ams, sjc, syd}

func newLedger() *Ledger { return New([]string{"ams", "sjc", "syd"}) }

func clock(n uint64) catalog.Stamp { return catalog.Stamp{Clock: n} }

// row is a sandbox as the write at a clock inserted it.
func row(life uint64) State {
	return StateOf(catalog.Entry{Sandbox: &catalog.Sandbox{
		Life:      clock(life),
		Placement: catalog.Placement{Version: catalog.Version{Generation: 1, Stamp: clock(life)}, Worker: "w1"},
		Access:    catalog.Access{Stamp: clock(life), Public: true},
		Settings:  catalog.Settings{Stamp: clock(life)},
	}})
}

func tombstone(life uint64) State { return StateOf(catalog.Entry{Ended: clock(life)}) }

func (s State) placed(generation, at uint64, worker string) State {
	s.Placement = part[Place]{catalog.Version{Generation: generation, Stamp: clock(at)}, Place{Worker: worker}}
	return s
}

func (s State) private(at uint64) State {
	s.Access = part[Access]{catalog.Version{Stamp: clock(at)}, Access{}}
	return s
}

func checkOf(v *Violation) Check {
	if v == nil {
		return ""
	}
	return v.Check
}

func TestANodeOnlyMovesForward(t *testing.T) {
	for name, tt := range map[string]struct {
		shows []State
		want  Check // of the last
	}{
		"insert, delete, insert":               {[]State{row(1), tombstone(1), row(2)}, ""},
		"a tombstone is collected":             {[]State{row(1), tombstone(1), {}}, ""},
		"a higher generation of an old clock":  {[]State{row(1).placed(1, 9, "w1"), row(1).placed(2, 5, "w2")}, ""},
		"a lower generation of a newer clock":  {[]State{row(1).placed(2, 5, "w2"), row(1).placed(1, 9, "w1")}, Durability},
		"a move undoes private":                {[]State{row(1).private(2), row(1).placed(2, 3, "w2")}, Durability},
		"a row vanishes":                       {[]State{row(1), {}}, Durability},
		"an update beats a delete":             {[]State{tombstone(1), row(1).placed(2, 9, "w2")}, Deletion},
		"a row returns after collection":       {[]State{tombstone(1), {}, row(1)}, Deletion},
		"an older life follows a deleted life": {[]State{tombstone(2), row(1)}, Deletion},
		"one write has two values":             {[]State{row(1), row(1).placed(1, 1, "w2")}, Agreement},
	} {
		l := newLedger()
		var got Check
		for _, s := range tt.shows {
			if got != "" {
				t.Errorf("%s: broke %q too early", name, got)
			}
			got = checkOf(l.See(0, ams, "web", s))
		}
		if got != tt.want {
			t.Errorf("%s: broke %q, want %q", name, got, tt.want)
		}
	}
}

func TestANodeMayLearnOfARowThatOthersHaveDeleted(t *testing.T) {
	l := newLedger()
	l.See(0, ams, "web", tombstone(1))
	for _, s := range []State{{}, row(1), {}} { // the last by a full copy
		if v := l.See(0, sjc, "web", s); v != nil {
			t.Fatal(v.Text)
		}
		if got := l.Undeleted(everyone) != nil; got != s.Live() {
			t.Errorf("with %v on sjc, undeleted is %t", s, got)
		}
	}
}

func TestAgreeingOnOneOfTwoConcurrentWritesIsALoss(t *testing.T) {
	l := newLedger()
	l.See(0, syd, "web", row(1).private(2))
	for _, node := range everyone {
		l.See(0, node, "web", row(1).placed(2, 3, "w2"))
	}
	if l.Disagreement(everyone) != nil || checkOf(l.Lost(everyone)) != Durability {
		t.Errorf("disagreement %v, loss %v", l.Disagreement(everyone), l.Lost(everyone))
	}
}

func TestAReplacedDiskTakesOnlyWhatItAloneHeld(t *testing.T) {
	l := newLedger()
	l.See(0, ams, "alone", row(1))
	l.See(0, ams, "shared", row(2))
	l.See(0, sjc, "shared", row(2))
	l.Forget(ams)
	if l.Lost([]int{ams}) == nil {
		t.Error("the shared row is not missed")
	}
	l.See(0, ams, "shared", row(2))
	if v := l.Lost([]int{ams, sjc}); v != nil {
		t.Error(v.Text)
	}
}

func TestAWriteArrivesWithWhateverWinsOverIt(t *testing.T) {
	l := newLedger()
	moved := row(1).placed(2, 2, "w2")
	l.See(10, ams, "web", row(1))
	l.See(11, sjc, "web", row(1))
	l.See(20, ams, "web", moved)
	l.See(22, sjc, "web", moved)
	if _, ok := l.CaughtUp(25, everyone); ok {
		t.Error("caught up while syd has nothing")
	}
	l.See(50, syd, "web", moved)
	if got, want := l.Propagation(0, 99, everyone), []time.Duration{1, 2, 30, 40}; !slices.Equal(got, want) {
		t.Errorf("propagation %v, want %v", got, want)
	}
	if at, ok := l.CaughtUp(25, everyone); at != 50 || !ok {
		t.Errorf("caught up at %d, %t", at, ok)
	}
	if got, want := l.Lag(syd, 99, 4), []time.Duration{15, 40, 40, 0}; !slices.Equal(got, want) {
		t.Errorf("lag %v, want %v", got, want)
	}
}

func TestARowTurnsPublicOnlyWhileAWriteSaysSo(t *testing.T) {
	reopened := func(at uint64) State {
		s := row(1)
		s.Access.Version.Stamp = clock(at)
		return s
	}
	l := newLedger()
	see := func(node int, s State, want Check) {
		t.Helper()
		if got := checkOf(l.See(0, node, "web", s)); got != want {
			t.Errorf("%+v broke %q, want %q", s.Access, got, want)
		}
	}
	see(ams, row(1), "")
	see(ams, row(1).private(2), "")
	see(sjc, row(1), "") // it is only behind
	withdraw := l.AllowPublic("web")
	see(ams, reopened(3), "")
	withdraw()
	see(sjc, reopened(3), "")
	see(ams, row(1).private(4), "")
	l.AllowPublic("another")
	see(sjc, reopened(5), Privacy)
}

func TestANodeIsBehindAnotherOnlyByWhatThatHeldThen(t *testing.T) {
	l := newLedger()
	l.See(time.Second, ams, "web", row(1))
	l.See(2*time.Second, sjc, "web", row(1))
	l.See(5*time.Second, ams, "web", row(1).private(2))
	got := []bool{l.Behind(sjc, ams, 4*time.Second), l.Behind(sjc, ams, 5*time.Second), l.Behind(sjc, syd, time.Hour), l.Behind(syd, sjc, time.Hour)}
	if want := []bool{false, true, false, true}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestANodeThatMissedAWholeLifeIsBehindOnlySinceTheNextBegan(t *testing.T) {
	l := newLedger()
	l.See(time.Second, ams, "web", row(1))
	l.See(2*time.Second, ams, "web", tombstone(1))
	l.See(time.Minute, ams, "web", row(2))
	if before, after := l.Behind(sjc, ams, 30*time.Second), l.Behind(sjc, ams, time.Minute); before || !after {
		t.Errorf("behind before the second life: %t; after it: %t", before, after)
	}
}
