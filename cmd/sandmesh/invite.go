package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/node"
)

func (c *cli) inviteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "invite --roles ROLES",
		Short: "Print a token with which a node can join",
		Long: "Print a token with which a node can join. Run it on a control node, which also redeems the token.\n" +
			"A node that is only a worker is confined: it may write the sandboxes that are placed on it, and nothing else.",
		Example: "  sandmesh invite --roles worker --uses 0 --ttl 720h --ephemeral 1h",
		Args:    cobra.NoArgs,
	}
	options := node.InviteOptions{Environ: os.Environ()}
	flags := cmd.Flags()
	flags.StringVar(&options.Roles, "roles", "", "what the node may be: control, edge, worker, or several with commas")
	flags.DurationVar(&options.TTL, "ttl", time.Hour, "how long the token is good; 0 is for ever")
	flags.IntVar(&options.Uses, "uses", 1, "how many nodes it admits; 0 is any number")
	flags.BoolVar(&options.ReadOnly, "read-only", false, "the node may write no route at all")
	flags.BoolVar(&options.Writer, "writer", false, "a worker may write every route, and not only its own sandboxes")
	flags.StringVar(&options.Project, "project", "", "a confined worker writes in this project alone, and may name its apps")
	flags.DurationVar(&options.Ephemeral, "ephemeral", 0, "remove the node once it has been dead this long")
	require(cmd, "roles")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		dir, err := c.dir()
		if err != nil {
			return err
		}
		options.Dir = string(dir)
		token, err := node.Invite(options)
		if err != nil {
			return err
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), token)
		return err
	}
	cmd.AddCommand(c.inviteListCommand(), c.inviteRemoveCommand())
	return cmd
}

func (c *cli) inviteListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List this control node's invites", Args: cobra.NoArgs}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		dir, err := c.dir()
		if err != nil {
			return err
		}
		invites, err := node.Invitations(string(dir))
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd, invites)
		}
		out := newTable(cmd, "ID", "ROLES", "STATE", "USED", "EXPIRES", "TERMS")
		for _, invite := range invites {
			used, expires := strconv.Itoa(invite.Used), "never"
			if invite.Uses > 0 {
				used += " of " + strconv.Itoa(invite.Uses)
			}
			if invite.Expires != 0 {
				expires = time.UnixMilli(invite.Expires).UTC().Format(time.RFC3339)
			}
			var terms []string
			switch {
			case invite.Project != "":
				terms = append(terms, "confined to "+invite.Project)
			case invite.Confined:
				terms = append(terms, "confined")
			case invite.ReadOnly:
				terms = append(terms, "read-only")
			default:
				terms = append(terms, "writer")
			}
			if invite.Ephemeral > 0 {
				terms = append(terms, "ephemeral "+time.Duration(invite.Ephemeral*float64(time.Second)).String())
			}
			out.row(invite.ID, strings.Join(invite.Roles, ","), invite.State, used, expires, strings.Join(terms, ", "))
		}
		return out.flush()
	}
	return cmd
}

func (c *cli) inviteRemoveCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "rm ID|TOKEN",
		Short: "Revoke an invite; the nodes that it admitted stay",
		Args:  cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			dir, err := c.dir()
			if err != nil {
				return err
			}
			return node.RevokeInvite(string(dir), args[0])
		},
	}
}
