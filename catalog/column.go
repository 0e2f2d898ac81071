package catalog

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog/internal/check"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// A kind says how values of type V are spelled in a replicated row and in SQL.
type kind[V any] struct {
	encode    func(V) string
	decode    func(field string) V // a malformed field gives a value that fails its check
	bind      func(*V) any
	scan      func(s *sqlite.Stmt, column int) V
	normalize func(V) V // optional: fills in the default, and gives a value its one spelling
}

var (
	// text is NULL when it is empty.
	text = kind[string]{
		encode: asWritten,
		decode: asWritten,
		bind:   func(s *string) any { return (*sqlite.Nullable)(s) },
		scan:   (*sqlite.Stmt).Text,
	}
	integer = kind[int64]{encode: row.EncodeInt, decode: row.DecodeInt, bind: func(n *int64) any { return *n }, scan: (*sqlite.Stmt).Int}
	boolean = kind[bool]{
		encode: row.EncodeBool,
		decode: func(field string) bool { return field != "" },
		bind:   func(b *bool) any { return *b },
		scan:   (*sqlite.Stmt).Bool,
	}
	portNumber = integerAs(func(p uint16) int64 { return int64(p) }, portOf)
	unixMillis = integerAs(time.Time.UnixMilli, time.UnixMilli)
)

// AsItWas, in a column that takes it, keeps the value that the row has.
const AsItWas = "\x00"

// keptText is NULL when it is empty. Its default in SQL is the empty string, which stands for [AsItWas].
var keptText = kind[string]{
	encode: asWritten,
	decode: asWritten,
	bind:   text.bind,
	scan: func(s *sqlite.Stmt, column int) string {
		if s.Value(column) == "" {
			return AsItWas
		}
		return s.Text(column)
	},
}

// textAs is text that normalize respells.
func textAs(normalize func(string) string) kind[string] {
	k := text
	k.normalize = normalize
	return k
}

func textOr(fallback string) kind[string] {
	return textAs(func(s string) string { return cmp.Or(s, fallback) })
}

// document is JSON. Respell is for a value that is written, and repair for one that was stored or received.
func document(fallback string, respell, repair func(string) string) kind[string] {
	k := textAs(func(s string) string { return respell(check.Compact(cmp.Or(s, fallback))) })
	k.decode = repair
	return k
}

func asWritten(s string) string { return s }

// integerAs is a value that is stored as an integer.
func integerAs[V any](to func(V) int64, from func(int64) V) kind[V] {
	return kind[V]{
		encode: func(v V) string { return row.EncodeInt(to(v)) },
		decode: func(field string) V { return from(row.DecodeInt(field)) },
		bind:   func(v *V) any { return to(*v) },
		scan:   func(s *sqlite.Stmt, column int) V { return from(s.Int(column)) },
	}
}

// lines is a JSON array of strings, whose field is empty as given when it has none.
func lines(empty string) kind[[]string] {
	decode := func(field string) []string {
		lines, reason := check.Lines(field)
		if reason != "" {
			return []string{""}
		}
		return lines
	}
	return kind[[]string]{
		encode: func(lines []string) string {
			if len(lines) == 0 {
				return empty
			}
			return check.JoinLines(lines)
		},
		decode:    decode,
		normalize: func(lines []string) []string { return append([]string(nil), lines...) }, // none is nil, as when it is decoded
		bind:      func(lines *[]string) any { return check.JoinLines(*lines) },
		scan:      func(s *sqlite.Stmt, column int) []string { return decode(check.Compact(s.Text(column))) },
	}
}

// portOf reads a port. One that is out of range reads as 0, which fails its check.
func portOf(n int64) uint16 {
	if n < 0 || n > math.MaxUint16 {
		return 0
	}
	return uint16(n)
}

// These make the checks of columns. Each returns what a bad value must be, or "" for a good one.

func optional(good func(string) string) func(string) string {
	return func(s string) string {
		if s == "" {
			return ""
		}
		return good(s)
	}
}

func oneOf(words ...string) func(string) string {
	return func(s string) string { return check.OneOf(s, words...) }
}

func between[N int64 | uint16](low, high N) func(N) string {
	return func(n N) string { return check.Between(int64(n), int64(low), int64(high)) }
}

// reasonOf makes a check of a parser.
func reasonOf[V any](parse func(string) (V, string)) func(string) string {
	return func(s string) string {
		_, reason := parse(s)
		return reason
	}
}

func checkLines(lines []string) string {
	_, reason := check.Lines(check.JoinLines(lines))
	return reason
}

// A slot is where a replicated row keeps a column. Slots are stored, so a new column takes the next free field of its part.
type slot struct{ part, field int }

const (
	// maxCodecParts bounds the parts that a table of this build has.
	maxCodecParts = 5
	// noField is the field of a column that the row keeps elsewhere: its key, or a part's rank.
	noField = -1
)

var keySlot = slot{-1, noField}

// A column ties one field of the struct R to a slot, and to a column of the public table.
type column[R any] struct {
	name string
	slot
	encode    func(*R) string
	decode    func(*R, string)
	bind      func(*R) any
	scan      func(*R, *sqlite.Stmt, int)
	normalize func(*R)
	check     func(*R) string
}

