package main

import "github.com/spf13/cobra"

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
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		key, err := c.client().CreateAPIKey(cmd.Context(), args[0], *readOnly)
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
		t := newTable(cmd, "NAME", "ACCESS", "CREATED")
		for _, key := range keys {
			access := "read-write"
			if key.ReadOnly {
				access = "read-only"
			}
			t.row(printable(key.Name), access, formatMillis(key.Created))
		}
		return t.flush()
	}
	return cmd
}
