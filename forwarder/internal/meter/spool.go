package meter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/durable"
)

const (
	spoolVersion = 1
	spoolPrefix  = "usage-"
	spoolSuffix  = ".json"
)

// A spooled file holds the totals that a forwarder could not hand over before it ended.
type spooled struct {
	Version int
	Counter uint64
	Usage   []catalog.Usage
}

func (l *Ledger) spool(usage []catalog.Usage) error {
	if l.config.Dir == "" {
		return errors.New("no directory to keep them in")
	}
	data, err := json.Marshal(spooled{Version: spoolVersion, Counter: l.counter, Usage: usage})
	if err != nil {
		return err
	}
	name := fmt.Sprintf("%s%016x%s", spoolPrefix, l.counter, spoolSuffix)
	return durable.WriteFile(filepath.Join(l.config.Dir, name), data, 0o600)
}

// sendSpooled hands the node what earlier forwarders left. Totals merge by maximum,
// so it does no harm if two processes send the same file.
func (l *Ledger) sendSpooled(ctx context.Context) error {
	files, _ := os.ReadDir(l.config.Dir) // no directory, no files
	for _, file := range files {
		if !strings.HasPrefix(file.Name(), spoolPrefix) || !strings.HasSuffix(file.Name(), spoolSuffix) {
			continue
		}
		path := filepath.Join(l.config.Dir, file.Name())
		left, err := readSpooled(path)
		if err != nil {
			if !errors.Is(err, fs.ErrNotExist) {
				l.config.Log.Warn("skipping an earlier forwarder's byte counts", "file", path, "err", err)
			}
			continue
		}
		for usage := range slices.Chunk(left.Usage, maxReport) {
			if err := l.send(ctx, catalog.UsageReport{Counter: left.Counter, Usage: usage, Final: true}); err != nil {
				return err
			}
		}
		_ = os.Remove(path) // if it stays, it is sent again
	}
	return nil
}

func readSpooled(path string) (left spooled, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return left, err
	}
	if err := json.Unmarshal(data, &left); err != nil {
		return left, err
	}
	if left.Version != spoolVersion {
		return left, fmt.Errorf("it has format %d and this build reads %d: upgrade sandmesh", left.Version, spoolVersion)
	}
	return left, nil
}
