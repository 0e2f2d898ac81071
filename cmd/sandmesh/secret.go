package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/internal/typed"
)

func (c *cli) secretCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "secret",
		Short: "Keep the API keys that edges add to sandboxes' requests",
		Long: "An edge sets a secret's header on the HTTPS requests that a sandbox sends to the secret's hosts,\n" +
			"so the sandbox never holds the value. Secrets are set and removed on a control node or an edge.",
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return usagef("say what to do: set NAME, ls or rm NAME") },
	}
	cmd.AddCommand(c.secretSetCommand(), c.secretLsCommand(), c.secretRmCommand())
	return cmd
}

func (c *cli) secretSetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "set NAME --host HOST --header HEADER",
		Short:   "Add or replace a secret, with the value from standard input",
		Example: "  sandmesh secret set openai --host api.openai.com --header Authorization --prefix 'Bearer ' < key.txt",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 { // a second may be the value, which must not be repeated
				return usagef("give the secret's name alone: the value comes from standard input")
			}
			return nil
		},
	}
	var secret client.Secret
	cmd.Flags().StringSliceVar(&secret.Hosts, "host", nil, "a `name` that gets the secret, which may begin with *.; repeat for more")
	cmd.Flags().StringVar(&secret.Header, "header", "", "the header to set, such as Authorization")
	cmd.Flags().StringVar(&secret.Prefix, "prefix", "", "what comes before the value in it, such as 'Bearer '")
	cmd.Flags().StringVar(&secret.Project, "project", "", "the project whose sandboxes may use it (default \"default\")")
	wait := waitFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if len(secret.Hosts) == 0 || secret.Header == "" {
			return usagef("--host and --header are required, as in --host api.openai.com --header Authorization")
		}
		secret.Name = args[0]
		if secret.Value, err = readSecretValue(cmd); err != nil {
			return err
		}
		api, project := c.client(), cmp.Or(secret.Project, catalog.DefaultProject)
		before, err := api.Secrets(cmd.Context(), project)
		if err != nil {
			return err
		}
		spread, err := api.PutSecret(cmd.Context(), secret, wait()...)
		if err != nil {
			return err
		}
		// A rotation that forgets --project adds a second secret, and leaves the old value in use.
		if hasSecret(before, secret.Name) {
			cmd.PrintErrf("Replaced the secret %s of the project %s.\n", secret.Name, project)
		} else {
			cmd.PrintErrf("Added the secret %s to the project %s.\n", secret.Name, project)
		}
		warnOfSpread(cmd, spread)
		return nil
	}
	return cmd
}

func hasSecret(list []client.Secret, name string) bool {
	return slices.ContainsFunc(list, func(s client.Secret) bool { return s.Name == name })
}

// maxSecretFile leaves room for UTF-16 and line ends.
const maxSecretFile = 4 * secrets.MaxValue

func readSecretValue(cmd *cobra.Command) (string, error) {
	var (
		data []byte
		err  error
	)
	if file, ok := cmd.InOrStdin().(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		cmd.PrintErr("Value (not shown): ")
		data, err = term.ReadPassword(int(file.Fd()))
		cmd.PrintErrln()
	} else {
		data, err = io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxSecretFile+1))
	}
	value := typed.Word(string(typed.Text(data)))
	switch {
	case err != nil:
		return "", fmt.Errorf("read the value: %w", err)
	case len(data) > maxSecretFile:
		return "", fmt.Errorf("standard input is too long for a value, which may have %d characters", secrets.MaxValue)
	case value == "":
		return "", errors.New("standard input is empty: it must hold the value")
	}
	return value, nil
}

func (c *cli) secretLsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the secrets, without their values", Args: cobra.NoArgs}
	project := cmd.Flags().String("project", "", "only this project's")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		list, err := c.client().Secrets(cmd.Context(), *project)
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd, list)
		}
		t := newTable(cmd, "NAME", "PROJECT", "HOSTS", "HEADER", "PREFIX", "UPDATED")
		for _, s := range list {
			updated := formatMillis(s.Updated)
			if s.Exposed {
				updated += " (a removed node may know it: replace it)"
			}
			t.row(printable(s.Name), printable(s.Project), printable(strings.Join(s.Hosts, ",")), printable(s.Header), strconv.Quote(s.Prefix), updated)
		}
		return t.flush()
	}
	return cmd
}

func (c *cli) secretRmCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "rm NAME", Short: "Remove a secret", Args: cobra.ExactArgs(1)}
	project := cmd.Flags().String("project", "", "its project (default \"default\")")
	wait := waitFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		spread, err := c.client().DeleteSecret(cmd.Context(), *project, args[0], wait()...)
		warnOfSpread(cmd, spread)
		return err
	}
	return cmd
}
