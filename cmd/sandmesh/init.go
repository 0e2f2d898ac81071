package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/typed"
	"github.com/sandmesh/sandmesh/node"
)

// setupFlags adds the flags that init and join share, and returns their reader.
func (c *cli) setupFlags(cmd *cobra.Command) func() (node.Setup, error) {
	var setup node.Setup
	flags := cmd.Flags()
	flags.StringVar(&setup.Name, "name", "", "this node's name, unique in the mesh")
	flags.StringVar(&setup.Region, "region", "", "its region, such as ams")
	advertise := flags.String("advertise", "", "the `IP` address at which other nodes reach it")
	flags.StringArrayVar(&setup.Set, "set", nil, "write `KEY=VALUE` into sandmesh.toml; may be repeated")
	require(cmd, "name", "region")
	return func() (node.Setup, error) {
		var err error
		if setup.Advertise, err = netip.ParseAddr(strings.Trim(*advertise, " []")); err != nil && flags.Changed("advertise") {
			return setup, usagef("--advertise: %q is not an IP address, such as 192.0.2.1 or 2001:db8::1", *advertise)
		}
		setup.Dir = cmp.Or(c.namedDir(), string(datadir.System))
		return setup, nil
	}
}

func require(cmd *cobra.Command, flags ...string) {
	for _, name := range flags {
		cobra.CheckErr(cmd.MarkFlagRequired(name))
	}
}

func dialectFlag(cmd *cobra.Command, dialect *string) {
	cmd.Flags().StringVar(dialect, "dialect", "", "how URLs, tokens and errors are spelled: "+strings.Join(node.Dialects(), ", ")+" (default native)")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("dialect", cobra.FixedCompletions(node.Dialects(), cobra.ShellCompDirectiveNoFileComp)))
}

func (c *cli) initCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "init --name NAME --region REGION --advertise IP --domain DOMAIN",
		Short:   "Create a mesh and its first node",
		Example: "  sandmesh init --name ams-1 --region ams --advertise 192.0.2.1 --domain sandboxes.example.com",
		Args:    cobra.NoArgs,
	}
	var options node.InitOptions
	setup := c.setupFlags(cmd)
	cmd.Flags().StringVar(&options.Domain, "domain", "", "the base domain of the sandboxes' URLs")
	cmd.Flags().StringVar(&options.Roles, "roles", "control,edge,worker", "this node's roles; the first node needs control")
	dialectFlag(cmd, &options.Dialect)
	require(cmd, "advertise", "domain")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if options.Setup, err = setup(); err != nil {
			return err
		}
		created, err := node.Init(cmd.Context(), options)
		if err == nil {
			c.reportSetup(cmd, created, "Created a mesh with the node", options.Setup)
		}
		return err
	}
	return cmd
}

func (c *cli) joinCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "join TOKEN --name NAME --region REGION (--advertise IP | --outbound-only)",
		Short: "Enrol this node in a mesh",
		Args:  cobra.MaximumNArgs(1),
	}
	setup := c.setupFlags(cmd)
	tokenFile := cmd.Flags().String("token-file", "", "read the token from `FILE`, or from stdin if it is -")
	outboundOnly := cmd.Flags().Bool("outbound-only", false, "for a worker behind NAT: it needs no address and no open port")
	skipChecks := cmd.Flags().Bool("skip-checks", false, "do not check that this host can run the node, or that the mesh can reach it")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		options := node.JoinOptions{SkipChecks: *skipChecks, Environ: os.Environ()}
		if options.Setup, err = setup(); err != nil {
			return err
		}
		options.OutboundOnly = *outboundOnly
		if !options.OutboundOnly && !options.Advertise.IsValid() {
			return usagef("give --advertise, with the address at which other nodes reach this one, or --outbound-only for a worker that they cannot reach")
		}
		if options.Token, err = readInvite(cmd, args, *tokenFile); err != nil {
			return err
		}
		_, errMember := identity.Load(options.Dir)
		changed, err := node.Join(cmd.Context(), options)
		switch {
		case err != nil:
		case changed && errMember == nil:
			cmd.PrintErrf("Changed how the mesh reaches %s, in %s. If it is running, restart it.\n", options.Name, options.Dir)
		default:
			c.reportSetup(cmd, changed, "Joined the mesh as", options.Setup)
		}
		return err
	}
	return cmd
}

// maxInviteFile is far more than a token takes in any encoding.
const maxInviteFile = 16 << 10

func readInvite(cmd *cobra.Command, args []string, path string) (string, error) {
	if (len(args) == 1) == (path != "") {
		return "", usageError{errors.New("give either the token that `sandmesh invite` printed, or --token-file")}
	}
	if path == "" {
		return args[0], nil
	}
	in := cmd.InOrStdin()
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return "", fmt.Errorf("--token-file: %w", err)
		}
		defer file.Close()
		in = file
	}
	text, err := io.ReadAll(io.LimitReader(in, maxInviteFile))
	return string(typed.Text(text)), err
}

func (c *cli) reportSetup(cmd *cobra.Command, created bool, did string, setup node.Setup) {
	if !created {
		cmd.PrintErrf("%s is already set up in %s; nothing changed.\n", setup.Name, setup.Dir)
		return
	}
	cmd.PrintErrf("%s %s, in %s.\nStart it with: %s\n", did, setup.Name, setup.Dir, c.startLine(setup.Dir))
}

// startLine is the command that starts the node in dir, for the user to paste.
func (c *cli) startLine(dir string) string {
	line := datadir.Dir(dir).StartCommand("")
	if c.dirFlag != "" && datadir.Dir(dir) != datadir.System {
		line += " --dir " + shellWord(c.dirFlag)
	}
	return line
}
