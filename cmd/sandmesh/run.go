package main

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/node"
)

func (c *cli) runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [node] [backhaul] [edge] [forwarder] [egress]",
		Short: "Run the named services, or all that the roles need",
		Long: "Run the named services, or all that the node's roles need.\n\n" +
			"SIGTERM lets open streams end, and a second one cuts them.\n" +
			"SIGHUP hands over to the binary and config that are now on disk.\n\n" +
			"If the directory is empty and SANDMESH_JOIN_TOKEN or SANDMESH_JOIN_TOKEN_FILE is set, it first\n" +
			"joins as SANDMESH_NAME, in SANDMESH_REGION, at SANDMESH_ADVERTISE.",
		ValidArgs: []string{"node", "backhaul", "edge", "forwarder", "egress"},
	}
	check := cmd.Flags().Bool("check", false, "check the config, the keys and the files that the config names, and start nothing")
	needed := cmd.Flags().Bool("needed", false, "start nothing; exit 1 only if the node has no use for the services")
	cmd.MarkFlagsMutuallyExclusive("check", "needed")
	cmd.RunE = func(cmd *cobra.Command, services []string) error {
		run := node.RunProcess
		switch {
		case *check || *needed:
			run = node.Check
		case os.Getpid() == 1:
			return supervise()
		default:
			if err := c.joinFromEnvironment(cmd); err != nil || cmd.Context().Err() != nil {
				return err
			}
		}
		defer raiseHeapFloor(services)()
		dir, err := c.dir()
		if err == nil {
			err = run(node.Options{Dir: string(dir), Services: services, Environ: os.Environ()})
		}
		switch {
		case errors.Is(err, node.ErrUnknownService):
			return usageError{err}
		case *needed && !errors.Is(err, node.ErrNotNeeded):
			return nil // the real run reports it
		}
		return err
	}
	return cmd
}
