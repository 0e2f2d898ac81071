package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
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
	sandbox               client.Sandbox // the fields that need no translation
	ports, labels         []string
	internalPorts         []string
	egress                string
	host, origin, sshKeys string
	public, replaceToken  bool
	idleTimeout           time.Duration
}

func (c *cli) publishCommand() *cobra.Command {
	var f publishFlags
	cmd := &cobra.Command{
		Use:   "publish ID --target IP --port PORT",
		Short: "Give a sandbox its URLs",
		Long: "Writes the sandbox's row, waits for the edges and prints its URLs.\n" +
			"A private sandbox that has no token gets one, which is printed this once.\n" +
			"Publishing an id again replaces its whole row, but keeps its token, and moves it only with --worker.\n" +
			"With no other flag of the row, --new-token or --token changes the token alone.",
		Example: "  sandmesh publish web --target 10.8.0.2 --port 3000 --public\n" +
			"  sandmesh publish box --target 10.8.0.3 --port 80:8080 --port 22/ssh --idle-timeout 5m --wake\n" +
			"  sandmesh publish box --new-token",
		Args: cobra.ExactArgs(1),
	}
	flags := cmd.Flags()
	flags.StringVar(&f.sandbox.Target, "target", "", "the sandbox's IP address, as its worker dials it")
	flags.StringSliceVar(&f.ports, "port", nil, "a port, as `PORT[:TARGET_PORT][/PROTOCOL]`; repeat for more")
	flags.StringVar(&f.sandbox.Worker, "worker", "", "the node that hosts it (default this node, unless that would move it)")
	flags.BoolVar(&f.public, "public", false, "admit everyone, with no token")
	flags.BoolVar(&f.sandbox.AllPorts, "all-ports", false, "also serve every port that is not listed")
	flags.StringVar(&f.sandbox.Domain, "domain", "", "base domain (default the mesh's first)")
	flags.StringVar(&f.sandbox.Project, "project", "", "the project of a new sandbox, which it stays in")
	flags.StringVar(&f.sandbox.App, "app", "", "name that it shares with its replicas")
	flags.DurationVar(&f.idleTimeout, "idle-timeout", 0, "report it idle after this long without a byte (default never)")
	flags.BoolVar(&f.sandbox.Wake, "wake", false, "while it is paused, hold requests and ask for a wake")
	flags.StringVar(&f.host, "host-header", "", "Host header that the app gets, such as localhost:{port}")
	flags.StringVar(&f.origin, "origin-header", "", "Origin header that the app gets from its own pages, such as http://localhost:{port}")
	flags.StringVar(&f.sshKeys, "ssh-keys", "", "admit the keys in this authorized_keys `file` over SSH")
	flags.StringArrayVar(&f.labels, "label", nil, "a label, as `KEY=VALUE`; repeat for more")
	flags.Int64Var(&f.sandbox.MaxConnections, "max-connections", 0, "limit on each edge (default the edge's)")
	flags.StringSliceVar(&f.sandbox.AllowFrom, "allow-from", nil, "admit visitors only from this `network`; repeat for more, or give \"\" for all (default as it was)")
	flags.Int64Var(&f.sandbox.RateLimit, "rate-limit", 0, "requests a second on each edge; 0 is no limit (default as it was)")
	flags.StringVar(&f.egress, "egress", "", "what it may reach: a `policy` in JSON, a file with one, or \"\" for none (default as it was)")
	flags.StringVar(&f.sandbox.Network, "network", "", "the private network that it is in, or \"\" for none (default as it was)")
	flags.StringSliceVar(&f.internalPorts, "internal-port", nil, "a port for its network alone, as `PORT[:TARGET_PORT][/PROTOCOL]`; repeat for more")
	flags.StringVar(&f.sandbox.Device, "device", "", "the worker's tap or veth that alone may send from the target (default as it was)")
	flags.StringVar(&f.sandbox.Token, "token", "", "use this access token")
	flags.BoolVar(&f.replaceToken, "new-token", false, "replace the access token, and print the new one")
	cmd.MarkFlagsMutuallyExclusive("token", "new-token")
	wait, asJSON := waitFlag(cmd), jsonFlag(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		p := publisher{cmd: cmd, api: c.client(), wait: wait(), asJSON: *asJSON}
		token := typed.Word(f.sandbox.Token)
		switch {
		case args[0] == "":
			return usagef("the id is empty")
		case token == "" && f.sandbox.Token != "":
			return usagef("--token is blank")
		case f.replaceToken:
			p.madeToken = newToken()
			token = p.madeToken
		}
		if token != "" && !namesRow(cmd) {
			return p.changeToken(args[0], token)
		}
		if cmd.Flags().Changed("egress") {
			var err error
			if f.sandbox.Egress, err = readPolicy(f.egress); err != nil {
				return usagef("--egress: %v", err)
			}
		}
		sandbox, err := f.row(args[0], token)
		if err != nil {
			return err
		}
		return p.report(p.put(sandbox))
	}
	return cmd
}

