package chaos

import (
	"bytes"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

// These are no kind of step, but what some steps make together.
const (
	unheardPut  = "PUT through a node that lacks the row"
	skewedReuse = "reuse of an address between two clocks"
)

func countRaces(s *scenario.Scenario, kinds map[string]int) {
	skews := map[string]time.Duration{}
	var last scenario.Step
	var tenant *scenario.Publish
	for _, step := range s.Steps {
		if step.Skew != nil {
			skews[step.Skew.Node] = step.Skew.By.Duration
		}
		p, before := step.Publish, last.Publish
		if p != nil && before != nil && p.Upsert && p.ID == before.ID && p.On != before.On && step.At == last.At {
			kinds[unheardPut]++
		}
		if p != nil && p.Target.IsValid() {
			if tenant != nil && skews[tenant.On] > skews[p.On] {
				kinds[skewedReuse]++
			}
			tenant = p
		}
		last = step
	}
}

func TestEverySeedIsAValidScenarioAndAllFaultsOccur(t *testing.T) {
	kinds := map[string]int{}
	for seed := range 200 {
		text := Scenario(seed)
		s, err := scenario.Parse("chaos", text)
		if err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		if !bytes.Equal(text, Scenario(seed)) {
			t.Fatalf("seed %d gives two scenarios", seed)
		}
		for _, step := range s.Steps {
			kinds[step.Kind]++
		}
		countRaces(s, kinds)
	}
	for _, kind := range []string{
		"publish", "unpublish", "move", "pause", "resume", "sql", "load",
		"partition", "cut", "heal", "kill", "restart", "skew", "backup", "restore", "wipe", "readdress", "block", "freeze", "overwrite", "lie",
		unheardPut, skewedReuse,
	} {
		if kinds[kind] < 10 {
			t.Errorf("200 seeds have %d %s steps", kinds[kind], kind)
		}
	}
}
