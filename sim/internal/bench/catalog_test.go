package bench

import (
	"bytes"
	"encoding/json"
	"io"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

func TestCatalogBenchmarkMeasuresEveryFigure(t *testing.T) {
	testenv.Program(t, "sqlite3")
	var out bytes.Buffer
	if err := runCatalog(t.Context(), Options{Quick: true, JSON: true, Out: &out, Log: io.Discard}); err != nil {
		t.Fatal(err)
	}
	var report Report
	if err := json.Unmarshal(out.Bytes(), &report); err != nil || len(report.Tables) != 4 {
		t.Fatalf("got %v and %s", err, &out)
	}
	for _, table := range report.Tables {
		for _, row := range table.Rows {
			if figure := row.Figures[table.Metrics[0]]; figure.Median <= 0 {
				t.Errorf("%s: %s is %v", table.Title, row.Name, figure)
			}
		}
	}
}
