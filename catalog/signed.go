package catalog

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const rowPurpose identity.Purpose = "catalog-row/1"

const maxProofs = 4096

// putSigned writes a signed row, unless it is unchanged; with no values, its
// tombstone. Each write is a life of its own, so the later one wins whole.
func putSigned(t txn, table Table, key string, values ...string) error {
	was := t.Load(table, key)
	var old []string
	if was.Live() {
		for _, p := range was.Parts {
			old = append(old, p.Value)
		}
	}
	if slices.Equal(old, values) {
		return t.Err
	}
	stamp, self := t.NextStamp(was.Row), t.tables.self
	r := &row.Row{Table: table, Key: key, Life: stamp}
	for _, value := range values {
		r.Parts = append(r.Parts, row.Part{Stamp: stamp, Value: value})
	}
	if len(values) == 0 {
		r.Ended = stamp
	}
	if t.tables.describe(table).signed.mayWrite == nil {
		r.Signature = string(self.Authority.Sign(rowPurpose, r.AppendUnsigned(nil)))
	} else {
		r.Cert = string(self.Cert)
		r.Signature = string(self.Sign(rowPurpose, r.AppendUnsigned(nil)))
	}
	return originate(t, was, r, nil)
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
func (c *ProofCache) verify(mesh identity.Mesh, rule *signing, r *row.Row, data string) error {
	key := proofKey(mesh, data)
	if c.rows.Contains(key) {
		return nil
	}
	signer, err := c.signerOf(mesh, rule, r)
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
func (c *ProofCache) signerOf(mesh identity.Mesh, rule *signing, r *row.Row) (identity.Key, error) {
	if stamps := r.Stamps(); len(stamps) != 1 || stamps[0] != r.Life || !rule.deletable && !r.Live() {
		return identity.Key{}, row.ErrMalformed
	}
	if rule.mayWrite == nil {
		return mesh.Key, nil
	}
	author, err := c.member(mesh, r.Cert)
	if err != nil {
		return identity.Key{}, err
	}
	if !rule.mayWrite(author, r) || !originOf(r.Life.Origin, author.Key) {
		return identity.Key{}, fmt.Errorf("%s may not write it", author.Name)
	}
	return author.Key, nil
}
