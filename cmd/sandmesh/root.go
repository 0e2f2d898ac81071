package main

import (
	"cmp"
	"context"
	"net"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/network"
)

// cli holds what all commands share.
type cli struct {
	dirFlag string
}

func newRoot() *cobra.Command {
	c := new(cli)
	root := &cobra.Command{
		Use:           "sandmesh",
		Short:         "A public URL for every sandbox, on every edge",
		Long:          "sandmesh gives every sandbox in a fleet a public URL.\nTo try it on this machine, run: sandmesh dev",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.PersistentFlags().StringVar(&c.dirFlag, "dir", "",
		"data directory (default $SANDMESH_DIR, else "+string(datadir.System)+", else the running dev mesh)")

	addGroup(root, "Set up and run",
		c.devCommand(), c.initCommand(), c.inviteCommand(), c.joinCommand(), c.runCommand())
	addGroup(root, "Sandboxes",
		c.publishCommand(), c.unpublishCommand(), c.lsCommand(), c.watchCommand(), c.sqlCommand(), c.linkCommand(), c.connectCommand(),
		c.dockerCommand())
	addGroup(root, "Operate",
		c.statusCommand(), c.dashboardCommand(), c.doctorCommand(), c.explainCommand(), c.logsCommand(), c.nodesCommand(), c.drainCommand(), c.undrainCommand(),
		c.certCommand(), c.apikeyCommand(), c.secretCommand(), c.backupCommand(), c.restoreCommand())
	root.AddCommand(c.versionCommand())
	return root
}

func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
	for _, cmd := range commands {
		cmd.GroupID = title
		root.AddCommand(cmd)
	}
}

// namedDir is the directory that the user named, if any.
func (c *cli) namedDir() string { return cmp.Or(c.dirFlag, os.Getenv("SANDMESH_DIR")) }

// dir finds the data directory of the node that a command is about.
func (c *cli) dir() (datadir.Dir, error) { return datadir.Find(c.namedDir()) }

// dial connects to that node's API socket, whatever address it is asked for.
func (c *cli) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	dir, err := c.dir()
	if err != nil {
		return nil, err
	}
	return dir.Dial(ctx, new(network.System), datadir.APISocket)
}
