package report

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/play"
)

// The chart's measures, in its own pixels. All its panels share one time axis.
const (
	chartWidth  = 1100
	plotLeft    = 130
	plotWidth   = chartWidth - plotLeft - 20
	headingRoom = 34
	panelHeight = 70
	wideLane    = 22
	thinLane    = 3
	// maxWideLanes is the largest mesh whose lanes are named; beyond it, regions are.
	maxWideLanes = 40
	maxBars      = 100
	letterWidth  = 6.3
)

// lagLevels are the ages at which a lane turns a darker shade; page.html has their legend.
var lagLevels = []time.Duration{time.Millisecond, 250 * time.Millisecond, 2 * time.Second, 20 * time.Second}

type chart struct {
	Width, Height float64
	Boxes         []box
	Labels        []label
	LagArea       string // the points of a polygon

	result *play.Result
	end    time.Duration
}

type box struct {
	X, Y, W, H   float64
	Class, Title string
}

type label struct {
	X, Y        float64
	Class, Text string
}

func draw(r *play.Result) *chart {
	c := &chart{Width: chartWidth, result: r, end: max(r.Duration, time.Millisecond)}
	c.faults()
	c.lanes()
	c.lag()
	c.requests()
	c.axis()
	return c
}

func (c *chart) x(at time.Duration) float64 {
	return math.Round(10*(plotLeft+plotWidth*float64(min(at, c.end))/float64(c.end))) / 10
}

// span draws a box from one time to another, wide enough to be seen.
func (c *chart) span(from, to time.Duration, y, height float64, class, title string) {
	c.Boxes = append(c.Boxes, box{c.x(from), y, max(math.Round(10*(c.x(to)-c.x(from)))/10, 1.5), height, class, title})
}

func (c *chart) label(x, y float64, class, text string) {
	c.Labels = append(c.Labels, label{x, y, class, text})
}

// panel adds room of a given height under a heading, and returns its top.
func (c *chart) panel(heading string, height float64) float64 {
	c.label(plotLeft, c.Height+headingRoom-8, "heading", heading)
	c.Height += headingRoom + height
	return c.Height - height
}

// faults flags each fault and repair, in the first row with room for its text, or else below them without it.
func (c *chart) faults() {
	const rowHeight, maxRows, maxLetters = 16, 4, 48
	var rowEnds []float64
	for _, e := range c.result.Timeline {
		if e.Kind != play.Fault && e.Kind != play.Repair && !e.Failed {
			continue
		}
		class, text := string(e.Kind), []rune(e.Text)
		if e.Failed {
			class = "failed"
		}
		if len(text) > maxLetters {
			text = append(text[:maxLetters], '…')
		}
		x, width, anchor := c.x(e.At), letterWidth*float64(len(text))+10, "flag"
		left, textX := x, x+6
		if x+width > chartWidth {
			left, textX, anchor = x-width, x-4, "flag end"
		}
		row := slices.IndexFunc(rowEnds, func(end float64) bool { return end < left })
		if row < 0 && len(rowEnds) < maxRows {
			row, rowEnds = len(rowEnds), append(rowEnds, 0)
		}
		y := float64(maxRows * rowHeight)
		if row >= 0 {
			y, rowEnds[row] = float64(row*rowHeight), left+width
			c.label(textX, y+13, anchor, string(text))
		}
		c.Boxes = append(c.Boxes, box{x, y + 2, 2.5, rowHeight - 2, class, clock(e.At) + " " + e.Text})
		c.Height = max(c.Height, y+rowHeight)
	}
}

func (c *chart) lanes() {
	r, height := c.result, float64(wideLane)
	nodes := r.Scenario.Nodes
	if len(nodes) > maxWideLanes {
		height = thinLane
	}
	top := c.panel("Nodes", height*float64(len(nodes)))
	y := func(node int) float64 { return top + height*float64(node) }
	inner := height * 0.9
	for i, n := range nodes {
		c.span(0, c.end, y(i), inner, "lane", n.Name)
		if height == wideLane {
			c.label(plotLeft-8, y(i)+15, "end", n.Name)
		} else if i == 0 || nodes[i-1].Region != n.Region {
			c.label(plotLeft-8, y(i)+10, "end", n.Region)
		}
	}
	for _, cut := range r.Cuts {
		for _, node := range cut.Nodes {
			c.span(cut.From, cut.To, y(node), inner, "cut", cut.Text)
		}
	}
	for node := range nodes {
		c.laneLag(node, y(node)+inner*0.15, inner*0.4)
	}
	for _, down := range r.Downtimes {
		c.span(down.From, down.To, y(down.Nodes[0]), inner, "dead", nodes[down.Nodes[0]].Name+" is dead")
	}
	for node, bars := range c.bars(func(q play.Request) int { return q.Edge }) {
		for _, b := range bars {
			if b.failed > 0 {
				c.span(b.from, max(b.to, b.lastFailure), y(node)+inner*0.65, inner*0.25, "failed", b.String())
			}
		}
	}
}

// laneLag shades the stretches in which a node lacked a write, by that write's age.
func (c *chart) laneLag(node int, y, height float64) {
	lag := c.result.Lag[node]
	level := func(bucket int) int {
		n, _ := slices.BinarySearch(lagLevels, lag[bucket])
		return n
	}
	for from, to := 0, 1; from < len(lag); from, to = to, to+1 {
		for to < len(lag) && level(to) == level(from) {
			to++
		}
		if level(from) > 0 {
			title := fmt.Sprintf("%s is up to %v behind", c.result.Scenario.Nodes[node].Name, play.Round(slices.Max(lag[from:to])))
			c.span(c.bucketTime(from), c.bucketTime(to), y, height, fmt.Sprint("lag", level(from)), title)
		}
	}
}

