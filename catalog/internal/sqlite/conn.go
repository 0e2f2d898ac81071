// Package sqlite is a thin binding to modernc's SQLite.
//
// The catalog goes below database/sql for what the driver does not offer:
// switching triggers off for one connection, keeping the WAL file for readers,
// and stepping through a user's script under a fence. It also starts no
// goroutine and allocates little, which the write path and the simulator need.
package sqlite

import (
	"encoding/binary"
	"net/url"
	"strings"
	"syscall"

	"modernc.org/libc"
	"modernc.org/libc/sys/types"
	_ "modernc.org/sqlite" // its init patches the library for this platform
	lib "modernc.org/sqlite/lib"
)

// A Mode says how a file is opened.
type Mode int32

// The modes.
const (
	ReadOnly  Mode = lib.SQLITE_OPEN_READONLY
	ReadWrite Mode = lib.SQLITE_OPEN_READWRITE | lib.SQLITE_OPEN_CREATE
)

// A Conn is one connection. It is not safe for concurrent use.
type Conn struct {
	tls    *libc.TLS
	db     uintptr
	cached map[string]*Stmt // by query text, which callers keep constant
}

// Open opens the database at path, which the exported modes never read as a URI.
func Open(path string, mode Mode) (*Conn, error) {
	c := &Conn{tls: libc.NewTLS(), cached: map[string]*Stmt{}}
	name := c.cString(path)
	out := c.tls.Alloc(8)
	rc := lib.Xsqlite3_open_v2(c.tls, name, out, int32(mode)|lib.SQLITE_OPEN_NOMUTEX|lib.SQLITE_OPEN_EXRESCODE, 0)
	c.db = pointerAt(out)
	c.tls.Free(8)
	libc.Xfree(c.tls, name)
	err := c.check(rc)
	if err == nil {
		err = c.Script(`PRAGMA temp_store = MEMORY`) // where a fence counts it; this cannot change within a transaction
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// OpenWithoutWAL reads the main file of a database alone, with no lock, as the last checkpoint left it.
// It goes through SQLite, since closing any other descriptor of the file would drop the process's locks on it.
func OpenWithoutWAL(path string) (*Conn, error) {
	return Open("file:"+url.PathEscape(path)+"?immutable=1", ReadOnly|lib.SQLITE_OPEN_URI)
}

// Close rolls back an open transaction and frees the connection.
func (c *Conn) Close() {
	for _, s := range c.cached {
		s.finalize()
	}
	lib.Xsqlite3_close_v2(c.tls, c.db)
	c.tls.Close()
	c.cached, c.db = nil, 0
}

// Exec runs one statement, which stays prepared for the next time.
func (c *Conn) Exec(query string, args ...any) error { return c.Each(query, nil, args...) }

// Each runs one statement, which stays prepared, and calls visit on each row
// until it returns false. Visit may use the connection, also for the same query.
func (c *Conn) Each(query string, visit func(*Stmt) bool, args ...any) error {
	s := c.cached[query]
	if s == nil || s.running {
		text := c.cString(query)
		fresh, _, err := c.prepare(text, lib.SQLITE_PREPARE_PERSISTENT)
		libc.Xfree(c.tls, text)
		if err != nil {
			return err
		}
		if s == nil {
			c.cached[query] = fresh
		} else {
			defer fresh.finalize()
		}
		s = fresh
	}
	return s.Run(visit, args...)
}

// Script runs statements that are separated by semicolons, and keeps none prepared.
func (c *Conn) Script(script string) error {
	return c.Statements(script, func(s *Stmt) error { return s.Run(nil) })
}

// Statements prepares each statement of a script in turn and hands it to run.
func (c *Conn) Statements(script string, run func(*Stmt) error) error {
	if strings.ContainsRune(script, 0) {
		return &Error{Code: lib.SQLITE_ERROR, Message: "the statement holds a NUL byte"}
	}
	text := c.cString(script)
	defer libc.Xfree(c.tls, text)
	for rest := text; rest < text+uintptr(len(script)); {
		s, tail, err := c.prepare(rest, 0)
		if err != nil {
			return err
		}
		rest = tail
		if s.handle == 0 { // only space or a comment
			continue
		}
		err = run(s)
		s.finalize()
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) prepare(text uintptr, flags uint32) (s *Stmt, tail uintptr, err error) {
	out := c.tls.Alloc(16)
	defer c.tls.Free(16)
	if err := c.check(lib.Xsqlite3_prepare_v3(c.tls, c.db, text, -1, flags, out, out+8)); err != nil {
		return nil, 0, err
	}
	return &Stmt{conn: c, handle: pointerAt(out)}, pointerAt(out + 8), nil
}

// InTransaction reports whether a transaction is open. Some errors end one.
func (c *Conn) InTransaction() bool { return lib.Xsqlite3_get_autocommit(c.tls, c.db) == 0 }

// Changed is the number of rows that the latest INSERT, UPDATE or DELETE wrote itself.
func (c *Conn) Changed() int64 { return lib.Xsqlite3_changes64(c.tls, c.db) }

// ChangedInAll is the number of rows that the connection has ever written.
func (c *Conn) ChangedInAll() int64 { return lib.Xsqlite3_total_changes64(c.tls, c.db) }

// Shrink gives the page cache back.
func (c *Conn) Shrink() { lib.Xsqlite3_db_release_memory(c.tls, c.db) }

// SetTriggers switches this connection's triggers. Statements prepare again afterwards.
func (c *Conn) SetTriggers(on bool) {
	args := c.tls.Alloc(16)
	defer c.tls.Free(16)
	lib.Xsqlite3_db_config(c.tls, c.db, lib.SQLITE_DBCONFIG_ENABLE_TRIGGER, libc.VaList(args, libc.Bool32(on), uintptr(0)))
}

// KeepWAL leaves the WAL files in place on close, so that a reader which may not create them can start.
func (c *Conn) KeepWAL() {
	arg := c.tls.Alloc(8)
	defer c.tls.Free(8)
	binary.NativeEndian.PutUint32(libc.GoBytes(arg, 4), 1)
	lib.Xsqlite3_file_control(c.tls, c.db, 0, lib.SQLITE_FCNTL_PERSIST_WAL, arg)
}

func (c *Conn) alloc(size int) uintptr {
	p := libc.Xmalloc(c.tls, types.Size_t(size))
	if p == 0 {
		panic("sqlite: out of memory")
	}
	return p
}

func (c *Conn) cString(s string) uintptr {
	p := c.alloc(len(s) + 1)
	b := libc.GoBytes(p, len(s)+1)
	b[copy(b, s)] = 0
	return p
}

func pointerAt(p uintptr) uintptr {
	if ^uintptr(0)>>31 == 1 {
		return uintptr(binary.NativeEndian.Uint32(libc.GoBytes(p, 4)))
	}
	return uintptr(binary.NativeEndian.Uint64(libc.GoBytes(p, 8)))
}

func (c *Conn) check(rc int32) error {
	if rc == lib.SQLITE_OK {
		return nil
	}
	return &Error{
		Code:    rc & 0xff,
		Message: libc.GoString(lib.Xsqlite3_errmsg(c.tls, c.db)),
		errno:   syscall.Errno(lib.Xsqlite3_system_errno(c.tls, c.db)),
	}
}

// An Error is a failure that SQLite reported.
type Error struct {
	Code    int32 // the primary result code
	Message string
	errno   syscall.Errno
}

func (e *Error) Error() string { return e.Message }

// Locked reports that another connection holds a lock.
func (e *Error) Locked() bool { return e.Code == lib.SQLITE_BUSY }

// Full reports that the file could not grow.
func (e *Error) Full() bool {
	noRoom := e.errno == syscall.ENOSPC || e.errno == syscall.EDQUOT || e.errno == syscall.EFBIG
	return e.Code == lib.SQLITE_FULL || (e.Code == lib.SQLITE_IOERR || e.Code == lib.SQLITE_CANTOPEN) && noRoom
}

// Corrupt reports that the file is damaged, or no database.
func (e *Error) Corrupt() bool { return e.Code == lib.SQLITE_CORRUPT || e.Code == lib.SQLITE_NOTADB }

// Constraint reports that a constraint or a trigger refused a row.
func (e *Error) Constraint() bool { return e.Code == lib.SQLITE_CONSTRAINT }

// Interrupted reports that a fence ended the statement.
func (e *Error) Interrupted() bool { return e.Code == lib.SQLITE_INTERRUPT }

// TooBig reports that a value or a statement is over a limit.
func (e *Error) TooBig() bool { return e.Code == lib.SQLITE_TOOBIG }

// BadStatement reports that the fault lies with the statement or its arguments.
func (e *Error) BadStatement() bool {
	switch e.Code {
	case lib.SQLITE_ERROR, lib.SQLITE_AUTH, lib.SQLITE_MISMATCH, lib.SQLITE_RANGE:
		return true
	}
	return false
}
