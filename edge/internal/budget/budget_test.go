package budget

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// A user is a connection or a request that closes when it is evicted.
type user struct {
	Holder
	evicted atomic.Bool
}

func (u *user) Evict() { u.evicted.Store(true) }

func connect(b *Budget, client string, base int) *user {
	u := new(user)
	b.Open(&u.Holder, netip.MustParseAddr(client), base, u)
	return u
}

// ask starts a request, which is admitted unless sandbox is empty.
func (u *user) ask(sandbox string, size int) *user {
	r := new(user)
	u.OpenChild(&r.Holder, size, r)
	if sandbox != "" {
		r.Admit(sandbox)
	}
	return r
}

func evicted(users ...*user) (n int) {
	synctest.Wait()
	for _, u := range users {
		if u.evicted.Load() {
			n++
		}
	}
	return n
}

func repeat(n int, open func(i int) *user) (users []*user) {
	for i := range n {
		users = append(users, open(i))
	}
	return users
}

func TestOneAddressMayHaveEverythingWhileThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(Config{Memory: 100 * kib, Slots: 100})
		users := repeat(100, func(int) *user { return connect(b, "192.0.2.1", kib) })
		if n := evicted(users...); n != 0 {
			t.Errorf("%d were evicted", n)
		}
	})
}

func TestTheNeverAdmittedGiveWayFirstAndTheNewcomerNever(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var counted atomic.Int32
		b := New(Config{Slots: 10, Evicted: func(r Resource) { counted.Add(int32(r)) }})
		served := repeat(8, func(int) *user { u := connect(b, "192.0.2.1", 0); u.ask("web", 0); return u })
		oldest := connect(b, "192.0.2.2", 0)
		time.Sleep(time.Second)
		silent := connect(b, "192.0.2.2", 0)
		time.Sleep(newcomerTime)
		newcomer := connect(b, "192.0.2.2", 0)
		if evicted(oldest) != 1 || evicted(append(served, silent, newcomer)...) != 0 || counted.Load() != 1 || b.Used(Slots) != 10 {
			t.Errorf("the oldest silent connection was not the one to go; %d slots are used", b.Used(Slots))
		}
	})
}

func TestAVisitorInItsHandshakeOutlivesAFlood(t *testing.T) {
	for _, sandbox := range []string{"", "web"} {
		synctest.Test(t, func(t *testing.T) {
			b := New(Config{Slots: 20})
			flood := func(int) *user {
				time.Sleep(time.Millisecond)
				u := connect(b, "192.0.2.1", 0)
				u.ask(sandbox, 0)
				return u
			}
			repeat(50, flood)
			visitor := connect(b, "192.0.2.2", 0)
			repeat(500, flood)
			if evicted(visitor) != 0 {
				t.Errorf("a flood to %q has evicted the visitor", sandbox)
			}
		})
	}
}

func TestTheHeaviestClientOrSandboxGivesWay(t *testing.T) {
	for name, hog := range map[string]func(i int) (client, sandbox string){
		"one address, many sandboxes": func(i int) (string, string) { return "192.0.2.9", string(rune('a' + i)) },
		"one /64, many sandboxes": func(i int) (string, string) {
			return netip.AddrFrom16([16]byte{0x20, 1, 0xd, 0xb8, 9: byte(i)}).String(), string(rune('a' + i))
		},
		"many addresses, one sandbox": func(i int) (string, string) { return netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}).String(), "hog" },
	} {
		synctest.Test(t, func(t *testing.T) {
			b := New(Config{Memory: 16 * mib})
			// It is larger than any one of the hog's.
			download := connect(b, "192.0.2.1", 0).ask("web", 2*mib)
			hogs := repeat(100, func(i int) *user { client, sandbox := hog(i); return connect(b, client, 0).ask(sandbox, mib) })
			if evicted(download) != 0 || evicted(hogs...) < 86 || b.Used(Memory) > 16*mib {
				t.Errorf("%s: %d hogs and %d downloads were evicted, and %d bytes are held", name, evicted(hogs...), evicted(download), b.Used(Memory))
			}
		})
	}
}

