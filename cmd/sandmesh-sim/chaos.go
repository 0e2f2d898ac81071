package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/sim"
)

const (
	maxRuns = 1_000_000
	maxSeed = 1 << 53 // JSON keeps it exact
)

func chaosCommand() *cobra.Command {
	var c sim.Chaos
	cmd := &cobra.Command{
		Use:     "chaos",
		Short:   "Play random faults and writes, and save what fails as scenarios",
		Example: "  sandmesh-sim chaos --seed 1 --runs 100",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().IntVar(&c.Seed, "seed", 1, "the first seed")
	cmd.Flags().IntVar(&c.Runs, "runs", 10, "how many seeds to play")
	cmd.Flags().StringVar(&c.SaveIn, "save", ".", "the `directory` for scenarios that fail")
	show := cmd.Flags().Bool("show", false, "print the first seed's scenario, and play nothing")
	asJSON := cmd.Flags().Bool("json", false, "print the result as JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		switch {
		case c.Seed < 0 || c.Seed > maxSeed:
			return usagef("--seed must be from 0 to %d", maxSeed)
		case c.Runs < 1 || c.Runs > maxRuns:
			return usagef("--runs must be from 1 to %d", maxRuns)
		case *show:
			_, err := os.Stdout.Write(sim.ChaosScenario(c.Seed))
			return err
		}
		if c.Program, err = os.Executable(); err != nil {
			return err
		}
		return runChaos(cmd, c, *asJSON)
	}
	return cmd
}

func runChaos(cmd *cobra.Command, c sim.Chaos, asJSON bool) error {
	played, failed, line := 0, []sim.ChaosRun{}, newProgressLine()
	news := os.Stdout
	if asJSON {
		news = os.Stderr
	}
	err := c.Run(cmd.Context(), func(run sim.ChaosRun) {
		played++
		if len(run.Failures) > 0 {
			failed = append(failed, run)
			line.clear()
			fmt.Fprintf(news, "seed %d failed; play it again with: sandmesh-sim run %s\n  %s\n", run.Seed, run.File, strings.Join(run.Failures, "\n  "))
		}
		line.show(fmt.Sprintf("%d of %d seeds played, %d failed", played, c.Runs, len(failed)))
	})
	line.clear()
	if err != nil {
		return err
	}
	slices.SortFunc(failed, func(a, b sim.ChaosRun) int { return cmp.Compare(a.Seed, b.Seed) })
	switch {
	case asJSON:
		err = printJSON(os.Stdout, struct {
			OK     bool           `json:"ok"`
			Seed   int            `json:"seed"`
			Runs   int            `json:"runs"`
			Failed []sim.ChaosRun `json:"failed"`
		}{len(failed) == 0, c.Seed, played, failed})
	case len(failed) == 0:
		fmt.Printf("PASS: every check held for seeds %d to %d\n", c.Seed, c.Seed+played-1)
	default:
		fmt.Printf("FAIL: %d of %d seeds\n", len(failed), played)
	}
	if err == nil && len(failed) > 0 {
		return errFailed
	}
	return err
}
