package layout

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/sandmesh/sandmesh/"
	root   = "../.."
)

// mayImport lists, for each folder, the folders that it may reach, directly or
// through the shared internal/. The longest matching entry applies.
var mayImport = map[string][]string{
	"catalog":        {"catalog", "internal"},
	"catalog/client": {},
	"backhaul":       {"backhaul", "catalog", "internal"},
	"forwarder":      {"forwarder", "catalog", "internal"},
	"edge":           {"edge", "catalog", "forwarder/preamble", "internal"},
	"node":           {"node", "edge", "forwarder", "backhaul", "catalog", "internal"},
	"sim":            {"sim", "node", "edge", "forwarder", "backhaul", "catalog", "internal"},
	"cmd":            {"cmd", "deploy", "sim", "node", "edge", "forwarder", "backhaul", "catalog", "internal"},
	"deploy":         {"deploy", "catalog/client", "internal/kubename"},
	"internal":       {"internal"},
}

func TestFoldersImportOnlyWhatTheyMay(t *testing.T) {
	list := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./...")
	list.Dir, list.Stderr = root, os.Stderr
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		pkg := strings.TrimPrefix(fields[0], module)
		folder := folderOf(pkg)
		if folder == "" {
			t.Errorf("%s is in no folder of the table in docs/internals/architecture.md", pkg)
		}
		for _, dep := range fields[1:] {
			if !allowed(folder, dep) {
				t.Errorf("%s must not depend on %s", pkg, dep)
			}
		}
	}
}

func allowed(folder, dep string) bool {
	if own, ok := strings.CutPrefix(dep, module); ok {
		return slices.ContainsFunc(mayImport[folder], func(other string) bool { return within(own, other) })
	}
	host, _, _ := strings.Cut(dep, "/")
	standard := !strings.Contains(host, ".")
	return standard || folder != "catalog/client"
}

func folderOf(pkg string) (longest string) {
	for folder := range mayImport {
		if within(pkg, folder) && len(folder) > len(longest) {
			longest = folder
		}
	}
	return longest
}

func within(pkg, folder string) bool { return pkg == folder || strings.HasPrefix(pkg, folder+"/") }

func TestOnlyTheControllerLinksKubernetes(t *testing.T) {
	list := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./cmd/...")
	list.Dir, list.Stderr = root, os.Stderr
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(out)) {
		pkg, deps, _ := strings.Cut(strings.TrimPrefix(line, module), " ")
		if linked := strings.Contains(deps, "k8s.io/"); linked != (pkg == "cmd/sandmesh-kube") {
			t.Errorf("%s links Kubernetes' libraries: %t", pkg, linked)
		}
		if strings.Contains(deps, "k8s.io/api/") {
			t.Errorf("%s links Kubernetes' API types, which take minutes to compile: use the dynamic client", pkg)
		}
	}
}

func TestModuleReplacesNothing(t *testing.T) {
	mod, err := os.ReadFile(root + "/go.mod")
	if err != nil {
		t.Fatal(err)
	}
	if strings.Contains(string(mod), "\nreplace") {
		t.Error("go.mod has a replace line, which breaks go install")
	}
}
