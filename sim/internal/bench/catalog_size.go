package bench

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// fillBatch is the rows in one transaction, for the catalog and for the bare table alike.
const fillBatch = 10_000

// fleetRow is the i-th sandbox of a fleet of 1,000 workers. Its id sorts at random.
func fleetRow(i int) catalog.SandboxRow {
	sum := sha256.Sum256(fmt.Append(nil, i))
	hash := hex.EncodeToString(sum[:])
	return catalog.SandboxRow{
		ID: hash[:20], Worker: fmt.Sprint("worker-", i%1000), Ports: "[3000]", TokenSHA256: hash,
		Target: netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)}).String(),
	}
}

// fillCatalog writes the first rows of the fleet into the catalog of a node that is not running.
func fillCatalog(ctx context.Context, n *rig.Node, rows int) error {
	self, err := identity.Load(n.Dir)
	if err != nil {
		return err
	}
	store, err := catalog.Open(catalog.Config{Path: catalogPath(n), Self: self})
	if err != nil {
		return err
	}
	defer store.Close()
	for from := 0; from < rows && err == nil; from += fillBatch {
		_, err = store.Update(ctx, func(tx *catalog.Tx) (err error) {
			for i := from; i < min(rows, from+fillBatch) && err == nil; i++ {
				_, err = tx.PutSandbox(fleetRow(i))
			}
			return err
		})
	}
	return err
}

// A filledMesh is one node with every role, in one process, and a catalog of some size.
type filledMesh struct {
	*rig.Rig
	rows    int
	node    *rig.Node
	process *rig.Process
	api     *client.Client
	probe   *probeSandbox
	added   int // rows and nodes since it was filled
}

func (m *filledMesh) start(ctx context.Context, binary string) (err error) {
	if m.Rig, err = rig.New(rig.Config{Binary: binary}); err != nil {
		return err
	}
	if m.node, err = m.AddNode(ctx, rig.NodeSpec{Name: "first", Region: "here", Roles: "edge,worker"}); err != nil {
		return err
	}
	if err = fillCatalog(ctx, m.node, m.rows); err != nil {
		return err
	}
	if m.process, err = m.node.Serve(); err != nil {
		return err
	}
	m.api = client.Local(m.node.Dir)
	if err = m.node.WaitReady(ctx); err == nil {
		m.probe, err = publishProbe(ctx, m.api, m.node, m.node)
	}
	return err
}

func (m *filledMesh) close() {
	if m.probe != nil {
		m.probe.close()
	}
	if m.api != nil {
		m.api.Close()
	}
	if m.Rig != nil {
		m.Close()
	}
}

const (
	metricWrite    = "µs a write"
	metricLookup   = "µs a route lookup"
	metricRestart  = "s from restart to served"
	metricFill     = "s"
	metricResident = "MB resident at most"
)

