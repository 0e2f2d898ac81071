// Package report presents the result of a run: as text, as JSON and as one HTML page.
package report

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/play"
)

// maxObservations keeps a timeline short; the JSON has them all.
const maxObservations = 60

// Text writes the timeline and the figures for a terminal.
func Text(w io.Writer, r *play.Result) error {
	var out bytes.Buffer
	fmt.Fprintf(&out, "%s: %s\n\n", r.Scenario.Name, setting(r))
	entries, left := shorten(r.Timeline, maxObservations)
	for _, e := range entries {
		fmt.Fprintf(&out, "%10s  %-4s  %s\n", clock(e.At), mark(e), sentence(e))
	}
	if left > 0 {
		fmt.Fprintf(&out, "%18s(and %d more observations, which --json lists)\n", "", left)
	}
	out.WriteByte('\n')
	for _, f := range figures(r) {
		fmt.Fprintf(&out, "%-20s %s\n", f.Name, f.Value)
	}
	out.WriteByte('\n')
	for _, check := range ledger.Checks() {
		fmt.Fprintf(&out, "%-4s  %s\n", mark(play.Entry{Kind: play.Check, Failed: slices.Contains(r.Broken, check)}), check)
	}
	fmt.Fprintf(&out, "\n%s\n", verdict(r))
	_, err := w.Write(out.Bytes())
	return err
}

func setting(r *play.Result) string {
	where := "virtual time"
	if r.Lab {
		where = "real time, in the lab"
	}
	s := r.Scenario
	return fmt.Sprintf("%s in %s, %v of %s", count(len(s.Nodes), "node"), count(len(s.Regions), "region"), r.Duration.Round(time.Second), where)
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

func verdict(r *play.Result) string {
	expectations, failed := 0, failures(r)
	for _, e := range r.Timeline {
		if e.Kind == play.Expectation {
			expectations++
		}
	}
	if len(failed) == 0 {
		return fmt.Sprintf("PASS: %s and every check held", count(expectations, "expectation"))
	}
	return "FAIL: " + strings.Join(failed, "\nFAIL: ")
}

// failures describes each thing that went wrong, with its place in the scenario.
func failures(r *play.Result) []string {
	failed := []string{}
	for _, e := range r.Timeline {
		switch {
		case !e.Failed:
		case e.Line > 0:
			failed = append(failed, fmt.Sprintf("%s:%d: %s", r.Scenario.Name, e.Line, e.Text))
		default:
			failed = append(failed, fmt.Sprintf("at %s: %s", clock(e.At), e.Text))
		}
	}
	return failed
}

// shorten drops the observations beyond a limit, and says how many.
func shorten(timeline []play.Entry, limit int) (kept []play.Entry, dropped int) {
	seen := 0
	for _, e := range timeline {
		if e.Kind == play.Probe {
			seen++
			if seen > limit {
				continue
			}
		}
		kept = append(kept, e)
	}
	return kept, len(timeline) - len(kept)
}

func clock(at time.Duration) string { return fmt.Sprintf("%.2fs", at.Seconds()) }

func mark(e play.Entry) string {
	switch {
	case e.Failed:
		return "FAIL"
	case e.Kind == play.Expectation, e.Kind == play.Check:
		return "ok"
	case e.Kind == play.Fault:
		return "!!"
	}
	return ""
}

func sentence(e play.Entry) string {
	if e.Kind == play.Probe {
		return "  " + e.Text
	}
	return e.Text
}

type figure struct{ Name, Value string }

func figures(r *play.Result) []figure {
	var all []figure
	if r.Propagation.Samples > 0 {
		all = append(all, figure{"write to every node", fmt.Sprintf("%v (%s)", r.Propagation, count(r.Writes, "write"))})
	}
	if r.EdgePropagation.Samples > 0 {
		all = append(all, figure{"write to the edges", r.EdgePropagation.String()})
	}
	if len(r.Heals) > 0 {
		var times []string
		for _, h := range r.Heals {
			if text := play.Round(h.After).String(); h.Converged {
				times = append(times, text)
			} else {
				times = append(times, "not before the next fault")
			}
		}
		all = append(all, figure{"converged after heal", strings.Join(times, ", ")})
	}
	for _, name := range []string{"requests", "probes"} {
		counts := outcomes(slices.DeleteFunc(slices.Clone(r.Requests), func(q play.Request) bool { return q.Probe != (name == "probes") }))
		var parts []string
		for _, outcome := range slices.Sorted(maps.Keys(counts)) {
			parts = append(parts, fmt.Sprintf("%d × %s", counts[outcome], outcome))
		}
		if len(parts) > 0 {
			all = append(all, figure{name, strings.Join(parts, ", ")})
		}
	}
	sent := slices.Sorted(slices.Values(r.BytesSent))
	median := sent[len(sent)/2]
	return append(all, figure{"sent per node", fmt.Sprintf("median %s (%s/s), max %s",
		size(float64(median)), size(float64(median)/cmp.Or(r.Duration.Seconds(), 1)), size(float64(sent[len(sent)-1])))})
}

func outcomes(requests []play.Request) map[string]int {
	counts := map[string]int{}
	for _, request := range requests {
		counts[request.Outcome]++
	}
	return counts
}

func size(bytes float64) string {
	switch {
	case bytes >= 1e6:
		return fmt.Sprintf("%.1f MB", bytes/1e6)
	case bytes >= 1e3:
		return fmt.Sprintf("%.1f KB", bytes/1e3)
	}
	return fmt.Sprintf("%.0f B", bytes)
}
