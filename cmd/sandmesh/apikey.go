package main

import (
	"cmp"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func (c *cli) apikeyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apikey",
		Short: "Make, list and revoke the keys for api.listen",
		Long:  "A key admits its bearer to api.listen on every node. Keys are made and revoked on a control node.",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return usagef("say what to do: create NAME, ls or rm NAME") },
	}
	cmd.AddCommand(c.apikeyCreateCommand(), c.apikeyListCommand(), &cobra.Command{
		Use:     "rm NAME",
		Aliases: []string{"revoke"},
		Short:   "Revoke a key, and end its event streams",
		Args:    cobra.ExactArgs(1),
		RunE:    func(cmd *cobra.Command, args []string) error { return c.client().DeleteAPIKey(cmd.Context(), args[0]) },
	})
	return cmd
}

func (c *cli) apikeyCreateCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "create NAME", Aliases: []string{"add"}, Short: "Make a key, and print it once", Args: cobra.ExactArgs(1)}
	readOnly := cmd.Flags().Bool("read-only", false, "allow only reads, events and SELECT")
	project := cmd.Flags().String("project", "", "the only project that the key sees")
	names := cmd.Flags().StringSlice("scopes", nil, "any of read, share and place (default read,share in a project, and else every route)")
	ttl := cmd.Flags().Duration("ttl", 0, "how long the key is good (default for ever)")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		scopes, err := client.ParseScopes(*names...)
		switch {
		case err != nil:
			return usagef("--scopes: %v", err)
		case cmd.Flags().Changed("scopes") && scopes == 0, cmd.Flags().Changed("project") && *project == "":
			return usagef("--project or --scopes is empty, which would make a key that may do more: name one, or leave the flag out")
		case *ttl < 0:
			return usagef("--ttl cannot be negative")
		}
		key := client.APIKey{Name: args[0], ReadOnly: *readOnly, Project: *project, Scopes: scopes}
		if *ttl > 0 {
			key.Expires = time.Now().Add(*ttl).UnixMilli()
		}
		key, err = c.client().CreateScopedAPIKey(cmd.Context(), key)
		if err != nil {
			return err
		}
		revoke := func() error { return c.client().DeleteAPIKey(cmd.Context(), key.Name) }
		if err := printSecret(cmd, key.Key, key, *asJSON, revoke); err != nil || *asJSON {
			return err
		}
		cmd.PrintErrln("Keep the key: it is not shown again. Send it as `Authorization: Bearer KEY`.")
		return nil
	}
	return cmd
}

func (c *cli) apikeyListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the keys", Args: cobra.NoArgs}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		keys, err := c.client().APIKeys(cmd.Context())
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd, keys)
		}
		t := newTable(cmd, "NAME", "ACCESS", "CREATED", "PROJECT", "EXPIRES")
		for _, key := range keys {
			access := "read-write"
			if key.ReadOnly {
				access = "read-only"
			}
			expires := "never"
			if key.Expires != 0 {
				expires = formatMillis(key.Expires)
			}
			t.row(printable(key.Name), cmp.Or(key.Scopes.String(), access), formatMillis(key.Created), cmp.Or(key.Project, "-"), expires)
		}
		return t.flush()
	}
	return cmd
}
