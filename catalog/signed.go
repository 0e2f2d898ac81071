package catalog

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const rowPurpose identity.Purpose = "catalog-row/1"

const (
	maxRecordKey = 400
	maxProofs    = 4096
)

// signed reports whether a table's rows carry their author's signature.
func signed(table Table) bool { return table == Nodes || table == Records || table == removals }

// putSigned writes a signed row, unless it is unchanged; with no values, its
// tombstone. Each write is a life of its own, so the later one wins whole.
func (t *txn) putSigned(table Table, key string, values ...string) error {
	was := t.load(table, key)
	var old []string
	if was.Live() {
		for _, p := range was.Parts {
			old = append(old, p.Value)
		}
	}
	if slices.Equal(old, values) {
		return t.err
	}
	stamp, self := t.nextStamp(was.Row), t.store.self
	r := &row.Row{Table: uint8(table), Key: key, Life: stamp}
	for _, value := range values {
		r.Parts = append(r.Parts, row.Part{Stamp: stamp, Value: value})
	}
	if len(values) == 0 {
		r.Ended = stamp
	}
	if table == removals {
		r.Signature = string(self.Authority.Sign(rowPurpose, r.AppendUnsigned(nil)))
	} else {
		r.Cert = string(self.Cert)
		r.Signature = string(self.Sign(rowPurpose, r.AppendUnsigned(nil)))
	}
	return t.originate(was, r)
}

func recordKey(kind RecordKind, key string) string { return string(kind) + "/" + key }

func recordOf(r *row.Row) Record {
	kind, key, _ := strings.Cut(r.Key, "/")
	return Record{Kind: RecordKind(kind), Key: key, Value: []byte(r.Parts[0].Value), Stamp: Stamp(r.Life)}
}

// authorsOf returns the roles that may sign the record with the given key.
func authorsOf(key string) identity.Roles {
	if strings.HasPrefix(key, recordKey(APIKeyRecord, "")) {
		return identity.Control
	}
	return identity.Control | identity.Edge
}

// PutRecord signs and writes a record, unless its value is unchanged.
func (s *Store) PutRecord(ctx context.Context, r Record) error {
	return s.writeRecord(ctx, r.Kind, r.Key, string(r.Value))
}

// DeleteRecord deletes a record. One that is missing is no error.
func (s *Store) DeleteRecord(ctx context.Context, kind RecordKind, key string) error {
	return s.writeRecord(ctx, kind, key)
}

func (s *Store) writeRecord(ctx context.Context, kind RecordKind, key string, value ...string) error {
	switch authors := authorsOf(recordKey(kind, key)); {
	case kind == "" || strings.Contains(string(kind), "/"):
		return &FieldError{"kind", "must be a word"}
	case key == "" || len(recordKey(kind, key)) > maxRecordKey || !utf8.ValidString(key):
		return &FieldError{"key", "must be a short text"}
	case !s.self.Roles.Has(authors):
		return fmt.Errorf("%w (%s records need the role %s)", ErrReadOnly, kind, strings.Join(authors.Names(), " or "))
	}
	_, err := s.submit(ctx, &job{run: func(t *txn) error {
		if !t.ready {
			return ErrNotReady
		}
		return t.putSigned(Records, recordKey(kind, key), value...)
	}})
	return err
}

// A ProofCache remembers the certificates and signed rows that have checked out.
type ProofCache struct {
	members *lru.Cache[[sha256.Size]byte, identity.Member]
	rows    *lru.Cache[[sha256.Size]byte, struct{}]
}

// NewProofCache returns an empty cache, which is safe for concurrent use.
func NewProofCache() *ProofCache {
	c := new(ProofCache)
	c.members, _ = lru.New[[sha256.Size]byte, identity.Member](maxProofs) // fails only for a size below 1
	c.rows, _ = lru.New[[sha256.Size]byte, struct{}](maxProofs)
	return c
}

func proofKey(mesh identity.Mesh, data string) [sha256.Size]byte {
	return sha256.Sum256(append(append(make([]byte, 0, 1024), mesh.ID[:]...), data...))
}

func (c *ProofCache) member(mesh identity.Mesh, cert string) (identity.Member, error) {
	key := proofKey(mesh, cert)
	if m, ok := c.members.Get(key); ok {
		return m, nil
	}
	m, err := mesh.Member([]byte(cert))
	if err == nil {
		c.members.Add(key, m)
	}
	return m, err
}

// verify checks a signed row, whose encoding is data. It looks at no other row.
func (c *ProofCache) verify(mesh identity.Mesh, r *row.Row, data string) error {
	key := proofKey(mesh, data)
	if c.rows.Contains(key) {
		return nil
	}
	signer, err := c.signerOf(mesh, r)
	if err != nil {
		return err
	}
	if !signer.Verify(rowPurpose, r.AppendUnsigned(nil), []byte(r.Signature)) {
		return errors.New("its signature is wrong")
	}
	c.rows.Add(key, struct{}{})
	return nil
}

// signerOf returns the key that must have signed a row, if that key may write it.
func (c *ProofCache) signerOf(mesh identity.Mesh, r *row.Row) (identity.Key, error) {
	table := Table(r.Table)
	if stamps := r.Stamps(); len(stamps) != 1 || stamps[0] != r.Life || table != Records && !r.Live() {
		return identity.Key{}, row.ErrMalformed
	}
	if table == removals {
		return mesh.Key, nil
	}
	author, err := c.member(mesh, r.Cert)
	if err != nil {
		return identity.Key{}, err
	}
	var allowed bool
	if table == Records {
		allowed = author.Roles.Has(authorsOf(r.Key))
	} else {
		claimed, granted := r.Fields(0), encodeGrant(author)
		allowed = r.Key == author.Key.String() && slices.Equal(claimed.At[:nodeEphemeral+1], granted.At[:nodeEphemeral+1])
	}
	if !allowed || !originOf(r.Life.Origin, author.Key) {
		return identity.Key{}, fmt.Errorf("%s may not write it", author.Name)
	}
	return author.Key, nil
}
