package acme

import (
	"context"
	"errors"
	"time"

	"github.com/mholt/acmez/v3/acme"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// The CA is asked for advice at the pace that it names, within these bounds. The first time is
// minAdvicePause after the order, so a CA that always says "now" gets one order an hour.
const (
	minAdvicePause   = time.Hour
	usualAdvicePause = 6 * time.Hour
	maxAdvicePause   = 24 * time.Hour
)

// An advice is what the CA last said about when to renew one certificate (ARI, RFC 9773).
// A CA moves the window into the past for a certificate that it has revoked, or is about to.
type advice struct {
	Serial   string    `json:"serial"`
	Start    time.Time `json:"start,omitzero"` // the three are zero if it has said nothing
	End      time.Time `json:"end,omitzero"`
	RenewAt  time.Time `json:"renew_at,omitzero"` // drawn at random between the two
	AskAgain time.Time `json:"ask_again"`
}

// with returns the advice after an answer. The time is drawn anew only for another window, or each asking would move it.
func (a advice) with(info acme.RenewalInfo, err error, now time.Time) advice {
	pause := usualAdvicePause
	switch {
	case errors.Is(err, acme.ErrUnsupported):
		pause = maxAdvicePause
	case info.RetryAfter != nil:
		pause = min(max(time.Until(*info.RetryAfter), minAdvicePause), maxAdvicePause) // the library goes by the host's clock
	}
	if window := info.SuggestedWindow; err == nil && (!window.Start.Equal(a.Start) || !window.End.Equal(a.End)) {
		a.Start, a.End, a.RenewAt = window.Start, window.End, info.SelectedTime
	}
	a.AskAgain = now.Add(pause)
	return a
}

// askAdvice records the CA's advice. Without an answer, the last advice stands.
func (i *Issuer) askAdvice(ctx context.Context, subject string, state State) error {
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	info, err := i.client.GetRenewalInfo(limited, state.Leaf)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil && !errors.Is(err, acme.ErrUnsupported) {
		i.cfg.Log.Warn("the CA did not say when to renew", "name", subject, "err", err)
	}
	next := state.advice.with(info, err, i.cfg.Now())
	next.Serial = state.Leaf.SerialNumber.Text(16)
	record, err := sealed.Plain(catalog.CertRecord, advicePrefix+subject, next)
	if err != nil {
		return err
	}
	return i.store(ctx, record)
}
