package virtual

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/sim/internal/play"
)

// maxGrown is the largest mesh that forms by gossip from empty catalogs. That
// costs a transaction for each pair of nodes: a million at 1,000 nodes.
const maxGrown = 64

// A larger mesh's nodes start startBatch at a time, which keeps the cores busy, and startGap apart.
// Each reads every node's row, and gives SQLite's cache back only once time has passed.
const (
	startBatch = 8
	startGap   = 20 * time.Millisecond
)

// startAll starts the nodes that seed has left.
func (w *World) startAll(ctx context.Context, boots []*play.Boot, progress func(string)) error {
	for batch := range slices.Chunk(w.machines, startBatch) {
		progress(fmt.Sprintf("forming the mesh: %d of %d nodes started", batch[0].index, len(boots)))
		var group errgroup.Group
		for _, m := range batch {
			group.Go(func() (err error) {
				boots[m.index], err = w.Start(ctx, m.index)
				return err
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		time.Sleep(startGap)
	}
	return nil
}

// seed leaves the enrolled nodes as if they had met before and then all been
// shut down. Each runs once, alone, to write its own row. The rows are merged in
// the founder's catalog, and every node is given a copy, with the gossip key.
func (w *World) seed(ctx context.Context, progress func(string)) error {
	founder := w.machines[0]
	founder.kill()
	w.Ended(0)
	if err := w.mergeRows(ctx, progress); err != nil {
		return err
	}
	for _, name := range []string{datadir.CatalogFile, gossip.KeyFile} {
		data, err := os.ReadFile(founder.dir.Path(name))
		for _, m := range w.machines[1:] {
			leftovers, _ := filepath.Glob(m.dir.Path(name) + "-*") // SQLite's; the pattern is well formed
			for _, path := range leftovers {
				err = errors.Join(err, os.Remove(path))
			}
			if err = errors.Join(err, os.WriteFile(m.dir.Path(name), data, 0o600)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *World) mergeRows(ctx context.Context, progress func(string)) error {
	founder := w.machines[0]
	self, err := identity.Load(string(founder.dir))
	if err != nil {
		return err
	}
	merged, err := catalog.Open(catalog.Config{Path: founder.dir.Path(datadir.CatalogFile), Self: self, Volatile: true, Proofs: w.proofs})
	if err != nil {
		return err
	}
	defer merged.Close() // which also empties its write-ahead log into the file
	for i, m := range w.machines[1:] {
		progress(fmt.Sprintf("forming the mesh: %d of %d nodes introduced", i+1, len(w.machines)))
		if err := w.introduce(ctx, m, merged.Replica()); err != nil {
			return fmt.Errorf("introduce %s: %w", m.Name, err)
		}
	}
	return nil
}

// introduce runs a node until it has written its own row, and syncs that into another catalog.
func (w *World) introduce(ctx context.Context, m *machine, to *catalog.Replica) error {
	boot, err := w.Start(ctx, m.index)
	if err != nil {
		return err
	}
	defer w.Ended(m.index)
	defer m.kill()
	defer boot.API.Close()

	store := m.store.Load()
	waiting, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for at := store.Cursor(); store.Replica().Head().Number == 0 && waiting.Err() == nil; at = store.Cursor() {
		store.Wait(waiting, at)
	}
	own, err := boot.Reader.Node(m.Name)
	if err != nil {
		return err
	}
	var frames [][]byte
	err = store.Replica().Send(ctx, to.Request(), func(frame []byte) error {
		frames = append(frames, bytes.Clone(frame))
		return nil
	})
	if err != nil {
		return err
	}
	_, err = to.Receive(ctx, own.Member, func() (frame []byte, _ error) {
		if len(frames) == 0 {
			return nil, io.ErrUnexpectedEOF
		}
		frame, frames = frames[0], frames[1:]
		return frame, nil
	})
	return err
}
