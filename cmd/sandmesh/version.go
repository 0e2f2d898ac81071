package main

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/internal/version"
)

func (*cli) versionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print the version and commit", Args: cobra.NoArgs}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		build := version.Current()
		if *asJSON {
			return printJSON(cmd, build)
		}
		commit := cmp.Or(build.Commit, "unknown")
		if build.Modified {
			commit += " (modified)"
		}
		fmt.Fprintf(cmd.OutOrStdout(), "sandmesh %s, commit %s, %s %s\n", build.Version, commit, build.Go, build.Platform)
		return nil
	}
	return cmd
}
