package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// Backup writes a consistent copy of the catalog at path to a new file. The node may be running.
func Backup(path, to string) error {
	if _, err := os.Lstat(to); err == nil {
		return fmt.Errorf("back up to %s: %w; choose another name", to, fs.ErrExist)
	}
	draft, err := copyCatalog(path, to)
	if err != nil {
		return fmt.Errorf("back up %s: %w", path, err)
	}
	return install(draft, to)
}

// Restore replaces the catalog at path, and returns the name under which the old file is kept, if there was one.
// No Store may have it open.
//
// A node that is alone in its mesh gets the backup's rows. Any other starts from empty and
// refills from its peers, and [Status] then names the rows that only the backup held.
func Restore(path, from string, self *identity.Self, alone bool) (replaced string, err error) {
	draft, err := copyCatalog(from, path)
	if err != nil {
		return "", fmt.Errorf("restore %s: %w", from, err)
	}
	if err = adopt(draft, self); err == nil {
		replaced, err = engine.MoveAside(path, ".replaced")
	}
	switch {
	case err != nil:
		_ = os.Remove(draft) // the first error is the one to report
		return replaced, fmt.Errorf("restore %s: %w", from, err)
	case alone:
		return replaced, install(draft, path)
	}
	return replaced, refill(draft, path, self)
}

// Salvage is [Restore], alone, from the catalog of a member that may not write routes. When a mesh's
// only writer has lost its file, those members hold the only current copies, and no sync takes routes from them.
//
// The operator vouches for the routes. But the member could have put anything else into its file, so that is not
// installed: its rows are synced into a new one, which checks each signature. The drafts are made beside from.
func Salvage(ctx context.Context, path, from string, self *identity.Self) (replaced string, err error) {
	draft, err := copyCatalog(from, from)
	if err != nil {
		return "", fmt.Errorf("restore %s: %w", from, err)
	}
	defer engine.RemoveFile(draft)
	checked := draft + ".checked"
	defer engine.RemoveFile(checked)
	// The member may also have left out a removal. A new catalog takes those from a restored file, so this node's own stands in for one.
	if own, err := copyCatalog(path, from); err == nil && install(own, checked+engine.RestoredSuffix) == nil {
		defer engine.RemoveFile(checked + engine.RestoredSuffix)
	}
	if err = adopt(draft, self); err == nil {
		err = syncFiles(ctx, checked, draft, self)
	}
	if err != nil {
		return "", fmt.Errorf("restore %s: %w", from, err)
	}
	return Restore(path, checked, self, true)
}

// syncFiles makes a catalog at to by a full copy from another.
func syncFiles(ctx context.Context, to, from string, self *identity.Self) error {
	sender, err := Open(Config{Path: from, Self: self, Volatile: true})
	if err != nil {
		return err
	}
	defer sender.Close()
	receiver, err := Open(Config{Path: to, Self: self, Volatile: true})
	if err != nil {
		return err
	}
	defer receiver.Close()

	var unsent error
	next, stop := iter.Pull(func(yield func([]byte) bool) {
		unsent = sender.replica.Send(ctx, receiver.replica.Request(), func(frame []byte) error {
			if !yield(frame) {
				return context.Canceled
			}
			return nil
		})
	})
	defer stop()
	_, err = receiver.replica.Receive(ctx, self.Member, func() ([]byte, error) {
		if frame, ok := next(); ok {
			return frame, nil
		}
		return nil, cmp.Or(unsent, io.ErrUnexpectedEOF)
	})
	if err == nil && !receiver.Ready() {
		return errors.New("the file is damaged")
	}
	return err
}

// refill sets a backup aside, and puts an empty catalog at path.
func refill(draft, path string, self *identity.Self) error {
	if err := install(draft, engine.FreeName(path+engine.RestoredSuffix)); err != nil {
		return err
	}
	store, err := Open(Config{Path: path, Self: self})
	if err != nil {
		return err
	}
	return store.Close()
}

// adopt checks a copy and makes it this node's.
func adopt(draft string, self *identity.Self) error {
	conn, err := sqlite.Open(draft, sqlite.ReadWrite)
	if err != nil {
		return err
	}
	defer conn.Close()
	v := engine.View{Conn: conn}
	v.Exec(`PRAGMA ignore_check_constraints = ON`)
	v.Fail(engine.Verify(conn))
	if v.Number(`SELECT mesh = ? FROM _meta`, self.Mesh.ID.String()) == 0 {
		v.Fail(errors.New("it is a backup of another mesh"))
	}
	// The feed gets a new name, since its cursors will be used again for other changes.
	v.Exec(`UPDATE _meta SET feed = ?, ready = 1, read_only = ?`, engine.NewFeedID(), self.ReadOnly)
	v.Exec(`DELETE FROM _feed`)
	return v.Err
}

// copyCatalog copies one snapshot of a catalog to a draft beside the given path.
func copyCatalog(from, beside string) (draft string, err error) {
	if _, err := os.Stat(from); err != nil {
		return "", err
	}
	conn, err := engine.OpenForReading(from)
	if errors.Is(err, ErrDamaged) || errors.Is(err, ErrNotReady) {
		return "", errors.New("the file is damaged, or no sandmesh catalog")
	} else if err != nil {
		return "", err
	}
	defer conn.Close()
	f, err := os.CreateTemp(filepath.Dir(beside), "."+filepath.Base(beside)+"-*")
	if err != nil {
		return "", err
	}
	defer f.Close()
	if err = engine.StorageError(conn.Exec(`VACUUM INTO ?`, f.Name())); err == nil {
		err = f.Sync()
	}
	if err != nil {
		_ = os.Remove(f.Name()) // the first error is the one to report
		return "", err
	}
	return f.Name(), nil
}

func install(draft, path string) error {
	if err := os.Rename(draft, path); err != nil {
		_ = os.Remove(draft) // the first error is the one to report
		return err
	}
	return durable.SyncDir(filepath.Dir(path))
}