// namesRow reports whether any flag describes the row beyond its token.
func namesRow(cmd *cobra.Command) bool {
	n := cmd.Flags().NFlag()
	for _, other := range []string{"token", "new-token", "wait", "json", "dir"} {
		if cmd.Flags().Changed(other) {
			n--
		}
	}
	return n > 0
}

func newToken() string { return strings.ToLower(rand.Text()) }

// row checks only what the node cannot: how the flags are spelled.
func (f *publishFlags) row(id, token string) (client.Sandbox, error) {
	s := f.sandbox
	s.ID, s.Token = id, token
	switch {
	case s.Target == "":
		return s, usagef("--target is required: the sandbox's IP address, such as 127.0.0.1")
	case len(f.ports)+len(f.internalPorts) == 0 && !s.AllPorts && s.Egress == nil && s.Network == "":
		return s, usagef("name a port with --port, or give --all-ports")
	case f.idleTimeout < 0 || f.idleTimeout%time.Second != 0:
		return s, usagef("--idle-timeout must be whole seconds, such as 30s or 5m")
	}
	s.IdleTimeout = int64(f.idleTimeout / time.Second)
	if f.public {
		s.Access = client.Public
	}
	for i, spec := range slices.Concat(f.ports, f.internalPorts) {
		port, err := parsePortFlag(spec)
		if err != nil {
			return s, err
		}
		port.Host, port.Origin = f.host, f.origin
		if i >= len(f.ports) {
			port.Access = client.Internal
		}
		s.Ports = append(s.Ports, port)
	}
	if s.AllPorts && (f.host != "" || f.origin != "") {
		s.Ports = append(s.Ports, client.Port{Port: client.OtherPorts, Host: f.host, Origin: f.origin})
	}
	s.Labels = client.Labels{}
	for _, label := range f.labels {
		key, value, ok := strings.Cut(label, "=")
		if !ok || key == "" {
			return s, usagef("--label %q: write it as KEY=VALUE", label)
		}
		if typed.CheckUTF8(label) != nil {
			return s, usagef("--label %q is not text in UTF-8", label)
		}
		s.Labels[key] = value
	}
	if f.sshKeys == "" {
		return s, nil
	}
	var err error
	if s.SSHKeys, err = readSSHKeys(f.sshKeys); err != nil {
		return s, fmt.Errorf("--ssh-keys: %w", err)
	}
	return s, nil
}

// maxKeysFile is far above what a row may hold, and stops a wrong file from being read whole.
const maxKeysFile = 1 << 20

// readSSHKeys refuses a file with no key, which would clear the row's without a word.
func readSSHKeys(path string) (keys []string, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxKeysFile+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxKeysFile {
		return nil, fmt.Errorf("%s is too large for a list of keys", path)
	}
	text := string(typed.Text(data))
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		if line != "" && line[0] != '#' {
			keys = append(keys, line)
		}
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s holds no key; to admit none, leave the flag out", path)
	}
	return keys, typed.CheckUTF8(text)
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

// A publisher is one run of the publish command.
type publisher struct {
	cmd       *cobra.Command
	api       *client.Client
	wait      []client.Option
	asJSON    bool
	madeToken string // the token that this run made, which nobody else can tell the user
}

