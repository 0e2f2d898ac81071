package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/typed"
)

type publishFlags struct {
	sandbox              client.Sandbox // the fields that need no translation
	ports, labels        []string
	host, sshKeys        string
	public, replaceToken bool
	idleTimeout          time.Duration
}

func (c *cli) publishCommand() *cobra.Command {
	var f publishFlags
	cmd := &cobra.Command{
		Use:   "publish ID --target IP --port PORT",
		Short: "Give a sandbox its URLs",
		Long: "Writes the sandbox's row, waits for the edges and prints its URLs.\n" +
			"A private sandbox that has no token gets one, which is printed this once.\n" +
			"Publishing an id again replaces its whole row, but keeps its token.",
		Example: "  sandmesh publish web --target 10.8.0.2 --port 3000 --public\n" +
			"  sandmesh publish box --target 10.8.0.3 --port 80:8080 --port 22/ssh --idle-timeout 5m --wake",
		Args: cobra.ExactArgs(1),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.sandbox.Target, "target", "", "the sandbox's IP address, as its worker dials it")
	flags.StringSliceVar(&f.ports, "port", nil, "a port, as `PORT[:TARGET_PORT][/PROTOCOL]`; repeat for more")
	flags.StringVar(&f.sandbox.Worker, "worker", "", "the node that hosts it (default this node)")
	flags.BoolVar(&f.public, "public", false, "admit everyone, with no token")
	flags.BoolVar(&f.sandbox.AllPorts, "all-ports", false, "also serve every port that is not listed")
	flags.StringVar(&f.sandbox.Domain, "domain", "", "base domain (default the mesh's first)")
	flags.StringVar(&f.sandbox.App, "app", "", "name that it shares with its replicas")
	flags.DurationVar(&f.idleTimeout, "idle-timeout", 0, "report it idle after this long without a byte (default never)")
	flags.BoolVar(&f.sandbox.Wake, "wake", false, "while it is paused, hold requests and ask for a wake")
	flags.StringVar(&f.host, "host-header", "", "Host header that the app gets, such as localhost:{port}")
	flags.StringVar(&f.sshKeys, "ssh-keys", "", "admit the keys in this authorized_keys `file` over SSH")
	flags.StringArrayVar(&f.labels, "label", nil, "a label, as `KEY=VALUE`; repeat for more")
	flags.Int64Var(&f.sandbox.MaxConnections, "max-connections", 0, "limit on each edge (default the edge's)")
	flags.StringVar(&f.sandbox.Token, "token", "", "use this access token")
	flags.BoolVar(&f.replaceToken, "new-token", false, "replace the access token, and print the new one")
	cmd.MarkFlagsMutuallyExclusive("token", "new-token")
	wait, asJSON := waitFlag(cmd), jsonFlag(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		sandbox, err := f.row(args[0])
		if err != nil {
			return err
		}
		api := c.client()
		if sandbox.Worker, err = chooseWorker(cmd, api, sandbox.Worker); err != nil {
			return err
		}
		written, err := putWithToken(cmd.Context(), api, sandbox, f.replaceToken, wait())
		if err != nil {
			return err
		}
		warnOfSpread(cmd, written.Spread)
		if *asJSON {
			return printJSON(cmd, struct {
				sandboxRecord
				client.Spread
				Activity *client.Activity `json:"activity,omitempty"` // the answer to a write has none
			}{sandboxRecord: recordOf(written.Sandbox), Spread: written.Spread})
		}
		printPublished(cmd, written.Sandbox)
		return nil
	}
	return cmd
}

// row checks only what the node cannot: how the flags are spelled.
func (f *publishFlags) row(id string) (client.Sandbox, error) {
	s := f.sandbox
	s.ID, s.Token = id, typed.Word(s.Token)
	switch {
	case id == "":
		return s, usagef("the id is empty")
	case s.Token == "" && f.sandbox.Token != "":
		return s, usagef("--token is blank")
	case s.Target == "":
		return s, usagef("--target is required: the sandbox's IP address, such as 127.0.0.1")
	case len(f.ports) == 0 && !s.AllPorts:
		return s, usagef("name a port with --port, or give --all-ports")
	case f.idleTimeout < 0 || f.idleTimeout%time.Second != 0:
		return s, usagef("--idle-timeout must be whole seconds, such as 30s or 5m")
	}
	s.IdleTimeout = int64(f.idleTimeout / time.Second)
	if f.public {
		s.Access = client.Public
	}
	for _, spec := range f.ports {
		port, err := parsePortFlag(spec)
		if err != nil {
			return s, err
		}
		port.Host = f.host
		s.Ports = append(s.Ports, port)
	}
	if s.AllPorts && f.host != "" {
		s.Ports = append(s.Ports, client.Port{Port: client.OtherPorts, Host: f.host})
	}
	s.Labels = client.Labels{}
	for _, label := range f.labels {
		key, value, ok := strings.Cut(label, "=")
		if !ok || key == "" {
			return s, usagef("--label %q: write it as KEY=VALUE", label)
		}
		s.Labels[key] = value
	}
	if f.sshKeys == "" {
		return s, nil
	}
	file, err := os.ReadFile(f.sshKeys)
	if err != nil {
		return s, fmt.Errorf("--ssh-keys: %w", err)
	}
	for line := range strings.Lines(string(typed.Text(file))) {
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			s.SSHKeys = append(s.SSHKeys, line)
		}
	}
	return s, nil
}

