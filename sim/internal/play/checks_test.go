package play_test

import (
	"context"
	"database/sql"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	_ "modernc.org/sqlite"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/play"
	"github.com/sandmesh/sandmesh/sim/internal/report"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
	"github.com/sandmesh/sandmesh/sim/internal/virtual"
)

const (
	pair   = "probe = \"0s\"\nregions = [{ name = \"ams\", edges = 1, workers = 1 }]\n"
	worker = 1 // its index in a pair
)

// A saboteur is a world that tampers with a node's files before it starts again.
type saboteur struct {
	*virtual.World
	tamper func(w *virtual.World, node int) error
}

func (s saboteur) Start(ctx context.Context, node int) (*play.Boot, error) {
	if err := s.tamper(s.World, node); err != nil {
		return nil, err
	}
	return s.World.Start(ctx, node)
}

// run plays a scenario, and returns the checks that it broke and its text report.
func run(t *testing.T, file string, tamper func(*virtual.World, int) error) (broken []ledger.Check, text string) {
	t.Helper()
	s, err := scenario.Parse("test", []byte(file))
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		world := virtual.New(s, t.TempDir(), slog.New(slog.DiscardHandler))
		defer world.Close()
		result, err := play.Run(t.Context(), s, saboteur{world, tamper}, new(play.Progress))
		if err != nil {
			t.Fatal(err)
		}
		var out strings.Builder
		if err := report.Text(&out, result); err != nil {
			t.Fatal(err)
		}
		broken, text = result.Broken, out.String()
	})
	return broken, text
}

func wantBroken(t *testing.T, file string, tamper func(*virtual.World, int) error, says string, want ...ledger.Check) {
	t.Helper()
	if broken, text := run(t, file, tamper); !slices.Equal(broken, want) || !strings.Contains(text, says) {
		t.Errorf("want %q broken, with %q:\n%s", want, says, text)
	}
}

func noTampering(*virtual.World, int) error { return nil }

// claimToHaveSynced gives a node the worker's version vector without the writes
// that it stands for, as a sync that skipped them would.
func claimToHaveSynced(w *virtual.World, node int) error {
	db, err := sql.Open("sqlite", w.Dir(node).Path(datadir.CatalogFile))
	if err != nil {
		return err
	}
	defer db.Close()
	_, err = db.Exec("ATTACH ? AS peer; REPLACE INTO main._origins SELECT * FROM peer._origins", w.Dir(worker).Path(datadir.CatalogFile))
	return err
}

const missesADelete = pair + `steps = [
	{ at = "0s", publish = { id = "web", worker = "ams-worker-1" } },
	{ at = "1s", kill = "ams-edge-1" },
	{ at = "2s", unpublish = { id = "web" } },
]`

func TestAnHonestRestartBreaksNoCheck(t *testing.T) {
	wantBroken(t, missesADelete, noTampering, "PASS")
}

func TestADroppedTombstoneIsCaught(t *testing.T) {
	wantBroken(t, missesADelete, claimToHaveSynced, "web was deleted, but is running on ams-worker-1", ledger.Agreement, ledger.Deletion)
}

func TestASkippedSyncIsCaught(t *testing.T) {
	wantBroken(t, pair+`steps = [
		{ at = "1s", kill = "ams-edge-1" },
		{ at = "2s", publish = { id = "web", worker = "ams-worker-1" } },
	]`, claimToHaveSynced, "but ams-edge-1 holds nothing", ledger.Agreement, ledger.Durability)
}

func TestAWriterThatHidesSignedRowsIsCaughtAndMendedByARestart(t *testing.T) {
	const lies = `{ at = "1s", lie = "ams-worker-1" }, `
	wantBroken(t, pair+`steps = [`+lies+`]`, noTampering, "in the signed records, secret/ca is", ledger.Agreement)
	wantBroken(t, pair+`steps = [`+lies+`{ at = "2s", restart = "ams-worker-1" }]`, noTampering, "PASS")
}

func TestAWriteThatNeverReachedTheDiskIsCaught(t *testing.T) {
	loseTheCatalog := func(w *virtual.World, node int) error { return os.Remove(w.Dir(node).Path(datadir.CatalogFile)) }
	wantBroken(t, pair+`steps = [
		{ at = "1s", partition = [["ams-edge-1"], ["ams-worker-1"]] },
		{ at = "2s", publish = { id = "web", worker = "ams-worker-1" } },
		{ at = "3s", restart = "ams-worker-1" },
	]`, loseTheCatalog, "web on ams-worker-1 went back from running", ledger.Durability)
}

func TestAWrongRouteIsCaught(t *testing.T) {
	wantBroken(t, pair+`steps = [
		{ at = "0s", publish = { id = "web", worker = "ams-worker-1", target = "10.8.0.2" } },
		{ at = "0s", publish = { id = "vault", worker = "ams-worker-1", target = "10.8.0.3" } },
		{ at = "1s", sql = { on = "ams-worker-1", statement = "UPDATE sandboxes SET target = '10.8.0.3' WHERE id = 'web'" } },
		{ at = "2s", expect = { edge = "ams-edge-1", sandbox = "web", status = 200 } },
	]`, noTampering, "a request for web through ams-edge-1 reached vault on ams-worker-1", ledger.Routing)
}

