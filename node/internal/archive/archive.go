// Package archive is the format of a backup: a gzipped tar of plain files, of
// which the first is the manifest. Gzip's checksum covers all of them.
package archive

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
)

const (
	manifestName = "sandmesh-backup.json"
	version      = 1
	maxManifest  = 64 << 10
)

// ErrNotBackup means that a file does not begin as a backup does.
var ErrNotBackup = errors.New("not a file that `sandmesh backup` made")

// A Manifest says what a backup is of.
type Manifest struct {
	Version int       `json:"version"` // set by Write
	Node    string    `json:"node"`
	Mesh    string    `json:"mesh"`
	Taken   time.Time `json:"taken"`

	// Extras are the operator's own files, such as a hook, by their paths in the data directory.
	Extras []string `json:"extras,omitempty"`
}

// A File is one to pack.
type File struct {
	Name string // in the backup
	Path string // on disk
}

// Write packs the files.
func Write(ctx context.Context, w io.Writer, manifest Manifest, files []File) error {
	manifest.Version = version
	text, err := json.Marshal(manifest)
	if err != nil {
		return err
	}
	zip, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // fails only for an unknown level
	out := tar.NewWriter(zip)
	if err := out.WriteHeader(&tar.Header{Name: manifestName, Size: int64(len(text)), Mode: 0o644, ModTime: manifest.Taken}); err != nil {
		return err
	}
	if _, err := out.Write(text); err != nil {
		return err
	}
	for _, file := range files {
		if err := pack(ctx, out, file); err != nil {
			return err
		}
	}
	return errors.Join(out.Close(), zip.Close())
}

func pack(ctx context.Context, out *tar.Writer, f File) error {
	file, err := os.Open(f.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := out.WriteHeader(&tar.Header{Name: f.Name, Size: info.Size(), Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}); err != nil {
		return err
	}
	_, err = io.Copy(out, interruptible{ctx, file})
	return err
}

type interruptible struct {
	ctx context.Context
	r   io.Reader
}

func (i interruptible) Read(p []byte) (int, error) {
	if err := i.ctx.Err(); err != nil {
		return 0, err
	}
	return i.r.Read(p)
}

// A Reader is a backup whose manifest has been read.
type Reader struct {
	Manifest
	zip *gzip.Reader
	tar *tar.Reader
}

// Open reads the manifest.
func Open(ctx context.Context, in io.Reader) (*Reader, error) {
	zip, err := gzip.NewReader(interruptible{ctx, in})
	if err != nil {
		return nil, ErrNotBackup
	}
	r := &Reader{zip: zip, tar: tar.NewReader(zip)}
	header, err := r.tar.Next()
	if err != nil || header.Name != manifestName || json.NewDecoder(io.LimitReader(r.tar, maxManifest)).Decode(&r.Manifest) != nil {
		return nil, ErrNotBackup
	}
	if r.Version > version {
		return nil, fmt.Errorf("it has format %d and this build reads %d: upgrade sandmesh", r.Version, version)
	}
	if slices.ContainsFunc(r.Extras, func(name string) bool { return !filepath.IsLocal(name) }) {
		return nil, ErrNotBackup
	}
	return r, nil
}

// Extract writes the files that have one of the wanted names into an empty folder.
// They are sound only if it returns nil.
func (r *Reader) Extract(folder string, wanted []string) error {
	for {
		header, err := r.tar.Next()
		if errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, r.zip) // the checksum is at the very end
			return damaged(err)
		} else if err != nil {
			return damaged(err)
		}
		if header.Typeflag != tar.TypeReg || !slices.Contains(wanted, header.Name) {
			continue
		}
		path := filepath.Join(folder, header.Name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, fs.FileMode(header.Mode).Perm()|0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, r.tar)
		if err := errors.Join(damaged(err), file.Sync(), file.Close()); err != nil {
			return err
		}
	}
}

// damaged blames the backup for any error that is not the disk's or the caller's.
func damaged(err error) error {
	if err == nil || errors.As(err, new(*fs.PathError)) || errors.Is(err, context.Canceled) {
		return err
	}
	return fmt.Errorf("it is damaged or cut short (%w): use another backup", err)
}
