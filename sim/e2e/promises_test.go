package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestClientPackageIsCompatibleWithTheLastRelease(t *testing.T) {
	const pkg = "github.com/sandmesh/sandmesh/catalog/client"
	old, apidiff, api := released(t), testenv.Tool(t, "apidiff"), filepath.Join(t.TempDir(), "api")
	run := func(dir string, args ...string) {
		cmd := exec.CommandContext(t.Context(), apidiff, args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOPROXY=off", "CGO_ENABLED=0")
		if out, err := cmd.CombinedOutput(); err != nil || len(out) > 0 {
			t.Fatalf("apidiff %v: %v\n%s", args, err, out)
		}
	}
	run(old.source, "-w", api, pkg)
	run(root, "-incompatible", api, pkg)
}

// TestNamesInTheLastReleasesManualStillExist looks for each name in a running node, where it can.
func TestNamesInTheLastReleasesManualStillExist(t *testing.T) {
	old := manual{t, released(t).source}
	m := onLoopback(t)
	n := m.add(rig.NodeSpec{Name: "solo", Region: "ams", Roles: "edge,worker"})
	_, steps, _ := strings.Cut(readFile(t, root, "CHANGELOG.md"), "### What you must do")
	steps, _, _ = strings.Cut(steps, "\n### ")
	counts := map[string]int{}
	want := func(kind, name string, exists bool) {
		counts[kind]++
		if !exists && !strings.Contains(steps, "`"+name+"` is gone") {
			t.Errorf("the %s %s is gone: bring it back, or say \"`%[2]s` is gone\" in CHANGELOG.md, with the upgrade step", kind, name)
		}
	}

	for _, row := range old.rows("cli.md", "command") {
		command := strings.Fields(regexp.MustCompile(`^[a-z -]*[a-z]`).FindString(quoted(row[0])[0]))
		help, _ := n.Sandmesh(t.Context(), append(command, "--help")...) // an unknown command has no usage line
		name := strings.Join(command, " ")
		want("command", name, strings.Contains(help, "\n  sandmesh "+name+" "))
		for _, flag := range quoted(row[1]) {
			want("flag", name+" "+flag, strings.Contains(help, " "+flag+" "))
		}
	}

	config, section := map[string]bool{}, ""
	for line := range strings.Lines(readFile(t, n.Dir, "sandmesh.toml")) { // which lists every key, if only in a comment
		if header := regexp.MustCompile(`^\[(\w+)\]`).FindStringSubmatch(line); header != nil {
			section = header[1] + "."
		} else if key := regexp.MustCompile(`^(?:# ?)?(\w+) = `).FindStringSubmatch(line); key != nil {
			config[section+key[1]] = true
		}
	}
	for _, row := range old.rows("config.md", "key") {
		want("config key", quoted(row[0])[0], config[quoted(row[0])[0]])
	}

	var was, is struct {
		Paths map[string]map[string]json.RawMessage
	}
	check(t, json.Unmarshal([]byte(readFile(t, old.source, "node/internal/api/openapi.json")), &was))
	api := client.Local(n.Dir)
	defer api.Close()
	check(t, api.Do(t.Context(), http.MethodGet, "/v1/openapi.json", nil, &is))
	for path, methods := range was.Paths {
		for method := range methods {
			want("route", strings.ToUpper(method)+" "+path, method == "parameters" || is.Paths[path][method] != nil)
		}
	}

	columns := func(table string, names []string) {
		for _, name := range names {
			_, err := api.SQL(t.Context(), []client.Statement{{SQL: fmt.Sprintf("SELECT %s FROM %s", name, table)}})
			want("column", table+"."+name, err == nil)
		}
	}
	for page, table := range map[string]string{"catalog.md": "sandboxes", "activity.md": "activity"} {
		for _, row := range old.rows(page, "column") {
			columns(table, quoted(row[0]))
		}
	}
	for _, row := range old.rows("catalog.md", "table") {
		if table := quoted(row[0])[0]; table[0] != '_' { // the others are the node's own
			columns(table, quoted(row[1]))
		}
	}

	// No one node gives every error, nor has a sample of every metric. For those the source must do.
	source, scrape := productSource(t), get(t, "http://"+n.ListenAddr("admin.listen")+"/metrics")
	for _, row := range old.rows("errors.md", "code") {
		want("error code", quoted(row[0])[0], strings.Contains(source, `"`+quoted(row[0])[0]+`"`))
	}
	for _, row := range old.rows("api.md", "status") {
		for _, code := range quoted(row[1]) {
			want("error code", code, strings.Contains(source, `"`+code+`"`))
		}
	}
	for _, name := range old.metrics() {
		short := strings.SplitN(name, "_", 3)[2]
		want("metric", name, strings.Contains(scrape, "# TYPE "+name+" ") || strings.Contains(source, `"`+name+`"`) ||
			strings.HasSuffix(name, "_total") && strings.Contains(source, short+`"`))
	}

	for kind, least := range map[string]int{"command": 30, "flag": 70, "config key": 35, "route": 30, "column": 45, "error code": 35, "metric": 55} {
		if counts[kind] < least {
			t.Errorf("found only %d of the kind %q in the last release's manual", counts[kind], kind)
		}
	}
}

// A manual is the docs folder of a checkout.
type manual struct {
	t      *testing.T
	source string
}

// rows returns the cells of every table on a page whose first column has the given heading.
func (m manual) rows(page, heading string) (rows [][]string) {
	for _, table := range regexp.MustCompile(`(?m)(^\|.*\n)+`).FindAllString(readFile(m.t, m.source, "docs", page), -1) {
		lines := strings.Split(strings.TrimSpace(table), "\n")
		if !strings.HasPrefix(lines[0], "| "+heading+" |") {
			continue
		}
		for _, line := range lines[2:] {
			rows = append(rows, strings.Split(line, "|")[1:])
		}
	}
	return rows
}

// metrics returns the metrics that the pages name in full, and those in the tables that leave out a prefix.
func (m manual) metrics() (names []string) {
	pages, err := os.ReadDir(filepath.Join(m.source, "docs"))
	check(m.t, err)
	for _, page := range pages {
		if page.IsDir() {
			continue
		}
		for _, match := range regexp.MustCompile("`(sandmesh_[a-z]+_[a-z_]*[a-z])[`{]").FindAllStringSubmatch(readFile(m.t, m.source, "docs", page.Name()), -1) {
			names = append(names, match[1])
		}
	}
	for _, table := range []struct{ page, heading, prefix string }{
		{"edge.md", "name | counts", "sandmesh_edge_"},
		{"certificates.md", "`sandmesh_edge_…`", "sandmesh_edge_"},
		{"replication.md", "name | labels", "sandmesh_gossip_"},
	} {
		for _, row := range m.rows(table.page, table.heading) {
			for _, name := range quoted(row[0]) {
				name, _, _ = strings.Cut(name, "{")
				names = append(names, table.prefix+name)
			}
		}
	}
	return names
}

// quoted returns what a cell has between backticks.
func quoted(cell string) (names []string) {
	for _, match := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cell, -1) {
		names = append(names, match[1])
	}
	return names
}

// productSource returns the Go files that make up the sandmesh command, as one text.
func productSource(t *testing.T) string {
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f",
		`{{if and .Module .Module.Main}}{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`, "./cmd/sandmesh")
	list.Dir = root
	paths, err := list.Output()
	check(t, err)
	var source strings.Builder
	for path := range strings.Lines(string(paths)) {
		path = strings.TrimSpace(path)
		if path != "" {
			source.WriteString(readFile(t, path))
		}
	}
	return source.String()
}

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	check(t, err)
	return string(text)
}

func get(t *testing.T, url string) string {
	t.Helper()
	resp, err := http.Get(url)
	check(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	check(t, err)
	return string(body)
}
