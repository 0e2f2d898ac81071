package report

import (
	"encoding/json"
	"io"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/play"
)

// A Summary is the JSON form of a result. docs/reference/simulator.md describes its fields.
type Summary struct {
	OK              bool             `json:"ok"`
	Scenario        string           `json:"scenario"`
	Seed            int              `json:"seed"`
	Nodes           int              `json:"nodes"`
	Duration        float64          `json:"duration_ms"`
	Writes          int              `json:"writes"`
	Propagation     percentiles      `json:"propagation_ms"`
	EdgePropagation percentiles      `json:"edge_propagation_ms"`
	Heals           []heal           `json:"heals"`
	BytesSent       map[string]int64 `json:"bytes_sent"`
	Requests        map[string]int   `json:"requests"`
	Checks          []check          `json:"checks"`
	Failures        []string         `json:"failures"`
	Ignored         []string         `json:"ignored,omitempty"`
	Timeline        []entry          `json:"timeline"`
}

type percentiles struct {
	P50     float64 `json:"p50"`
	P99     float64 `json:"p99"`
	Max     float64 `json:"max"`
	Samples int     `json:"samples"`
}

type heal struct {
	At       float64  `json:"at_ms"`
	Converge *float64 `json:"converge_ms"`
}

type check struct {
	Name ledger.Check `json:"name"`
	OK   bool         `json:"ok"`
}

type entry struct {
	At     float64   `json:"at_ms"`
	Kind   play.Kind `json:"kind"`
	Line   int       `json:"line,omitempty"`
	Text   string    `json:"text"`
	Failed bool      `json:"failed,omitempty"`
}

func millis(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

func inMillis(p play.Percentiles) percentiles {
	return percentiles{millis(p.P50), millis(p.P99), millis(p.Max), p.Samples}
}

// JSON writes a [Summary].
func JSON(w io.Writer, r *play.Result) error {
	s := Summary{
		OK: r.OK(), Scenario: r.Scenario.Name, Seed: r.Scenario.Seed, Nodes: len(r.Scenario.Nodes),
		Duration: millis(r.Duration), Writes: r.Writes,
		Propagation: inMillis(r.Propagation), EdgePropagation: inMillis(r.EdgePropagation),
		Heals: []heal{}, BytesSent: map[string]int64{}, Requests: outcomes(r.Requests),
		Failures: failures(r), Ignored: r.Ignored, Timeline: []entry{},
	}
	for _, h := range r.Heals {
		s.Heals = append(s.Heals, heal{At: millis(h.At)})
		if h.Converged {
			s.Heals[len(s.Heals)-1].Converge = new(millis(h.After))
		}
	}
	for i, node := range r.Scenario.Nodes {
		s.BytesSent[node.Name] = r.BytesSent[i]
	}
	for _, name := range ledger.Checks() {
		s.Checks = append(s.Checks, check{name, !slices.Contains(r.Broken, name)})
	}
	for _, e := range r.Timeline {
		s.Timeline = append(s.Timeline, entry{millis(e.At), e.Kind, e.Line, e.Text, e.Failed})
	}
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(s)
}
