package acme

import (
	"context"
	"crypto"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/mholt/acmez/v3"
	"github.com/mholt/acmez/v3/acme"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

const (
	// orderTimeout bounds one order, retries with another challenge included.
	orderTimeout = 5 * time.Minute
	// storeTries lets a new certificate outlast a restart of the node: ordering again counts against the CA's limits.
	storeTries = 30
	// maxErrorText bounds the CA's words in a record.
	maxErrorText = 1000
)

// account returns the mesh's account at the CA. The first edge to need one makes its key.
func (i *Issuer) account(ctx context.Context) (acme.Account, error) {
	key, err := i.accountKey(ctx)
	if err != nil {
		return acme.Account{}, err
	}
	account := acme.Account{PrivateKey: key, TermsOfServiceAgreed: true}
	if i.cfg.Email != "" {
		account.Contact = []string{"mailto:" + i.cfg.Email}
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// For a key that it knows, the CA returns the existing account.
	if account, err = i.client.NewAccount(ctx, account); err != nil {
		return acme.Account{}, fmt.Errorf("register at %s: %w", i.cfg.Directory, err)
	}
	return account, nil
}

func (i *Issuer) accountKey(ctx context.Context) (crypto.Signer, error) {
	name := fmt.Sprintf("acme-account/%.8x", sha256.Sum256([]byte(i.cfg.Directory)))
	record, err := i.cfg.Catalog.Record(catalog.SecretRecord, name)
	if err == nil {
		_, key, err := sealed.Open[string](i.cfg.Self.Vault, record)
		return key, err
	}
	if !errors.Is(err, catalog.ErrNotFound) {
		return nil, fmt.Errorf("read the ACME account: %w", err)
	}
	key, err := certs.NewKey()
	if err != nil {
		return nil, fmt.Errorf("make the ACME account's key: %w", err)
	}
	if record, err = sealed.Seal(i.cfg.Self.Vault, catalog.SecretRecord, name, i.cfg.Directory, key); err != nil {
		return nil, err
	}
	return key, i.store(ctx, record)
}

// attempt orders a subject's certificate if that is still due, and records the outcome.
func (i *Issuer) attempt(ctx context.Context, subject string, account func() (acme.Account, error)) error {
	state, err := ReadState(i.cfg.Catalog, subject)
	if err != nil {
		return err
	}
	if wanted, err := isSubject(i.cfg.Catalog, subject); !wanted || state.Due(i.cfg.Now()).After(i.cfg.Now()) {
		return err
	}
	as, err := account()
	if err == nil {
		err = i.order(ctx, as, subject)
	}
	if ctx.Err() != nil {
		return context.Cause(ctx) // not the name's fault, so no backoff
	}
	outcome := Attempt{Edge: i.cfg.Self.Name, At: i.cfg.Now(), Request: state.request}
	if err != nil {
		outcome.Error, outcome.Failures = fmt.Sprintf("%.*s", maxErrorText, err), state.Attempt.Failures+1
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

func (i *Issuer) order(ctx context.Context, account acme.Account, subject string) error {
	key, err := certs.NewKey()
	if err != nil {
		return fmt.Errorf("make a key: %w", err)
	}
	limited, cancel := context.WithTimeout(ctx, orderTimeout)
	defer cancel()
	client := acmez.Client{Client: i.client, ChallengeSolvers: i.solvers(subject)}
	chains, err := client.ObtainCertificateForSANs(limited, account, key, names(subject))
	if err != nil {
		return explain(subject, err)
	}
	if len(chains) == 0 {
		return errors.New("the CA sent no certificate")
	}
	var bundle certs.Bundle
	if err := bundle.Add(chains[0].ChainPEM); err != nil {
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
		record, err := certs.NewPublic(certs.ACME, chain).Record(i.cfg.Self.Vault, name, key)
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

func (i *Issuer) solvers(subject string) map[string]acmez.Solver {
	s := solver{i.cfg.Records}
	if strings.HasPrefix(subject, "*.") {
		return map[string]acmez.Solver{acme.ChallengeTypeDNS01: s}
	}
	solvers := map[string]acmez.Solver{acme.ChallengeTypeTLSALPN01: s}
	if i.cfg.HTTP01 {
		solvers[acme.ChallengeTypeHTTP01] = s
	}
	return solvers
}

func (i *Issuer) store(ctx context.Context, record catalog.Record) error {
	for tries := 1; ; tries++ {
		err := i.cfg.Records.PutRecord(ctx, record)
		if err == nil {
			return nil
		}
		if tries == storeTries || sleep(ctx, pollEvery) != nil {
			return fmt.Errorf("store %s: %w", record.Key, err)
		}
	}
}
