package engine

import "strings"

// bulkRows is how many rows one statement of a [bulkInsert] takes.
const bulkRows = 16

// A bulkInsert adds rows to a table several at a time. Where they go
// to its end, starting a statement costs more than inserting a row.
type bulkInsert struct{ one, many string }

// newBulkInsert takes a statement as far as its VALUES.
func newBulkInsert(head string, columns int) bulkInsert {
	values := " (?" + strings.Repeat(", ?", columns-1) + ")"
	return bulkInsert{one: head + values, many: head + values + strings.Repeat(","+values, bulkRows-1)}
}

// run inserts n rows. AppendRow appends the columns of one.
func (b bulkInsert) run(v *View, n int, appendRow func(args []any, i int) []any) {
	var args []any
	for i := 0; i < n; {
		query, end := b.many, i+bulkRows
		if end > n {
			query, end = b.one, i+1
		}
		for args = args[:0]; i < end; i++ {
			args = appendRow(args, i)
		}
		v.Exec(query, args...)
	}
}
