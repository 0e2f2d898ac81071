package dev

import (
	"net"
	"os"
	"slices"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
)

func TestAListenerGetsItsLastPortUnlessThatIsTakenOrSet(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	r := &run{root: datadir.Dir(t.TempDir())}
	check(os.Mkdir(r.root.Path(founder.name), 0o700))
	check(os.WriteFile(r.root.Path(founder.name, datadir.ConfigFile),
		[]byte("region = 'sjc'\nadvertise = '127.0.0.1'\nadmin.listen = '127.0.0.1:0'\nedge.http = '127.0.0.1:8080'\n"), 0o600))
	// Another program may take a port in the moment that it is free, so a few are tried.
	for range 10 {
		ln, err := net.Listen("tcp", anyPort)
		check(err)
		last := ln.Addr().String()
		check(r.saveAddresses(founder, map[string]client.Service{"node": {Listeners: map[string]string{"admin.listen": last, "edge.http": last}}}))
		if got := r.lastAddresses(founder); got != nil {
			t.Errorf("while the port is taken, the environment is %q", got)
		}
		ln.Close()
		if slices.Equal(r.lastAddresses(founder), []string{"SANDMESH_ADMIN_LISTEN=" + last}) {
			return
		}
	}
	t.Error("the dashboard, and it alone, never got its last port")
}
