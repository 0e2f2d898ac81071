// Command sandmesh-kube publishes a Kubernetes cluster's annotated Sandbox objects and pods on a mesh.
// It holds flags and printing only; docs/guides/kubernetes.md is its manual.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/sandmesh/sandmesh/deploy/kube"
	"github.com/sandmesh/sandmesh/internal/version"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

// A usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := command().ExecuteContext(ctx)
	stop()
	if err == nil {
		return
	}
	fmt.Fprintln(os.Stderr, "sandmesh-kube:", err)
	if errors.As(err, new(usageError)) {
		fmt.Fprintln(os.Stderr, "See 'sandmesh-kube --help'.")
		os.Exit(exitUsage)
	}
	os.Exit(exitFailure)
}

func command() *cobra.Command {
	var f flags
	cmd := &cobra.Command{
		Use:   "sandmesh-kube --api URL --api-key-file FILE --namespace NAME[=PROJECT]...",
		Short: "Give annotated Sandbox objects and pods URLs that sleep and wake",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usagef("takes only flags, and %q is none", args[0])
			}
			return nil
		},
		Version:               fmt.Sprint(version.Current()),
		SilenceErrors:         true,
		SilenceUsage:          true,
		DisableFlagsInUseLine: true,
		RunE:                  func(cmd *cobra.Command, _ []string) error { return run(cmd.Context(), &f) },
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return usageError{err} })
	f.register(cmd)
	return cmd
}

func run(ctx context.Context, f *flags) error {
	config, err := f.config()
	if err != nil {
		return err
	}
	if config.Mesh, err = f.mesh(); err != nil {
		return err
	}
	defer config.Mesh.Close()
	config.Log = slog.New(slog.NewTextHandler(os.Stderr, nil))
	klog.SetSlogLogger(config.Log)

	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = f.kubeconfig
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, new(clientcmd.ConfigOverrides))
	rest, err := kubeconfig.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return usagef("found no cluster: run this in a pod, or give --kubeconfig")
	}
	if err != nil {
		return fmt.Errorf("read the kubeconfig: %w", err)
	}
	if config.LeaseNamespace, _, err = kubeconfig.Namespace(); err != nil {
		return fmt.Errorf("read the kubeconfig: %w", err)
	}
	// The controller bounds its writes by how many it makes at once. A limit on
	// their rate would queue a wake, or the Lease's renewal, behind thousands of annotations.
	rest.QPS = -1
	if config.Kubernetes, err = dynamic.NewForConfig(rest); err != nil {
		return err
	}
	return kube.Run(ctx, config)
}
