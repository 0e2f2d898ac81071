package catalog

import (
	"fmt"
	"testing"
	"time"
)

func withUsage(n *testNode) *testNode {
	n.cfg.UsageRetention = 24 * time.Hour
	n.restart()
	return n
}

func TestUsageOutlivesEpitaphsAndEndsWithItsRetention(t *testing.T) {
	m, ams := withProjects(t)
	ams.publish("before")
	withUsage(ams)
	ams.ok(alignUsage(t.Context(), ams.tables))
	ams.ok(ams.tryPut(inProject("bare", "web", "")))
	ams.unpublish("web")

	after := func(d time.Duration) string {
		ams.skew = d
		ams.ok(deleteOldUsage(t.Context(), ams.tables))
		ams.ok(deleteOldEpitaphs(t.Context(), ams.tables))
		return fmt.Sprint(ams.sql(`SELECT sandbox, project, ended IS NULL FROM usage`), ams.count(`SELECT count(*) FROM _rows WHERE tbl = 11 AND state = 0`))
	}
	if got := after(0); got != "[[before default 1] [web bare 0]] 1" {
		t.Errorf("at first: %s", got)
	}
	first, more, err := ams.Usage(UsageQuery{Limit: 1})
	ams.ok(err)
	rest, _, err := ams.Usage(UsageQuery{Limit: 1, AfterSandbox: first[0].Sandbox, AfterLife: first[0].Life})
	if err != nil || !more || len(rest) != 1 || rest[0].Sandbox != "web" {
		t.Errorf("the pages are %v and %v: %v", first, rest, err)
	}
	restored := withUsage(m.writer("sjc"))
	restored.ok(recallUsage(t.Context(), restored.tables, ams.cfg.Path))
	if got := fmt.Sprint(restored.sql(`SELECT sandbox, project FROM usage`)); got != "[[web bare]]" {
		t.Errorf("from a restored file: %s", got)
	}
	if got := after(2 * time.Hour); got != "[[before default 1] [web bare 0]] 0" {
		t.Errorf("after two hours: %s", got)
	}
	if got := after(25 * time.Hour); got != "[[before default 1]] 0" {
		t.Errorf("after a day: %s", got)
	}
}

func TestALifeThatLosesARaceIsBilledToItsProject(t *testing.T) {
	m, ams := withProjects(t)
	billing := withUsage(m.writer("billing"))
	converge(ams, billing)
	ams.ok(ams.tryPut(inProject("bare", "web", "")))
	billing.skew = time.Second
	billing.publish("web")
	ams.pull(billing) // so the billing node never holds the first life
	ams.ok(writeLateEpitaphs(t.Context(), ams.tables))
	billing.pull(ams)
	if got := fmt.Sprint(billing.sql(`SELECT project, ended IS NULL FROM usage ORDER BY project`)); got != "[[bare 0] [default 1]]" {
		t.Errorf("the lives are %s", got)
	}
}
