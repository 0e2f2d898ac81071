package gossip

import (
	"context"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// saveRetry is the pause after a file could not be written.
const saveRetry = 10 * time.Second

// RotateKey replaces the gossip key, on a control node. The removed members are
// never handed the new key, and within 30 s nobody accepts the old one. Other
// members notice nothing; one that is down fetches the key when it returns.
func (m *Mesh) RotateKey(ctx context.Context, removed ...identity.Key) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := m.ring.Rotate(removed, time.Now()); err != nil {
		return err
	}
	m.keyChanged.Raise()
	return m.ring.Save()
}

// foundKey draws the mesh's first key, on a control node that has none and nobody to ask.
func (m *Mesh) foundKey() error {
	if m.ring.ID().Epoch > 0 || m.cfg.Self.Authority == nil || !m.cfg.Store.Ready() || m.roster.Count(roster.Any) > 0 {
		return nil
	}
	return m.RotateKey(context.Background())
}

func (m *Mesh) takeKey(offer keyring.Offer) {
	taken, err := m.ring.Take(offer, time.Now())
	if err != nil {
		m.metrics.drop(dropBadKey)
	} else if taken {
		m.keyChanged.Raise()
	}
}

// tendKeys stores each new key, tells others of it, and times the steps of its rotation.
func (m *Mesh) tendKeys(ctx context.Context) {
	var next time.Duration
	for told := m.ring.ID(); m.keyChanged.Wait(ctx, next); {
		if id := m.ring.ID(); id != told {
			told = id
			m.log.Info("new gossip key", "epoch", id.Epoch)
			m.spreadNews()
		}
		var err error
		if next, err = m.ring.Advance(time.Now()); err == nil {
			err = m.ring.Save()
		}
		if err != nil {
			m.log.Error("cannot keep the gossip key; a restart will fetch it again", "error", err)
			if next == 0 {
				next = saveRetry
			}
		}
	}
}