// measureSize compares a catalog of a million sandboxes with one of ten thousand, and its first sync with bare inserts.
func measureSize(ctx context.Context, o Options) ([]Table, error) {
	dir, err := os.MkdirTemp("", "sandmesh-bench-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	binary, err := rig.FindBinary(ctx, dir)
	if err != nil {
		return nil, err
	}
	small, large := &filledMesh{rows: catalogScale(o, 10_000)}, &filledMesh{rows: catalogScale(o, 1_000_000)}
	var sizes []Contender
	for _, m := range []*filledMesh{small, large} {
		fmt.Fprintf(o.Log, "filling a catalog with %d sandboxes\n", m.rows)
		defer m.close()
		if err := m.start(ctx, binary); err != nil {
			return nil, err
		}
		sizes = append(sizes, Contender{Name: fmt.Sprint(m.rows, " sandboxes"), Run: func(ctx context.Context) (Sample, error) {
			return m.measureUse(ctx, catalogScale(o, 2000))
		}})
	}
	use, err := Comparison{
		Title: "One client, by the catalog's size", Metrics: []string{metricWrite, metricLookup, metricRestart}, Contenders: sizes,
		Ratios: []Ratio{
			{Metric: metricWrite, Of: sizes[1].Name, To: sizes[0].Name, AtMost: 2},
			{Metric: metricLookup, Of: sizes[1].Name, To: sizes[0].Name, AtMost: 2},
			{Metric: metricRestart, Of: sizes[1].Name, AtMost: 2},
		},
	}.Measure(ctx, o)
	if err != nil {
		return nil, err
	}

	const synced, bare, sorted = "first sync of a new node", "bare inserts", "bare inserts, sorted by id"
	insert := func(sort bool) func(context.Context) (Sample, error) {
		return func(ctx context.Context) (Sample, error) { return insertBare(ctx, dir, large.rows, sort) }
	}
	sync, err := Comparison{
		Title: fmt.Sprintf("Filling a file with %d sandboxes", large.rows), Metrics: []string{metricFill, metricResident}, Rounds: 1,
		Contenders: []Contender{{Name: synced, Run: large.measureFirstSync}, {Name: bare, Run: insert(false)}, {Name: sorted, Run: insert(true)}},
		Ratios: []Ratio{
			{Metric: metricFill, Of: synced, To: bare, AtMost: fullRunTarget(o, 4)},
			{Metric: metricFill, Of: synced, To: sorted},
			{Metric: metricResident, Of: synced, AtMost: 300},
		},
	}.Measure(ctx, o)
	return []Table{use, sync}, err
}

// measureUse times durable PUTs of new rows, the read that an edge makes when its cache misses, and a start after kill -9.
func (m *filledMesh) measureUse(ctx context.Context, writes int) (Sample, error) {
	each := func(start time.Time, n int) float64 { return time.Since(start).Seconds() * 1e6 / float64(n) }
	sample, start := Sample{}, time.Now()
	for range writes {
		c := fleetRow(m.rows + m.added)
		m.added++
		row := client.Sandbox{ID: c.ID, Worker: c.Worker, Target: c.Target, TokenSHA256: c.TokenSHA256, Ports: []client.Port{{Port: 3000}}}
		if _, err := m.api.Put(ctx, row, client.IfAbsent()); err != nil {
			return nil, err
		}
	}
	sample[metricWrite] = each(start, writes)

	ids := make([]string, 10*writes)
	for i := range ids {
		ids[i] = fleetRow(rand.N(m.rows)).ID
	}
	reader := catalog.OpenReader(catalogPath(m.node))
	start = time.Now()
	var err error
	for i := 0; i < len(ids) && err == nil; i++ {
		_, err = reader.Sandbox(ids[i])
	}
	sample[metricLookup] = each(start, len(ids))
	if err = errors.Join(err, reader.Close()); err != nil {
		return nil, err
	}

	m.process.Kill()
	start = time.Now()
	if m.process, err = m.node.Serve(); err != nil {
		return nil, err
	}
	if _, err = pollUntil(ctx, "the node serves again", time.Millisecond, func() bool { return m.probe.served(ctx) }); err != nil {
		return nil, err
	}
	sample[metricRestart] = time.Since(start).Seconds()
	return sample, m.node.WaitReady(ctx)
}

func (m *filledMesh) measureFirstSync(ctx context.Context) (Sample, error) {
	n, err := m.AddNode(ctx, rig.NodeSpec{Name: "new", Region: "here", Roles: "worker"})
	if err != nil {
		return nil, err
	}
	process, err := n.Serve("node")
	if err != nil {
		return nil, err
	}
	defer process.Kill()
	reader := catalog.OpenReader(catalogPath(n))
	defer reader.Close()
	took, err := pollUntil(ctx, "the new node is ready", 20*time.Millisecond, func() bool {
		ready, _ := reader.Ready() // an error is no readiness
		return ready
	})
	if err != nil {
		return nil, fmt.Errorf("%w\n%s", err, process.Log())
	}
	sample := Sample{metricFill: took.Seconds()}
	if usage, err := process.Usage(); err == nil { // only Linux tells
		sample[metricResident] = float64(usage.PeakResident) / 1e6
	}
	if got, err := reader.Count(catalog.Query{}); err != nil || got != int64(m.rows+m.added+1) {
		return nil, errors.Join(err, fmt.Errorf("the new node has %d sandboxes of %d", got, m.rows+m.added+1))
	}
	return sample, nil
}

// insertBare times the same rows into a table with no index but its key, with the catalog's own settings.
func insertBare(ctx context.Context, dir string, count int, sorted bool) (Sample, error) {
	rows := make([]catalog.SandboxRow, count)
	for i := range rows {
		rows[i] = fleetRow(i)
	}
	if sorted {
		slices.SortFunc(rows, func(a, b catalog.SandboxRow) int { return strings.Compare(a.ID, b.ID) })
	}
	dir, err := os.MkdirTemp(dir, "")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	const settings = "?_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)&_pragma=cache_size(-32768)&_pragma=wal_autocheckpoint(4000)"
	db, err := sql.Open("sqlite", "file:"+filepath.Join(dir, "bare.db")+settings)
	if err != nil {
		return nil, err
	}
	defer db.Close()
	db.SetMaxOpenConns(1) // so that BEGIN and the inserts meet
	if _, err := db.Exec(bareTable); err != nil {
		return nil, err
	}
	insert, err := db.Prepare(`INSERT INTO sandboxes VALUES (?, ?, ?, 'running', 1, '[3000]', 0, 'private', ?, '[]', 'mesh.test', NULL, 0, 0, 0, '{}')`)
	if err != nil {
		return nil, err
	}
	defer insert.Close()
	start := time.Now()
	for batch := range slices.Chunk(rows, fillBatch) {
		_, err := db.Exec(`BEGIN`)
		for i := 0; i < len(batch) && err == nil; i++ {
			_, err = insert.Exec(batch[i].ID, batch[i].Worker, batch[i].Target, batch[i].TokenSHA256)
		}
		if err == nil {
			_, err = db.ExecContext(ctx, `COMMIT`)
		}
		if err != nil {
			return nil, err
		}
	}
	return Sample{metricFill: time.Since(start).Seconds()}, nil
}