// changeToken replaces a sandbox's token. Its links have tokens of their own, so it names them.
func (p *publisher) changeToken(id, token string) error {
	ctx := p.cmd.Context()
	links, err := p.api.Links(ctx, id)
	if err != nil {
		return err
	}
	written, err := p.api.Patch(ctx, id, client.Patch{Token: &token}, p.wait...)
	if client.HasCode(err, client.CodeNotFound) {
		return fmt.Errorf("%w; to publish a new one, give --target and --port", err)
	} else if refusal, _ := errors.AsType[*client.Error](err); err != nil && (refusal == nil || refusal.Row == nil) {
		return p.report(written, err)
	}
	err = p.report(written, err)
	for _, link := range links {
		if link.Expires > time.Now().UnixMilli() {
			ports := fmt.Sprintf("port %d", link.Port)
			if link.Port == 0 {
				ports = "all ports"
			}
			p.cmd.PrintErrf("A link to %s still works until %s. To revoke it: sandmesh link rm %s\n", ports, formatMillis(link.Expires), link.TokenSHA256)
		}
	}
	return err
}

// maxPublishAttempts bounds how often publish reads the row again because another writer changed it.
const maxPublishAttempts = 5

// put writes the whole row, and gives a private sandbox a token if it has none.
//
// Whether the write is a move, and whether it needs a token, depends on the row that it replaces.
// So it is conditional on that row, and of two racing commands only one prints a token.
func (p *publisher) put(s client.Sandbox) (client.Written, error) {
	ctx, named := p.cmd.Context(), s.Worker != ""
	if !named {
		status, err := p.api.Status(ctx)
		if err != nil {
			return client.Written{}, err
		}
		if !slices.Contains(status.Roles, "worker") {
			return client.Written{}, usagef("this node, %s, is not a worker: name the sandbox's worker with --worker (see `sandmesh nodes`)", status.Name)
		}
		s.Worker = status.Name
	}
	for range maxPublishAttempts {
		current, err := p.api.Get(ctx, s.ID)
		guard := client.IfMatch(current.Version)
		switch {
		case client.HasCode(err, client.CodeNotFound):
			guard = client.IfNew()
		case err != nil:
			return client.Written{}, err
		case !named && current.Worker != "" && current.Worker != s.Worker:
			return client.Written{}, fmt.Errorf("%s is on %s: give --worker %[2]s to leave it there, or --worker %s to move it here", s.ID, current.Worker, s.Worker)
		}
		next := s
		if s.Token == "" {
			p.madeToken = ""
			if s.Access != client.Public && current.TokenSHA256 == "" {
				p.madeToken = newToken()
			}
			next.Token = p.madeToken
		}
		written, err := p.write(next, append(slices.Clip(p.wait), guard))
		if !client.HasCode(err, client.CodePreconditionFailed) {
			return written, err
		}
	}
	return client.Written{}, fmt.Errorf("another writer keeps changing %s: try again", s.ID)
}

// write is [client.Client.Put], but that it also sends the flags that were given an empty value, which Put would leave out and so keep.
func (p *publisher) write(s client.Sandbox, opts []client.Option) (written client.Written, err error) {
	body := struct {
		client.Sandbox
		RateLimit *int64  `json:"rate_limit,omitempty"`
		Network   *string `json:"network,omitempty"`
		Device    *string `json:"device,omitempty"`
	}{Sandbox: s}
	given := p.cmd.Flags().Changed
	if given("rate-limit") {
		body.RateLimit = &s.RateLimit
	}
	if given("network") {
		body.Network = &s.Network
	}
	if given("device") {
		body.Device = &s.Device
	}
	segment := strings.ReplaceAll(url.PathEscape(s.ID), ".", "%2E") // so that even an id of dots reaches the node, to be refused by name
	err = p.api.Do(p.cmd.Context(), http.MethodPut, "/v1/sandboxes/"+segment, body, &written, opts...)
	return written, err
}

