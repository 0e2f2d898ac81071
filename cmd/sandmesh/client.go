package main

import (
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
)

const defaultWait = 5 * time.Second

// client talks to the node that a command is about.
func (c *cli) client() *client.Client {
	return client.New(client.Config{Socket: datadir.APISocket, Dial: c.dial})
}

// waitFlag gives a command that writes its --wait flag, and returns the options that it stands for.
func waitFlag(cmd *cobra.Command) func() []client.Option {
	limit := cmd.Flags().Duration("wait", defaultWait, "how long to wait for the edges to act on the change; 0 does not wait")
	return func() []client.Option {
		if *limit == 0 {
			return nil
		}
		return []client.Option{client.Wait(*limit)}
	}
}

// warnOfSpread names the nodes that a write has yet to reach. That is no failure: it is on disk, and on its way.
func warnOfSpread(cmd *cobra.Command, spread client.Spread) {
	if len(spread.Pending) > 0 {
		cmd.PrintErrf("warning: saved, but not yet in effect on %s: see `sandmesh nodes`\n", strings.Join(spread.Pending, ", "))
	}
	if len(spread.Unreachable) > 0 {
		cmd.PrintErrf("warning: saved, but unreachable nodes get it only when they return: %s\n", strings.Join(spread.Unreachable, ", "))
	}
}
