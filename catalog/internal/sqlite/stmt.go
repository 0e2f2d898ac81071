package sqlite

import (
	"fmt"

	"modernc.org/libc"
	lib "modernc.org/sqlite/lib"
)

// A Blob is a string that is bound as a BLOB.
type Blob string

// A Nullable is a string that is bound as NULL when it is empty.
type Nullable string

// A Stmt is a prepared statement, and while it runs, its current row.
type Stmt struct {
	conn    *Conn
	handle  uintptr
	running bool

	// The text and blob arguments lie one after another in this C memory.
	arena     uintptr
	arenaSize int
}

func (s *Stmt) finalize() {
	lib.Xsqlite3_finalize(s.conn.tls, s.handle)
	libc.Xfree(s.conn.tls, s.arena)
}

// Run binds all arguments, and calls visit, unless nil, on each row until it returns false.
// An argument is nil, a bool, int, int64, float64, string, []byte, [Blob] or [Nullable], or a pointer to the last.
func (s *Stmt) Run(visit func(*Stmt) bool, args ...any) error {
	if err := s.bind(args); err != nil {
		return err
	}
	s.running = true
	defer s.reset()
	for {
		switch rc := lib.Xsqlite3_step(s.conn.tls, s.handle); {
		case rc == lib.SQLITE_DONE:
			return nil
		case rc != lib.SQLITE_ROW:
			return s.conn.check(rc)
		case visit != nil && !visit(s):
			return nil
		}
	}
}

func (s *Stmt) reset() {
	lib.Xsqlite3_reset(s.conn.tls, s.handle)
	s.running = false
}

func (s *Stmt) bind(args []any) error {
	s.reserve(args)
	tls, next := s.conn.tls, s.arena
	place := func(text string) uintptr {
		at := next
		next += uintptr(copy(libc.GoBytes(at, len(text)), text))
		return at
	}
	nullable := func(n int32, v Nullable) int32 {
		if v == "" {
			return lib.Xsqlite3_bind_null(tls, s.handle, n)
		}
		return lib.Xsqlite3_bind_text(tls, s.handle, n, place(string(v)), int32(len(v)), 0)
	}
	for i, arg := range args {
		var rc int32
		switch n := int32(i + 1); v := arg.(type) {
		case nil:
			rc = lib.Xsqlite3_bind_null(tls, s.handle, n)
		case bool:
			rc = lib.Xsqlite3_bind_int(tls, s.handle, n, libc.Bool32(v))
		case int:
			rc = lib.Xsqlite3_bind_int64(tls, s.handle, n, int64(v))
		case int64:
			rc = lib.Xsqlite3_bind_int64(tls, s.handle, n, v)
		case float64:
			rc = lib.Xsqlite3_bind_double(tls, s.handle, n, v)
		case string:
			rc = lib.Xsqlite3_bind_text(tls, s.handle, n, place(v), int32(len(v)), 0)
		case Nullable:
			rc = nullable(n, v)
		case *Nullable:
			rc = nullable(n, *v)
		case Blob:
			rc = lib.Xsqlite3_bind_blob(tls, s.handle, n, place(string(v)), int32(len(v)), 0)
		case []byte:
			rc = lib.Xsqlite3_bind_blob(tls, s.handle, n, place(string(v)), int32(len(v)), 0)
		default:
			return &Error{Code: lib.SQLITE_MISMATCH, Message: fmt.Sprintf("argument %d must be null, a boolean, a number or a string", n)}
		}
		if err := s.conn.check(rc); err != nil {
			return err
		}
	}
	return nil
}

func (s *Stmt) reserve(args []any) {
	size := 1 // an empty value needs an address too, or it would be bound as NULL
	for _, arg := range args {
		switch v := arg.(type) {
		case string:
			size += len(v)
		case Nullable:
			size += len(v)
		case *Nullable:
			size += len(*v)
		case Blob:
			size += len(v)
		case []byte:
			size += len(v)
		}
	}
	if size > s.arenaSize {
		libc.Xfree(s.conn.tls, s.arena)
		s.arenaSize = 2 * size
		s.arena = s.conn.alloc(s.arenaSize)
	}
}

// Parameters is the number of arguments that the statement takes.
func (s *Stmt) Parameters() int { return int(lib.Xsqlite3_bind_parameter_count(s.conn.tls, s.handle)) }

// Writes reports whether the statement may change the database.
func (s *Stmt) Writes() bool { return lib.Xsqlite3_stmt_readonly(s.conn.tls, s.handle) == 0 }

// Columns names the result's columns.
func (s *Stmt) Columns() []string {
	names := make([]string, lib.Xsqlite3_column_count(s.conn.tls, s.handle))
	for i := range names {
		names[i] = libc.GoString(lib.Xsqlite3_column_name(s.conn.tls, s.handle, int32(i)))
	}
	return names
}

// Int reads a column; NULL is 0.
func (s *Stmt) Int(column int) int64 {
	return lib.Xsqlite3_column_int64(s.conn.tls, s.handle, int32(column))
}

// Bool reads a column; NULL is false.
func (s *Stmt) Bool(column int) bool { return s.Int(column) != 0 }

// Text copies a TEXT or BLOB column; NULL is empty.
func (s *Stmt) Text(column int) string { return string(s.Raw(column)) }

// Raw is like [Stmt.Text], but its bytes are SQLite's own and last only until the next row.
func (s *Stmt) Raw(column int) []byte {
	p := lib.Xsqlite3_column_blob(s.conn.tls, s.handle, int32(column))
	if p == 0 {
		return nil
	}
	return libc.GoBytes(p, int(lib.Xsqlite3_column_bytes(s.conn.tls, s.handle, int32(column))))
}

// Value reads a column as nil, int64, float64, string or []byte.
func (s *Stmt) Value(column int) any {
	switch lib.Xsqlite3_column_type(s.conn.tls, s.handle, int32(column)) {
	case lib.SQLITE_INTEGER:
		return s.Int(column)
	case lib.SQLITE_FLOAT:
		return lib.Xsqlite3_column_double(s.conn.tls, s.handle, int32(column))
	case lib.SQLITE_TEXT:
		return s.Text(column)
	case lib.SQLITE_BLOB:
		return append([]byte{}, s.Raw(column)...)
	}
	return nil
}