// report prints the outcome of a write, and returns its error. A row that cannot be
// served, or that may be stored, has no URL to show; but its token must not be lost.
func (p *publisher) report(written client.Written, err error) error {
	refusal, _ := errors.AsType[*client.Error](err)
	switch {
	case err == nil:
		return p.print(written)
	case refusal != nil && refusal.Row != nil && p.asJSON:
		return errors.Join(err, p.print(*refusal.Row))
	case refusal != nil && (refusal.Row != nil || refusal.Code == client.CodeOutcomeUnknown) && !p.asJSON:
		return errors.Join(err, p.printToken())
	}
	return err
}

func (p *publisher) print(written client.Written) error {
	written.Token = p.madeToken
	warnOfSpread(p.cmd, written.Spread)
	p.warnOfMissingSecrets(written.Sandbox)
	if p.asJSON {
		return printJSON(p.cmd, struct {
			sandboxRecord
			client.Spread
			Activity *client.Activity `json:"activity,omitempty"` // the answer to a write has none
		}{sandboxRecord: recordOf(written.Sandbox), Spread: written.Spread})
	}
	p.printURLs(written.Sandbox)
	return p.printToken()
}

// warnOfMissingSecrets names the secrets that the policy lists and the project lacks. That is allowed, but the
// requests then leave with the sandbox's dummy key. The row is stored by now, so a failure here is only a warning too.
func (p *publisher) warnOfMissingSecrets(s client.Sandbox) {
	if s.Egress == nil || len(s.Egress.Secrets) == 0 {
		return
	}
	known, err := p.api.Secrets(p.cmd.Context(), s.Project)
	if err != nil {
		p.cmd.PrintErrf("warning: cannot check that the policy's secrets exist: %v\n", err)
		return
	}
	for _, name := range s.Egress.Secrets {
		if !hasSecret(known, name) {
			p.cmd.PrintErrf("warning: the project %s has no secret %s, so no header is added: see `sandmesh secret set --help`, and give --project %[1]s\n", s.Project, name)
		}
	}
}

func (p *publisher) printURLs(s client.Sandbox) {
	for _, port := range slices.Sorted(maps.Keys(s.URLs)) {
		fmt.Fprintln(p.cmd.OutOrStdout(), s.URLs[port])
	}
	if s.AllPorts {
		p.cmd.PrintErrf("Every port is served, under the name <port>-%s.%s\n", s.ID, s.Domain)
	}
	for _, port := range s.Ports {
		if port.Access == client.Internal && port.Port != client.OtherPorts && s.Network != "" {
			p.cmd.PrintErrf("The sandboxes of the network %s reach %s.internal:%d\n", s.Network, s.ID, port.Port)
		}
		if command := clientCommand(s, port); command != "" {
			p.cmd.PrintErrf("To reach port %d: %s\n", port.Port, command)
		}
	}
}

// clientCommand is the command line that reaches a port which no browser can open, or "".
func clientCommand(s client.Sandbox, port client.Port) string {
	url, listed := s.URLs[int(port.Port)]
	if !listed {
		return ""
	}
	var env string
	if cmp.Or(port.Access, s.Access) != client.Public {
		env = "SANDMESH_TOKEN=$TOKEN "
	}
	switch port.Protocol {
	case "ssh":
		return fmt.Sprintf("%sssh -o ProxyCommand='sandmesh connect %s' %s", env, url, shellWord(cmp.Or(port.User, "root")+"@"+s.ID))
	case "tcp":
		return fmt.Sprintf("%ssandmesh connect %s --listen %d", env, url, port.Port)
	}
	return ""
}

func (p *publisher) printToken() error {
	if p.madeToken == "" {
		return nil
	}
	if _, err := fmt.Fprintln(p.cmd.OutOrStdout(), "token:", p.madeToken); err != nil {
		return fmt.Errorf("the sandbox has a new token, which cannot be printed: %w; make another with --new-token", err)
	}
	p.cmd.PrintErrln("Keep the token: it is not shown again. Send it in the header X-Sandmesh-Token, or as ?sandmesh_token=.")
	return nil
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
