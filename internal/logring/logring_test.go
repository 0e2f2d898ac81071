package logring

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"
	"unsafe"
)

type clock struct{ time.Time }

func (c *clock) now() time.Time { return c.Time }

func newRing() (*Ring, *clock) {
	c := &clock{time.Date(2026, 3, 2, 10, 0, 0, 0, time.UTC)}
	return New(c.now), c
}

func add(r *Ring, n int, sandbox string, status int) {
	for range n {
		r.Add(&Entry{Kind: Request, Sandbox: sandbox, Status: status})
	}
}

func count(r *Ring, q Query) int {
	q.Limit = MaxLimit
	return len(r.Read(q, 0).Entries)
}

func TestEveryFieldComesBack(t *testing.T) {
	r, c := newRing()
	var e Entry
	for field, value := range reflect.ValueOf(&e).Elem().Fields() {
		switch {
		case value.Kind() == reflect.String:
			value.SetString(field.Name)
		case value.CanInt():
			value.SetInt(int64(field.Index[0]))
		case value.CanUint():
			value.SetUint(443)
		case value.CanFloat():
			value.SetFloat(float64(field.Index[0]) + 0.5)
		}
	}
	e.Node, e.Time = "", c.Time
	r.Add(&e)
	if got := r.Read(Query{Limit: 1}, 0).Entries; len(got) != 1 || got[0] != e {
		t.Errorf("got %+v\nwant %+v", got, e)
	}
}

func TestABusySandboxPushesOutOnlyItsOwn(t *testing.T) {
	r, c := newRing()
	add(r, 100, "quiet", 502)
	add(r, 100, "quiet", 200)
	add(r, 3*poolSize, "busy", 200)
	add(r, 3*poolSize, "busy", 502)
	add(r, 3*poolSize, "", 503)
	if n := count(r, Query{Sandbox: "quiet"}); n != 200 {
		t.Errorf("%d of the quiet sandbox's 200 entries are left", n)
	}

	c.Time = c.Add(protectedSuccesses)
	add(r, poolSize, "busy", 200)
	if all, failed := count(r, Query{Sandbox: "quiet"}), count(r, Query{Sandbox: "quiet", Errors: true}); all != 100 || failed != 100 {
		t.Errorf("later it has %d entries and %d failures, want its 100 failures alone", all, failed)
	}
}

func TestAStrangerWhoIsRefusedEverywherePushesOutNoFault(t *testing.T) {
	r, c := newRing()
	add(r, 100, "box-0", 502)
	c.Time = c.Add(time.Second)
	for i := range 3 * poolSize {
		for _, e := range []Entry{{Status: 401, Error: "token_required"}, {Status: 503, Error: "paused"}, {Status: 499, Error: "client_gone"}} {
			e.Kind, e.Sandbox, e.Hop = Request, fmt.Sprint("box-", i), "edge"
			r.Add(&e)
		}
	}
	if n := count(r, Query{Sandbox: "box-0"}); n != 100 {
		t.Errorf("%d of 100 faults are left", n)
	}
	if first := r.Tallies(time.Minute)[0]; first.Status != 502 || first.Count != 100 {
		t.Errorf("the first tally is %+v", first)
	}
}

func TestACursorTellsNothingOfOtherProjects(t *testing.T) {
	cursorAmong := func(others int) uint64 {
		r, c := newRing()
		for _, project := range slices.Concat(slices.Repeat([]string{"blue"}, others), []string{"red"}, slices.Repeat([]string{"blue"}, others)) {
			c.Time = c.Add(time.Microsecond)
			if project == "red" {
				c.Time = c.Truncate(time.Hour).Add(time.Second)
			}
			r.Add(&Entry{Project: project})
		}
		return r.Read(Query{Project: "red", Limit: 1}, 0).Cursor
	}
	if alone, crowded := cursorAmong(0), cursorAmong(100); alone != crowded {
		t.Errorf("the cursor is %d, but %d beside another project", alone, crowded)
	}
}

