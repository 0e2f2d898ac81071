package main

import (
	"crypto/sha256"
	"encoding/hex"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/typed"
)

func (c *cli) linkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "link ID PORT",
		Short: "Print an expiring, revocable URL for one port, or for all",
		Args:  cobra.ExactArgs(2),
	}
	ttl, wait, asJSON := ttlFlag(cmd), waitFlag(cmd), jsonFlag(cmd)
	label := cmd.Flags().String("label", "", "a note that link ls shows, such as whom it is for")
	inHost := cmd.Flags().Bool("host", false, "print the URL that has the token in its host name, not in its query")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		port, ok := portNumber(args[1])
		if !ok && args[1] != "all" {
			return usagef("port %q is not a number from 1 to 65535, nor all", args[1])
		}
		lifetime, err := ttl()
		if err != nil {
			return err
		}
		link, err := c.client().CreateLabelledLink(cmd.Context(), args[0], port, *label, lifetime, wait()...)
		if err != nil {
			return err
		}
		warnOfSpread(cmd, link.Spread)
		address := link.URL
		if *inHost {
			address = link.HostURL
		}
		revoke := func() error {
			_, err := c.client().DeleteLink(cmd.Context(), link.TokenSHA256)
			return err
		}
		if err := printSecret(cmd, address, link, *asJSON, revoke); err != nil || *asJSON {
			return err
		}
		cmd.PrintErrf("It expires at %s. To revoke it: sandmesh link rm %s\n", formatMillis(link.Expires), link.TokenSHA256)
		return nil
	}
	cmd.AddCommand(c.linkListCommand(), c.linkExtendCommand(), c.linkRemoveCommand())
	return cmd
}

func ttlFlag(cmd *cobra.Command) func() (time.Duration, error) {
	ttl := cmd.Flags().Duration("ttl", 0, "how long the link lasts from now (default 1h, or 1m under a daytona domain)")
	return func() (time.Duration, error) {
		if cmd.Flags().Changed("ttl") && *ttl < time.Second {
			return 0, usagef("--ttl must be 1s or more: every link expires")
		}
		return *ttl, nil
	}
}

func (c *cli) linkListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls [ID]", Short: "List links", Args: cobra.MaximumNArgs(1)}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		links, err := c.client().Links(cmd.Context(), strings.Join(args, ""))
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd, links)
		}
		heads := []string{"SANDBOX", "PORT", "EXPIRES", "HASH", "LABEL"}
		if !slices.ContainsFunc(links, func(l client.Link) bool { return l.Label != "" }) {
			heads = heads[:4]
		}
		t := newTable(cmd, heads...)
		for _, link := range links {
			cells := []string{link.Sandbox, strconv.Itoa(link.Port), formatMillis(link.Expires), link.TokenSHA256, printable(link.Label)}
			t.row(cells[:len(heads)]...)
		}
		return t.flush()
	}
	return cmd
}

func (c *cli) linkExtendCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "extend URL|TOKEN|HASH", Short: "Change when a link expires", Args: cobra.ExactArgs(1)}
	ttl, wait := ttlFlag(cmd), waitFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		lifetime, err := ttl()
		if err != nil {
			return err
		}
		spread, err := c.client().ExtendLink(cmd.Context(), linkHash(args[0]), lifetime, wait()...)
		warnOfSpread(cmd, spread)
		return err
	}
	return cmd
}

func (c *cli) linkRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "rm URL|TOKEN|HASH", Short: "Revoke a link, and close its streams", Args: cobra.ExactArgs(1)}
	wait := waitFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		spread, err := c.client().DeleteLink(cmd.Context(), linkHash(args[0]), wait()...)
		warnOfSpread(cmd, spread)
		return err
	}
	return cmd
}

// linkHash names a link, given either of its URLs, its token or its hash.
func linkHash(given string) string {
	token := typed.Word(given)
	if raw, err := hex.DecodeString(token); err == nil && len(raw) == sha256.Size {
		return strings.ToLower(token)
	}
	if u, err := url.Parse(token); err == nil && u.Host != "" {
		token = u.Query().Get("sandmesh_token")
		if token == "" {
			label, _, _ := strings.Cut(strings.ToLower(u.Hostname()), ".")
			token = label[strings.IndexByte(label, '-')+1:]
		}
	}
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}
