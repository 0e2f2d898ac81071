package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func (c *cli) nodesCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "nodes", Short: "List the members, as this node sees them", Args: cobra.NoArgs}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		nodes, err := c.client().Nodes(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd, nodes)
		}
		top := 0
		for _, n := range nodes {
			top = max(top, n.Level)
		}
		out := newTable(cmd, "NAME", "REGION", "ROLES", "ADDRESS", "STATUS", "RTT", "LAG")
		for _, n := range nodes {
			rtt, lag := "-", "-"
			if n.Status == "up" {
				if n.LagAgeMillis != nil {
					lag = strconv.FormatUint(n.Lag, 10)
				}
				if n.RTTMillis > 0 {
					rtt = fmt.Sprintf("%.1fms", n.RTTMillis)
				}
			}
			out.row(printable(n.Name), printable(n.Region), strings.Join(n.Roles, ","), cmp.Or(n.Address, "-"), describeNode(n, top), rtt, lag)
		}
		return out.flush()
	}
	cmd.AddCommand(c.nodesRemoveCommand())
	return cmd
}

// describeNode names a node's level only while another has a higher one.
func describeNode(n client.Node, topLevel int) string {
	words := []string{n.Status}
	for _, note := range []struct {
		holds bool
		word  string
	}{
		{n.Self, "self"},
		{n.Draining, "drained"},
		{n.Status == "up" && !n.Draining && !n.Serving && slices.Contains(n.Roles, "edge"), "not-serving"},
		{n.Confined, "confined"},
		{n.ReadOnly && !n.Confined, "read-only"},
		{n.OutboundOnly, "outbound-only"},
		{n.Ephemeral, "ephemeral"},
		{n.Level < topLevel, fmt.Sprint("level-", n.Level)},
	} {
		if note.holds {
			words = append(words, note.word)
		}
	}
	return strings.Join(words, ",")
}

func (c *cli) nodesRemoveCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "rm NAME",
		Short: "Revoke a node for good, and pause its sandboxes",
		Long:  "Revoke a node for good, and pause its sandboxes. Run it on a control node.\nThe name can be used again; the node's key cannot.",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			removal, err := c.client().RemoveNode(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			cmd.PrintErrf("Removed %s. Sandboxes paused: %d.\n", args[0], removal.Paused)
			switch removal.VaultKey {
			case "":
			case client.VaultRotated:
				cmd.PrintErrln("The vault key is rotated. The node still has the keys from before: if it was stolen, replace them with `sandmesh cert rotate` and `cert renew`.")
			default:
				cmd.PrintErrf("warning: the vault key rotates by itself as soon as it can: %s\n", removal.VaultKey)
			}
			warnOfSpread(cmd, removal.Spread)
			if len(removal.Unconfirmed) > 0 {
				cmd.PrintErrf("warning: not confirmed by %s; one that is running but cut off may take writes from %s until it is back\n",
					strings.Join(removal.Unconfirmed, ", "), args[0])
			}
			return nil
		},
	}
}

func (c *cli) drainCommand() *cobra.Command {
	return c.drainingCommand("drain", "Take an edge out of DNS, anycast and /readyz", true)
}

func (c *cli) undrainCommand() *cobra.Command {
	return c.drainingCommand("undrain", "Put a drained edge back", false)
}

func (c *cli) drainingCommand(verb, short string, draining bool) *cobra.Command {
	return &cobra.Command{
		Use:   verb + " [NAME]",
		Short: short,
		Long:  short + ". Without a name, it is this node.",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			api := c.client()
			if len(args) == 0 {
				status, err := api.Status(cmd.Context())
				if err != nil {
					return err
				}
				args = []string{status.Name}
			}
			spread, err := api.SetDraining(cmd.Context(), args[0], draining)
			if err != nil {
				return err
			}
			cmd.PrintErrf("%s is %sed.\n", args[0], verb)
			warnOfSpread(cmd, spread)
			return nil
		},
	}
}
