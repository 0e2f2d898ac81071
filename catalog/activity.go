package catalog

import (
	"context"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
)

// lifeEnded runs in the transaction that ends a sandbox's life.
func (t *txn) lifeEnded(id string, life Stamp) {}

// placementChanged runs in the transaction that changes the placement of a life.
func (t *txn) placementChanged(was, now *row.Row) {}

// runActivity runs beside [Store.Run], until ctx ends.
func (s *Store) runActivity(ctx context.Context) {}
