// Package version says which build of sandmesh is running.
package version

import (
	"cmp"
	"fmt"
	"regexp"
	"runtime"
	"runtime/debug"
)

// A Build is what the Go toolchain recorded about this binary.
type Build struct {
	Version  string `json:"version"`
	Commit   string `json:"commit"`   // empty if neither a checkout nor the version names it
	Modified bool   `json:"modified"` // the checkout had uncommitted changes
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func (b Build) String() string {
	commit := cmp.Or(b.Commit, "unknown")
	if b.Modified {
		commit += " (modified)"
	}
	return fmt.Sprintf("%s, commit %s, %s %s", b.Version, commit, b.Go, b.Platform)
}

// Current describes the running binary.
func Current() Build {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		info = new(debug.BuildInfo)
	}
	return describe(info)
}

// pseudoVersion ends in the commit. It is all that `go install …@latest` records of an untagged one.
var pseudoVersion = regexp.MustCompile(`\d{14}-([0-9a-f]{12})$`)

func describe(info *debug.BuildInfo) Build {
	build := Build{Version: cmp.Or(info.Main.Version, "(devel)"), Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if match := pseudoVersion.FindStringSubmatch(build.Version); match != nil {
		build.Commit = match[1]
	}
	for _, setting := range info.Settings {
		switch setting.Key {
		case "vcs.revision":
			build.Commit = setting.Value
		case "vcs.modified":
			build.Modified = setting.Value == "true"
		}
	}
	return build
}
