package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/sim"
)

func runCommand() *cobra.Command {
	return playCommand(&cobra.Command{
		Use:   "run FILE|NAME",
		Short: "Play a scenario on a virtual network, in virtual time",
		Long: "Play a scenario on real nodes in this process, with a virtual network and clock.\n" +
			"Exits 0 if every expectation and check held, 1 if one failed, and 2 for a bad file.",
		Example: "  sandmesh-sim run partition\n  sandmesh-sim run mine.toml --report mine.html",
	}, func(cmd *cobra.Command, s *sim.Scenario, options sim.Options) (*sim.Result, error) {
		tuneCollector()
		return s.Run(cmd.Context(), options)
	})
}

func labCommand() *cobra.Command {
	var binary string
	cmd := playCommand(&cobra.Command{
		Use:     "lab FILE|NAME",
		Short:   "Play a scenario on real processes in network namespaces (root)",
		Example: "  sudo sandmesh-sim lab partition",
	}, func(cmd *cobra.Command, s *sim.Scenario, options sim.Options) (*sim.Result, error) {
		for _, note := range s.LabIgnores() {
			cmd.PrintErrln("the lab cannot honour", note)
		}
		return s.RunInLab(cmd.Context(), binary, options)
	})
	cmd.Flags().StringVar(&binary, "sandmesh", "", "the sandmesh `program` (default: beside this one, built from the source tree, or on PATH)")
	return cmd
}

// playCommand gives run and lab their common flags and output.
func playCommand(cmd *cobra.Command, play func(*cobra.Command, *sim.Scenario, sim.Options) (*sim.Result, error)) *cobra.Command {
	asJSON := cmd.Flags().Bool("json", false, "print the result as JSON")
	page := cmd.Flags().String("report", "", "also write the result as an HTML page to this `file`")
	logs := cmd.Flags().Bool("logs", false, "print the nodes' logs to stderr")
	quiet := cmd.Flags().BoolP("quiet", "q", false, "show no progress")
	cpuProfile := cmd.Flags().String("cpuprofile", "", "write a CPU profile of this process to a `file`")
	memProfile := cmd.Flags().String("memprofile", "", "write a profile of its allocations to a `file`")
	cmd.Args = oneScenario
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		s, err := sim.Open(args[0])
		if err != nil {
			return err
		}
		if err := checkReportPath(*page, args[0]); err != nil {
			return err
		}
		var options sim.Options
		line := newProgressLine()
		if *logs {
			options.Logs = os.Stderr
		} else if !*quiet {
			options.Progress = line.show
		}
		stopProfiles, err := startProfiles(*cpuProfile, *memProfile)
		if err != nil {
			return err
		}
		result, err := play(cmd, s, options)
		err = errors.Join(err, stopProfiles())
		line.clear()
		if err != nil {
			return err
		}
		write := result.WriteText
		if *asJSON {
			write = result.WriteJSON
		}
		if err := errors.Join(write(os.Stdout), writeReport(*page, result)); err != nil || result.OK() {
			return err
		}
		return errFailed
	}
	return cmd
}

func oneScenario(_ *cobra.Command, args []string) error {
	if len(args) != 1 {
		return errors.New("name one scenario: a file, or one that `sandmesh-sim list` shows")
	}
	return nil
}

// checkReportPath finds out before a long run that its report would be lost, or would replace its scenario.
func checkReportPath(path, scenario string) error {
	if path == "" {
		return nil
	}
	if dir, err := os.Stat(filepath.Dir(path)); err != nil || !dir.IsDir() {
		return usagef("--report: there is no directory %s", filepath.Dir(path))
	}
	existing, err := os.Stat(path)
	if err != nil {
		return nil
	}
	if source, err := os.Stat(scenario); existing.IsDir() || err == nil && os.SameFile(source, existing) {
		return usagef("--report: %s is a directory or the scenario itself: name a file such as report.html", path)
	}
	return nil
}

func writeReport(path string, result *sim.Result) error {
	if path == "" {
		return nil
	}
	file, err := os.Create(path)
	if err == nil {
		err = errors.Join(result.WriteHTML(file), file.Close())
	}
	if err != nil {
		return fmt.Errorf("write the report: %w", err)
	}
	return nil
}
