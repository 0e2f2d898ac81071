package catalog

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

func TestManualListsEveryTableWithItsColumns(t *testing.T) {
	// cells returns the quoted names in one column of the first table that follows a heading.
	cells := func(page, heading, rowName string, column int) (names []string) {
		_, rest, _ := strings.Cut(string(must(os.ReadFile("../docs/reference/"+page))), heading+"\n")
		for line := range strings.Lines(regexp.MustCompile(`(?m)(^\|.*\n)+`).FindString(rest)) {
			if strings.HasPrefix(line, "| `"+rowName) {
				for _, name := range regexp.MustCompile("`(\\w+)`").FindAllStringSubmatch(strings.Split(line, "|")[column], -1) {
					names = append(names, name[1])
				}
			}
		}
		return names
	}
	listed := map[string][]string{}
	for _, table := range cells("catalog.md", "### The others", "", 1) {
		listed[table] = cells("catalog.md", "### The others", table+"`", 2)
	}
	listed["sandboxes"] = cells("catalog.md", "### sandboxes", "", 1)
	listed["activity"] = cells("activity.md", "## The `activity` table", "", 1)

	_, err := read(newMesh(t).writer("ams").reader.pool, func(v *engine.View) (struct{}, error) {
		v.Each(`SELECT t.name, group_concat(c.name, ' ' ORDER BY c.cid) FROM sqlite_schema t, pragma_table_info(t.name) c
			WHERE t.type IN ('table', 'view') AND t.name NOT GLOB '_*' GROUP BY t.name`, func(s *sqlite.Stmt) {
			if table, want := s.Text(0), strings.Fields(s.Text(1)); !slices.Equal(listed[table], want) {
				t.Errorf("the table %s has the columns %v, and the manual %v", table, want, listed[table])
			}
			delete(listed, s.Text(0))
		})
		return struct{}{}, nil
	})
	if err != nil || len(listed) > 0 {
		t.Errorf("the manual lists tables that were not found: %v, %v", listed, err)
	}
}
