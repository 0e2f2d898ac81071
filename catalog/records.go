package catalog

import (
	"context"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A RecordKind is a family of records. It decides which role must sign them.
type RecordKind string

// The kinds of record.
const (
	APIKeyRecord    RecordKind = "apikey"    // signed by a control node
	VaultRecord     RecordKind = "vault"     // likewise: the keys that secrets are sealed with
	SecretRecord    RecordKind = "secret"    // signed by an edge or a control node: the browser CA, SSH and ACME account keys
	CertRecord      RecordKind = "cert"      // likewise: public certificates, their orders and errors
	ChallengeRecord RecordKind = "challenge" // likewise: pending ACME challenges

	// EgressSecretRecord is signed likewise, and written through a [Tx]. Package secrets has its format.
	EgressSecretRecord RecordKind = "egress-secret"
)

// A Record is a value that carries its author's signature. The catalog checks
// the author's role and leaves the value to the package that owns the kind.
// The later write of a key wins.
type Record struct {
	Kind  RecordKind
	Key   string
	Value []byte
	Stamp Stamp // set by the catalog
}

const maxRecordKey = 400

var recordsTable = &descriptor{
	id:     Records,
	signed: &signing{mayWrite: mayWriteRecord, deletable: true},
	changed: func(t txn, key string, _, now engine.Stored) {
		if kindOf(key) == levelRecord {
			levelChanged(t)
		}
		feed(t, Change{Table: Records, Key: key, Deleted: !now.Served()})
	},
}

func mayWriteRecord(author identity.Member, r *row.Row) bool {
	kind := kindOf(r.Key)
	return author.Roles.Has(authorsOf(kind)) && (r.Live() || kind != levelRecord)
}

func kindOf(key string) RecordKind {
	kind, _, _ := strings.Cut(key, "/")
	return RecordKind(kind)
}

func recordKey(kind RecordKind, key string) string { return string(kind) + "/" + key }

func recordOf(r *row.Row) Record {
	kind, key, _ := strings.Cut(r.Key, "/")
	return Record{Kind: RecordKind(kind), Key: key, Value: []byte(r.Parts[0].Value), Stamp: r.Life}
}

// authorsOf returns the roles that may sign records of a kind.
func authorsOf(kind RecordKind) identity.Roles {
	if kind == APIKeyRecord || kind == VaultRecord || kind == levelRecord {
		return identity.Control
	}
	return identity.Control | identity.Edge
}

func mayAuthor(self *identity.Self, kind RecordKind) error {
	if authors := authorsOf(kind); !self.Roles.Has(authors) {
		return fmt.Errorf("%w (%s records need the role %s)", ErrReadOnly, kind, strings.Join(authors.Names(), " or "))
	}
	return nil
}

// A RecordWriter signs and writes records.
type RecordWriter struct{ tables *tables }

// PutRecord signs and writes a record, unless its value is unchanged.
func (w *RecordWriter) PutRecord(ctx context.Context, r Record) error {
	return w.write(ctx, r.Kind, r.Key, string(r.Value))
}

// DeleteRecord deletes a record. One that is missing is no error.
func (w *RecordWriter) DeleteRecord(ctx context.Context, kind RecordKind, key string) error {
	return w.write(ctx, kind, key)
}

func (w *RecordWriter) write(ctx context.Context, kind RecordKind, key string, value ...string) error {
	switch {
	case kind == "" || strings.Contains(string(kind), "/"):
		return &FieldError{"kind", "must be a word"}
	case kind == levelRecord || kind == EgressSecretRecord:
		return &FieldError{"kind", "is the catalog's own"}
	case key == "" || len(recordKey(kind, key)) > maxRecordKey || !utf8.ValidString(key):
		return &FieldError{"key", "must be a short text"}
	}
	if err := mayAuthor(w.tables.self, kind); err != nil {
		return err
	}
	_, err := w.tables.write(ctx, func(t txn) error {
		if !t.Ready() {
			return ErrNotReady
		}
		return putSigned(t, Records, recordKey(kind, key), value...)
	})
	return err
}
