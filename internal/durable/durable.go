// Package durable writes small files so that a crash leaves the old content or the new.
package durable

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// WriteFile replaces the file at path, and returns once the change is on disk.
func WriteFile(path string, data []byte, mode fs.FileMode) error {
	dir, name := filepath.Dir(path), filepath.Base(path)
	draft, err := os.CreateTemp(dir, "."+name+"-*")
	if err != nil {
		return err
	}
	_, err = draft.Write(data)
	if err = errors.Join(err, draft.Chmod(mode), draft.Sync(), draft.Close()); err == nil {
		err = os.Rename(draft.Name(), path)
	}
	if err != nil {
		_ = os.Remove(draft.Name()) // the first error is the one to report
		return err
	}
	return SyncDir(dir)
}

// SyncDir makes the renames and removals in a directory durable.
func SyncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
