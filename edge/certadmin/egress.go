package certadmin

import (
	"context"
	"crypto"
	"errors"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func foundEgressCA(ring *vault.Keyring, mesh identity.MeshID, now time.Time) (catalog.Record, error) {
	der, key, err := certs.NewEgressAuthority(mesh, now)
	if err != nil {
		return catalog.Record{}, err
	}
	return certs.EgressAuthority.Found(ring, der, key)
}

// EnsureEgressCA makes the egress CA of a mesh that was founded without one, once that has the level for secrets.
func (c Certificates) EnsureEgressCA(ctx context.Context, now time.Time) error {
	if _, _, err := certs.EgressAuthority.Good(c.Reader, now); !errors.Is(err, catalog.ErrNotFound) {
		return err
	}
	if err := c.Reader.RequireLevel(catalog.Level2, "the egress CA"); err != nil {
		return err
	}
	record, err := foundEgressCA(c.keyring(), c.Self.Mesh.ID, now)
	if err != nil {
		return err
	}
	return c.Node.PutRecord(ctx, record)
}

// EgressCAPEM returns what sandboxes with secrets must trust: the egress CA and, during a rotation, its successor. It works on any member.
func EgressCAPEM(reader *catalog.Reader, now time.Time) (caPEM []byte, err error) {
	good, _, err := certs.EgressAuthority.Good(reader, now)
	if errors.Is(err, catalog.ErrNotFound) {
		if err := reader.RequireLevel(catalog.Level2, "the egress CA"); err != nil {
			return nil, err
		}
		return nil, errors.New("the mesh has no egress CA yet: check that a control node is running, and try again")
	}
	for _, version := range good {
		caPEM = append(caPEM, certs.PEM(version.Public)...)
	}
	return caPEM, err
}

// RotateEgressCA is [Certificates.RotateCA] for the egress CA.
func (c Certificates) RotateEgressCA(ctx context.Context, after *time.Duration) (Rotated, error) {
	how, err := c.rotation(after)
	if err != nil {
		return Rotated{}, err
	}
	der, from, err := certs.EgressAuthority.Rotate(ctx, how, func() ([]byte, crypto.Signer, error) { return certs.NewEgressAuthority(c.Self.Mesh.ID, how.Now) })
	return Rotated{CA: string(certs.PEM(der)), From: from.UnixMilli()}, err
}
