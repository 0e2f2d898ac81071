package main

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

func (c *cli) statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show this node's services; exit 0 only when all are ready",
		Args:  cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	wait := cmd.Flags().Duration("wait", 0, "how long to wait for the node to be ready")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		status, err := node.Status(cmd.Context(), node.StatusOptions{Dir: c.namedDir(), Environ: os.Environ(), Wait: *wait})
		if err != nil {
			return err
		}
		if *asJSON {
			err = printJSON(cmd, status)
		} else {
			err = printStatus(cmd, status)
		}
		for _, s := range status.Services {
			if !s.Ready {
				return fmt.Errorf("%s is not ready: %s: %s", status.Name, s.Name, s.Detail)
			}
		}
		return err
	}
	return cmd
}

func printStatus(cmd *cobra.Command, status client.Status) error {
	out := cmd.OutOrStdout()
	roles := strings.Join(status.Roles, ",")
	if status.Confined {
		roles += ", confined"
	} else if status.ReadOnly {
		roles += ", read-only"
	}
	fmt.Fprintf(out, "%s in %s (%s)\n\n", status.Name, status.Region, roles)
	services := newTable(cmd, "SERVICE", "STATE", "PID", "PATH", "DETAIL")
	for _, s := range status.Services {
		state, pid := "ready", strconv.Itoa(s.PID)
		switch {
		case s.PID == 0:
			state, pid = "down", "-"
		case !s.Ready:
			state = "not ready"
		case s.Withdrawn:
			state = "withdrawn"
		}
		services.row(s.Name, state, pid, cmp.Or(s.Path, "-"), s.Detail)
	}
	if err := services.flush(); err != nil {
		return err
	}
	if status.Members > 0 {
		lag := "unknown"
		if status.LagAgeMillis != nil {
			lag = fmt.Sprintf("%d writes", status.Lag)
		}
		fmt.Fprintf(out, "\nmembers: %d of %d up; lag: %s\n", status.LiveMembers, status.Members, lag)
	}
	if status.Level > 0 {
		fmt.Fprintf(out, "mesh level: %d\n", status.Level)
	}
	for _, warning := range status.Warnings {
		fmt.Fprintln(out, "warning:", warning)
	}
	return nil
}
