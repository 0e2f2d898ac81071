package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/internal/version"
)

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version and commit",
		Args:  cobra.NoArgs,
		Run:   func(*cobra.Command, []string) { fmt.Println("sandmesh-sim", version.Current()) },
	}
}
