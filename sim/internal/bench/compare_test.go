package bench

import (
	"context"
	"io"
	"strings"
	"testing"
)

func TestAComparisonInterleavesAndNamesItsGaps(t *testing.T) {
	var order string
	scripted := func(name string, values ...float64) Contender {
		return Contender{Name: name, Run: func(context.Context) (Sample, error) {
			order += name
			sample := Sample{"GB/s": values[0]}
			values = values[1:]
			return sample, nil
		}}
	}
	var out strings.Builder
	o := Options{Out: &out, Log: io.Discard}
	table, err := Comparison{
		Title: "download", Metrics: []string{"GB/s"}, Rounds: 3,
		Contenders: []Contender{scripted("a", 9, 3, 1), scripted("b", 2, 2, 2), {Name: "c", Gap: "c is not on PATH"}},
		Ratios: []Ratio{
			{Metric: "GB/s", Of: "a", To: "b", AtLeast: 1.3},
			{Metric: "GB/s", Of: "b", AtMost: 1},
			{Metric: "GB/s", Of: "a", To: "c", AtLeast: 1},
		},
	}.Measure(t.Context(), o)
	if err != nil {
		t.Fatal(err)
	}
	if order != "abbaab" {
		t.Errorf("the contenders ran in the order %s", order)
	}
	if err := o.Print("example", table); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"3.00 (1.00 to 9.00)", "a / b: 1.50 (at least 1.3: met)", "b: 2.00 (at most 1: MISSED)",
		"c: not measured: c is not on PATH", "a / c: c was not measured",
	} {
		if !strings.Contains(out.String(), want) {
			t.Errorf("the report lacks %q:\n%s", want, &out)
		}
	}
}

func TestIdleTunnelsMissTheirGoalsByAnyOneCost(t *testing.T) {
	for metric, value := range map[string]float64{memoryAtAll: 25, memoryGrowth: 2, descriptors: 4, idleCPU: 2} {
		sample := Sample{memoryAtAll: 16, memoryGrowth: 1, descriptors: 2, idleCPU: 0}
		sample[metric] = value
		table := Table{Rows: []Row{{Name: "relay", Figures: summarise([]Sample{sample})}}}
		var missed []string
		for _, goal := range idleGoals("relay", 24) {
			if !table.result(goal).Met {
				missed = append(missed, goal.Metric)
			}
		}
		if len(missed) != 1 || missed[0] != metric {
			t.Errorf("with %s at %g, the missed goals are %q", metric, value, missed)
		}
	}
}