func parsePortFlag(spec string) (client.Port, error) {
	numbers, protocol, _ := strings.Cut(strings.TrimSpace(spec), "/")
	public, target, mapped := strings.Cut(numbers, ":")
	number, ok := portNumber(public)
	port := client.Port{Port: client.PortNumber(number), Protocol: protocol}
	if ok && mapped {
		port.TargetPort, ok = portNumber(target)
	}
	if !ok {
		return port, usagef("--port %q: a port is 1 to 65535, written as 3000, 80:8080 or 5432/tcp", spec)
	}
	return port, nil
}

func portNumber(s string) (int, bool) {
	n, err := strconv.ParseUint(s, 10, 16)
	return int(n), err == nil && n != 0
}

// chooseWorker defaults to this node. A row may name a worker that has yet to join, so that only gets a warning.
func chooseWorker(cmd *cobra.Command, api *client.Client, named string) (string, error) {
	if named == "" {
		status, err := api.Status(cmd.Context())
		if err != nil {
			return "", err
		}
		if !slices.Contains(status.Roles, "worker") {
			return "", usagef("this node, %s, is not a worker: name the sandbox's worker with --worker (see `sandmesh nodes`)", status.Name)
		}
		return status.Name, nil
	}
	found, err := api.SQL(cmd.Context(), []client.Statement{{SQL: "SELECT 1 FROM nodes WHERE name = ? AND roles LIKE '%worker%'", Args: []any{named}}})
	if err == nil && len(found.Results[0].Rows) == 0 {
		cmd.PrintErrf("warning: no worker is named %q, so the URLs fail until one is: see `sandmesh nodes`\n", named)
	}
	return named, err
}

// putWithToken writes the row. If it had to make a token, the answer holds it.
func putWithToken(ctx context.Context, api *client.Client, s client.Sandbox, replace bool, opts []client.Option) (client.Written, error) {
	put := func(token string, guard ...client.Option) (client.Written, error) {
		s := s
		s.Token = cmp.Or(token, s.Token)
		written, err := api.Put(ctx, s, slices.Concat(opts, guard)...)
		written.Token = token
		return written, err
	}
	fresh := strings.ToLower(rand.Text())
	switch {
	case replace:
		return put(fresh)
	case s.Access == client.Public || s.Token != "":
		return put("")
	}
	// The guards see to it that of two racing commands, only one prints a token.
	const attempts = 5
	for range attempts {
		var written client.Written
		current, err := api.Get(ctx, s.ID)
		switch {
		case client.HasCode(err, client.CodeNotFound):
			written, err = put(fresh, client.IfAbsent())
		case err != nil:
		case current.TokenSHA256 == "":
			written, err = put(fresh, client.IfMatch(current.Version))
		default:
			written, err = put("", client.IfMatch(current.Version))
		}
		if !client.HasCode(err, client.CodePreconditionFailed) {
			return written, err
		}
	}
	return client.Written{}, fmt.Errorf("another writer keeps changing %s: try again", s.ID)
}

func printPublished(cmd *cobra.Command, s client.Sandbox) {
	for _, port := range slices.Sorted(maps.Keys(s.URLs)) {
		fmt.Fprintln(cmd.OutOrStdout(), s.URLs[port])
	}
	if s.AllPorts {
		cmd.PrintErrf("Every port is served, under the name <port>-%s.%s\n", s.ID, s.Domain)
	}
	if s.Token != "" {
		fmt.Fprintln(cmd.OutOrStdout(), "token:", s.Token)
		cmd.PrintErrln("Keep the token: it is not shown again. Send it in the header X-Sandmesh-Token, or as ?sandmesh_token=.")
	}
}

func (c *cli) unpublishCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "unpublish ID",
		Short: "Remove a sandbox's URLs and links, and close its streams",
		Args:  cobra.ExactArgs(1),
	}
	wait := waitFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		spread, err := c.client().Delete(cmd.Context(), args[0], wait()...)
		warnOfSpread(cmd, spread)
		return err
	}
	return cmd
}
