package catalog

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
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
	n.ok(os.Remove(n.cfg.Path))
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
	_, err = sjc.Replica().Apply(t.Context(), ams.cfg.Self.Member, ams.take())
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

func TestALostOrCorruptFileRefillsFromAPeer(t *testing.T) {
	overwrite := func(from int) func(*testNode) {
		return func(n *testNode) {
			n.Close()
			data := must(os.ReadFile(n.cfg.Path))
			copy(data[from:], bytes.Repeat([]byte("garbage "), len(data)/8))
			n.ok(os.WriteFile(n.cfg.Path, data, 0o600))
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
		edge := OpenReader(sjc.cfg.Path)
		defer edge.Close()
		must(edge.Sandbox("web"))
		sjc.ok(os.Remove(sjc.cfg.Path))
		wantError(t, <-sjc.run(), ErrDamaged)
		must(edge.Sandbox("web"))
	})
}

func TestAFileThatIsNotOursIsLeftAlone(t *testing.T) {
	ams, _ := pair(t)
	stranger := newMesh(t).writer("stranger")
	backup := filepath.Join(t.TempDir(), "backup")
	stranger.ok(Backup(stranger.cfg.Path, backup))
	wantError(t, Backup(ams.cfg.Path, backup), fs.ErrExist)
	ams.Close()

	notes := filepath.Join(t.TempDir(), "notes")
	ams.ok(os.WriteFile(notes, bytes.Repeat([]byte("text "), 1000), 0o600))
	for from, want := range map[string]string{backup: "another mesh", notes: "no sandmesh catalog", notes + "x": "no such file"} {
		if _, err := Restore(ams.cfg.Path, from, ams.cfg.Self, false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := Open(Config{Path: backup, Self: ams.cfg.Self}); err == nil || !strings.Contains(err.Error(), "another mesh") {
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
	ams.ok(Backup(ams.cfg.Path, backup))
	ams.loseFile()
	must(Restore(ams.cfg.Path, backup, ams.cfg.Self, true))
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
	dir := filepath.Dir(n.cfg.Path)
	n.ok(n.cfg.Self.Save(dir))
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
