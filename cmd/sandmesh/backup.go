package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node"
)

func (c *cli) backupCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "backup FILE",
		Short: "Save this node's catalog, config and keys",
		Long: "Save this node's catalog, config and keys as a .tar.gz. The node may be running.\n" +
			"The file holds private keys: guard it as you do the data directory.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			dir, err := c.dir()
			if err != nil {
				return err
			}
			if err := node.Backup(cmd.Context(), node.BackupOptions{Dir: string(dir), File: args[0]}); err != nil {
				return err
			}
			cmd.PrintErrf("Saved %s. It holds the node's private keys.\n", args[0])
			return nil
		},
	}
}

func (c *cli) restoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Bring a stopped node back from a backup",
		Long: "Bring a stopped node back from a backup. An empty directory gets the whole node.\n" +
			"One that holds a node of the same mesh gets the catalog, and its own is moved aside.",
		Args: cobra.ExactArgs(1),
	}
	alone := cmd.Flags().Bool("alone", false, "no other node survives: serve the backup's rows without a sync")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		dir := cmp.Or(c.namedDir(), string(datadir.System))
		restored, err := node.Restore(cmd.Context(), node.RestoreOptions{Dir: dir, File: args[0], Alone: *alone})
		if err != nil {
			return err
		}
		cmd.PrintErrf("Restored %s in %s, as of %s.\n", restored.Name, restored.Dir, formatMillis(restored.Taken.UnixMilli()))
		if restored.Replaced != "" {
			cmd.PrintErrf("The catalog that was there is kept as %s.\n", restored.Replaced)
		}
		if *alone {
			cmd.PrintErrf("Start it with `%s`, and remove the lost nodes with `sandmesh nodes rm`.\n", c.startLine(restored.Dir))
		} else {
			cmd.PrintErrf("Start it with `%s`. It is ready once it has synced; if it has no peer left, restore with --alone.\n", c.startLine(restored.Dir))
		}
		return nil
	}
	return cmd
}
