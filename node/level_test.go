package node_test

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// oldSession opens a session as a forwarder of the first release does, which says no level.
func (n *member) oldSession() net.Conn {
	t := n.mesh.t
	conn, err := datadir.Dir(n.Dir).Dial(t.Context(), n.host, datadir.APISocket)
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	fmt.Fprintf(conn, "GET %sforwarder HTTP/1.1\r\nHost: sandmesh\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", ipc.SessionPath, ipc.Protocol)
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	check(t, err)
	defer resp.Body.Close()
	fmt.Fprintln(conn, `{"acted":1000000}`)
	return conn
}

func TestANewMeshStartsAtTheTopLevel(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		if status := worker.status(0); status.Level != 2 || len(status.Warnings) > 0 || worker.sees("home").Level != 2 {
			t.Errorf("the status is %+v", status)
		}
	})
}

func TestTheLevelRisesWhenTheLastOldServiceHasGone(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		home := newMesh(t).newMember("home")
		check(t, unpack(filepath.Join(releases, "v1", "home.zip"), home.Dir))
		home.up()
		time.Sleep(time.Minute)
		wantText(t, home.status(0).Warnings, "upgrade all services on absent,")

		draining := home.oldSession()
		within(t, time.Second, "the old forwarder counts", func() bool { return home.sees("home").Level == 1 })
		_, err := home.RemoveNode(t.Context(), "absent")
		check(t, err)
		time.Sleep(time.Minute)
		wantText(t, home.status(0).Warnings, "upgrade all services on home,")

		draining.Close()
		within(t, 10*time.Second, "the level is raised", func() bool { return home.status(0).Level == 2 })

		reader := catalog.OpenReader(filepath.Join(home.Dir, datadir.CatalogFile))
		defer reader.Close()
		within(t, 30*time.Second, "the mesh gets the egress CA that it was founded without", func() bool {
			_, err := certadmin.EgressCAPEM(reader, time.Now())
			return err == nil
		})
	})
}
