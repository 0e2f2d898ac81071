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
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/archive"
	"github.com/sandmesh/sandmesh/node/internal/daemon"
)

// backedUp is what a backup holds beside the catalog, in the order of restoring:
// the certificate, which makes a node, is last. Invites are left out, or a
// restore would bring back those that were used up or revoked.
var backedUp = []string{
	datadir.ConfigFile, datadir.CAFile, receiptFile,
	daemon.SeedsFile, gossip.PeersFile, gossip.KeyFile, apiKeyFile, apiCertFile,
	identity.NodeKeyFile, identity.MeshKeyFile, identity.VaultKeyFile, identity.MeshCertFile, identity.NodeCertFile,
}

// BackupOptions says what to save, and where.
type BackupOptions struct {
	Dir     string
	Environ []string  // as for [Options]
	File    string    // replaced only if it is a backup of this node, and only by a complete one
	Stream  io.Writer // takes the backup in place of File, unless it is nil
}

// Backup saves a node's keys, its config and one snapshot of its catalog. The node may be running.
func Backup(ctx context.Context, options BackupOptions) error {
	dir, self, c, err := load(options.Dir, options.Environ)
	if err != nil {
		return err
	}
	// Not in the data directory, whose disk may be the reason for the backup.
	folder := filepath.Dir(options.File)
	if options.Stream != nil {
		folder = os.TempDir()
	}
	scratch, err := os.MkdirTemp(folder, ".sandmesh-backup-")
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("cannot write in %s: %w", folder, failure.Err)
	} else if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if options.Stream != nil {
		return writeBackup(ctx, options.Stream, dir, self, c, scratch)
	}

	if err := mayReplace(ctx, options.File, self, scratch); err != nil {
		return err
	}
	draft, err := os.OpenFile(filepath.Join(scratch, "draft"), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(writeBackup(ctx, draft, dir, self, c, scratch), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := os.Rename(draft.Name(), options.File); err != nil {
		return err
	}
	return durable.SyncDir(folder)
}

func writeBackup(ctx context.Context, w io.Writer, dir datadir.Dir, self *identity.Self, c *config.Config, scratch string) error {
	if err := checkSynced(dir); err != nil {
		return err
	}
	manifest := archive.Manifest{Node: self.Name, Mesh: self.Mesh.ID.String(), Taken: time.Now().UTC(), Extras: extras(dir, c)}
	files := []archive.File{{Name: datadir.CatalogFile, Path: filepath.Join(scratch, datadir.CatalogFile)}}
	if err := catalog.Backup(dir.Path(datadir.CatalogFile), files[0].Path); err != nil {
		return err
	}
	for _, name := range slices.Concat(manifest.Extras, backedUp) {
		if _, err := os.Stat(dir.Path(name)); !errors.Is(err, fs.ErrNotExist) {
			files = append(files, archive.File{Name: name, Path: dir.Path(name)})
		}
	}
	if err := archive.Write(ctx, w, manifest, files); err != nil {
		return fmt.Errorf("write the backup: %w", err)
	}
	return nil
}

// extras lists the files in the data directory that the config names, and without which the node would not start.
func extras(dir datadir.Dir, c *config.Config) (names []string) {
	for _, path := range []string{c.Worker.Hook, c.ACME.CAFile, c.ACME.EABKeyFile, c.Egress.CAFile, c.Webhook.SecretFile} {
		name, inside := dir.Local(path)
		if inside && !slices.Contains(backedUp, name) && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// mayReplace lets a backup replace only an earlier one of the same node. Any
// other may hold the only copy of a key, as a control node's does of the mesh's.
func mayReplace(ctx context.Context, path string, self *identity.Self, scratch string) error {
	refuse := func(what string) error {
		return fmt.Errorf("%s exists and %s, so it is left alone: name another file", path, what)
	}
	switch info, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return refuse("is not a backup")
	case info.Size() == 0:
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	old, err := archive.Open(ctx, file)
	switch {
	case errors.Is(err, archive.ErrNotBackup):
		return refuse("is not a backup")
	case err != nil:
		return refuse("is the backup of a newer sandmesh")
	case old.Mesh != self.Mesh.ID.String():
		return refuse("is the backup of " + old.Node + " in another mesh")
	case old.Node != self.Name:
		return refuse("is the backup of " + old.Node)
	}
	// A name can be used again, so the key decides. A backup that is too damaged to show one restores nothing.
	keys := []string{identity.NodeKeyFile, identity.MeshKeyFile, identity.VaultKeyFile, identity.MeshCertFile, identity.NodeCertFile}
	if err := old.Extract(scratch, keys); errors.As(err, new(*fs.PathError)) {
		return err
	}
	if saved, err := identity.Load(scratch); err == nil && saved.Key != self.Key {
		return refuse("is the backup of an earlier node called " + old.Node)
	}
	return ctx.Err()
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
