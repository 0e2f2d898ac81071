package edge_test

import (
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge/certadmin"
)

func TestSSHClientsThatTookTheNewKeysBeforehandNoticeNothing(t *testing.T) {
	s := newSSHMesh(t)
	admin := certadmin.Certificates{Self: s.self, Reader: s.store.Reader(), Node: s.store}
	try := func(status int, text string) {
		t.Helper()
		s.expect(s.client("ssh", "alice", "box", "edge", "echo inside"), status, text)
	}
	oldHost, oldGateway, open := s.read("known_hosts"), s.read("authorized_keys"), s.openShell("alice", "box")

	next := must(admin.RotateSSH(t.Context(), nil))
	if gateway, host, _ := certadmin.SSHKeys(admin.Reader, time.Now()); slices.Index(gateway, next.GatewayKey) != 1 || slices.Index(host, next.HostKey) != 1 {
		t.Errorf("during the rotation the keys are %q and %q", gateway, host)
	}
	try(0, "inside")
	s.write("known_hosts", oldHost+"mesh "+next.HostKey+"\n")
	s.write("authorized_keys", next.GatewayKey+"\n")
	try(0, "inside")

	must(admin.RotateSSH(t.Context(), new(time.Duration(0))))
	try(0, "inside")
	if !open.echoes() {
		t.Error("the rotation ended a session")
	}
	s.write("authorized_keys", oldGateway)
	try(255, "sandmesh cert ssh-key")
	s.write("known_hosts", oldHost)
	try(255, "HOST IDENTIFICATION HAS CHANGED")
}
