package node_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// A page may name a metric in full, or give the prefix once and then only the rest.
func TestManualNamesEveryMetric(t *testing.T) {
	paths, err := filepath.Glob("../docs/*/*.md")
	check(t, err)
	var pages []string
	for _, path := range paths {
		page, err := os.ReadFile(path)
		check(t, err)
		pages = append(pages, strings.ReplaceAll(string(page), "{", "`"))
	}
	inMesh(t, "control,edge,worker", func(t *testing.T, _ *mesh, home *member) {
		home.admit("worker", "worker").up().publish("web")
		wantText(t, home.visit("web"), "200 web")
		wantText(t, home.visit("nothing"), "404")

		scrape := home.admin("/metrics")
		wantText(t, scrape, "# TYPE sandmesh_edge_errors_total")
		for _, metric := range regexp.MustCompile(`# TYPE (sandmesh_[a-z]+_)(\w+)`).FindAllStringSubmatch(scrape, -1) {
			prefix, rest := metric[1], metric[2]
			if !slices.ContainsFunc(pages, func(page string) bool {
				return strings.Contains(page, "`"+prefix+rest+"`") || strings.Contains(page, "`"+prefix) && strings.Contains(page, "`"+rest+"`")
			}) {
				t.Errorf("no page in docs/ names %s%s", prefix, rest)
			}
		}
	}, "edge.ssh=:22", "edge.dns=:53")
}
