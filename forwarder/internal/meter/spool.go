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

// A spooled file holds the totals that a forwarder could not hand over.
type spooled struct {
	Version int
	Counter uint64
	Usage   []catalog.Usage
}

// A spoolFile is the last file that a Ledger has written.
type spoolFile struct {
	path   string
	serial int
	bytes  uint64 // the sum of the totals in it
}

// checkpoint spools what the node has not taken, so that a crash while the node is down loses no more than any other.
func (l *Ledger) checkpoint() {
	_, counts, _ := l.pending()
	if len(counts) == 0 || sum(counts) == l.spooled.bytes {
		return
	}
	if err := l.spool(counts); err != nil {
		l.config.Log.Debug("cannot spool the byte counts", "err", err) // if that lasts, finish says so
	}
}

func sum(usage []catalog.Usage) (bytes uint64) {
	for _, u := range usage {
		bytes += u.BytesIn + u.BytesOut + u.EgressIn + u.EgressOut
	}
	return bytes
}

// spool gives each file a new name, because a successor may be about to remove the last one, having sent it.
func (l *Ledger) spool(usage []catalog.Usage) error {
	if l.config.Dir == "" {
		return errors.New("no directory to keep them in")
	}
	data, err := json.Marshal(spooled{Version: spoolVersion, Counter: l.counter, Usage: usage})
	if err != nil {
		return err
	}
	last, serial := l.spooled, l.spooled.serial+1
	path := filepath.Join(l.config.Dir, fmt.Sprintf("%s%016x-%d%s", spoolPrefix, l.counter, serial, spoolSuffix))
	if err := durable.WriteFile(path, data, 0o600); err != nil {
		return err
	}
	l.spooled = spoolFile{path: path, serial: serial, bytes: sum(usage)}
	if last.path != "" {
		_ = os.Remove(last.path) // if it stays, it is sent too
	}
	return nil
}

// sendSpooled hands the node what this or an earlier forwarder spooled. Totals merge by maximum,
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
