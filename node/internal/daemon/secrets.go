package daemon

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/durable"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// minSecretsPause spaces the looks at the secrets while the catalog is busy with other things.
	minSecretsPause = time.Second
	// maxSecretsPause bounds the wait for a time of day, which a timer would miss if the clock were set.
	maxSecretsPause = 10 * time.Minute
	// retrySecrets follows a failure.
	retrySecrets = 10 * time.Second
)

// A secretKeeper looks after ca.pem, the vault's keys and the egress CA.
type secretKeeper struct {
	self   *identity.Self
	dir    datadir.Dir
	store  *catalog.Store
	reader *catalog.Reader
	vault  *vault.Rotator // nil unless the node is a control node
	now    func() time.Time
	log    *slog.Logger
}

// keepSecrets keeps ca.pem true to the catalog and, on a control node, the vault's keys true to the members.
func (k *secretKeeper) keepSecrets(ctx context.Context) {
	for ctx.Err() == nil {
		head := k.store.Cursor()
		if !k.store.Ready() {
			k.store.Wait(ctx, head)
			continue
		}
		until, cancel := ctx, context.CancelFunc(func() {})
		if again := k.lookAtSecrets(ctx); again > 0 {
			until, cancel = context.WithTimeout(ctx, min(again, maxSecretsPause))
		}
		if wait.Sleep(until, minSecretsPause) {
			k.store.Wait(until, head)
		}
		cancel()
	}
}

// lookAtSecrets returns how soon to look again if the catalog does not change, or 0.
func (k *secretKeeper) lookAtSecrets(ctx context.Context) (again time.Duration) {
	again, err := k.writeCAFile()
	if err != nil {
		k.log.Warn("cannot write "+datadir.CAFile, "err", err)
		again = retrySecrets
	}
	if k.vault == nil {
		return again
	}
	// The raise of the level is a change of the catalog, so it needs no timer.
	if err := k.vault.Reconcile(ctx); err != nil && !errors.As(err, new(*catalog.LevelError)) && ctx.Err() == nil {
		k.log.Warn("cannot bring the vault's keys up to date", "err", err)
		again = retrySecrets
	}
	certs := certadmin.Certificates{Self: k.self, Reader: k.reader, Node: k.store}
	if err := certs.EnsureEgressCA(ctx, k.now()); err != nil && !errors.As(err, new(*catalog.LevelError)) && ctx.Err() == nil {
		k.log.Warn("cannot make the egress CA", "err", err)
		again = retrySecrets
	}
	return again
}

// writeCAFile returns how long the file stays right, or 0 if that is until the catalog changes.
func (k *secretKeeper) writeCAFile() (lasts time.Duration, err error) {
	now, path := k.now(), k.dir.Path(datadir.CAFile)
	caPEM, until, err := certadmin.CAPEM(k.reader, now)
	if errors.Is(err, catalog.ErrNotFound) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	if !until.IsZero() {
		lasts = until.Sub(now)
	}
	if old, _ := os.ReadFile(path); bytes.Equal(old, caPEM) { // a missing one is written
		return lasts, nil
	}
	return lasts, durable.WriteFile(path, caPEM, 0o644)
}

// giveVault lets a newcomer open all that is sealed, even if no control node is running when it first starts.
func (k *secretKeeper) giveVault(ctx context.Context, key identity.Key, roles identity.Roles) error {
	if !roles.Has(identity.Edge | identity.Control) {
		return nil
	}
	if err := k.vault.Reconcile(ctx, key); !errors.As(err, new(*catalog.LevelError)) {
		return err
	}
	return nil // the founding key, which it gets with its certificate, is still the only one
}

// mayHoldVault takes a node that never ran, and so has no row to show its roles, for one that does.
func (k *secretKeeper) mayHoldVault(name string) bool {
	n, err := k.reader.Node(name)
	return err != nil || n.Roles.Has(identity.Edge|identity.Control)
}

// rotateVault follows a removal, and returns its [client.Removal.VaultKey]. What it cannot do now, keepSecrets does later.
func (k *secretKeeper) rotateVault(ctx context.Context, held bool) string {
	switch err := k.vault.Reconcile(ctx); {
	case !held:
		return ""
	case err != nil:
		return err.Error()
	}
	return client.VaultRotated
}
