package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/node"
)

func (c *cli) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host and its paths to its peers, and say what to fix",
		Args:  cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		dir, err := c.dir()
		if err != nil {
			return err
		}
		findings, err := node.Doctor(cmd.Context(), node.StatusOptions{Dir: string(dir), Environ: os.Environ()})
		if err != nil {
			return err
		}
		out, failed := newTable(cmd), 0
		for _, f := range findings {
			if f.Failed() {
				failed++
			}
			if *asJSON {
				continue
			}
			out.row(f.Verdict, f.Check, printable(f.Detail))
			if f.Fix != "" {
				out.row("", "", "to fix: "+f.Fix)
			}
		}
		if err = out.flush(); *asJSON {
			err = printJSON(cmd, findings)
		}
		if failed > 0 {
			return fmt.Errorf("%d of %d checks failed", failed, len(findings))
		}
		return err
	}
	return cmd
}
