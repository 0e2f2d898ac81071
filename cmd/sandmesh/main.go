// Command sandmesh gives every sandbox in a fleet a public URL.
// It holds flags and printing only; docs/cli.md is its manual.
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
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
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
