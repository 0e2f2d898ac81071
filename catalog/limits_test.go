package catalog

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/activity"
)

// counting begins a statement that has the numbers from 1 to n in n(i).
func counting(n int) string {
	return fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d) `, n)
}

func TestAStatementsMemoryIsBounded(t *testing.T) {
	ams, _ := pair(t)
	ams.restart() // a start that checks the file has used temporary storage
	ams.maxMemory = 8 << 20
	sorted := counting(3000) + `SELECT max(length(v)) FROM (SELECT zeroblob(500000) || i AS v FROM n ORDER BY -i, v LIMIT 2999)`
	for _, sql := range []string{
		sorted,
		`UPDATE sandboxes SET idle_timeout = (` + sorted + `)`,
		counting(5000) + `SELECT count(*) FROM (SELECT DISTINCT printf('%0200d %d', a.i, b.i) FROM n a, n b)`, // which would spill to a file
	} {
		if _, err := ams.trySQL(sql); !errors.Is(err, ErrTooLarge) || !strings.Contains(err.Error(), "memory") {
			t.Errorf("%s: got %v", sql, err)
		}
	}
	ams.sql(counting(3000) + `SELECT sum(length(zeroblob(100000) || i)) FROM n`) // what is freed does not count
	ams.publish("next")
	ams.wantIDs("next", "web")
}

// With SQLite's own functions this runs for minutes, past any limit.
func TestSearchesInLargeValuesEnd(t *testing.T) {
	ams, _ := pair(t)
	long, half := strings.Repeat("a", maxSQLValue-9), strings.Repeat("a", maxSQLValue/2)+"b"
	set := strings.Repeat("b", maxSQLValue/2) + "a"
	ams.sql(`UPDATE sandboxes SET idle_timeout = instr(?1, ?2) + length(replace(?1, ?2, '')) + length(trim(?1, ?3))`, long, half, set)
	if got := ams.row("web").IdleTimeout; got != int64(len(long)) {
		t.Errorf("got %d", got)
	}
	if _, err := ams.trySQL(`SELECT ? LIKE ?`, long, "%"+half[:2000]); !errors.As(err, new(*SQLError)) {
		t.Errorf("a long pattern gives %v", err)
	}
}

func TestAStatementWithNoLoopMeetsTheTimeLimit(t *testing.T) {
	ams, _ := pair(t)
	ams.timeLimit = 20 * time.Millisecond
	_, err := ams.trySQL(`SELECT 0` + strings.Repeat(` + length(randomblob(1000000))`, 900))
	wantError(t, err, ErrTimeLimit)
}

func TestRowsAreCountedWhileTheyAreWritten(t *testing.T) {
	ams, _ := pair(t)
	ams.maxWrites, ams.timeLimit = 50, time.Hour // a busy machine must not meet the time limit first
	ams.maxMemory = 8 << 20                      // which the endless SELECT fills before it writes a row
	const insert = `INSERT INTO sandboxes (id, state) SELECT 's' || i, 'paused' FROM n`
	for _, rows := range []int{51, 1 << 40} {
		_, err := ams.trySQL(counting(rows) + insert)
		wantError(t, err, ErrTooLarge)
	}
	ams.wantIDs("web")
	ams.sql(counting(50) + insert)
}

// The fixed part of the limit is far too small for these rows, as it is for 250,000 at its real size.
func TestRowsThatAreWrittenRaiseTheMemoryLimit(t *testing.T) {
	ams, _ := pair(t)
	ams.timeLimit = time.Hour
	ams.sql(counting(3000) + `INSERT INTO sandboxes (id, state, labels) SELECT 's' || i, 'paused', json_object('note', printf('%0500d', i)) FROM n`)
	ams.maxMemory = 1 << 20
	ams.sql(`UPDATE sandboxes SET idle_timeout = 60`)
	ams.sql(`DELETE FROM sandboxes WHERE id <> 'web'`)
	ams.wantIDs("web")
}

// A slowContext makes SQL take virtual time, since a statement asks for its error at each tick.
type slowContext struct{ context.Context }

func (c slowContext) Err() error {
	time.Sleep(20 * time.Millisecond)
	return c.Context.Err()
}

func TestRowsThatAreWrittenRaiseTheTimeLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, _ := pair(t)
		ams.timePerWrite = time.Hour
		update := func(id string) error {
			_, err := ams.Exec(slowContext{t.Context()}, Statement{
				SQL: `UPDATE sandboxes SET wake = 1 WHERE id = ?;` + counting(20_000) + `SELECT count(*) FROM n`, Args: []any{id},
			})
			return err
		}
		wantError(t, update("missing"), ErrTimeLimit)
		ams.ok(update("web"))
	})
}

func TestALargeRequestGivesWayToOtherWrites(t *testing.T) {
	const insert = `INSERT INTO sandboxes (id, state) SELECT 's' || i, 'paused' FROM n;`
	revoke := func(ams, sjc *testNode) error {
		_, err := ams.Replica().Apply(context.Background(), sjc.cfg.Self.Member, sjc.take())
		return err
	}
	publish := func(ams, _ *testNode) error { return ams.tryPut(sample("next")) }
	countBytes := func(ams, _ *testNode) error {
		return ams.tables.activity.Update(context.Background(), func(*activity.Tx) error { return nil })
	}
	wake := func(ams, _ *testNode) error {
		web := ams.sandbox("web")
		return ams.RequestWake(context.Background(), WakeRequest{Sandbox: "web", Life: web.Life, Placement: web.Placement.Version})
	}
	collectTombstones := func(ams, _ *testNode) error { collect(ams); return nil }
	sweepLinks := func(ams, _ *testNode) error { return deleteExpiredLinks(context.Background(), ams.tables) }
	for name, c := range map[string]struct {
		rows           int
		slowStatements bool // or else it is slow to replicate its rows
		other          func(ams, sjc *testNode) error
		want           error
	}{
		"a revocation, while its statements run": {101, true, revoke, ErrTooLarge},
		"a revocation, while it replicates":      {101, false, revoke, ErrTooLarge},
		"a local write":                          {101, false, publish, ErrTooLarge},
		"a wake":                                 {101, false, wake, ErrTooLarge},
		"not to activity":                        {101, false, countBytes, nil},
		"not to the collection of tombstones":    {101, false, collectTombstones, nil},
		"not to the sweep":                       {101, false, sweepLinks, nil},
		"not if it has few rows":                 {100, false, revoke, nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ams, sjc := pair(t)
				ams.edit("web", func(c *SandboxRow) { c.State = "paused" })
				ams.link(someHash, time.Second)
				time.Sleep(linkGrace + time.Minute)
				sjc.unpublish("web")
				var slow atomic.Bool
				ams.cfg.Now = func() time.Time { // which each row asks for its stamp
					if slow.Load() {
						time.Sleep(100 * time.Millisecond)
					}
					return time.Now()
				}
				ams.restart()
				ams.manyWrites, ams.timeLimit = 100, time.Hour
				ctx, sql := t.Context(), counting(c.rows)+insert
				if c.slowStatements {
					ctx, sql = slowContext{ctx}, sql+counting(1<<30)+`SELECT count(*) FROM n`
				}
				slow.Store(!c.slowStatements)
				outcome := make(chan error, 1)
				go func() {
					_, err := ams.Exec(ctx, Statement{SQL: sql})
					outcome <- err
				}()
				time.Sleep(time.Second)
				start := time.Now()
				ams.ok(c.other(ams, sjc))
				waited := time.Since(start)
				wantError(t, <-outcome, c.want)
				stored := ams.count(`SELECT count(*) FROM sandboxes WHERE id <> 'web' AND state = 'paused'`)
				if c.want == nil && stored != int64(c.rows) || c.want != nil && (stored != 0 || waited > maxDelay+time.Second) {
					t.Errorf("%d of %d rows are stored, and the other write waited %s", stored, c.rows, waited)
				}
			})
		})
	}
}

func TestASandboxHasOnlySoManyLinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // where no time passes, however busy the machine
		ams, _ := pair(t)
		const insert = `REPLACE INTO links (token_sha256, sandbox, port, expires) SELECT printf('%064x', i), 'web', 3000, 5 FROM n`
		ams.sql(counting(maxLinks) + insert)
		ams.sql(`UPDATE links SET expires = 6 WHERE token_sha256 = printf('%064x', 1)`)
		_, err := ams.Update(t.Context(), func(tx *Tx) error {
			return tx.PutLink(Link{TokenSHA256: someHash, Sandbox: "web", Port: 3000, Expires: time.Now()})
		})
		wantError(t, err, ErrTooLarge)
		ams.sql(`DELETE FROM links WHERE expires = 6`)
		ams.link(someHash, time.Hour)
	})
}

func TestSQLMayBeWrappedInBeginAndCommit(t *testing.T) {
	ams, _ := pair(t)
	for _, sql := range []string{`BEGIN; DELETE FROM sandboxes`, `BEGIN; DELETE FROM sandboxes; ROLLBACK`, `BEGIN; DELETE FROM sandboxes; COMMIT; SELEKT`} {
		if _, err := ams.trySQL(sql); !errors.As(err, new(*SQLError)) {
			t.Errorf("%s: got %v", sql, err)
		}
	}
	ams.sql(`BEGIN; SELECT * FROM sandboxes; END`)
	ams.sql(`BEGIN IMMEDIATE TRANSACTION; UPDATE sandboxes SET wake = 1; COMMIT;`)
	if !ams.row("web").Wake {
		t.Error("the write was lost")
	}
}

func TestActivityForALifeThatNeverArrivesIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, sjc := pair(t)
		sjc.publish("late")
		sjc.publish("lost")
		sjc.countBytes(sjc.sandbox("late"), 7)
		sjc.countBytes(sjc.sandbox("lost"), 7)
		ams.hear(sjc)
		review := func(times int) {
			for range times {
				time.Sleep(time.Minute)
				ams.ok(ams.tables.activity.Update(t.Context(), (*activity.Tx).Review))
			}
		}
		review(3 * 60)
		ams.apply(sjc, sjc.take()[0])
		review(24 * 60)
		ams.wantBytes("late", 7)

		sjc.countBytes(sjc.sandbox("lost"), 8)
		ams.hear(sjc)
		if left := ams.count(`SELECT count(*) FROM _activity_entries WHERE sandbox = 'lost'`); left != 0 {
			t.Errorf("%d entries are left after a day", left)
		}
		time.Sleep(24 * time.Hour)
		review(1)
		if left := ams.count(`SELECT count(*) FROM _activity_reviews`); left != 0 {
			t.Errorf("%d reviews are left after two days", left)
		}
	})
}

func TestLastActiveReturnsFromAClockThatWasAhead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, sjc := pair(t)
		var skew atomic.Int64 // the running store reads it
		sjc.cfg.Now = func() time.Time { return time.Now().Add(time.Duration(skew.Load())) }
		sjc.restart()
		ams.run()
		sjc.run()
		time.Sleep(time.Second)
		skew.Store(int64(year))
		sjc.ok(sjc.Touch(t.Context(), "web"))
		ams.hear(sjc)
		synctest.Wait()
		skew.Store(0)
		time.Sleep(2 * time.Minute)
		for _, n := range []*testNode{ams, sjc} {
			if at := must(n.Reader().Activity("web")).LastActive; at.After(time.Now()) || time.Since(at) > 2*time.Minute {
				t.Errorf("%s says that it was last active at %s", n.cfg.Self.Name, at)
			}
		}
	})
}

func TestALongLoginURLIsRefusedForItsLength(t *testing.T) {
	if got := checkLoginURL("https://site.test/" + strings.Repeat("a", maxLoginURL)); got != "may have 2048 bytes" {
		t.Errorf("the reason is %q", got)
	}
}

func TestAMeshHasOnlySoManyDomainsAndEachCostsTheSame(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams := newMesh(t).writer("ams")
		allocations := func(prefix string, count int) uint64 {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			ams.sql(counting(count) + `INSERT INTO domains (name) SELECT '` + prefix + `' || i || '.test' FROM n`)
			runtime.ReadMemStats(&after)
			return after.Mallocs - before.Mallocs
		}
		const some = 50
		first := allocations("a", some)
		allocations("b", maxDomains-some-len(must(ams.Reader().Domains())))
		if last := allocations("c", some); last > 3*first {
			t.Errorf("the first %d domains took %d allocations, and the last %d", some, first, last)
		}
		_, err := ams.trySQL(`INSERT INTO domains (name) VALUES ('more.test')`)
		wantError(t, err, ErrTooLarge)
		ams.sql(`UPDATE domains SET dialect = 'e2b' WHERE name = 'a1.test'; DELETE FROM domains WHERE name = 'a2.test'`)
		ams.sql(`INSERT INTO domains (name) VALUES ('a2.test')`)
		if kept, stored := must(namingOf(ams.Reader())).domains, must(ams.Reader().Domains()); !reflect.DeepEqual(kept, stored) {
			t.Error("the domains in memory are not those of the file, in its order")
		}
	})
}

func TestAProjectHasOnlySoManyHosts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams := newMesh(t).writer("ams")
		ams.ok(ams.RaiseLevel(t.Context()))
		ams.sql(`INSERT INTO projects (name) VALUES ('acme')`)
		ams.sql(counting(maxHosts) + `INSERT INTO hosts (name, sandbox, port, project) SELECT 'h' || i || '.example', 'shop', 80, 'acme' FROM n`)
		ams.sql(`UPDATE hosts SET port = 81 WHERE name = 'h1.example'; INSERT INTO hosts (name, sandbox, port) VALUES ('own.example', 'other', 80)`)
		const insert = `INSERT INTO hosts (name, sandbox, port, project) VALUES ('more.example', 'shop', 80, 'acme')`
		for _, sql := range []string{insert, `UPDATE hosts SET project = 'acme' WHERE name = 'own.example'`} {
			_, err := ams.trySQL(sql)
			wantError(t, err, ErrTooLarge)
		}
		ams.sql(`DELETE FROM hosts WHERE name = 'h1.example'`)
		ams.sql(insert)
	})
}
