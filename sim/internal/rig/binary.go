package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// FindBinary returns the sandmesh program beside the running one, else builds it
// into dir when run inside the source tree, else looks on PATH.
func FindBinary(ctx context.Context, dir string) (string, error) {
	if self, err := os.Executable(); err == nil {
		if beside, err := exec.LookPath(filepath.Join(filepath.Dir(self), "sandmesh")); err == nil {
			return beside, nil
		}
	}
	built, errBuild := Build(ctx, dir, "cmd/sandmesh")
	if errBuild == nil {
		return built, nil
	}
	if installed, err := exec.LookPath("sandmesh"); err == nil {
		return installed, nil
	}
	return "", fmt.Errorf("sandmesh is neither beside this program nor on PATH; install it, or run from its source tree: %w", errBuild)
}

// Build compiles one of this module's commands, such as "cmd/sandmesh", into dir.
func Build(ctx context.Context, dir, command string) (string, error) {
	path := filepath.Join(dir, filepath.Base(command))
	build := exec.CommandContext(ctx, "go", "build", "-o", path, "github.com/sandmesh/sandmesh/"+command)
	build.Env = append(os.Environ(), "CGO_ENABLED=0") // as released
	if out, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", command, err, out)
	}
	return path, nil
}
