package datadir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/sandmesh/sandmesh/internal/durable"
)

// versioned is the frame of the small JSON files in a data directory.
type versioned struct {
	Version int             `json:"version"`
	Content json.RawMessage `json:"content"`
}

// WriteJSON stores content durably, for its owner's eyes, under a format version.
func WriteJSON(path string, version int, content any) error {
	raw, err := json.Marshal(content)
	if err != nil {
		return err
	}
	file, err := json.MarshalIndent(versioned{version, raw}, "", "  ")
	if err != nil {
		return err
	}
	return durable.WriteFile(path, append(file, '\n'), 0o600)
}

// ReadJSON reverses [WriteJSON], for formats up to the given version.
func ReadJSON(path string, version int, content any) error {
	file, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var v versioned
	err = json.Unmarshal(file, &v)
	if v.Version > version {
		return fmt.Errorf("%s has format %d and this build reads %d: upgrade sandmesh", path, v.Version, version)
	}
	if err := errors.Join(err, json.Unmarshal(v.Content, content)); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

// Adopt gives the named file or folder to the directory's owner, when root made
// it. Operators run commands with sudo, while the services have their own user.
func (d Dir) Adopt(name string) error {
	if os.Geteuid() != 0 {
		return nil
	}
	root, err := os.OpenRoot(string(d)) // the owner's links must not lead root elsewhere
	if err != nil {
		return err
	}
	defer root.Close()
	info, err := root.Stat(".")
	if err != nil {
		return err
	}
	owner, ok := info.Sys().(*syscall.Stat_t)
	if !ok || owner.Uid == 0 {
		return nil
	}
	return fs.WalkDir(root.FS(), filepath.ToSlash(name), func(path string, _ fs.DirEntry, err error) error {
		if err == nil {
			err = root.Lchown(path, int(owner.Uid), int(owner.Gid))
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // never made, or a running service's draft
		}
		return err
	})
}
