package bench

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"strconv"
	"strings"
	"text/tabwriter"
)

// A Report is the whole output of one benchmark.
type Report struct {
	Version   int     `json:"version"` // of this format
	Benchmark string  `json:"benchmark"`
	Machine   string  `json:"machine"`
	Quick     bool    `json:"quick,omitempty"`
	Tables    []Table `json:"tables"`
}

// Print writes a benchmark's tables, for people or as JSON. A bound that was missed
// is shown as such, and is no error: speed depends on the machine.
func (o Options) Print(benchmark string, tables ...Table) error {
	report := Report{Version: 1, Benchmark: benchmark, Machine: machine(), Quick: o.Quick, Tables: tables}
	if o.JSON {
		encoder := json.NewEncoder(o.Out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(report)
	}
	out := tabwriter.NewWriter(o.Out, 0, 0, 3, ' ', 0)
	fmt.Fprintf(out, "bench %s on %s\nEach figure is the median of its rounds, with their range.\n", benchmark, report.Machine)
	for _, table := range tables {
		table.print(out)
	}
	return out.Flush()
}

func (t Table) print(out io.Writer) {
	fmt.Fprintf(out, "\n%s\n\t%s\n", t.Title, strings.Join(t.Metrics, "\t"))
	for _, row := range t.Rows {
		if row.Gap != "" {
			continue
		}
		cells := []string{"  " + row.Name}
		for _, metric := range t.Metrics {
			cells = append(cells, row.Figures[metric].String())
		}
		fmt.Fprintln(out, strings.Join(cells, "\t"))
	}
	for _, row := range t.Rows {
		if row.Gap != "" {
			fmt.Fprintf(out, "  %s: not measured: %s\n", row.Name, row.Gap)
		}
	}
	for _, r := range t.Ratios {
		fmt.Fprintf(out, "  > %s\n", r)
	}
}

func (f Figure) String() string {
	switch len(f.Rounds) {
	case 0:
		return "-"
	case 1:
		return digits(f.Median)
	}
	return fmt.Sprintf("%s (%s to %s)", digits(f.Median), digits(f.Min), digits(f.Max))
}

func (r Result) String() string {
	text := r.Metric + ", " + r.Of
	if r.To != "" {
		text += " / " + r.To
	}
	if r.Gap != "" {
		return text + ": " + r.Gap
	}
	text += ": " + digits(r.Value)
	outcome := "met"
	if !r.Met {
		outcome = "MISSED"
	}
	if r.AtLeast != 0 {
		text += fmt.Sprintf(" (at least %g: %s)", r.AtLeast, outcome)
	}
	if r.AtMost != 0 {
		text += fmt.Sprintf(" (at most %g: %s)", r.AtMost, outcome)
	}
	return text
}

// digits shows three significant digits, and all of a large number's.
func digits(v float64) string {
	if v == 0 {
		return "0"
	}
	return strconv.FormatFloat(v, 'f', max(0, 2-int(math.Floor(math.Log10(math.Abs(v))))), 64)
}

func machine() string {
	model := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo") // elsewhere the architecture will do
	for line := range strings.Lines(string(info)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			model = strings.TrimSpace(value)
			break
		}
	}
	return fmt.Sprintf("%d cores of %s, %s, %s", runtime.NumCPU(), model, runtime.GOOS, runtime.Version())
}
