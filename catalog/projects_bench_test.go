package catalog

import (
	"fmt"
	"testing"
)

func BenchmarkAmongProjects(b *testing.B) {
	for _, projects := range []int{1, 10_000} {
		_, ams := withProjects(b)
		ams.sql(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
			INSERT INTO projects (name, prefix) SELECT 'p' || i, 'p' || i || '-' FROM n`, projects)
		ams.ok(ams.tryPut(inProject("p1", "p1-web", "")))
		next := 0
		b.Run(fmt.Sprint("write/", projects), func(b *testing.B) {
			for b.Loop() {
				next++
				c := fleetRow(next)
				c.Project = fmt.Sprint("p", next%projects+1)
				c.ID = c.Project + "-" + c.ID
				ams.ok(ams.tryPut(c))
			}
		})
		b.Run(fmt.Sprint("lookup/", projects), func(b *testing.B) {
			for b.Loop() {
				must(ams.Reader().Sandbox("p1-web"))
			}
		})
	}
}
