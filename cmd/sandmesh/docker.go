package main

import (
	"cmp"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/deploy/docker"
	"github.com/sandmesh/sandmesh/internal/logqueue"
)

func (c *cli) dockerCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "docker",
		Short: "Publish this worker's labelled Docker or Podman containers",
		Long: "Publish this worker's containers that have the label sandmesh.ports, until stopped.\n" +
			"One with sandmesh.idle_timeout is paused when idle, and a request wakes it.",
		Example: "  sandmesh docker &\n  docker run -d --name web -l sandmesh.ports=80 -l sandmesh.access=public -l sandmesh.idle_timeout=5m nginx",
		Args:    cobra.NoArgs,
	}
	var config docker.Config
	flags := cmd.Flags()
	flags.StringVar(&config.Host, "host", "", "the engine's socket, as `unix:///PATH` (default $DOCKER_HOST, else "+docker.DefaultHost+")")
	flags.StringVar(&config.Project, "project", "", "the project of the rows (default: the worker's own, else default)")
	flags.StringVar(&config.Domain, "domain", "", "the base domain that serves them (default: the mesh's first)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		config.Host = cmp.Or(config.Host, os.Getenv("DOCKER_HOST"), docker.DefaultHost)
		if err := docker.CheckHost(config.Host); err != nil {
			return usageError{err}
		}
		stderr := logqueue.New(os.Stderr, func(int) {}) // a reader that stalls must not hold up a wake
		defer stderr.Close()
		config.API, config.Log = c.client(), slog.New(slog.NewTextHandler(stderr, nil))
		return docker.Run(cmd.Context(), config)
	}
	return cmd
}
