package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/node"
)

// maxCertFile is far above any chain, and stops a wrong file from being read whole.
const maxCertFile = 1 << 20

func (c *cli) certCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cert",
		Short: "Manage the edges' certificates and SSH keys",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return usagef("cert needs one of: ls, import, renew, rm, rotate, ssh-key, egress-ca")
		},
	}
	cmd.AddCommand(c.certLsCommand(), c.certImportCommand(), c.certRenewCommand(), c.certRmCommand(), c.certRotateCommand(), c.certSSHKeyCommand(), c.certEgressCACommand())
	return cmd
}

// withCertificates makes a command's body out of a function of the node's certificates.
func (c *cli) withCertificates(run func(*cobra.Command, certadmin.Certificates, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		dir, err := c.dir()
		if err != nil {
			return err
		}
		certs, done, err := node.OpenCertificates(string(dir))
		if err != nil {
			return err
		}
		defer done()
		return run(cmd, certs, args)
	}
}

func (c *cli) certLsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List certificates with their expiry and last error", Args: cobra.NoArgs}
	asJSON := jsonFlag(cmd)
	cmd.RunE = c.withCertificates(func(cmd *cobra.Command, certs certadmin.Certificates, _ []string) error {
		list, err := certs.List()
		if err != nil {
			return err
		}
		return printCertificates(cmd, list, *asJSON)
	})
	return cmd
}

func (c *cli) certImportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "import FILE...",
		Short:   "Serve your own certificate on every edge",
		Long:    "Serve your own certificate on every edge, for each DNS name in it.\nThe files hold its key and its chain, in any order; - is standard input.",
		Example: "  sandmesh cert import fullchain.pem privkey.pem",
	}
	asJSON := jsonFlag(cmd)
	certFile := cmd.Flags().String("cert", "", "a file with the certificate and its chain")
	keyFile := cmd.Flags().String("key", "", "a file with the private key")
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) == 0 && *certFile == "" && *keyFile == "" {
			return usagef("name the files that hold the certificate and its key")
		}
		return nil
	}
	cmd.RunE = c.withCertificates(func(cmd *cobra.Command, certs certadmin.Certificates, paths []string) error {
		files, err := readCertFiles(cmd, append(paths, *certFile, *keyFile))
		if err != nil {
			return err
		}
		list, err := certs.Import(cmd.Context(), files...)
		if err != nil {
			return err
		}
		for _, cert := range list {
			if cert.Unused {
				fmt.Fprintf(cmd.ErrOrStderr(), "note: no domain or host is named by %s yet\n", cert.Name)
			}
		}
		return printCertificates(cmd, list, *asJSON)
	})
	return cmd
}

func readCertFiles(cmd *cobra.Command, paths []string) (files []certadmin.File, err error) {
	for _, path := range paths {
		file := certadmin.File{Name: path}
		switch path {
		case "":
			continue
		case "-":
			file.Name = "standard input"
			file.Content, err = io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxCertFile+1))
		default:
			file.Content, err = readAtMost(path, maxCertFile+1)
		}
		if err != nil {
			return nil, err
		}
		if len(file.Content) > maxCertFile {
			return nil, fmt.Errorf("%s is over %d bytes, too large for a certificate or a key", file.Name, maxCertFile)
		}
		files = append(files, file)
	}
	return files, nil
}

func readAtMost(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, limit))
}

func (c *cli) certRenewCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "renew [NAME...]",
		Short: "Order certificates by ACME now",
		Long:  "Order certificates by ACME now, for the named domains and hosts, or for all that have no imported one.",
	}
	asJSON := jsonFlag(cmd)
	wait := cmd.Flags().Duration("wait", 5*time.Minute, "how long to wait for the outcome")
	cmd.RunE = c.withCertificates(func(cmd *cobra.Command, certs certadmin.Certificates, names []string) error {
		if *wait <= 0 {
			return usagef("--wait must be above zero")
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), *wait)
		defer cancel()
		list, err := certs.Renew(ctx, names...)
		if err == nil {
			err = printCertificates(cmd, list, *asJSON)
		}
		for _, cert := range list {
			if cert.LastError != "" {
				return fmt.Errorf("the order for %s failed, and what was served before stays: %s", cert.Name, cert.LastError)
			}
		}
		return err
	})
	return cmd
}

func (c *cli) certRmCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "rm NAME", Short: "Stop serving the public certificates of a name", Args: cobra.ExactArgs(1)}
	onlyRSA := cmd.Flags().Bool("rsa", false, "remove only the RSA certificate that is served beside another")
	cmd.RunE = c.withCertificates(func(cmd *cobra.Command, certs certadmin.Certificates, args []string) error {
		return certs.Remove(cmd.Context(), args[0], *onlyRSA)
	})
	return cmd
}

