// Command sandmesh gives every sandbox in a fleet a public URL.
// It holds flags and printing only; docs/reference/cli.md is its manual.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/node"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends even a command that waits on stdin
	// A closed pipe is then an error like any other. It ends no service whose log it was,
	// and a command can take back a secret that it could not print.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	code := execute(ctx, newRoot())
	stop()
	os.Exit(code)
}

// A usageError is a mistake on the command line.
type usageError struct{ error }

// usagef reports a mistake on the command line, for exit status 2.
func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// execute runs the command line and returns the exit status.
func execute(ctx context.Context, root *cobra.Command) int {
	// Whatever cobra refuses before a command's own code runs is wrong usage.
	started := false
	root.InitDefaultCompletionCmd()
	walk(root, func(cmd *cobra.Command) {
		if cmd.HasParent() && !cmd.Runnable() { // cobra would print help and succeed
			cmd.RunE = func(cmd *cobra.Command, _ []string) error {
				return usagef("%s needs one of its subcommands", cmd.Name())
			}
		}
		if run := cmd.RunE; run != nil {
			cmd.RunE = func(cmd *cobra.Command, args []string) error {
				started = true
				return run(cmd, args)
			}
		}
	})
	stdout := &output{WriteCloser: os.Stdout}
	root.SetOut(stdout)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil && stdout.err != nil {
		started, err = true, stdout.err
	}
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if errors.Is(stdout.err, syscall.EPIPE) && errors.Is(stdout.err, err) {
		return exitFailure // the reader, such as head, has had enough
	}
	root.PrintErrln("sandmesh:", err)
	if started && !errors.As(err, new(usageError)) && !errors.As(err, new(*node.OptionError)) {
		return exitFailure
	}
	root.PrintErrf("Usage: %s\nSee '%s --help'.\n", cmd.UseLine(), cmd.CommandPath())
	return exitUsage
}

func walk(cmd *cobra.Command, visit func(*cobra.Command)) {
	visit(cmd)
	for _, sub := range cmd.Commands() {
		walk(sub, visit)
	}
}
