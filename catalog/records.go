package catalog

import (
	"context"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A RecordKind is a family of records. It decides which role must sign them.
type RecordKind string

// The kinds of record.
const (
	APIKeyRecord    RecordKind = "apikey"    // signed by a control node
	SecretRecord    RecordKind = "secret"    // signed by an edge or a control node: the browser CA, SSH and ACME account keys
	CertRecord      RecordKind = "cert"      // likewise: public certificates, their orders and errors
	ChallengeRecord RecordKind = "challenge" // likewise: pending ACME challenges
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
	id: Records,
	signed: &signing{
		mayWrite:  func(author identity.Member, r *row.Row) bool { return author.Roles.Has(authorsOf(r.Key)) },
		deletable: true,
	},
}

func recordKey(kind RecordKind, key string) string { return string(kind) + "/" + key }

func recordOf(r *row.Row) Record {
	kind, key, _ := strings.Cut(r.Key, "/")
	return Record{Kind: RecordKind(kind), Key: key, Value: []byte(r.Parts[0].Value), Stamp: r.Life}
}

// authorsOf returns the roles that may sign the record with the given key.
func authorsOf(key string) identity.Roles {
	if strings.HasPrefix(key, recordKey(APIKeyRecord, "")) {
		return identity.Control
	}
	return identity.Control | identity.Edge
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
	switch authors := authorsOf(recordKey(kind, key)); {
	case kind == "" || strings.Contains(string(kind), "/"):
		return &FieldError{"kind", "must be a word"}
	case key == "" || len(recordKey(kind, key)) > maxRecordKey || !utf8.ValidString(key):
		return &FieldError{"key", "must be a short text"}
	case !w.tables.self.Roles.Has(authors):
		return fmt.Errorf("%w (%s records need the role %s)", ErrReadOnly, kind, strings.Join(authors.Names(), " or "))
	}
	_, err := w.tables.write(ctx, func(t txn) error {
		if !t.Ready() {
			return ErrNotReady
		}
		return putSigned(t, Records, recordKey(kind, key), value...)
	})
	return err
}
