package datadir

import "testing"

func TestOnlyThePackagesOwnNodeIsStartedBySystemd(t *testing.T) {
	for _, tc := range []struct {
		dir           Dir
		packaged      bool
		service, want string
	}{
		{System, true, "", "systemctl enable --now sandmesh.target"},
		{System, true, "edge", "systemctl start sandmesh-edge"},
		{System, false, "", "sandmesh run"},
		{"/srv/second", true, "edge", "sandmesh run edge"},
	} {
		if got := startCommand(tc.dir, tc.packaged, tc.service); got != tc.want {
			t.Errorf("%+v: got %q", tc, got)
		}
	}
}
