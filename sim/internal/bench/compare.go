package bench

import (
	"cmp"
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
)

// fullRounds is how often each contender runs, unless the run is quick.
const fullRounds = 5

// speedRounds is that for a speed. A shared machine drifts by more within seconds
// than the contenders differ, so their medians need many turns.
func speedRounds(o Options) int {
	if o.Quick {
		return 1
	}
	return 15
}

// A Comparison is one workload, run on several contenders.
type Comparison struct {
	Title      string
	Metrics    []string // the columns, each with its unit, such as "GB/s"
	Contenders []Contender
	Ratios     []Ratio
	Rounds     int // default five, or one in a quick run
}

// A Contender is one row of a comparison.
type Contender struct {
	Name string
	Gap  string // why it cannot run here; Run is then not called
	// Run does one round, and returns a value for each metric that applies to it.
	Run func(context.Context) (Sample, error)
}

// A Sample is one round's values, by metric.
type Sample map[string]float64

// A Ratio compares two contenders' medians, or states one's own if To is empty.
// A bound of zero is none.
type Ratio struct {
	Metric  string  `json:"metric"`
	Of      string  `json:"of"`
	To      string  `json:"to,omitempty"`
	AtLeast float64 `json:"at_least,omitempty"`
	AtMost  float64 `json:"at_most,omitempty"`
}

// A Table is the outcome of a comparison.
type Table struct {
	Title   string   `json:"title"`
	Metrics []string `json:"metrics"`
	Rows    []Row    `json:"rows"`
	Ratios  []Result `json:"ratios,omitempty"`
}

// A Row is one contender's figures, or the reason that it has none.
type Row struct {
	Name    string            `json:"name"`
	Gap     string            `json:"gap,omitempty"`
	Figures map[string]Figure `json:"figures,omitempty"`
}

// A Figure sums up the rounds of one metric.
type Figure struct {
	Median float64   `json:"median"`
	Min    float64   `json:"min"`
	Max    float64   `json:"max"`
	Rounds []float64 `json:"rounds"`
}

// A Result is a ratio with its value.
type Result struct {
	Ratio
	Value float64 `json:"value"`
	Met   bool    `json:"met"`
	Gap   string  `json:"gap,omitempty"`
}

// Measure runs the rounds. Each takes every contender once and starts with the next,
// so that neither a drifting machine nor a place in the order favours one.
func (c Comparison) Measure(ctx context.Context, o Options) (Table, error) {
	rounds := cmp.Or(max(o.Rounds, 0), c.Rounds)
	if rounds == 0 {
		rounds = fullRounds
		if o.Quick {
			rounds = 1
		}
	}
	samples := make([][]Sample, len(c.Contenders))
	for round := range rounds {
		fmt.Fprintf(o.Log, "%s: round %d of %d\n", c.Title, round+1, rounds)
		for turn := range c.Contenders {
			i := (round + turn) % len(c.Contenders)
			if c.Contenders[i].Gap != "" {
				continue
			}
			sample, err := c.Contenders[i].Run(ctx)
			if err != nil {
				return Table{}, fmt.Errorf("%s: %s: %w", c.Title, c.Contenders[i].Name, err)
			}
			samples[i] = append(samples[i], sample)
		}
	}
	table := Table{Title: c.Title, Metrics: c.Metrics}
	for i, contender := range c.Contenders {
		table.Rows = append(table.Rows, Row{Name: contender.Name, Gap: contender.Gap, Figures: summarise(samples[i])})
	}
	for _, ratio := range c.Ratios {
		table.Ratios = append(table.Ratios, table.result(ratio))
	}
	return table, nil
}

func summarise(samples []Sample) map[string]Figure {
	figures := map[string]Figure{}
	for _, sample := range samples {
		for metric, value := range sample {
			figures[metric] = Figure{Rounds: append(figures[metric].Rounds, value)}
		}
	}
	for metric, f := range figures {
		sorted := slices.Sorted(slices.Values(f.Rounds))
		n := len(sorted)
		figures[metric] = Figure{Median: (sorted[(n-1)/2] + sorted[n/2]) / 2, Min: sorted[0], Max: sorted[n-1], Rounds: f.Rounds}
	}
	return figures
}

func (t Table) result(r Ratio) Result {
	value, gap := t.median(r.Of, r.Metric)
	if r.To != "" && gap == "" {
		var base float64
		base, gap = t.median(r.To, r.Metric)
		if gap == "" && base == 0 {
			gap = r.To + " measured zero"
		}
		value /= base
	}
	if gap != "" {
		return Result{Ratio: r, Gap: gap}
	}
	return Result{Ratio: r, Value: value, Met: value >= r.AtLeast && (r.AtMost == 0 || value <= r.AtMost)}
}

func (t Table) median(name, metric string) (value float64, gap string) {
	for _, row := range t.Rows {
		if figure, ok := row.Figures[metric]; ok && row.Name == name {
			return figure.Median, ""
		}
	}
	return 0, name + " was not measured"
}

// findPeer returns the path of another proxy's program, or the gap to show in its place.
func findPeer(program string) (path, gap string) {
	for _, candidate := range []string{program, filepath.Join("/usr/sbin", program)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, ""
		}
	}
	return "", program + " is not on PATH"
}
