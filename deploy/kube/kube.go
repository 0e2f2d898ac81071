// Package kube is the Kubernetes controller. It publishes annotated pods and agent-sandbox's
// Sandbox objects, suspends a Sandbox that is idle, and resumes it for a visitor.
//
// The rows are the work of an [adapter.Reconciler]. This package is the cluster as that sees it:
//
//	API server ──▶ mirror ──▶ cluster ──▶ adapter.Reconciler ──▶ the node's API
//	     ▲                       │
//	     └────── reporter ◀──────┘ URLs and refusals
//
// It uses client-go's dynamic client alone. The typed clients, and with them the packages
// leaderelection and record, import every API group, which takes minutes to compile.
package kube

import (
	"context"
	"crypto/rand"
	"log/slog"
	"os"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/deploy/adapter"
)

// component is the controller's name in its Lease, its Events and its writes.
const component = "sandmesh-kube"

// AllNamespaces is the key of [Config.Projects] for every namespace that has none of its own.
const AllNamespaces = "*"

// Config is what [Run] needs.
type Config struct {
	Mesh       *client.Client
	Kubernetes dynamic.Interface

	// Cluster marks the rows. Each cluster on a mesh needs its own, or they would delete each other's.
	// If it is empty, the UID of the namespace kube-system is taken, which lasts as long as the cluster.
	Cluster string
	// Projects maps the namespaces that are served to their projects.
	Projects map[string]string
	// Domains maps a project to the domain of its rows. That of "" is for the other projects.
	Domains map[string]string

	LeaseNamespace string
	Log            *slog.Logger
}

func (c Config) owner() string { return "kube/" + c.Cluster }

// Run takes turns with the controller's other replicas until ctx ends. The rows stay when it returns.
func Run(ctx context.Context, config Config) error {
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	if config.Cluster == "" {
		if config.Cluster = clusterID(ctx, config); config.Cluster == "" {
			return nil
		}
	}
	election := &election{
		leases:   config.Kubernetes.Resource(leases.resource).Namespace(config.LeaseNamespace),
		identity: host + "_" + rand.Text(), log: config.Log,
	}
	election.run(ctx, func(ctx context.Context) { lead(ctx, config) })
	return nil
}

// clusterID waits for the API server's answer. It returns "" if ctx ends first.
func clusterID(ctx context.Context, config Config) (id string) {
	var failure string
	_ = wait.PollUntilContextCancel(ctx, retryPeriod, true, func(ctx context.Context) (bool, error) { // only ctx ends it
		attempt, cancel := context.WithTimeout(ctx, renewDeadline)
		defer cancel()
		system, err := config.Kubernetes.Resource(namespaces.resource).Get(attempt, metav1.NamespaceSystem, metav1.GetOptions{})
		if err == nil {
			id = string(system.GetUID())
		} else if ctx.Err() == nil && err.Error() != failure {
			failure = err.Error()
			config.Log.Warn("cannot tell which cluster this is; trying again", "err", err)
		}
		return err == nil, nil
	})
	return id
}

// lead does the work of one term. It starts from empty mirrors, so it knows nothing that is older than the term.
func lead(ctx context.Context, config Config) {
	c := newCluster(config)
	reconciler := adapter.New(adapter.Config{API: config.Mesh, Runtime: c, Owner: config.owner(), Log: config.Log})

	var tasks sync.WaitGroup
	defer tasks.Wait()
	if !c.watch(ctx, &tasks, reconciler.Changed) {
		return
	}
	c.workers.read(ctx, config.Mesh)
	tasks.Go(func() { c.workers.follow(ctx, config.Mesh, reconciler.Changed) })
	tasks.Go(func() { c.reporter.run(ctx) })
	if err := reconciler.Run(ctx); err != nil {
		config.Log.Error("cannot reconcile", "err", err)
	}
}
