package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/archive"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// RestoreOptions says what to restore, and where.
type RestoreOptions struct {
	Dir    string
	File   string
	Stream io.Reader // is read in place of File, unless it is nil
	Alone  bool      // no other writer survives: be ready without a sync
}

// Restored is what [Restore] did.
type Restored struct {
	Name, Dir string
	Taken     time.Time // when the backup was
	Replaced  string    // where the catalog that was there is kept, if there was one
}

// Restore brings back a node that is stopped. A directory that holds no node gets
// the whole backup; one that holds a node of the same mesh gets only the catalog.
// Nothing is changed until all of the backup has proved sound.
func Restore(ctx context.Context, options RestoreOptions) (done Restored, err error) {
	if options.Stream == nil {
		file, err := os.Open(options.File)
		if err != nil {
			return done, err
		}
		defer file.Close()
		options.Stream = file
	}
	backup, err := archive.Open(ctx, options.Stream)
	if err != nil {
		return done, fmt.Errorf("%s: %w", options.File, err)
	}
	dir, err := datadir.Open(options.Dir)
	if err != nil {
		abs, err := filepath.Abs(options.Dir)
		if err != nil {
			return done, err
		}
		dir = datadir.Dir(abs)
	}
	unlock, err := claim(dir)
	if err != nil {
		return done, err
	}
	defer unlock()
	lock, err := dir.Lock(ipc.Node)
	if err != nil {
		return done, err
	}
	defer lock.Close()
	defer func() { err = errors.Join(err, adoptAll(dir)) }()

	staged := datadir.Dir(dir.Path(stagingFolder))
	if err := errors.Join(os.RemoveAll(string(staged)), os.Mkdir(string(staged), 0o700)); err != nil {
		return done, err
	}
	defer os.RemoveAll(string(staged))
	if err := backup.Extract(string(staged), slices.Concat(backup.Extras, backedUp, []string{datadir.CatalogFile})); err != nil {
		return done, fmt.Errorf("%s: %w", options.File, err)
	}
	saved, err := identity.Load(string(staged))
	if err != nil {
		return done, fmt.Errorf("the backup's keys: %w", err)
	}
	self, files, err := planRestore(dir, staged, saved, backup.Extras)
	if err != nil {
		return done, err
	}
	done = Restored{Name: self.Name, Dir: string(dir), Taken: backup.Taken}
	switch to, from := dir.Path(datadir.CatalogFile), staged.Path(datadir.CatalogFile); {
	case !saved.ReadOnly || saved.Key == self.Key:
		done.Replaced, err = catalog.Restore(to, from, self, options.Alone)
	case options.Alone && !self.ReadOnly:
		done.Replaced, err = catalog.Salvage(ctx, to, from, self)
	default:
		err = fmt.Errorf("the backup is of %s, which is no writer: use a writer's backup, or restore this one with --alone on the last writer", saved.Name)
	}
	if err != nil {
		return done, err
	}
	for _, name := range files {
		if err := putInPlace(dir, name); err != nil {
			return done, err
		}
	}
	return done, errors.Join(makeLogFolders(dir), durable.SyncDir(string(dir)))
}

// stagingFolder, in the data directory, holds a backup's files until all have proved sound.
const stagingFolder = ".restore"

// putInPlace moves a staged file to its place, and follows no link out of the directory.
func putInPlace(dir datadir.Dir, name string) error {
	root, err := os.OpenRoot(string(dir))
	if err != nil {
		return err
	}
	defer root.Close()
	if err := root.MkdirAll(filepath.Dir(name), 0o750); err != nil {
		return err
	}
	if err := root.Rename(filepath.Join(stagingFolder, name), name); err != nil {
		return err
	}
	top, _, _ := strings.Cut(name, string(filepath.Separator))
	return errors.Join(dir.Adopt(top), durable.SyncDir(dir.Path(filepath.Dir(name))))
}

// makeLogFolders makes those of the logs' folders that lie in the data directory: no backup holds logs.
func makeLogFolders(dir datadir.Dir) error {
	c, err := config.Load(dir.Path(datadir.ConfigFile), nil)
	if err != nil {
		return nil // the node's start reports it
	}
	for _, log := range logFiles(dir, c) {
		if folder, inside := dir.Local(filepath.Dir(log.path)); inside {
			top, _, _ := strings.Cut(folder, string(filepath.Separator))
			err = errors.Join(err, os.MkdirAll(dir.Path(folder), 0o750), dir.Adopt(top))
		}
	}
	return err
}

// planRestore returns the node that dir will hold, and the files to put there beside the catalog.
func planRestore(dir, staged datadir.Dir, saved *identity.Self, extras []string) (self *identity.Self, files []string, err error) {
	present, err := identity.Load(string(dir))
	switch {
	case err == nil && present.Mesh.ID != saved.Mesh.ID:
		return nil, nil, fmt.Errorf("%s holds %s, of another mesh than the backup of %s: name an empty directory with --dir", dir, present.Name, saved.Name)
	case err == nil && present.Key != saved.Key:
		return present, nil, nil
	}
	// The same node, or what is left of it: fill the gaps, and replace nothing.
	for _, name := range slices.Concat(extras, backedUp) {
		want, errWant := os.ReadFile(staged.Path(name))
		have, errHave := os.ReadFile(dir.Path(name))
		switch isKey := name == identity.NodeKeyFile || name == identity.MeshKeyFile; {
		case errWant != nil:
		case errors.Is(errHave, fs.ErrNotExist):
			files = append(files, name)
		case isKey && err != nil && !slices.Equal(have, want):
			return nil, nil, fmt.Errorf("%s is not the backup's, and is never overwritten: move it away, or name an empty directory with --dir", dir.Path(name))
		case err != nil && slices.Contains([]string{identity.VaultKeyFile, identity.MeshCertFile, identity.NodeCertFile}, name):
			files = append(files, name) // one of them is damaged
		}
	}
	return saved, files, nil
}
