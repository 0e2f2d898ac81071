package report

import (
	_ "embed"
	"html/template"
	"io"
	"slices"

	"github.com/sandmesh/sandmesh/sim/internal/ledger"
	"github.com/sandmesh/sandmesh/sim/internal/play"
)

//go:embed page.html
var pageSource string

// maxPageObservations bounds the timeline of a page.
const maxPageObservations = 1000

type page struct {
	*play.Result
	Setting  string
	Failures []string
	Figures  []figure
	Checks   []check
	Chart    *chart
	Entries  []play.Entry
	Omitted  int
}

// HTML writes one page that needs no other file and runs no script.
func HTML(w io.Writer, r *play.Result) error {
	t, err := template.New("page").Funcs(template.FuncMap{"clock": clock, "mark": mark}).Parse(pageSource)
	if err != nil {
		return err
	}
	p := page{Result: r, Setting: setting(r), Failures: failures(r), Figures: figures(r), Chart: draw(r)}
	p.Entries, p.Omitted = shorten(r.Timeline, maxPageObservations)
	for _, name := range ledger.Checks() {
		p.Checks = append(p.Checks, check{name, !slices.Contains(r.Broken, name)})
	}
	return t.Execute(w, p)
}
