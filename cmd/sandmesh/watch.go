package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func (c *cli) watchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch",
		Short: "Follow events: publishes, deletes, idles, wakes and nodes",
		Long:  "Prints a line for each event until it is interrupted. It resumes where it was if the node restarts.",
		Args:  cobra.NoArgs,
	}
	after := cmd.Flags().String("after", "", "start after this `cursor` (default now)")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		events, err := c.client().Events(cmd.Context(), *after)
		if err != nil {
			return err
		}
		defer events.Close()
		cmd.PrintErrln("Watching from cursor", events.Cursor())
		for {
			event, err := events.Next()
			switch {
			case cmd.Context().Err() != nil:
				return nil
			case err != nil:
				return err
			case *asJSON:
				err = json.NewEncoder(cmd.OutOrStdout()).Encode(withTotals(event))
			default:
				_, err = fmt.Fprintln(cmd.OutOrStdout(), time.Now().Format(time.TimeOnly), describeEvent(event))
			}
			if err != nil {
				return err
			}
		}
	}
	return cmd
}

// withTotals keeps a usage event's totals in its JSON even when they are zero.
func withTotals(e client.Event) any {
	if e.Type != client.EventUsage {
		return e
	}
	return struct {
		client.Event
		BytesIn  uint64 `json:"bytes_in"`
		BytesOut uint64 `json:"bytes_out"`
	}{e, e.BytesIn, e.BytesOut}
}

func describeEvent(e client.Event) string {
	line := fmt.Sprintf("%-12s %s", e.Type, cmp.Or(e.Sandbox, e.Node))
	switch {
	case e.Type == client.EventPut && e.Row != nil:
		line += fmt.Sprintf("  %s, %s, on %s", e.Row.State, e.Row.Access, cmp.Or(e.Row.Worker, "no worker"))
	case e.Type == client.EventUsage:
		line += fmt.Sprintf("  %s in, %s out", formatBytes(e.BytesIn), formatBytes(e.BytesOut))
		if e.EgressIn+e.EgressOut > 0 {
			line += fmt.Sprintf("; egress %s in, %s out", formatBytes(e.EgressIn), formatBytes(e.EgressOut))
		}
	}
	return line
}
