package bench

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTheManualsChartIsDrawnFromItsFigures(t *testing.T) {
	const docs = "../../../docs/"
	runs, _ := filepath.Glob(docs + "performance/*.json")
	var drawn strings.Builder
	if err := drawChart(t.Context(), Options{Args: runs, Out: &drawn}); err != nil {
		t.Fatal(err)
	}
	if kept, _ := os.ReadFile(docs + "img/performance.svg"); string(kept) != drawn.String() {
		t.Error("the chart is out of date: run `sandmesh-sim bench chart docs/performance/*.json > docs/img/performance.svg`")
	}
	if err := drawChart(t.Context(), Options{Args: []string{docs + "performance.md"}, Out: &drawn}); err == nil {
		t.Error("a file that holds no figures was drawn")
	}
}
