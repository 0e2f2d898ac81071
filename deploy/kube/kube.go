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
	election := &election{
		leases:   config.Kubernetes.Resource(leases.resource).Namespace(config.LeaseNamespace),
		identity: host + "_" + rand.Text(), log: config.Log,
	}
	election.run(ctx, func(ctx context.Context) { lead(ctx, config) })
	return nil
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
