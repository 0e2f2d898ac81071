package report

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/play"
	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

func TestASecondWithMixedFailuresNamesEachCauseAndItsSandbox(t *testing.T) {
	r := &play.Result{Scenario: new(scenario.Scenario), BytesSent: []int64{0}, Requests: []play.Request{
		{Sandbox: "web", Outcome: "502 port_closed"},
		{Sandbox: "web", Outcome: "502 port_closed", Probe: true},
		{Sandbox: "db", Outcome: "503 worker_unreachable"},
		{Sandbox: "api", Outcome: "200"},
	}}
	c := &chart{result: r, end: 100 * time.Second}
	const want = "0.00s to 1.00s: 3 failed, of 3 requests and 1 probe\n502 port_closed: web (2)\n503 worker_unreachable: db (1)"
	if got := c.bars(func(play.Request) int { return 0 })[0][0].String(); got != want {
		t.Errorf("the tooltip is\n%s\nwant\n%s", got, want)
	}
	const counts = "{requests 1 × 200, 1 × 502 port_closed, 1 × 503 worker_unreachable} {probes 1 × 502 port_closed}"
	if got := fmt.Sprint(figures(r)); !strings.Contains(got, counts) {
		t.Errorf("the figures are %s", got)
	}
}