func (c *chart) bucketTime(bucket int) time.Duration {
	return c.end * time.Duration(bucket) / play.LagBuckets
}

func (c *chart) lag() {
	worst := make([]time.Duration, play.LagBuckets)
	for _, lag := range c.result.Lag {
		for b := range worst {
			worst[b] = max(worst[b], lag[b])
		}
	}
	peak := max(slices.Max(worst), time.Millisecond)
	bottom := c.frame("Lag: the age of the oldest write that some node lacks", play.Round(peak).String())
	var points strings.Builder
	fmt.Fprintf(&points, "%d,%.1f", plotLeft, bottom)
	for b, lag := range worst {
		y := bottom - panelHeight*float64(lag)/float64(peak)
		fmt.Fprintf(&points, " %.1f,%.1f %.1f,%.1[2]f", c.x(c.bucketTime(b)), y, c.x(c.bucketTime(b+1)))
	}
	c.LagArea = fmt.Sprintf("%s %d,%.1f", &points, plotLeft+plotWidth, bottom)
}

// frame adds a panel with a scale from 0 to peak, and returns its bottom.
func (c *chart) frame(heading, peak string) float64 {
	top := c.panel(heading, panelHeight)
	c.span(0, c.end, top, panelHeight, "lane", "")
	c.label(plotLeft-8, top+10, "end", peak)
	c.label(plotLeft-8, top+panelHeight, "end", "0")
	return top + panelHeight
}

// A bar counts the requests of one stretch of time.
type bar struct {
	from, to      time.Duration
	total, failed int
	probes        int           // among the total
	lastFailure   time.Duration // when the slowest of those that failed ended
	causes        map[cause]int // of those that failed
}

type cause struct{ outcome, sandbox string }

// maxNamed bounds the sandboxes that a tooltip names for one outcome.
const maxNamed = 5

// String has a line for each way in which requests failed, with its sandboxes.
func (b bar) String() string {
	text := fmt.Sprintf("%s to %s: %d failed, of %s and %s", clock(b.from), clock(b.to), b.failed, count(b.total-b.probes, "request"), count(b.probes, "probe"))
	sandboxes := map[string][]string{}
	for c, n := range b.causes {
		sandboxes[c.outcome] = append(sandboxes[c.outcome], fmt.Sprintf("%s (%d)", c.sandbox, n))
	}
	for _, outcome := range slices.Sorted(maps.Keys(sandboxes)) {
		named := slices.Sorted(slices.Values(sandboxes[outcome]))
		if len(named) > maxNamed {
			named = append(named[:maxNamed], fmt.Sprintf("and %d more", len(named)-maxNamed))
		}
		text += "\n" + outcome + ": " + strings.Join(named, ", ")
	}
	return text
}

// barWidth is a whole number of probe intervals, so that steady probes make level bars.
func (c *chart) barWidth() time.Duration {
	if probe := c.result.Scenario.Probe.Duration; probe > 0 {
		return (c.end / maxBars).Truncate(probe) + probe
	}
	return roundUp(c.end / maxBars)
}

// bars counts requests over time, for each group.
func (c *chart) bars(group func(play.Request) int) map[int][]bar {
	width, groups := c.barWidth(), map[int][]bar{}
	for _, q := range c.result.Requests {
		if groups[group(q)] == nil {
			groups[group(q)] = make([]bar, c.end/width+1)
		}
		from := min(q.At, c.end).Truncate(width)
		b := &groups[group(q)][from/width]
		b.from, b.to, b.total = from, from+width, b.total+1
		if q.Probe {
			b.probes++
		}
		if q.Failed() {
			if b.causes == nil {
				b.causes = map[cause]int{}
			}
			b.causes[cause{q.Outcome, q.Sandbox}]++
			b.failed, b.lastFailure = b.failed+1, max(b.lastFailure, q.At+q.Took)
		}
	}
	return groups
}

func (c *chart) requests() {
	bars := c.bars(func(play.Request) int { return 0 })[0]
	if bars == nil {
		return
	}
	peak := slices.MaxFunc(bars, func(a, b bar) int { return a.total - b.total }).total
	bottom := c.frame(fmt.Sprintf("Requests and probes per %v, served and failed", c.barWidth()), fmt.Sprint(peak))
	for _, b := range bars {
		for _, part := range []struct {
			n     int
			class string
		}{{b.total, "served"}, {b.failed, "failed"}} {
			if height := math.Ceil(panelHeight * float64(part.n) / float64(peak)); part.n > 0 {
				c.span(b.from, b.to-(b.to-b.from)/8, bottom-height, height, part.class, b.String())
			}
		}
	}
}

func (c *chart) axis() {
	step := roundUp(c.end / 12)
	for at := time.Duration(0); at <= c.end; at += step {
		c.Boxes = append(c.Boxes, box{X: c.x(at), Y: c.Height, W: 1, H: 5, Class: "tick"})
		text := strings.Replace(strings.Replace(at.String(), "m0s", "m", 1), "h0m", "h", 1)
		c.label(c.x(at), c.Height+18, "middle", text)
	}
	c.Height += 24
}

// roundUp returns a round length of time that is at least d.
func roundUp(d time.Duration) time.Duration {
	for _, unit := range []time.Duration{10 * time.Millisecond, time.Second, time.Minute} {
		for _, n := range []int{1, 2, 5, 10, 20, 30} {
			if round := time.Duration(n) * unit; round >= d {
				return round
			}
		}
	}
	return d.Truncate(time.Hour) + time.Hour
}
