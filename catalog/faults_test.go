package catalog

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/schema"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

func (n *testNode) loseFile() {
	n.Close()
	n.ok(os.Remove(n.path))
}

func TestAFullDiskRefusesWritesByNameAndRecovers(t *testing.T) {
	testenv.Root(t)
	disk := t.TempDir()
	if out, err := exec.Command(testenv.Program(t, "mount"), "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk).CombinedOutput(); err != nil {
		testenv.Lacks(t, "the right to mount a tmpfs: "+string(out))
	}
	t.Cleanup(func() { _ = exec.Command("umount", "-l", disk).Run() }) // removing the folder fails if this did
	ams, sjc := pair(t)
	sjc.Close()
	sjc.cfg.Path, sjc.cfg.Volatile = filepath.Join(disk, "catalog.db"), false
	sjc.start()
	sjc.pull(ams)
	ballast := filepath.Join(disk, "ballast")
	if os.WriteFile(ballast, make([]byte, 2<<20), 0o600) == nil {
		t.Fatal("the disk did not fill")
	}

	wantError(t, sjc.tryPut(sample("refused")), ErrDiskFull)
	_, err := sjc.trySQL(`DELETE FROM sandboxes`)
	wantError(t, err, ErrDiskFull)
	ams.publish("remote")
	_, err = sjc.Replica().Apply(t.Context(), ams.self.Member, ams.take())
	wantError(t, err, ErrDiskFull)
	wantError(t, sjc.Status().Fault, ErrDiskFull)
	sjc.wantIDs("web")
	sjc.restart()
	sjc.wantIDs("web")

	sjc.ok(os.Remove(ballast))
	sjc.publish("taken")
	converge(ams, sjc)
	sjc.ok(sjc.Status().Fault)
	ams.wantIDs("remote", "taken", "web")
	sjc.wantIDs("remote", "taken", "web")
}

func TestAnOutsideLockDelaysWritesButNotReads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, _ := pair(t)
		ams.run()
		holder := ams.outsider()
		ams.ok(holder.Script(`BEGIN IMMEDIATE; INSERT INTO sandboxes (id, state) VALUES ('outside', 'paused')`))
		wantError(t, ams.tryPut(sample("refused")), ErrLocked)
		ams.wantIDs("web")

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := ams.Update(ctx, func(tx *Tx) error { return tx.DeleteSandbox("web") })
		wantError(t, err, context.DeadlineExceeded)

		time.AfterFunc(time.Second, func() { _ = holder.Script(`COMMIT`) }) // the last check shows whether it did
		ams.publish("delayed")
		ams.wantIDs("delayed", "outside", "web")
	})
}

func TestAFailedWriteDoesNotDisturbItsGroup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, sjc := pair(t)
		errChangedMind := errors.New("changed its mind")
		outcomes := make([]error, 4)
		ams.turn <- struct{}{} // all four queue up behind this
		for i := range outcomes {
			go func() {
				_, outcomes[i] = ams.Update(t.Context(), func(tx *Tx) error {
					if must(tx.PutSandbox(sample(fmt.Sprint("s", i)))); i%2 == 0 {
						return errors.Join(tx.DeleteSandbox("web"), errChangedMind)
					}
					return nil
				})
			}()
			synctest.Wait()
		}
		<-ams.turn
		synctest.Wait()
		if got := fmt.Sprint(outcomes); got != "[changed its mind <nil> changed its mind <nil>]" {
			t.Errorf("got %s", got)
		}
		sjc.apply(ams, ams.take()...)
		ams.wantIDs("s1", "s3", "web")
		sjc.wantIDs("s1", "s3", "web")
		if ams.Replica().Digest() != sjc.Replica().Digest() {
			t.Error("the undone writes left a gap")
		}
	})
}

func TestAPanickingWriteStrandsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ams, _ := pair(t)
		outcomes := make(chan error)
		ams.turn <- struct{}{}
		for range 2 {
			go func() {
				var err error
				defer func() { _ = recover(); outcomes <- err }() // as net/http does for a handler
				_, err = ams.Update(t.Context(), func(tx *Tx) error { panic(fmt.Sprint(tx.DeleteSandbox("web"))) })
			}()
		}
		synctest.Wait()
		<-ams.turn
		wantError(t, errors.Join(<-outcomes, <-outcomes), errAbandoned)
		ams.publish("next")
		ams.wantIDs("next", "web")
	})
}

func TestALostOrCorruptFileRefillsFromAPeer(t *testing.T) {
	overwrite := func(from int) func(*testNode) {
		return func(n *testNode) {
			n.Close()
			data := must(os.ReadFile(n.path))
			copy(data[from:], bytes.Repeat([]byte("garbage "), len(data)/8))
			n.ok(os.WriteFile(n.path, data, 0o600))
		}
	}
	for name, damage := range map[string]func(*testNode){"lost": (*testNode).loseFile, "header": overwrite(0), "pages": overwrite(5 * 4096)} {
		t.Run(name, func(t *testing.T) {
			ams, sjc := pair(t)
			damage(sjc)
			sjc.start()
			if status := sjc.Status(); sjc.Ready() || status.Recovered == "" {
				t.Errorf("the status is %+v", status)
			}
			sjc.pull(ams)
			sjc.wantIDs("web")
		})
	}
}

