package main

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/node/dev"
)

func (c *cli) devCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a mesh of two regions on this machine, without root",
		Long: "Run a mesh of two regions on this machine, without root, until Ctrl-C.\n" +
			"Its four nodes keep their rows and their CA under --dir, by default in the user's cache.",
		Args: cobra.NoArgs,
	}
	var options dev.Options
	cmd.Flags().Uint16Var(&options.Port, "port", 8443, "HTTPS port of the first edge; the second takes the next; 0 takes free ones")
	dialectFlag(cmd, &options.Dialect)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		out := cmd.OutOrStdout()
		options.Dir, options.Environ, options.Errors = c.namedDir(), os.Environ(), cmd.ErrOrStderr()
		options.Ready = func(mesh dev.Mesh) { c.printDev(out, mesh) }
		options.Asleep = func(asleep bool) {
			news := "sleepy was asked for: resumed"
			if asleep {
				news = "sleepy is idle: paused"
			}
			fmt.Fprintln(out, time.Now().Format(time.TimeOnly), news)
		}
		return dev.Run(cmd.Context(), options)
	}
	return cmd
}

func (c *cli) printDev(out io.Writer, mesh dev.Mesh) {
	far, near := mesh.Edges[0], mesh.Edges[1]
	browse := func(host string) string {
		if !far.HTTP.IsValid() {
			return "(edge.http is off)"
		}
		return fmt.Sprintf("http://%s:%d/", host, far.HTTP.Port())
	}
	publish := "sandmesh publish app --target 127.0.0.1 --port 3000 --public"
	if c.namedDir() != "" {
		publish += " --dir " + shellWord(mesh.Dir)
	}
	fmt.Fprintf(out, `A mesh of two regions is up, in %s.

  edges      %s on %s, %s on %s
  workers    ams-worker, sjc-worker
  backhaul   WireGuard in userspace (%s), which needs no root
  last hop   %s relay, without kTLS
  dashboard  %s
  log        %s

Fetch the demo on sjc-worker through the edge in ams:

  %s

Or open it in a browser:

  %s

This sandbox is paused after %s without traffic, and a request wakes it:

  %s

Publish a server of your own, from another terminal:

  %s

Ctrl-C stops the mesh, and keeps its rows and its CA.
`, mesh.Dir, far.Name, far.HTTPS, near.Name, near.HTTPS, mesh.Backhaul, mesh.Relay, cmp.Or(mesh.Dashboard, "(admin.listen is off)"), mesh.LogFile,
		curlLine(mesh.CAFile, mesh.DemoHost, far.HTTPS), browse(mesh.DemoHost), mesh.SleepAfter, browse(mesh.SleepyHost), publish)
}

// curlLine works with a curl too old to resolve *.localhost, and behind a proxy.
func curlLine(caFile, host string, edge netip.AddrPort) string {
	line := fmt.Sprintf("curl --cacert %s --resolve %s:%d:%s", shellWord(caFile), host, edge.Port(), edge.Addr())
	if cmp.Or(os.Getenv("https_proxy"), os.Getenv("HTTPS_PROXY"), os.Getenv("all_proxy"), os.Getenv("ALL_PROXY")) != "" {
		line += " --noproxy " + dev.Domain
	}
	return fmt.Sprintf("%s https://%s:%d/", line, host, edge.Port())
}
