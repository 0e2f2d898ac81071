package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"testing"
	"time"
)

func TestWriteBenchmarksMeasureEveryFigure(t *testing.T) {
	for name, run := range map[string]func(context.Context, Options) error{"served": runServed, "writes": runWrites} {
		var out bytes.Buffer
		if err := run(t.Context(), Options{Quick: true, JSON: true, Out: &out, Log: io.Discard}); err != nil {
			t.Fatalf("bench %s: %v", name, err)
		}
		var report Report
		if err := json.Unmarshal(out.Bytes(), &report); err != nil {
			t.Fatal(err)
		}
		table := report.Tables[0]
		for _, row := range table.Rows[1:] {
			for _, metric := range table.Metrics {
				if figure := row.Figures[metric]; figure.Median <= 0 {
					t.Errorf("bench %s, %s: %s is %v", name, row.Name, metric, figure)
				}
			}
		}
	}
}

func TestPercentileIsTheNearestRank(t *testing.T) {
	var times []time.Duration
	for i := range 200 {
		times = append(times, time.Duration(200-i)*time.Second)
	}
	if p50, p99, only := percentileMillis(times, 50), percentileMillis(times, 99), percentileMillis(times[:1], 99); p50 != 100_000 || p99 != 198_000 || only != 1000 {
		t.Errorf("got %v, %v and %v", p50, p99, only)
	}
}
