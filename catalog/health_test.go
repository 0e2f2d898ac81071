package catalog

import (
	"bytes"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

func TestDamageThatOnlyTheEdgeMeetsIsRepaired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, sjc := pair(t)
		sjc.durable()
		outcome := sjc.run()
		time.Sleep(time.Second)
		var page int64
		conn := sjc.outsider()
		sjc.ok(conn.Script(`PRAGMA wal_checkpoint(TRUNCATE)`))
		sjc.ok(conn.Each(`SELECT rootpage FROM sqlite_schema WHERE name = '_rows_by_owner'`, func(s *sqlite.Stmt) bool { page = s.Int(0); return false }))
		file := must(os.OpenFile(sjc.cfg.Path, os.O_WRONLY, 0))
		defer file.Close()
		must(file.WriteAt(make([]byte, 4096), (page-1)*4096))

		edge := OpenReader(sjc.cfg.Path)
		defer edge.Close()
		_, err := edge.Sandbox("web")
		wantError(t, err, ErrDamaged)
		wantError(t, <-outcome, ErrDamaged)
		sjc.restart()
		sjc.pull(ams)
		must(edge.Sandbox("web"))
	})
}

func TestADroppedTriggerIsPutBackAndWhatItMissedIsReplicated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, _ := pair(t)
		ams.edit("web", func(c *SandboxRow) { c.Access = "public" })
		ams.publish("gone")
		ams.link(someHash, time.Hour)
		ams.durable().run()
		time.Sleep(time.Second)
		conn := ams.outsider()
		ams.ok(conn.Script(`DROP TRIGGER _sandboxes_update; DROP TRIGGER _sandboxes_delete; DROP VIEW _check_sandbox;
			UPDATE sandboxes SET access = 'private'; DELETE FROM sandboxes WHERE id = 'gone'`))
		time.Sleep(2 * schemaInterval)
		synctest.Wait() // for the node's own commit at this instant
		ams.wantIDs("web")
		ams.wantLinks(1)

		ams.ok(conn.Script(`UPDATE sandboxes SET wake = 1`))
		time.Sleep(time.Second)
		if c := ams.row("web"); c.Access != "private" || !c.Wake {
			t.Errorf("the row is %+v", c)
		}
	})
}

func TestADeletedWALLosesNothing(t *testing.T) {
	for _, noticed := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			ams := newMesh(t).writer("ams").durable()
			edge := OpenReader(ams.cfg.Path)
			defer edge.Close()
			ams.publish("before")
			must(edge.Sandbox("before"))
			ams.ok(os.Remove(ams.cfg.Path + "-wal"))
			ams.ok(os.Remove(ams.cfg.Path + "-shm"))
			ams.publish("meanwhile")
			if noticed {
				wantError(t, <-ams.run(), ErrDamaged)
			}
			ams.restart()
			ams.publish("after")
			ams.wantIDs("after", "before", "meanwhile")
			must(edge.Sandbox("after"))
		})
	}
}

func TestAReaderThatPinsTheWALShowsInTheStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams := newMesh(t).writer("ams").durable()
		ams.run()
		reader := ams.outsider()
		ams.ok(reader.Script(`BEGIN; SELECT * FROM sandboxes`))
		ams.publish("web")
		ams.ok(os.Truncate(ams.cfg.Path+"-wal", 100<<20)) // as many more writes would
		time.Sleep(5 * time.Second)
		if got := ams.Status().PinnedWAL; got != 100<<20 {
			t.Errorf("the status says %d", got)
		}
		ams.ok(reader.Script(`COMMIT`))
		time.Sleep(5 * time.Second)
		if got := ams.Status().PinnedWAL; got != 0 {
			t.Errorf("after the reader has gone, the status says %d", got)
		}
	})
}

func TestAFollowerSaysOnceThatItCannotRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := t.TempDir() + "/catalog.db"
		if err := os.WriteFile(path, bytes.Repeat([]byte("garbage "), 1000), 0o600); err != nil {
			t.Fatal(err)
		}
		var log strings.Builder
		edge := OpenReader(path)
		edge.LogTo(slog.New(slog.NewTextHandler(&log, nil)))
		follow(t, edge, nil)(everything)
		if strings.Count(log.String(), "cannot read") != 1 {
			t.Errorf("the log says %s", &log)
		}
	})
}
