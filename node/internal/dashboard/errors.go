package dashboard

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"
)

const (
	errorsMetric = "sandmesh_edge_errors_total"
	errorGrain   = time.Minute
	errorBuckets = 15
)

// An errorCount is how often the edge gave one error code.
type errorCount struct {
	Code    string               `json:"code"`
	Count   uint64               `json:"count"`
	Minutes [errorBuckets]uint64 `json:"minutes"` // oldest first
}

// An errorHistory turns samples of the edge's counters into counts by minute.
type errorHistory struct {
	mu     sync.Mutex
	totals map[string]uint64 // at the last sample; nil before the first
	began  time.Time         // when the last sample was asked for
	minute time.Time         // the start of the newest bucket
	counts map[string]*errorCount
}

func (d *Dashboard) sampleErrors(ctx context.Context) {
	began := time.Now()
	families, _ := d.config.EdgeMetrics(ctx) // an edge that is down adds no errors, and the status shows it
	totals := map[string]uint64{}
	for _, family := range families {
		if family.GetName() != errorsMetric {
			continue
		}
		for _, metric := range family.GetMetric() {
			for _, label := range metric.GetLabel() {
				if label.GetName() == "code" {
					totals[label.GetValue()] += uint64(metric.GetCounter().GetValue())
				}
			}
		}
	}
	d.errors.add(began, totals, len(families) > 0)
}

// add takes a sample. The first is only a baseline, as nobody knows how old its errors are.
func (h *errorHistory) add(began time.Time, totals map[string]uint64, answered bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if began.Before(h.began) {
		return // overtaken: its lower totals would look like a restart
	}
	h.began = began
	if h.totals == nil {
		h.totals, h.counts, h.minute = totals, map[string]*errorCount{}, began
	}
	passed := int(began.Sub(h.minute) / errorGrain)
	h.minute = h.minute.Add(time.Duration(passed) * errorGrain)
	for _, c := range h.counts {
		kept := copy(c.Minutes[:], c.Minutes[min(passed, errorBuckets):])
		clear(c.Minutes[kept:])
	}
	if !answered {
		return
	}
	for code, total := range totals {
		if h.counts[code] == nil {
			h.counts[code] = &errorCount{Code: code}
		}
		if total >= h.totals[code] { // else the edge has restarted
			total -= h.totals[code]
		}
		h.counts[code].Minutes[errorBuckets-1] += total
	}
	h.totals = totals
}

// recent lists the codes that occurred, the commonest first.
func (h *errorHistory) recent() []errorCount {
	h.mu.Lock()
	defer h.mu.Unlock()
	list := []errorCount{}
	for _, stored := range h.counts {
		c := *stored
		for _, n := range c.Minutes {
			c.Count += n
		}
		if c.Count > 0 {
			list = append(list, c)
		}
	}
	slices.SortFunc(list, func(a, b errorCount) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Code, b.Code)) })
	return list
}
