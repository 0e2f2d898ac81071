// Package datadir knows the layout of a node's data directory, the only place
// where its services and commands meet.
package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandmesh/sandmesh/internal/durable"
)

// A Dir is the absolute path of a data directory.
type Dir string

// System is where an installed node lives.
const System Dir = "/var/lib/sandmesh"

// Names in a data directory. Package identity names the keys.
const (
	ConfigFile  = "sandmesh.toml"
	CatalogFile = "catalog.db"
	CAFile      = "ca.pem"
	APISocket   = "api.sock"
)

// DevWorker is the node of a dev mesh that commands talk to.
const DevWorker = "sjc-worker"

// Path is where the named file of the directory lies.
func (d Dir) Path(name ...string) string { return filepath.Join(string(d), filepath.Join(name...)) }

// Resolve takes a path from the config file, where a relative one starts at the directory.
func (d Dir) Resolve(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return d.Path(path)
}

// Local returns the name in the directory of a path from the config file, if it lies inside.
func (d Dir) Local(path string) (name string, inside bool) {
	name, err := filepath.Rel(string(d), d.Resolve(path))
	return name, err == nil && name != "." && filepath.IsLocal(name)
}

// isSetUp takes a directory that may not be read for one that is set up,
// so that the user hears of the permission rather than of a dev mesh.
func (d Dir) isSetUp() bool {
	_, err := os.Stat(d.Path(ConfigFile))
	return err == nil || errors.Is(err, fs.ErrPermission)
}

// Open returns the directory at path, which must hold a node.
// The folder of a dev mesh stands for its [DevWorker].
func Open(path string) (Dir, error) {
	abs, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	for _, dir := range []Dir{Dir(abs), Dir(filepath.Join(abs, DevWorker))} {
		if dir.isSetUp() {
			return dir, nil
		}
	}
	return "", fmt.Errorf("no node is set up in %s: run `sandmesh init` or `sandmesh join`, or name another directory with --dir", abs)
}

// Find returns the named directory. Without a name it returns [System] if that
// is set up, and otherwise the running dev mesh.
func Find(named string) (Dir, error) {
	if named != "" {
		return Open(named)
	}
	if System.isSetUp() {
		return System, nil
	}
	if dir, ok := runningDev(); ok {
		return dir, nil
	}
	return "", fmt.Errorf("no node is set up in %s and no dev mesh is running: start `sandmesh dev`, or name a directory with --dir", System)
}

// DevDefault is the folder of a dev mesh for which none was named.
func DevDefault() (string, error) { return cachePath("dev") }

// devPointer, in the user's cache, holds the folder of the latest dev mesh.
const devPointer = "dev-folder"

// MarkDev lets [Find] find the dev mesh in the given folder while it runs.
func MarkDev(folder string) error {
	path, err := cachePath(devPointer)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(path, []byte(folder), 0o600)
}

func runningDev() (Dir, bool) {
	pointer, err := cachePath(devPointer)
	if err != nil {
		return "", false
	}
	latest, _ := os.ReadFile(pointer) // none before the first dev mesh
	for _, folder := range []string{string(latest), filepath.Join(filepath.Dir(pointer), "dev")} {
		dir := Dir(filepath.Join(folder, DevWorker))
		if folder != "" && dir.Running(APISocket) {
			return dir, true
		}
	}
	return "", false
}

func cachePath(name string) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("find the user's cache: %w", err)
	}
	return filepath.Join(cache, "sandmesh", name), nil
}
