package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"os"
	"strings"
)

// The chart's layout, in pixels.
const (
	chartWidth  = 990
	chartLabels = 580 // left of the bars
	chartBars   = 360
	chartRow    = 22
)

// drawChart turns the JSON of earlier runs into an SVG image, with a bar for each ratio of speeds that has a goal.
func drawChart(_ context.Context, o Options) error {
	if len(o.Args) == 0 {
		return errors.New("bench chart takes the files that `bench NAME --json` wrote")
	}
	type bar struct {
		heading, label string
		Result
	}
	var bars []bar
	longest := 1.0
	for _, path := range o.Args {
		report, err := readReport(path)
		if err != nil {
			return err
		}
		heading := "bench " + report.Benchmark
		for _, table := range report.Tables {
			for _, r := range table.Ratios {
				if r.To != "" && r.AtLeast > 0 && r.Gap == "" {
					bars = append(bars, bar{heading, table.Title + ", against " + r.To, r})
					heading, longest = "", max(longest, r.Value, r.AtLeast)
				}
			}
		}
	}

	var body strings.Builder
	x := func(ratio float64) float64 { return chartLabels + chartBars*ratio/longest }
	y := 2 * chartRow
	for _, b := range bars {
		if b.heading != "" {
			y += chartRow + chartRow/4
			fmt.Fprintf(&body, `<text x="10" y="%d" font-weight="bold">%s</text>`+"\n", y, html.EscapeString(b.heading))
		}
		y += chartRow
		colour := "#2a7ab0"
		if !b.Met {
			colour = "#d9822b"
		}
		fmt.Fprintf(&body, `<text x="10" y="%d">%s</text>`, y, html.EscapeString(b.label))
		fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%.1f" height="14" fill="%s"/>`, chartLabels, y-11, x(b.Value)-chartLabels, colour)
		fmt.Fprintf(&body, `<path d="M%.1f %dv20" stroke="#111" stroke-width="2"/>`, x(b.AtLeast), y-14)
		fmt.Fprintf(&body, `<text x="%.1f" y="%d">%.2f</text>`+"\n", x(max(b.Value, b.AtLeast))+6, y, b.Value)
	}
	_, err := fmt.Fprintf(o.Out, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12" fill="#111">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="10" y="%d" font-size="14">The speed of sandmesh, as a multiple of another's. The tick is the goal; orange misses it.</text>
<text x="%.1f" y="%d" text-anchor="middle" fill="#666">level</text><path d="M%.1[4]f %[6]dV%d" stroke="#999" stroke-dasharray="3"/>
%s</svg>
`, chartWidth, y+chartRow, chartRow, x(1), 2*chartRow+4, 2*chartRow+10, y+10, body.String())
	return err
}

func readReport(path string) (report Report, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return report, err
	}
	if err := json.Unmarshal(text, &report); err != nil || report.Version == 0 {
		return report, fmt.Errorf("%s is not what `bench NAME --json` writes", path)
	}
	if report.Version > 1 {
		return report, fmt.Errorf("%s has format %d and this build reads 1: upgrade sandmesh-sim", path, report.Version)
	}
	return report, nil
}