// col describes a column. Its check, which may be nil, sees no other value.
func col[R, V any](name string, at slot, k kind[V], good func(V) string, of func(*R) *V) column[R] {
	c := column[R]{
		name: name, slot: at,
		encode:    func(r *R) string { return k.encode(*of(r)) },
		decode:    func(r *R, field string) { *of(r) = k.decode(field) },
		bind:      func(r *R) any { return k.bind(of(r)) },
		scan:      func(r *R, s *sqlite.Stmt, i int) { *of(r) = k.scan(s, i) },
		normalize: func(*R) {},
		check:     func(*R) string { return "" },
	}
	if k.normalize != nil {
		c.normalize = func(r *R) { *of(r) = k.normalize(*of(r)) }
	}
	if good != nil {
		c.check = func(r *R) string { return good(*of(r)) }
	}
	return c
}

// A codec moves the rows of a public table between the struct R, their replicated form and SQL.
type codec[R any] struct {
	columns []column[R] // the key first
	rule    func(*R) error
	parts   int

	selectSQL, insertSQL, updateSQL, deleteSQL, relogSQL string
}

// newCodec describes the SQL table with the given name. Rule, which may be nil, checks what spans several columns.
func newCodec[R any](table string, rule func(*R) error, columns ...column[R]) *codec[R] {
	c := &codec[R]{columns: columns, rule: rule}
	var names, assignments []string
	for i, column := range columns {
		names, c.parts = append(names, column.name), max(c.parts, column.part+1)
		assignments = append(assignments, fmt.Sprintf("%s = ?%d", column.name, i+1))
	}
	list, byKey := strings.Join(names, ", "), " FROM "+table+" WHERE "+names[0]+" = ?"
	c.selectSQL, c.deleteSQL = "SELECT "+list+byKey, "DELETE"+byKey
	c.insertSQL = "INSERT OR IGNORE INTO " + table + " (" + list + ") VALUES (?" + strings.Repeat(", ?", len(names)-1) + ")"
	c.updateSQL = "UPDATE " + table + " SET " + strings.Join(assignments[1:], ", ") + " WHERE " + assignments[0]
	c.relogSQL = "INSERT INTO _log SELECT ?1, " + names[0] + ", 0 FROM " + table +
		" UNION ALL SELECT ?1, key, 1 FROM _rows WHERE tbl = ?1 AND state = 0 AND key NOT IN (SELECT " + names[0] + " FROM " + table + ")"
	return c
}

// decode reads a live row.
func (c *codec[R]) decode(r *row.Row) *R {
	var parts [maxCodecParts]row.Fields
	for i := range c.parts {
		parts[i] = r.Fields(i)
	}
	value := new(R)
	c.columns[0].decode(value, r.Key)
	for i := range c.columns {
		if column := &c.columns[i]; column.field != noField {
			column.decode(value, parts[column.part].At[column.field])
		}
	}
	return value
}

// encode sets a value's columns in the fields of the live row was, which is nil for a new life. All other fields stay as they were.
// The result is large, so it lies in the transaction's scratch space, and lasts until the next call.
func (c *codec[R]) encode(t txn, value *R, was *row.Row) []row.Fields {
	parts := t.tables.scratch[:c.parts]
	for i := range parts {
		parts[i] = was.Fields(i)
	}
	for i := range c.columns {
		if column := &c.columns[i]; column.field != noField {
			parts[column.part].At[column.field] = column.encode(value)
		}
	}
	return parts
}

// normalize fills in defaults and gives each value its one spelling.
func (c *codec[R]) normalize(value *R) {
	for i := range c.columns {
		c.columns[i].normalize(value)
	}
}

// check judges a row by its own values alone, so that all nodes judge alike.
func (c *codec[R]) check(value *R) error {
	for i := range c.columns {
		if reason := c.columns[i].check(value); reason != "" {
			return &FieldError{c.columns[i].name, reason}
		}
	}
	if c.rule != nil {
		return c.rule(value)
	}
	return nil
}

// partsOf says which parts the named columns belong to. Other names are ignored.
func (c *codec[R]) partsOf(names []string) (parts partSet) {
	for _, column := range c.columns[1:] {
		parts[column.part] = parts[column.part] || slices.Contains(names, column.name)
	}
	return parts
}

// A partSet says which parts of a row are meant.
type partSet [maxCodecParts]bool

// replace writes a public row.
func (c *codec[R]) replace(t txn, value *R) {
	args := make([]any, 0, 32) // on the stack, for a table of up to so many columns
	for i := range c.columns {
		args = append(args, c.columns[i].bind(value))
	}
	t.Upsert(c.insertSQL, c.updateSQL, t.tables.source != fromGo, args...)
}

// materialize checks a value, and writes it to the public table if it is good.
func (c *codec[R]) materialize(t txn, value *R) error {
	err := c.check(value)
	if err == nil {
		c.materializeChecked(t, value)
	}
	return err
}

func (c *codec[R]) materializeChecked(t txn, value *R) {
	if !t.tables.keepPublic {
		c.replace(t, value)
	}
}

// drainBy returns a descriptor's drain, which reads the public row and hands it to put.
func (c *codec[R]) drainBy(put func(txn, R) error) func(txn, string) error {
	return func(t txn, key string) error {
		var value *R
		t.Each(c.selectSQL, func(s *sqlite.Stmt) {
			value = new(R)
			for i := range c.columns {
				c.columns[i].scan(value, s, i)
			}
		}, key)
		if value == nil {
			return nil
		}
		return put(t, *value) // only now, since it rewrites the row that was being read
	}
}
