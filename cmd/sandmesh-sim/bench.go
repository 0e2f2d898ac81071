package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/sim"
)

func benchCommand() *cobra.Command {
	options := sim.BenchOptions{Out: os.Stdout, Log: os.Stderr}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure real processes, beside other programs that do the same job",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.PersistentFlags().BoolVar(&options.Quick, "quick", false, "make a short run, whose figures are rough")
	cmd.PersistentFlags().IntVar(&options.Rounds, "rounds", 0, "let the contenders take turns so many times, in place of the benchmark's own number")
	cmd.PersistentFlags().BoolVar(&options.JSON, "json", false, "print the result as JSON")
	for _, b := range sim.Benchmarks() {
		helper := b.Summary == ""
		sub := &cobra.Command{
			Use: b.Name, Short: b.Summary, Hidden: helper, DisableFlagParsing: helper,
			RunE: func(cmd *cobra.Command, args []string) error {
				options.Args = args
				return b.Run(cmd.Context(), options)
			},
		}
		if b.Sized {
			sub.Flags().Float64Var(&options.Size, "size", 1, "multiply every load by this, as far as descriptors allow")
		}
		cmd.AddCommand(sub)
	}
	return cmd
}
