package chaos

import (
	"bytes"
	"testing"

	"github.com/sandmesh/sandmesh/sim/internal/scenario"
)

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
	}
	for _, kind := range []string{
		"publish", "unpublish", "move", "pause", "resume", "sql", "load",
		"partition", "cut", "heal", "kill", "restart", "skew", "backup", "restore", "wipe", "readdress", "block", "freeze", "overwrite", "lie",
	} {
		if kinds[kind] < 10 {
			t.Errorf("200 seeds have %d %s steps", kinds[kind], kind)
		}
	}
}
