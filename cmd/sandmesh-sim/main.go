// Command sandmesh-sim shows what faults do to a mesh, and measures its speed.
// It holds flags and printing only; docs/reference/simulator.md is its manual.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/sandmesh/sandmesh/sim"
)

const (
	exitFailure = 1
	exitUsage   = 2 // or a bad scenario
)

// errFailed ends a command whose output already says what went wrong.
var errFailed = errors.New("failed")

// A usageError is a mistake on the command line.
type usageError struct{ error }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	code := execute(ctx)
	stop()
	os.Exit(code)
}

func execute(ctx context.Context) int {
	started := false // whatever cobra refuses before that is wrong usage
	root := &cobra.Command{
		Use:              "sandmesh-sim",
		Short:            "See what a partition does before production shows you",
		Long:             "sandmesh-sim plays faults on a mesh of real sandmesh nodes.\nTo see one, run: sandmesh-sim run partition",
		SilenceErrors:    true,
		SilenceUsage:     true,
		PersistentPreRun: func(*cobra.Command, []string) { started = true },
	}
	root.AddCommand(runCommand(), labCommand(), listCommand(), showCommand(), chaosCommand(), benchCommand(), versionCommand())
	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errFailed):
	case ctx.Err() != nil:
		root.PrintErrln("sandmesh-sim: interrupted")
	case errors.As(err, new(sim.ScenarioError)):
		root.PrintErrln(err)
		return exitUsage
	case !started || errors.As(err, new(usageError)):
		root.PrintErrf("sandmesh-sim: %v\nUsage: %s\nSee '%s --help'.\n", err, cmd.UseLine(), cmd.CommandPath())
		return exitUsage
	default:
		root.PrintErrln("sandmesh-sim:", err)
	}
	return exitFailure
}

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func printJSON[T any](w io.Writer, value T) error {
	out := json.NewEncoder(w)
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(value)
}
