package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/kubename"
	"github.com/sandmesh/sandmesh/node"
)

// The variables by which `run` joins. The region and the address come from those of their config keys.
const (
	envToken     = "SANDMESH_JOIN_TOKEN"
	envTokenFile = "SANDMESH_JOIN_TOKEN_FILE"
	envName      = "SANDMESH_NAME"
)

// An exitStatus ends the program with that status, and prints nothing: a child has said why.
type exitStatus int

func (s exitStatus) Error() string { return "exit status " + strconv.Itoa(int(s)) }

// supervise runs the command again under this process, which is the first of a container.
func supervise() error {
	status, err := node.Supervise()
	if err == nil && status != 0 {
		return exitStatus(status)
	}
	return err
}

// joinFromEnvironment enrols the node, if the environment has an invite and the directory no node.
// One that has joined never reads the invite again, so it may expire, and its file may go.
func (c *cli) joinFromEnvironment(cmd *cobra.Command) error {
	token, tokenFile := os.Getenv(envToken), os.Getenv(envTokenFile)
	if token == "" && tokenFile == "" {
		return nil
	}
	if err := os.Unsetenv(envToken); err != nil { // hooks have no need of it
		return err
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP) // there is nothing to reload yet
	dir := cmp.Or(c.namedDir(), string(datadir.System))
	if _, err := identity.Load(dir); !errors.Is(err, identity.ErrNotEnrolled) && !errors.Is(err, fs.ErrNotExist) {
		return nil // the run says what else is wrong
	}

	setup, err := setupFromEnvironment(dir)
	switch {
	case err != nil:
		return err
	case token != "" && tokenFile != "":
		return fmt.Errorf("set either %s or %s, not both", envToken, envTokenFile)
	case tokenFile != "":
		if token, err = readInvite(cmd, nil, tokenFile); err != nil {
			return fmt.Errorf("%s: %w", envTokenFile, cmp.Or(errors.Unwrap(err), err))
		}
	}
	_, err = node.Join(cmd.Context(), node.JoinOptions{Setup: setup, Token: token, Environ: os.Environ()})
	if wrong, ok := errors.AsType[*node.OptionError](err); ok {
		return fmt.Errorf("%s: %w", config.EnvName(strings.ReplaceAll(wrong.Option, "-", "_")), wrong.Err)
	} else if err != nil {
		return fmt.Errorf("join: %w", err)
	}
	cmd.PrintErrf("Joined the mesh as %s, in %s.\n", setup.Name, dir)
	return nil
}

func setupFromEnvironment(dir string) (setup node.Setup, err error) {
	get := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	envRegion, envAdvertise, envOutbound := config.EnvName("region"), config.EnvName("advertise"), config.EnvName("outbound_only")
	setup = node.Setup{Dir: dir, Name: kubename.Worker(get(envName)), Region: get(envRegion)}
	if setup.OutboundOnly, err = strconv.ParseBool(cmp.Or(get(envOutbound), "false")); err != nil {
		return setup, fmt.Errorf("%s: must be true or false", envOutbound)
	}
	var missing []string
	for _, name := range []string{envName, envRegion} {
		if get(name) == "" {
			missing = append(missing, name)
		}
	}
	if address := get(envAdvertise); address != "" {
		if setup.Advertise, err = netip.ParseAddr(strings.Trim(address, "[]")); err != nil {
			return setup, fmt.Errorf("%s: %q is not an IP address, such as 192.0.2.1 or 2001:db8::1", envAdvertise, address)
		}
	} else if !setup.OutboundOnly {
		missing = append(missing, envAdvertise+" (or, for a worker, "+envOutbound+"=true)")
	}
	if missing != nil {
		return setup, fmt.Errorf("to join, also set %s", strings.Join(missing, ", "))
	}
	return setup, nil
}
