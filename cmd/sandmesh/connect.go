package main

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/typed"
	"github.com/sandmesh/sandmesh/internal/wstunnel"
)

func (c *cli) connectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "connect URL",
		Short: "Reach a sandbox's port as raw TCP, on stdio or a local port",
		Example: `  sandmesh connect https://5432-db.example.com --token T --listen 127.0.0.1:5432
  ssh -o ProxyCommand='sandmesh connect https://22-box.example.com' root@box`,
		Args: cobra.ExactArgs(1),
	}
	token := cmd.Flags().String("token", "", "the sandbox's or a link's token (default $SANDMESH_TOKEN)")
	listen := cmd.Flags().String("listen", "", "serve on this local address; a port alone means 127.0.0.1")
	caFile := cmd.Flags().String("cacert", "", "trust only this CA (default: the system's, and a local node's ca.pem)")
	edge := cmd.Flags().String("edge", "", "dial this HOST:PORT, whatever the URL's host resolves to")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		target, err := wstunnel.ParseURL(typed.Word(args[0]))
		if err != nil {
			return usagef("%w", err)
		}
		roots, err := c.connectRoots(*caFile)
		if err != nil {
			return err
		}
		client := &wstunnel.Client{URL: target, Token: typed.Word(cmp.Or(*token, os.Getenv("SANDMESH_TOKEN"))), Roots: roots, Edge: *edge}
		if *listen != "" {
			return connectOnPort(cmd, client, *listen)
		}
		return connectOnStdio(cmd, client)
	}
	return cmd
}

func (c *cli) connectRoots(caFile string) (*x509.CertPool, error) {
	if caFile != "" {
		text, err := os.ReadFile(caFile)
		if err != nil {
			return nil, fmt.Errorf("--cacert: %w", err)
		}
		roots := x509.NewCertPool()
		if !roots.AppendCertsFromPEM(typed.Text(text)) {
			return nil, fmt.Errorf("--cacert: %s holds no PEM certificate; give the mesh's %s", caFile, datadir.CAFile)
		}
		return roots, nil
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	if dir, err := c.dir(); err == nil { // no node is needed
		text, _ := os.ReadFile(dir.Path(datadir.CAFile))
		roots.AppendCertsFromPEM(text)
	}
	return roots, nil
}

func connectOnStdio(cmd *cobra.Command, client *wstunnel.Client) error {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	in, out := cmd.InOrStdin(), cmd.OutOrStdout()
	return client.Pipe(ctx, in, out, func() error {
		if f, ok := in.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
			cancel() // a person has nothing more to say to an app that has finished
			return nil
		}
		if closer, ok := out.(io.Closer); ok {
			return closer.Close()
		}
		return nil
	})
}

func connectOnPort(cmd *cobra.Command, client *wstunnel.Client, listen string) error {
	if !strings.Contains(listen, ":") {
		listen = "127.0.0.1:" + listen
	}
	addr, err := net.ResolveTCPAddr("tcp", listen)
	if err != nil {
		return usagef("--listen: %w", err)
	}
	ln, err := net.ListenTCP("tcp", addr)
	if err != nil {
		return fmt.Errorf("%w; choose another with --listen", err)
	}
	fmt.Fprintln(cmd.OutOrStdout(), ln.Addr())
	return client.Serve(cmd.Context(), ln, func(err error) { cmd.PrintErrln("sandmesh:", err) })
}