func TestDamageFoundWhileRunningEndsRun(t *testing.T) {
	ams, sjc := pair(t)
	outcome := sjc.run()
	conn := sjc.outsider()
	sjc.ok(conn.Script(`PRAGMA busy_timeout = 30000; UPDATE _rows SET data = x'01ff' WHERE key = 'web'`))
	_, err := sjc.Reader().Sandbox("web")
	wantError(t, err, ErrDamaged)
	wantError(t, <-outcome, ErrDamaged)
	sjc.restart()
	sjc.pull(ams)
	sjc.wantIDs("web")
}

func TestAFileDeletedWhileRunningEndsRunAndReadersServeOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, sjc := pair(t)
		sjc.cfg.Volatile = false
		sjc.restart()
		edge := OpenReader(sjc.path)
		defer edge.Close()
		must(edge.Sandbox("web"))
		sjc.ok(os.Remove(sjc.path))
		wantError(t, <-sjc.run(), ErrDamaged)
		must(edge.Sandbox("web"))
	})
}

func TestAFileThatIsNotOursIsLeftAlone(t *testing.T) {
	ams, _ := pair(t)
	stranger := newMesh(t).writer("stranger")
	backup := filepath.Join(t.TempDir(), "backup")
	stranger.ok(Backup(stranger.path, backup))
	wantError(t, Backup(ams.path, backup), fs.ErrExist)
	ams.Close()

	notes := filepath.Join(t.TempDir(), "notes")
	ams.ok(os.WriteFile(notes, bytes.Repeat([]byte("text "), 1000), 0o600))
	for from, want := range map[string]string{backup: "another mesh", notes: "no sandmesh catalog", notes + "x": "no such file"} {
		if err := Restore(ams.path, from, ams.self, false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := Open(Config{Path: backup, Self: ams.self}); err == nil || !strings.Contains(err.Error(), "another mesh") {
		t.Errorf("opening another mesh's file gives %v", err)
	}

	conn := ams.outsider()
	ams.ok(conn.Script(`PRAGMA user_version = 99; ALTER TABLE sandboxes ADD COLUMN later TEXT`))
	ams.start()
	ams.publish("next")
	ams.wantIDs("next", "web")
	ams.Close()
	ams.ok(conn.Script(`UPDATE _meta SET oldest = 99`))
	_, err := Open(ams.cfg)
	wantError(t, err, schema.ErrNewer)
	ams.cfg.Path = filepath.Join(t.TempDir(), "catalog.db")
	ams.start()
}

func TestALastSurvivorRestoresAlone(t *testing.T) {
	ams, _ := pair(t)
	backup := filepath.Join(t.TempDir(), "backup")
	ams.ok(Backup(ams.path, backup))
	ams.loseFile()
	ams.ok(Restore(ams.path, backup, ams.self, true))
	ams.start()
	ams.publish("next")
	ams.wantIDs("next", "web")
}

var kills = flag.Int("kills", 12, "how often to kill a writing process")

// A victim is what the process that gets killed is told.
type victim struct {
	Dir   string
	Round int
}

const victimVariable = "SANDMESH_TEST_VICTIM"

func TestMain(m *testing.M) {
	if order := os.Getenv(victimVariable); order != "" {
		var v victim
		if err := json.Unmarshal([]byte(order), &v); err != nil {
			panic(err)
		}
		v.writeUntilKilled()
	}
	m.Run()
}

// writeUntilKilled prints the id of each write once it is acknowledged.
func (v victim) writeUntilKilled() {
	store := must(Open(Config{Path: filepath.Join(v.Dir, "catalog.db"), Self: must(identity.Load(v.Dir))}))
	for client := range 8 {
		go func() {
			for i := 0; ; i++ {
				id := fmt.Sprintf("r%d-%d-%d", v.Round, client, i)
				must(store.Update(context.Background(), func(tx *Tx) error { _, err := tx.PutSandbox(sample(id)); return err }))
				fmt.Println(id)
			}
		}()
	}
	time.Sleep(time.Minute)
	os.Exit(1)
}

func TestEveryAcknowledgedWriteSurvivesAKillAndSpreads(t *testing.T) {
	m := newMesh(t)
	ams := m.writer("ams")
	n := m.unsynced(identity.Grant{Name: "victim", Roles: identity.Worker})
	dir := filepath.Dir(n.path)
	n.ok(n.self.Save(dir))
	n.pull(ams)
	n.Close()

	var acknowledged []string
	random := rand.New(rand.NewPCG(1, 1))
	for round := range *kills {
		cmd := exec.Command(must(os.Executable()))
		cmd.Env, cmd.Stderr = append(os.Environ(), victimVariable+"="+string(must(json.Marshal(victim{dir, round})))), os.Stderr
		lines := bufio.NewScanner(must(cmd.StdoutPipe()))
		ams.ok(cmd.Start())
		if !lines.Scan() {
			t.Fatalf("round %d wrote nothing", round)
		}
		time.AfterFunc(time.Duration(random.IntN(30_000))*time.Microsecond, func() { _ = cmd.Process.Kill() }) // Wait reports on it
		for more := true; more; more = lines.Scan() {
			acknowledged = append(acknowledged, lines.Text())
		}
		if err := cmd.Wait(); err == nil || cmd.ProcessState.Exited() {
			t.Fatalf("round %d ended by itself: %v", round, err)
		}
	}
	n.start()
	ams.pull(n)
	for _, id := range acknowledged {
		ams.row(id)
	}
	n.wantIDs(must(ams.Reader().SandboxIDs())...)
	t.Logf("%d kills, %d acknowledged writes", *kills, len(acknowledged))
}
