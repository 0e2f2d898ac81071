package version

import (
	"runtime/debug"
	"testing"
)

func TestCommitIsKnownFromACheckoutOrAPseudoVersion(t *testing.T) {
	const pseudo, commit = "v0.0.0-20260102030405-0123456789ab", "0123456789abcdef0123456789abcdef01234567"
	for _, tc := range []struct {
		version  string
		settings []debug.BuildSetting
		want     string
	}{
		{pseudo, []debug.BuildSetting{{Key: "vcs.revision", Value: commit}}, commit},
		{pseudo, nil, commit[:12]},
		{"v1.2.3", nil, ""},
	} {
		if got := describe(&debug.BuildInfo{Main: debug.Module{Version: tc.version}, Settings: tc.settings}); got.Commit != tc.want {
			t.Errorf("%+v: got %+v", tc, got)
		}
	}
}
