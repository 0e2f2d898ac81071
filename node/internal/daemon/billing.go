package daemon

import (
	"fmt"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/webhook"
)

// controlRetention covers a month's bill, and a few days in which to write it.
const controlRetention = 35 * 24 * time.Hour

func usageRetention(set *time.Duration, roles identity.Roles) time.Duration {
	switch {
	case set != nil:
		return *set
	case roles.Has(identity.Control):
		return controlRetention
	}
	return 0
}

func (d *Daemon) wireWebhook() (err error) {
	c := d.Settings.Webhook
	if c.URL == "" {
		return nil
	}
	d.webhook, err = webhook.New(webhook.Config{
		URL: c.URL, Secret: d.WebhookSecret, Types: c.Types,
		Dir: d.Dir, Store: d.store, Dial: d.Network.DialContext, Now: d.Now, Log: d.Log, Metrics: d.Metrics,
	})
	if err != nil {
		return fmt.Errorf("read the webhook's cursor: %w; delete the file to go on from now", err)
	}
	return nil
}
