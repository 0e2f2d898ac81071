package node_test

import (
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/node"
)

func TestWhatRootMakesBelongsToTheDirectorysOwner(t *testing.T) {
	testenv.Root(t)
	const owner, bystander = 12345, "notes.txt"
	first, second, file := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "backup")
	for _, dir := range []string{first, second} {
		check(t, os.Chown(dir, owner, owner))
		check(t, os.WriteFile(filepath.Join(dir, bystander), nil, 0o600))
	}
	setup := node.Setup{Dir: first, Name: "a", Region: "ams", Advertise: netip.MustParseAddr("192.0.2.1")}
	_, err := node.Init(t.Context(), node.InitOptions{Setup: setup, Domain: domain})
	check(t, err)
	_, err = node.Invite(node.InviteOptions{Dir: first, Roles: "worker"})
	check(t, err)
	check(t, node.Backup(t.Context(), node.BackupOptions{Dir: first, File: file}))
	_, err = node.Restore(t.Context(), node.RestoreOptions{Dir: second, File: file})
	check(t, err)

	for _, dir := range []string{first, second} {
		check(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
			if err == nil && (info.Sys().(*syscall.Stat_t).Uid == owner) == (info.Name() == bystander) {
				t.Errorf("%s has the wrong owner", path)
			}
			return err
		}))
	}
}

func TestTheCheckNamesWhatWouldStopTheEgressService(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		for variable, want := range map[string]string{
			"SANDMESH_EGRESS_LOG=missing/egress.log": "egress.log: ",
			"SANDMESH_EGRESS_PORT=0":                 "egress.port is 0",
			"SANDMESH_EGRESS_NETWORKS=127.0.0.0/8":   "loopback",
		} {
			err := node.Check(node.Options{Dir: home.Dir, Environ: []string{"SANDMESH_EGRESS_NETWORKS=10.8.0.0/16", variable}})
			wantText(t, err, want)
		}
	})
}
