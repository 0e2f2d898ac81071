package keyring

import (
	"context"
	"log/slog"
	"time"
)

// saveRetry is the pause after the key could not be written.
const saveRetry = 10 * time.Second

// Run stores each new key, calls announce for it, and times the steps of its rotation, until ctx ends.
func (r *Ring) Run(ctx context.Context, log *slog.Logger, announce func()) {
	var next time.Duration
	for told := r.ID(); r.changed.Wait(ctx, next); {
		if id := r.ID(); id != told {
			told = id
			log.Info("new gossip key", "epoch", id.Epoch)
			announce()
		}
		var err error
		if next, err = r.Advance(time.Now()); err == nil {
			err = r.Save()
		}
		if err != nil {
			log.Error("cannot keep the gossip key; a restart will fetch it again", "error", err)
			if next == 0 {
				next = saveRetry
			}
		}
	}
}
