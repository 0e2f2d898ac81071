package main

import (
	"cmp"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node"
)

func (c *cli) backupCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "backup FILE",
		Short: "Save this node's catalog, config and keys",
		Long: "Save this node's catalog, config and keys as a .tar.gz; - is standard output. The node may be running.\n" +
			"The file holds private keys: guard it as you do the data directory.",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			dir, err := c.dir()
			if err != nil {
				return err
			}
			options, where := node.BackupOptions{Dir: string(dir), Environ: os.Environ(), File: args[0]}, args[0]
			if args[0] == "-" {
				if term.IsTerminal(int(os.Stdout.Fd())) {
					return usagef("a backup is not written to a terminal: redirect it, or name a file")
				}
				options.Stream, where = cmd.OutOrStdout(), "the backup to standard output"
			}
			if err := node.Backup(cmd.Context(), options); err != nil {
				return err
			}
			cmd.PrintErrf("Saved %s. It holds the node's private keys.\n", where)
			return nil
		},
	}
}

func (c *cli) restoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Bring a stopped node back from a backup",
		Long: "Bring a stopped node back from a backup; - is standard input. An empty directory gets the whole node.\n" +
			"One that holds a node of the same mesh gets the catalog, and its own is moved aside.",
		Args: cobra.ExactArgs(1),
	}
	alone := cmd.Flags().Bool("alone", false, "no other writer survives: serve the backup's rows without a sync; it may be a worker's")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		options := node.RestoreOptions{Dir: cmp.Or(c.namedDir(), string(datadir.System)), File: args[0], Alone: *alone}
		if args[0] == "-" {
			options.File, options.Stream = "standard input", cmd.InOrStdin()
		}
		restored, err := node.Restore(cmd.Context(), options)
		if err != nil {
			return err
		}
		cmd.PrintErrf("Restored %s in %s, as of %s.\n", restored.Name, restored.Dir, formatMillis(restored.Taken.UnixMilli()))
		if restored.Replaced != "" {
			cmd.PrintErrf("The catalog that was there is kept as %s.\n", restored.Replaced)
		}
		if *alone {
			cmd.PrintErrf("Start it with `%s`, and remove any lost nodes with `sandmesh nodes rm`.\n", c.startLine(restored.Dir))
		} else {
			cmd.PrintErrf("Start it with `%s`. It is ready once it has synced; if no other writer is left, restore with --alone.\n", c.startLine(restored.Dir))
		}
		return nil
	}
	return cmd
}
