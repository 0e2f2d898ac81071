package edge_test

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/edge"
)

func TestAnAccessLogThatNobodyReadsHoldsUpNothing(t *testing.T) {
	var reader *io.PipeReader
	simulate(t, func(t *testing.T, m *mesh) {
		defer reader.Close()
		m.publish("web", m.worker.serve(says("hi")))
		for range 100 {
			m.get(urlOf("web") + "/" + strings.Repeat("a", 60<<10)).wantBody("hi")
		}
		if m.edge.metric("access_log_failures_total", "") == 0 {
			t.Error("no line was counted as dropped")
		}
		took(t, 0, 2*time.Second, m.edge.stop)
	}, func(_ *mesh, cfg *edge.Config) { reader, cfg.AccessLog = io.Pipe() })
}