func TestAFollowerIsToldOfEntriesThatWereOverwritten(t *testing.T) {
	r, _ := newRing()
	for i := range poolSize {
		add(r, 1, fmt.Sprint("box-", i), 200)
	}
	add(r, 1, "busy", 200)
	q := Query{Sandbox: "busy", Limit: MaxLimit}
	page := r.Read(q, 0)
	for _, burst := range []int{fairShare, 100, fairShare} {
		add(r, burst, "busy", 200)
		page = r.Read(q, page.Cursor)
		if page.More != (burst == 100) || page.More != (len(page.Entries) < burst) {
			t.Errorf("of %d entries it got %d, and More is %t", burst, len(page.Entries), page.More)
		}
	}
}

func TestARingTakesAboutWhatTheManualSays(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	newRing()
	runtime.ReadMemStats(&after)
	if took := after.TotalAlloc - before.TotalAlloc; took < 6<<20 || took > 8<<20 {
		t.Errorf("it takes %d bytes, want about 7 MiB", took)
	}
}

func TestANewSandboxGetsItsShareOfARingFullOfOthers(t *testing.T) {
	r, _ := newRing()
	for i := range 2 * poolSize {
		add(r, 1, fmt.Sprint("box-", i), 502)
	}
	add(r, 1000, "new", 502)
	if n := count(r, Query{Sandbox: "new"}); n != fairShare+1 {
		t.Errorf("it has %d entries, want %d", n, fairShare+1)
	}
}

func TestPoolAgreesWithItsRulesSpelledOut(t *testing.T) {
	const size, protected = 100, 300
	type entry struct{ key, seq uint64 }
	random, p := rand.New(rand.NewPCG(1, 2)), newPool(size, protected)
	var model []entry
	for seq := uint64(1); seq < 5000; seq++ {
		key := random.Uint64N([]uint64{2, 4, 200}[seq/200%3])
		if len(model) == size {
			counts, victim := map[uint64]int{}, 0
			for _, e := range model {
				counts[e.key]++
			}
			for i, e := range model {
				if n := counts[e.key]; n > fairShare && n > counts[model[victim].key] && seq-model[0].seq < protected {
					victim = i
				}
			}
			model = slices.Delete(model, victim, victim+1)
		}
		model = append(model, entry{key, seq})
		p.add(key, seq, int64(seq)).time = int64(seq)

		var got []entry
		for at := p.slots[0].newer; at != 0; at = p.slots[at].newer {
			got = append(got, entry{p.holders[p.slots[at].holder].key, p.slots[at].seq})
		}
		if !slices.Equal(got, model) {
			t.Fatalf("after %d entries the pool has\n%v, want\n%v", seq, got, model)
		}
	}
}

func TestQueriesSelectAndCursorsResume(t *testing.T) {
	r, c := newRing()
	r.Add(&Entry{Kind: Request, RequestID: "a", Project: "red", Sandbox: "web-1", App: "web", TraceID: "t", Status: 404})
	r.Add(&Entry{Kind: Request, RequestID: "b", Project: "blue", Sandbox: "db", Error: "port_closed"})
	r.Add(&Entry{Kind: Egress, RequestID: "c", Project: "red", Sandbox: "web-1", Verdict: Reported})
	r.Add(&Entry{Kind: Request, RequestID: "d", Status: 200, Error: "client_gone"})
	ids := func(page Page) (text string) {
		for _, e := range page.Entries {
			text += e.RequestID
		}
		return text
	}
	for q, want := range map[Query]string{
		{}: "dcba", {Errors: true}: "cb", {Kind: Egress}: "c", {Project: "red"}: "ca", {Sandbox: "web"}: "a", {Sandbox: "web-1"}: "ca",
		{RequestID: "t"}: "a", {RequestID: "b"}: "b", {RequestID: "b", Project: "red"}: "",
	} {
		q.Limit = 10
		if got := ids(r.Read(q, 0)); got != want {
			t.Errorf("%+v selects %q, want %q", q, got, want)
		}
	}
	page := r.Read(Query{Limit: 2}, 0)
	if ids(page) != "dc" || !page.More {
		t.Errorf("a page of two is %+v", page)
	}
	c.Time = c.Add(time.Second)
	for _, ring := range []*Ring{r, New(c.now)} {
		ring.Add(&Entry{RequestID: "e"})
		if got := ids(ring.Read(Query{Limit: 10}, page.Cursor)); got != "e" {
			t.Errorf("after the cursor come %q", got)
		}
	}
}