func (c *cli) certRotateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rotate ca|ssh|egress-ca",
		Short: "Replace the CA for browsers, the two SSH keys, or the egress CA",
		Long: "Replace the CA for browsers, the SSH host key and gateway key, or the CA for secrets' hosts, and print the new ones.\n" +
			"The old ones stay in use for a time, in which clients and sandboxes should take the new ones too.\n" +
			"Within that time, the same command prints the same keys, and --after changes when they take over.",
		Example:   "  sandmesh cert rotate ca\n  sandmesh cert rotate ssh --after 0",
		ValidArgs: []string{"ca", "ssh", "egress-ca"},
		Args:      cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
	}
	overlap := cmd.Flags().Duration("after", certadmin.DefaultOverlap, "how long the old keys stay in use; 0 replaces them at once")
	asJSON := jsonFlag(cmd)
	cmd.RunE = c.withCertificates(func(cmd *cobra.Command, certs certadmin.Certificates, args []string) error {
		after, rotate := overlap, certs.RotateCA
		if *overlap < 0 {
			return usagef("--after cannot be negative")
		} else if !cmd.Flags().Changed("after") {
			after = nil
		}
		switch args[0] {
		case "ssh":
			rotate = certs.RotateSSH
		case "egress-ca":
			rotate = certs.RotateEgressCA
		}
		rotated, err := rotate(cmd.Context(), after)
		switch {
		case err != nil:
			return err
		case *asJSON:
			return printJSON(cmd, rotated)
		case args[0] == "egress-ca":
			fmt.Fprint(cmd.OutOrStdout(), rotated.CA)
			cmd.PrintErrf("From %s the edges sign with this CA alone. Sandboxes with secrets need it by then: `sandmesh cert egress-ca` prints all that they must trust.\n",
				formatMillis(rotated.From))
		case rotated.CA != "":
			fmt.Fprint(cmd.OutOrStdout(), rotated.CA)
			cmd.PrintErrf("From %s the edges sign with this CA alone. Clients need it by then: every node's ca.pem has it.\n", formatMillis(rotated.From))
		default:
			fmt.Fprintf(cmd.OutOrStdout(), "%s sandmesh-host\n%s%s\n", rotated.HostKey, rotated.GatewayKey, gatewayComment)
			cmd.PrintErrf("From %s the edges use these alone. By then, add the first to clients' known_hosts and the second to sandboxes' authorized_keys.\n",
				formatMillis(rotated.From))
		}
		return nil
	})
	return cmd
}

const gatewayComment = " sandmesh-gateway"

func (c *cli) certSSHKeyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ssh-key",
		Short: "Print the gateway's key, for authorized_keys in sandboxes",
		Long:  "Print the gateway's key, for authorized_keys in sandboxes. During a rotation a second line has its successor.",
		Args:  cobra.NoArgs,
	}
	wantHost := cmd.Flags().Bool("host", false, "print the edges' host key instead, for clients' known_hosts")
	cmd.RunE = c.withCertificates(func(cmd *cobra.Command, certs certadmin.Certificates, _ []string) error {
		gateway, host, err := certadmin.SSHKeys(certs.Reader, time.Now())
		if err != nil {
			return err
		}
		lines, comment := gateway, gatewayComment
		if *wantHost {
			lines, comment = host, ""
		}
		for _, line := range lines {
			fmt.Fprintln(cmd.OutOrStdout(), line+comment)
		}
		return nil
	})
	return cmd
}

func (c *cli) certEgressCACommand() *cobra.Command {
	return &cobra.Command{
		Use:   "egress-ca",
		Short: "Print the CA that sandboxes with secrets must trust",
		Long:  "Print the CA that sandboxes with secrets must trust. During a rotation its successor follows it.\nIt can sign for any name, so trust it in those sandboxes and nowhere else.",
		Args:  cobra.NoArgs,
		RunE: c.withCertificates(func(cmd *cobra.Command, certs certadmin.Certificates, _ []string) error {
			caPEM, err := certadmin.EgressCAPEM(certs.Reader, time.Now())
			if err == nil {
				_, err = cmd.OutOrStdout().Write(caPEM)
			}
			return err
		}),
	}
}

func printCertificates(cmd *cobra.Command, list []certadmin.Certificate, asJSON bool) error {
	if asJSON {
		return printJSON(cmd, list)
	}
	minute := func(unixMilli int64) string {
		if unixMilli == 0 {
			return "-"
		}
		return time.UnixMilli(unixMilli).UTC().Format("2006-01-02T15:04Z")
	}
	t := newTable(cmd, "NAME", "SOURCE", "ISSUER", "EXPIRES", "NEXT ORDER", "KEY", "LAST ERROR")
	for _, cert := range list {
		t.row(cert.Name, cert.Source, printable(cmp.Or(cert.Issuer, "-")), minute(cert.Expires), minute(cert.NextOrder),
			cmp.Or(cert.Key, "-"), printable(cmp.Or(cert.LastError, cert.ChainError, "-")))
	}
	return t.flush()
}