func TestARowThatTurnsPublicUnaskedIsCaught(t *testing.T) {
	makePublic := func(w *virtual.World, node int) error {
		db, err := sql.Open("sqlite", w.Dir(node).Path(datadir.CatalogFile))
		if err != nil {
			return err
		}
		defer db.Close()
		_, err = db.Exec("UPDATE sandboxes SET access = 'public'")
		return err
	}
	// A write that said "public", and was refused, excuses nothing afterwards.
	wantBroken(t, pair+`steps = [
		{ at = "1s", partition = [["ams-edge-1"], ["ams-worker-1"]] },
		{ at = "2s", publish = { id = "vault", worker = "ams-worker-1", on = "ams-edge-1", upsert = true }, may_fail = true },
		{ at = "10s", heal = true },
		{ at = "11s", publish = { id = "vault", worker = "ams-worker-1", token = "secret" } },
		{ at = "12s", kill = "ams-worker-1" },
		{ at = "13s", restart = "ams-worker-1" },
	]`, makePublic, "vault turned public on ams-worker-1", ledger.Privacy)
}

func TestEveryKindOfExpectationCanFail(t *testing.T) {
	file := pair + `steps = [
		{ at = "0s", publish = { id = "web", worker = "ams-worker-1", idle_timeout = "1s" } },
		{ at = "1s", traffic = { sandbox = "web", requests_per_second = 1, for = "1s" } },
		{ at = "1.01s", partition = [["ams-edge-1"], ["ams-worker-1"]] },
		{ at = "2s", traffic = { sandbox = "web", requests_per_second = 1, for = "1s" } },
		{ at = "2s", publish = { id = "late", worker = "ams-worker-1" } },
	`
	expectations := []string{
		`edge = "ams-edge-1", sandbox = "web", status = 200`,
		`edge = "ams-edge-1", sandbox = "web", status = 503, error = "paused"`,
		`converged = true`, `served = true`, `query = "SELECT count(*) FROM sandboxes", rows = [[2]]`, `ready = false`, `tombstones = 1`,
		`propagation_p99 = "1s"`, `edge_propagation_p99 = "1s"`, `bytes_per_second = 1`, `failed_requests = 0`, `declared_dead = 0`,
		`wakes = 1, sandbox = "web"`, `idle_within = "1ns", sandbox = "late"`, `activity_within = "1s"`, `totals_exact = true`,
	}
	for _, e := range expectations {
		file += `{ at = "30s", expect = { ` + e + " } },\n"
	}
	if broken, text := run(t, file+"]", noTampering); len(broken) > 0 || strings.Count(text, "FAIL: test:") != len(expectations) {
		t.Errorf("want %d failed expectations and no broken check:\n%s", len(expectations), text)
	}
}

func TestRequestsThatHangOrFindNoEdgeCountAsFailed(t *testing.T) {
	broken, text := run(t, pair+`steps = [
		{ at = "0s", publish = { id = "web", worker = "ams-worker-1", wake = true } },
		{ at = "1s", pause = { id = "web" } },
		{ at = "2s", traffic = { sandbox = "web", requests_per_second = 1, for = "1s" } },
		{ at = "3s", expect = { failed_requests = 0 } },
		{ at = "3s", measure = true },
		{ at = "3s", kill = "ams-edge-1" },
		{ at = "3s", traffic = { sandbox = "web", requests_per_second = 1, for = "1s" } },
		{ at = "40s", expect = { failed_requests = 0 } },
	]`, noTampering)
	for _, want := range []string{`FAIL: test:7: .*504 wake_timeout`, `FAIL: test:11: .*no running edge`} {
		if len(broken) > 0 || !regexp.MustCompile(want).MatchString(text) {
			t.Errorf("want %s, and no broken check:\n%s", want, text)
		}
	}
}

// The built-in scenarios and chaos are played by the command's tests, without the
// race detector. This puts whole nodes under it, with every kind of fault.
func TestWholeNodesUnderFaults(t *testing.T) {
	wantBroken(t, `network = { delay = "20ms", jitter = "5ms", repeat = 0.1, reorder = 0.1 }
	orchestrator = { resume = "100ms" }
	regions = [{ name = "ams", edges = 1, workers = 1 }, { name = "sjc", workers = 1 }]
	steps = [
		{ at = "0s", publish = { id = "web", worker = "sjc", idle_timeout = "1s", wake = true } },
		{ at = "0s", load = { writes_per_second = 2, for = "15s" } },
		{ at = "1s", traffic = { sandbox = "web", requests_per_second = 0.3, for = "20s", method = "POST" } },
		{ at = "2s", backup = "ams-worker-1" },
		{ at = "3s", skew = { node = "ams-worker-1", by = "1h" } },
		{ at = "4s", cut = { from = "ams", to = "sjc" } },
		{ at = "5s", restore = "ams-worker-1" },
		{ at = "12s", heal = true },
		{ at = "15s", readdress = "sjc-worker-1" },
	]`, noTampering, "PASS")
}

// A leaky world makes no cut, so its nodes know more than they could.
type leaky struct{ *virtual.World }

func (leaky) Cut(context.Context, []int, []int) error { return nil }

func TestANodeThatCallsItselfCurrentWhileCutOffIsCaught(t *testing.T) {
	s, err := scenario.Parse("test", []byte(pair+`steps = [
		{ at = "1s", partition = [["ams-edge-1"], ["ams-worker-1"]] },
		{ at = "30s", heal = true },
	]`))
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		world := virtual.New(s, t.TempDir(), slog.New(slog.DiscardHandler))
		defer world.Close()
		result, err := play.Run(t.Context(), s, leaky{world}, new(play.Progress))
		if err != nil || !slices.Equal(result.Broken, []ledger.Check{ledger.Currency}) {
			t.Errorf("got %+v, %v", result, err)
		}
	})
}