func TestAddingAllocatesNothing(t *testing.T) {
	r, _ := newRing()
	names := make([]string, 3*poolSize)
	for i := range names {
		names[i] = fmt.Sprint("box-", i)
	}
	i := 0
	if n := testing.AllocsPerRun(len(names)-1, func() { add(r, 1, names[i], 502); i++ }); n != 0 {
		t.Errorf("%v allocations for each entry", n)
	}
	if size := unsafe.Sizeof(slot{}); size != 512 {
		t.Errorf("a slot has %d bytes", size)
	}
}

func FuzzLongStringsAreCutAndKeysAreNot(f *testing.F) {
	f.Add("/"+strings.Repeat("é", 400), "GET", "nothing listens")
	f.Add("/", strings.Repeat("M", 1000), strings.Repeat("m", 1000))
	f.Fuzz(func(t *testing.T, path, method, message string) {
		name := strings.Repeat("n", 63)
		e := Entry{
			Kind: Request, RequestID: strings.Repeat("i", 128), Project: name, Sandbox: name, App: name, TraceID: name[:32], Error: "too_many_connections",
			Path: path, Method: method, Message: message,
		}
		var r record
		r.pack(&e)
		got := r.unpack()
		for i, s := range got.texts() {
			whole := *e.texts()[i]
			if !strings.HasPrefix(whole, strings.TrimSuffix(*s, ellipsis)) || utf8.ValidString(whole) && !utf8.ValidString(*s) || i <= keyTexts && *s != whole {
				t.Errorf("%q became %q", whole, *s)
			}
		}
	})
}

func TestTalliesCountAgeOutAndSeeARecovery(t *testing.T) {
	r, c := newRing()
	closed := func(sandbox string) *Entry {
		return &Entry{Kind: Request, Sandbox: sandbox, Worker: "w", Port: 80, Status: 502, Error: "port_closed", Hop: "app"}
	}
	r.Add(closed("old"))
	c.Time = c.Add(time.Hour)
	r.Add(closed("mended"))
	r.Add(&Entry{Kind: Request, Sandbox: "mended", Worker: "w", Port: 80, Status: 200})
	r.Add(closed("broken"))
	c.Time = c.Add(time.Second)
	r.Add(closed("broken"))
	r.Add(&Entry{Kind: Request, Sandbox: "broken", Worker: "w", Port: 81, Status: 200})
	r.Add(&Entry{Kind: Egress, Sandbox: "broken", Verdict: Refused})
	want := []Tally{
		{Sandbox: "broken", Port: 80, Status: 502, Error: "port_closed", Hop: "app", Count: 2},
		{Sandbox: "mended", Port: 80, Status: 502, Error: "port_closed", Hop: "app", Count: 1, AgoMillis: 1000, Recovered: true},
	}
	if got := r.Tallies(time.Minute); !slices.Equal(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}

// BenchmarkAdd adds a usual entry to a full ring.
func BenchmarkAdd(b *testing.B) {
	for _, sandboxes := range []int{1, 100, 10_000} {
		b.Run(fmt.Sprint(sandboxes, " sandboxes"), func(b *testing.B) {
			r, names := New(time.Now), make([]string, sandboxes)
			for i := range names {
				names[i] = fmt.Sprint("box-", i)
			}
			e := Entry{
				Kind: Request, RequestID: "5d0c1f6e0b7a4c9e21f3a8b4", Client: "203.0.113.9", Protocol: "HTTP/2.0", Method: "GET", Path: "/api/items",
				Project: "default", Worker: "sjc-1", Port: 3000, Status: 200,
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				e.Sandbox = names[i%sandboxes]
				r.Add(&e)
			}
		})
	}
}
