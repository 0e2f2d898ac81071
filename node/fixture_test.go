package node_test

import (
	"archive/zip"
	"bytes"
	"errors"
	"flag"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

// Each folder in testdata/releases is what one release left on disk, and is never
// changed again. Its keys belong to a mesh that exists only in this test. To add one:
//
//	go test ./node -run EarlierReleases -record v3
//
// Until it is released, the newest may be deleted and recorded again.
const releases = "testdata/releases"

var record = flag.String("record", "", "keep this build's data directory as "+releases+"/`NAME`")

func TestEarlierReleasesAreStillRead(t *testing.T) {
	if *record != "" {
		t.Run("record", func(t *testing.T) { recordRelease(t, filepath.Join(releases, *record)) })
		return
	}
	kept, err := filepath.Glob(releases + "/*")
	if err != nil || len(kept) == 0 {
		t.Fatalf("found no release: %v", err)
	}
	for _, release := range kept {
		for name, install := range map[string]func(*member) error{
			"directory": func(n *member) error { return unpack(filepath.Join(release, "home.zip"), n.Dir) },
			"backup":    func(n *member) error { return n.restore(filepath.Join(release, "backup.tar.gz"), true) },
		} {
			t.Run(filepath.Base(release)+"/"+name, func(t *testing.T) {
				t.Parallel()
				synctest.Test(t, func(t *testing.T) {
					home := newReleaseMesh(t).newMember("home")
					check(t, install(home))
					wantRelease(t, home.up(), release, name == "directory")
				})
			})
		}
	}
}

func pack(dir, path string) error {
	var packed bytes.Buffer
	out := zip.NewWriter(&packed)
	return errors.Join(out.AddFS(os.DirFS(dir)), out.Close(), os.WriteFile(path, packed.Bytes(), 0o644))
}

func unpack(path, dir string) error {
	in, err := zip.OpenReader(path)
	if err != nil {
		return err
	}
	defer in.Close()
	return os.CopyFS(dir, in)
}

func recordRelease(t *testing.T, release string) {
	synctest.Test(t, func(t *testing.T) {
		home := newReleaseMesh(t).newMember("home", listening, governing,
			"webhook.url=http://"+receiver, "webhook.secret_file=webhook.key", "webhook.types=delete")
		_, err := node.Init(t.Context(), node.InitOptions{Setup: home.Setup, Roles: "control,edge,worker", Domain: domain})
		check(t, errors.Join(err, os.WriteFile(home.path("webhook.key"), bytes.Repeat([]byte("A"), 32), 0o600), os.Mkdir(release, 0o755)))
		removed := home.up().admit("removed", "edge").up()
		recordTenant(t, home, release) // before the vault key rotates
		removed.down()
		removal, err := home.RemoveNode(t.Context(), "removed")
		check(t, err)
		wantText(t, removal.VaultKey, client.VaultRotated)
		home.admit("absent", "worker").up().down() // keeps the tombstone from being collected

		home.serve("web", "127.0.0.1:3000")
		web := client.Sandbox{ID: "web", Worker: "home", Target: "127.0.0.1", Token: "sesame-sesame-sesame", Labels: client.Labels{"owner": "é"}}
		web.Ports = []client.Port{{Port: 80, TargetPort: 3000}}
		for _, row := range []client.Sandbox{web, {ID: "deleted", State: client.Paused}} {
			_, err = home.Put(t.Context(), row, client.Wait(time.Second))
			check(t, err)
		}
		_, err = home.Delete(t.Context(), "deleted")
		check(t, err)
		link, err := home.CreateLink(t.Context(), "web", 80, 24*time.Hour, client.Wait(time.Second))
		check(t, err)
		_, err = home.CreateAPIKey(t.Context(), "orchestrator", false)
		check(t, err)
		wantText(t, home.fetch(link.URL, "127.0.0.1:443"), "200 web")
		invite := home.invite(node.InviteOptions{Roles: "edge"})
		time.Sleep(time.Minute)
		home.down()

		check(t, pack(home.Dir, filepath.Join(release, "home.zip")))
		check(t, node.Backup(t.Context(), node.BackupOptions{Dir: home.Dir, File: filepath.Join(release, "backup.tar.gz")}))
		check(t, os.WriteFile(filepath.Join(release, "invite.txt"), []byte(invite+"\n"), 0o644))
		check(t, os.WriteFile(filepath.Join(release, "link.txt"), []byte(link.URL), 0o644))
	})
}

// wantRelease checks a node that was made from a release. A backup is not whole: it lacks the invites, for one.
func wantRelease(t *testing.T, home *member, release string, isWhole bool) {
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join(release, name))
		check(t, err)
		return string(text)
	}
	web, err := home.Get(t.Context(), "web")
	check(t, err)
	if web.Labels["owner"] != "é" || web.Activity.BytesOut == 0 || home.holds("deleted") {
		t.Errorf("the rows have changed: %+v", web)
	}
	if home.sees("absent").Status == "" || home.sees("removed").Status != "" {
		t.Error("the members have changed")
	}
	keys, err := home.APIKeys(t.Context())
	check(t, err)
	wantText(t, keys, "orchestrator")

	home.serve("web", "127.0.0.1:3000")
	wantText(t, home.visit("web"), "401")
	wantText(t, home.fetch(read("link.txt"), "127.0.0.1:443"), "200 web")

	// A node of this build syncs the old rows, and opens the old sealed CA.
	invite := read("invite.txt")
	if !isWhole {
		invite = home.invite(node.InviteOptions{Roles: "edge"})
	}
	home.mesh.hosts += 2 // the addresses of the recorded members
	edge := home.mesh.newMember("edge")
	check(t, edge.join(invite))
	wantText(t, edge.up().fetch("https://80-web."+domain+"/?sandmesh_token=sesame-sesame-sesame", "127.0.0.1:443"), "200 web")
	if filepath.Base(release) == "v1" {
		return
	}
	wantTenant(t, home, edge, release)
	if isWhole {
		wantWorkerAndWebhook(t, home, release)
	}
}
