package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func (c *cli) explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain URL|REQUEST_ID",
		Short: "Say where a URL fails and why, or what became of a request",
		Long: "Has an edge take each step of a request, up to a trial connection to the app.\n" +
			"It wakes nothing and needs no token. At a step that fails it names the fix, and exits 1.\n" +
			"Given a request id, it asks every edge what became of that request.\n" +
			"Given a sandbox's id and --to, it says which rule allows or refuses that outbound connection.",
		Args: cobra.ExactArgs(1),
	}
	edge := cmd.Flags().String("edge", "", "the edge to go through (default this node, else the nearest)")
	to := cmd.Flags().String("to", "", "take the argument for a sandbox's id, and say which rule allows or refuses its connection to `HOST:PORT`")
	cmd.MarkFlagsMutuallyExclusive("edge", "to")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if cmd.Flags().Changed("to") {
			return c.explainEgress(cmd, args[0], *to, *asJSON)
		}
		if isRequestID(args[0]) {
			return c.explainRequest(cmd, args[0], *asJSON)
		}
		x, err := c.client().Explain(cmd.Context(), args[0], *edge)
		if err != nil {
			return err
		}
		if *asJSON {
			err = printJSON(cmd, x)
		} else {
			err = printSteps(cmd, x.Steps)
		}
		for _, step := range x.Steps {
			if step.Error != "" {
				return errors.Join(err, fmt.Errorf("fails at the %s step with %s", printable(step.Name), printable(step.Error)))
			}
		}
		return err
	}
	return cmd
}

func printSteps(cmd *cobra.Command, steps []client.Step) error {
	t := newTable(cmd)
	for _, step := range steps {
		verdict := "ok"
		if step.Error != "" {
			verdict = "FAIL"
		}
		t.row(verdict, printable(step.Name), fmt.Sprintf("%6.1f ms", step.Millis), printable(step.Detail))
		if step.Error != "" {
			t.row("", "", "", printable(step.Error+": "+step.Fix))
		}
	}
	return t.flush()
}
