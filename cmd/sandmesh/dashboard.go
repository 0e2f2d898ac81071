package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/node"
)

func (c *cli) dashboardCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dashboard",
		Short: "Print a URL that signs a browser in to this node's dashboard",
		Args:  cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		signIn, err := node.SignInToDashboard(cmd.Context(), c.client())
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd, signIn)
		}
		fmt.Fprintln(cmd.OutOrStdout(), signIn.URL)
		cmd.PrintErrf("Whoever has it can see every sandbox, until %s.\n", formatMillis(signIn.Expires))
		return nil
	}
	return cmd
}
