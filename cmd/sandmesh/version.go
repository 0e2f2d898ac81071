package main

import (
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
		fmt.Fprintln(cmd.OutOrStdout(), "sandmesh", build)
		return nil
	}
	return cmd
}