func TestFiveThousandQuietStreamsOutliveEveryLoad(t *testing.T) {
	const base = 48 * kib
	for name, load := range map[string]func(b *Budget){
		"unfinished heads":  func(b *Budget) { connect(b, "192.0.2.9", base).Grow(60 * kib) },
		"waiting requests":  func(b *Budget) { connect(b, "192.0.2.9", base).ask("app", 17*kib) },
		"large heads":       func(b *Budget) { connect(b, "192.0.2.9", base).ask("app", 600*kib) },
		"idle connections":  func(b *Budget) { connect(b, "192.0.2.9", base).ask("app", 0).Close() },
		"from their office": func(b *Budget) { connect(b, "192.0.2.1", base).ask("app", 0).Grow(mib) },
	} {
		synctest.Test(t, func(t *testing.T) {
			b := New(Config{Memory: Share(512 * mib)})
			var honest []*user
			for range 5000 {
				u := connect(b, "192.0.2.1", base)
				honest = append(honest, u, u.ask("chat", kib))
			}
			for rounds := 0; rounds < 3; {
				before := b.Used(Memory)
				load(b)
				if b.Used(Memory) < before {
					rounds++
				}
			}
			if n := evicted(honest...); n != 0 {
				t.Errorf("%s: %d were evicted", name, n)
			}
		})
	}
}

func TestAConnectionOutlivesItsRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn := connect(New(Config{Memory: 16 * mib}), "192.0.2.1", 0)
		conn.Grow(2 * mib)
		requests := repeat(20, func(int) *user { return conn.ask("web", mib) })
		if evicted(conn) != 0 || evicted(requests...) != 6 {
			t.Errorf("%d connections and %d requests were evicted", evicted(conn), evicted(requests...))
		}
	})
}

func TestWhatIsOptionalEvictsNobody(t *testing.T) {
	u := connect(New(Config{Memory: 4 * mib}), "192.0.2.1", 0)
	if got := []bool{u.TryGrow(mib), u.TryGrow(mib), u.TryGrow(1)}; !slices.Equal(got, []bool{true, true, false}) {
		t.Errorf("TryGrow gave %v", got)
	}
}

func TestAnEvictionNeverHitsAHoldersNextUse(t *testing.T) {
	b := New(Config{Memory: 256 * kib, Slots: 6})
	var all sync.WaitGroup
	for seed := range uint64(8) {
		all.Go(func() {
			var (
				conn, request Holder
				open          atomic.Bool
			)
			random := rand.New(rand.NewPCG(seed, 0))
			for range 300 {
				b.Open(&conn, netip.AddrFrom4([4]byte{10, 0, 0, byte(seed)}), 8*kib, EvictFunc(func() {}))
				open.Store(true)
				conn.OpenChild(&request, kib, EvictFunc(func() {
					if !open.Load() {
						t.Error("a closed request was evicted")
					}
				}))
				request.Admit("web")
				request.Grow(random.IntN(300 * kib))
				request.Close()
				open.Store(false)
				conn.Close()
			}
		})
	}
	all.Wait()
	if b.Used(Memory) != 0 || b.Used(Slots) != 0 {
		t.Errorf("%d bytes and %d slots are left", b.Used(Memory), b.Used(Slots))
	}
}

func TestABusyConnectionWaitsForTheEvictedToGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(Config{Memory: 64 * mib})
		busy, quiet := connect(b, "192.0.2.1", 0), connect(b, "192.0.2.2", 0)
		requests := repeat(100, func(int) *user { return busy.ask("web", mib) })
		wantPace := func(u *user, want time.Duration) {
			t.Helper()
			start := time.Now()
			u.Pace()
			if took := time.Since(start); took != want {
				t.Errorf("waited %v, want %v", took, want)
			}
		}
		wantPace(quiet, 0)
		wantPace(busy, maxPace)
		for _, r := range requests {
			if evicted(r) == 1 {
				r.Close()
			}
		}
		wantPace(busy, 0)
	})
}
