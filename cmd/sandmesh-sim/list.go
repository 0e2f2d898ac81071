package main

import (
	"fmt"
	"os"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/sim"
)

func listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the built-in scenarios", Args: cobra.NoArgs}
	asJSON := cmd.Flags().Bool("json", false, "print them as JSON")
	cmd.RunE = func(*cobra.Command, []string) error {
		all, err := sim.Builtins()
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(os.Stdout, all)
		}
		table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "NAME\tNODES\tWHAT IT SHOWS")
		for _, b := range all {
			fmt.Fprintf(table, "%s\t%d\t%s\n", b.Name, b.Nodes, b.Description)
		}
		return table.Flush()
	}
	return cmd
}

func showCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "show NAME",
		Short:   "Print a built-in scenario, as a start for your own",
		Example: "  sandmesh-sim show partition > mine.toml",
		Args:    oneScenario,
		RunE: func(_ *cobra.Command, args []string) error {
			text, err := sim.Source(args[0])
			if err == nil {
				_, err = os.Stdout.Write(text)
			}
			return err
		},
	}
}
