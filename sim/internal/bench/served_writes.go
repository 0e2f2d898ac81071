package bench

import (
	"context"
	"database/sql"
	"fmt"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	_ "modernc.org/sqlite" // the catalog's own engine

	"github.com/sandmesh/sandmesh/catalog/client"
)

// bareTable has the columns of sandboxes, and none of its checks, triggers or companions.
const bareTable = `CREATE TABLE sandboxes (id TEXT PRIMARY KEY, worker TEXT, target TEXT, state TEXT, generation INTEGER,
	ports TEXT, all_ports INTEGER, access TEXT, token_sha256 TEXT, ssh_keys TEXT, domain TEXT, app TEXT,
	idle_timeout INTEGER, wake INTEGER, max_connections INTEGER, labels TEXT) WITHOUT ROWID`

// runWrites compares durable, replicated writes through the API with one-row commits to a bare table.
func runWrites(ctx context.Context, o Options) error {
	span := 2 * time.Second
	if o.Quick {
		span = 200 * time.Millisecond
	}
	return withWrittenMesh(ctx, nil, func(m *writtenMesh) error {
		db, err := sql.Open("sqlite", "file:"+filepath.Join(m.Dir, "bare.db")+"?_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)")
		if err != nil {
			return err
		}
		defer db.Close()
		if _, err := db.ExecContext(ctx, bareTable); err != nil {
			return err
		}
		table, err := Comparison{
			Title:   fmt.Sprintf("New sandboxes from %d API clients until on disk on two nodes, and one-row commits to a bare table", apiClients),
			Metrics: []string{"rows/s"},
			Contenders: []Contender{
				{Name: "bare SQLite", Run: func(ctx context.Context) (Sample, error) { return m.bareRate(ctx, db, span) }},
				{Name: "API", Run: func(ctx context.Context) (Sample, error) { return m.apiRate(ctx, span, client.IfAbsent()) }},
				{Name: "API, asking first", Run: func(ctx context.Context) (Sample, error) { return m.apiRate(ctx, span) }},
			},
			Ratios: []Ratio{{Metric: "rows/s", Of: "API", To: "bare SQLite", AtLeast: 0.5}, {Metric: "rows/s", Of: "API, asking first", To: "API"}},
		}.Measure(ctx, o)
		if err != nil {
			return err
		}
		return o.Print("writes", table)
	})
}

func (m *writtenMesh) bareRate(ctx context.Context, db *sql.DB, span time.Duration) (Sample, error) {
	insert, err := db.PrepareContext(ctx, `INSERT INTO sandboxes
		VALUES (?, ?, ?, 'running', 1, '[3000]', 0, 'private', ?, '[]', 'mesh.test', NULL, 0, 0, 0, '{}')`)
	if err != nil {
		return nil, err
	}
	defer insert.Close()
	start, rows := time.Now(), 0
	for ; time.Since(start) < span; rows++ {
		row := m.newRow()
		// A context would cost the driver a goroutine for each row.
		if _, err := insert.Exec(row.ID, row.Worker, row.Target, row.TokenSHA256); err != nil {
			return nil, err
		}
	}
	return Sample{"rows/s": float64(rows) / time.Since(start).Seconds()}, nil
}

// apiRate stops its clock only when the other node has every row. A PUT that does not say that it creates first asks that node for the id.
func (m *writtenMesh) apiRate(ctx context.Context, span time.Duration, options ...client.Option) (Sample, error) {
	start, before := time.Now(), m.rows.Load()
	var clients errgroup.Group
	for range apiClients {
		clients.Go(func() error {
			for time.Since(start) < span {
				if _, err := m.api.Put(ctx, m.newRow(), options...); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if err := clients.Wait(); err != nil {
		return nil, err
	}
	err := m.settle(ctx)
	return Sample{"rows/s": float64(m.rows.Load()-before) / time.Since(start).Seconds()}, err
}
