package e2e

import (
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const checkout = "../.."

// run runs a program, and returns all that it printed.
func run(t *testing.T, env []string, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Env = append(os.Environ(), env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}

func TestPackageHoldsValidUnitsAndAWorkingBinary(t *testing.T) {
	dpkg, analyze := testenv.Program(t, "dpkg-deb"), testenv.Program(t, "systemd-analyze")
	out, root := t.TempDir(), t.TempDir()
	run(t, []string{"OUT=" + out, "NFPM=" + testenv.Tool(t, "nfpm/nfpm")}, checkout+"/deploy/deb/build.sh", runtime.GOARCH)
	debs, _ := filepath.Glob(out + "/*.deb")
	if len(debs) != 1 {
		t.Fatalf("built %q", debs)
	}
	run(t, nil, dpkg, "--extract", debs[0], root)
	sandmesh := root + "/usr/bin/sandmesh"
	check(t, holds(run(t, nil, sandmesh, "version"), strings.TrimSpace(run(t, nil, "git", "rev-parse", "--short=7", "HEAD"))))

	// The units are verified where they lie, so their commands must point there too.
	units, _ := filepath.Glob(root + "/lib/systemd/system/sandmesh*.service")
	for _, unit := range units {
		text, err := os.ReadFile(unit)
		check(t, err)
		check(t, os.WriteFile(unit, []byte(strings.ReplaceAll(string(text), "/usr/bin/sandmesh", sandmesh)), 0o600))
		check(t, os.Chmod(unit, 0o644))
	}
	if complaints := run(t, nil, analyze, append([]string{"verify", root + "/lib/systemd/system/sandmesh.target"}, units...)...); len(units) != 6 || strings.Contains(complaints, "sandmesh") {
		t.Errorf("%d units; systemd-analyze says: %s", len(units), complaints)
	}

	m := meshOf(t, rig.Config{Binary: sandmesh})
	edge := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	worker := m.add(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	check(t, answers(m.client(edge), m.publish(worker, "web", says("packaged")), http.StatusOK, "packaged"))
}

func TestAlertRulesFireAndNameRealMetrics(t *testing.T) {
	promtool, dir := testenv.Tool(t, "promtool"), checkout+"/deploy/prometheus/"
	run(t, nil, promtool, "check", "rules", dir+"alerts.yml")
	run(t, nil, promtool, "test", "rules", dir+"alerts_test.yml")

	// A counter with labels shows in no scrape until it has counted, so look in the source.
	var source strings.Builder
	check(t, filepath.WalkDir(checkout, func(path string, _ fs.DirEntry, err error) error {
		if err == nil && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
			text, err := os.ReadFile(path)
			source.Write(text)
			return err
		}
		return err
	}))
	rules, err := os.ReadFile(dir + "alerts.yml")
	check(t, err)
	for _, name := range regexp.MustCompile(`sandmesh_[a-z]+_([a-z_]+)`).FindAllStringSubmatch(string(rules), -1) {
		if !strings.Contains(source.String(), `"`+name[0]+`"`) && !strings.Contains(source.String(), `("`+name[1]+`", "`) {
			t.Errorf("no code defines %s", name[0])
		}
	}
}
