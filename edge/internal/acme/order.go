package acme

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/mholt/acmez/v3"
	"github.com/mholt/acmez/v3/acme"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// orderTimeout bounds one order, retries with another challenge included.
	orderTimeout = 5 * time.Minute
	// storeTries lets a new certificate outlast a restart of the node: ordering again counts against the CA's limits.
	storeTries = 30
	// maxErrorText bounds the CA's words in a record.
	maxErrorText = 1000
)

// attempt does what is still due for a subject: it orders its certificate and records the outcome, or only asks for advice.
func (i *Issuer) attempt(ctx context.Context, subject string, account func() (acme.Account, error)) error {
	state, err := ReadState(i.cfg.Catalog, subject)
	if err != nil {
		return err
	}
	if wanted, err := isSubject(i.cfg.Catalog, subject); !wanted || state.nextWork(i.cfg.Now()).After(i.cfg.Now()) {
		return err
	}
	if state.Due(i.cfg.Now()).After(i.cfg.Now()) {
		return i.askAdvice(ctx, subject, state)
	}
	as, err := account()
	if err == nil {
		err = i.order(ctx, as, subject, state)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx) // not the name's fault, so no backoff
	}
	var outcome Attempt
	if err != nil {
		outcome = state.Attempt.failed(err)
	}
	outcome.Edge, outcome.At, outcome.Request = i.cfg.Self.Name, i.cfg.Now(), state.request
	if err != nil {
		i.orders.WithLabelValues("failed").Inc()
		i.cfg.Log.Warn("certificate order failed", "name", subject, "retry", outcome.retryAt(), "err", err)
	} else {
		i.orders.WithLabelValues("issued").Inc()
		i.cfg.Log.Info("certificate issued", "name", subject)
	}
	record, err := sealed.Plain(catalog.CertRecord, attemptPrefix+subject, outcome)
	if err != nil {
		return err
	}
	return i.store(ctx, record)
}

func (i *Issuer) order(ctx context.Context, account acme.Account, subject string, state State) error {
	key, err := certs.NewKey()
	if err != nil {
		return fmt.Errorf("make a key: %w", err)
	}
	answer, err := i.obtain(ctx, account, key, subject, state)
	if err != nil {
		return explain(subject, err)
	}
	var bundle certs.Bundle
	if err := bundle.Add(answer); err != nil {
		return fmt.Errorf("the CA's answer %w", err)
	}
	chain, err := bundle.ChainFor(key)
	if err != nil {
		return fmt.Errorf("the CA's answer: %w", err)
	}
	for _, name := range names(subject) {
		if err := chain[0].VerifyHostname(strings.Replace(name, "*", "any", 1)); err != nil {
			return fmt.Errorf("the CA's answer: %w", err)
		}
	}
	// The subject's own record goes last: once it is there, nobody orders again.
	for _, name := range append(names(subject)[1:], subject) {
		record, err := certs.NewPublic(certs.ACME, chain).Record(i.cfg.Keyring, name, key)
		if err != nil {
			return err
		}
		if err := i.store(ctx, record); err != nil {
			return err
		}
	}
	if !i.cfg.Now().Before(certs.RenewAt(chain[0])) { // as a failure, it gets a backoff
		return fmt.Errorf("the new certificate is already due for renewal: check the clock of %s", i.cfg.Self.Name)
	}
	return nil
}

// obtain returns the CA's chain for a key, in PEM.
func (i *Issuer) obtain(ctx context.Context, account acme.Account, key crypto.Signer, subject string, state State) ([]byte, error) {
	csr, err := acmez.NewCSR(key, names(subject))
	if err != nil {
		return nil, err
	}
	params, err := acmez.OrderParametersFromCSR(account, csr)
	if err != nil {
		return nil, err
	}
	// A CA that gave advice exempts the renewal from its limits. It refuses one by another account, so a retry claims none.
	if !state.advice.RenewAt.IsZero() && state.Attempt.Failures == 0 {
		params.Replaces = state.Leaf
	}
	client := acmez.Client{Client: i.client, ChallengeSolvers: map[string]acmez.Solver{}}
	for _, kind := range challengeKinds(subject, state, i.cfg.HTTP01) {
		client.ChallengeSolvers[kind] = solver{i.cfg.Records}
	}
	var chains []acme.Certificate
	err = i.callCA(ctx, orderTimeout, func(ctx context.Context) (err error) {
		chains, err = client.ObtainCertificate(ctx, params)
		return err
	})
	if err != nil || len(chains) == 0 {
		return nil, cmp.Or(err, errors.New("the CA sent no certificate"))
	}
	return chains[0].ChainPEM, nil
}

// explain shortens a failed validation to the CA's reason, and adds what to check.
func explain(subject string, err error) error {
	problem, ok := errors.AsType[acme.Problem](err)
	if _, validation := problem.Resource.(acme.Authorization); !ok || !validation {
		return err
	}
	if domain, ok := strings.CutPrefix(subject, "*."); ok {
		return fmt.Errorf("validation failed (%s): delegate _acme-challenge.%s to edges that have edge.dns on port 53", problem.Detail, domain)
	}
	return fmt.Errorf("validation failed (%s): point %s at the edges, on ports 80 and 443", problem.Detail, subject)
}

// challengeKinds lists what an order may try, one after the other. See [firstBackoff] for why that is not always all.
func challengeKinds(subject string, state State, plainHTTP bool) []string {
	both := []string{acme.ChallengeTypeHTTP01, acme.ChallengeTypeTLSALPN01}
	switch failures := state.Attempt.Failures; {
	case strings.HasPrefix(subject, "*."):
		return []string{acme.ChallengeTypeDNS01}
	case !plainHTTP:
		return both[1:]
	case (failures == 1 || failures == 2) && !state.requested():
		return both[failures-1 : failures]
	}
	return both
}

func (i *Issuer) store(ctx context.Context, record catalog.Record) error {
	for tries := 1; ; tries++ {
		err := i.cfg.Records.PutRecord(ctx, record)
		if err == nil {
			return nil
		}
		if tries == storeTries || !wait.Sleep(ctx, pollEvery) {
			return fmt.Errorf("store %s: %w", record.Key, err)
		}
	}
}
