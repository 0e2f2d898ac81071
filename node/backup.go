package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/archive"
	"github.com/sandmesh/sandmesh/node/internal/daemon"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// backedUp is what a backup holds beside the catalog, in the order of restoring:
// the certificate, which makes a node, is last. Invites are left out, or a
// restore would bring back those that were used up or revoked.
var backedUp = []string{
	datadir.ConfigFile, datadir.CAFile, receiptFile,
	daemon.SeedsFile, gossip.PeersFile, gossip.KeyFile, daemon.APIKeyFile, daemon.APICertFile,
	identity.NodeKeyFile, identity.MeshKeyFile, identity.VaultKeyFile, identity.MeshCertFile, identity.NodeCertFile,
}

// BackupOptions says what to save, and where.
type BackupOptions struct {
	Dir  string
	File string // replaced only if it is a backup too, and only by a complete one
}

// Backup saves a node's keys, its config and one snapshot of its catalog. The node may be running.
func Backup(ctx context.Context, options BackupOptions) error {
	dir, self, _, err := load(options.Dir, nil)
	if err != nil {
		return err
	}
	if err := mayReplace(ctx, options.File); err != nil {
		return err
	}
	if err := checkSynced(dir); err != nil {
		return err
	}
	// Beside the result, as the data directory's disk may be the reason for the backup.
	scratch, err := os.MkdirTemp(filepath.Dir(options.File), ".sandmesh-backup-")
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("cannot write in %s: %w", filepath.Dir(options.File), failure.Err)
	} else if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)

	manifest := archive.Manifest{Node: self.Name, Mesh: self.Mesh.ID.String(), Taken: time.Now().UTC()}
	paths := []string{filepath.Join(scratch, datadir.CatalogFile)}
	if err := catalog.Backup(dir.Path(datadir.CatalogFile), paths[0]); err != nil {
		return err
	}
	for _, name := range backedUp {
		if _, err := os.Stat(dir.Path(name)); !errors.Is(err, fs.ErrNotExist) {
			paths = append(paths, dir.Path(name))
		}
	}
	draft, err := os.OpenFile(filepath.Join(scratch, "draft"), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(archive.Write(ctx, draft, manifest, paths), draft.Sync(), draft.Close()); err != nil {
		return fmt.Errorf("write the backup: %w", err)
	}
	if err := os.Rename(draft.Name(), options.File); err != nil {
		return err
	}
	return durable.SyncDir(filepath.Dir(options.File))
}

func mayReplace(ctx context.Context, path string) error {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	refusal := fmt.Errorf("%s exists and is not a backup, so it is left alone: name another file", path)
	if !info.Mode().IsRegular() {
		return refusal
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := archive.Open(ctx, file); info.Size() > 0 && errors.Is(err, archive.ErrNotBackup) {
		return refusal
	}
	return nil
}

// checkSynced keeps a half-filled catalog from replacing a good backup.
func checkSynced(dir datadir.Dir) error {
	reader := catalog.OpenReader(dir.Path(datadir.CatalogFile))
	defer reader.Close()
	ready, err := reader.Ready()
	if err == nil && !ready {
		return errors.New("this node has not synced its catalog, so there is nothing to save yet: see `sandmesh status`")
	}
	return err
}

// RestoreOptions says what to restore, and where.
type RestoreOptions struct {
	Dir   string
	File  string
	Alone bool // no peer survives: be ready without a sync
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
	file, err := os.Open(options.File)
	if err != nil {
		return done, err
	}
	defer file.Close()
	backup, err := archive.Open(ctx, file)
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

	staged := datadir.Dir(dir.Path(".restore"))
	if err := errors.Join(os.RemoveAll(string(staged)), os.Mkdir(string(staged), 0o700)); err != nil {
		return done, err
	}
	defer os.RemoveAll(string(staged))
	if err := backup.Extract(string(staged), append(slices.Clone(backedUp), datadir.CatalogFile)); err != nil {
		return done, fmt.Errorf("%s: %w", options.File, err)
	}
	self, files, err := planRestore(dir, staged)
	if err != nil {
		return done, err
	}
	done = Restored{Name: self.Name, Dir: string(dir), Taken: backup.Taken}
	path := dir.Path(datadir.CatalogFile)
	if _, err := os.Stat(path); err == nil {
		done.Replaced = path + ".replaced"
	}
	if err := catalog.Restore(path, staged.Path(datadir.CatalogFile), self, options.Alone); err != nil {
		return done, err
	}
	for _, name := range files {
		if err := os.Rename(staged.Path(name), dir.Path(name)); err != nil {
			return done, err
		}
	}
	return done, durable.SyncDir(string(dir))
}

// planRestore returns the node that dir will hold, and the files to put there beside the catalog.
func planRestore(dir, staged datadir.Dir) (self *identity.Self, files []string, err error) {
	saved, err := identity.Load(string(staged))
	if err != nil {
		return nil, nil, fmt.Errorf("the backup's keys: %w", err)
	}
	present, err := identity.Load(string(dir))
	switch {
	case err == nil && present.Mesh.ID != saved.Mesh.ID:
		return nil, nil, fmt.Errorf("%s holds %s, of another mesh than the backup of %s: name an empty directory with --dir", dir, present.Name, saved.Name)
	case err == nil && present.Key != saved.Key && saved.ReadOnly:
		return nil, nil, fmt.Errorf("the backup is of %s, which is read-only, and no other node takes routes from it: use a writer's backup", saved.Name)
	case err == nil && present.Key != saved.Key:
		return present, nil, nil
	}
	// The same node, or what is left of it: fill the gaps, and replace nothing.
	for _, name := range backedUp {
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
