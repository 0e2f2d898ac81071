package acme

import (
	"context"
	"crypto"
	"crypto/sha256"
	"errors"
	"fmt"

	"github.com/mholt/acmez/v3/acme"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// account returns the mesh's account at the CA. The first edge to need one makes its key.
func (i *Issuer) account(ctx context.Context) (account acme.Account, err error) {
	key, outdated, err := i.accountKey(ctx)
	if err != nil {
		return account, err
	}
	err = i.callCA(ctx, requestTimeout, func(ctx context.Context) (err error) {
		account, err = i.register(ctx, key)
		return err
	})
	if err != nil {
		return account, fmt.Errorf("register at %s: %w", i.cfg.Directory, err)
	}
	if outdated {
		return i.rollOver(ctx, account)
	}
	return account, nil
}

// register finds the account of a key, or makes it.
func (i *Issuer) register(ctx context.Context, key crypto.Signer) (acme.Account, error) {
	account := acme.Account{PrivateKey: key, TermsOfServiceAgreed: true}
	if i.cfg.Email != "" {
		account.Contact = []string{"mailto:" + i.cfg.Email}
	}
	if i.cfg.EAB.KeyID != "" {
		// Some CAs take a binding only once, so it is not shown for an account that exists.
		if known, err := i.client.GetAccount(ctx, account); !isProblem(err, acme.ProblemTypeAccountDoesNotExist) {
			return known, err
		}
		if err := account.SetExternalAccountBinding(ctx, i.client, i.cfg.EAB); err != nil {
			return account, err
		}
	}
	account, err := i.client.NewAccount(ctx, account) // for a key that it knows, the CA returns the existing one
	if isProblem(err, acme.ProblemTypeExternalAccountRequired) {
		err = fmt.Errorf("set acme.eab_key_id and acme.eab_key_file: %w", err)
	}
	return account, err
}

func isProblem(err error, kind string) bool {
	problem, ok := errors.AsType[acme.Problem](err)
	return ok && problem.Type == kind
}

func (i *Issuer) accountRecord() string {
	return fmt.Sprintf("acme-account/%.8x", sha256.Sum256([]byte(i.cfg.Directory)))
}

// accountKey also reports whether a node that was removed may know the key.
func (i *Issuer) accountKey(ctx context.Context) (key crypto.Signer, outdated bool, err error) {
	record, err := i.cfg.Catalog.Record(catalog.SecretRecord, i.accountRecord())
	if errors.Is(err, catalog.ErrNotFound) {
		if key, record, err = i.newAccountKey(); err != nil {
			return nil, false, err
		}
		return key, false, i.store(ctx, record)
	} else if err != nil {
		return nil, false, fmt.Errorf("read the ACME account: %w", err)
	}
	if _, key, err = sealed.Open[string](i.cfg.Keyring, record); err != nil {
		return nil, false, err
	}
	outdated, err = sealed.Outdated(i.cfg.Keyring, record)
	return key, outdated, err
}

func (i *Issuer) newAccountKey() (crypto.Signer, catalog.Record, error) {
	key, err := certs.NewKey()
	if err != nil {
		return nil, catalog.Record{}, fmt.Errorf("make the ACME account's key: %w", err)
	}
	record, err := sealed.Seal(i.cfg.Keyring, catalog.SecretRecord, i.accountRecord(), i.cfg.Directory, key)
	return key, record, err
}

// rollOver gives the account a new key. With the old one, a removed edge could use the
// authorizations of later orders to get certificates of its own, or revoke the mesh's.
// If the new key is lost before it is stored, the next order registers another account.
func (i *Issuer) rollOver(ctx context.Context, account acme.Account) (acme.Account, error) {
	key, record, err := i.newAccountKey()
	if err != nil {
		return account, err
	}
	err = i.callCA(ctx, requestTimeout, func(ctx context.Context) (err error) {
		account, err = i.client.AccountKeyRollover(ctx, account, key)
		return err
	})
	if err != nil { // not every CA can, and the certificates must still be renewed
		i.cfg.Log.Warn("the ACME account keeps a key that a removed node may know", "err", err)
		return account, nil
	}
	return account, i.store(ctx, record)
}
