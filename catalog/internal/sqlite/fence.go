package sqlite

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"modernc.org/libc"
	lib "modernc.org/sqlite/lib"
)

const (
	// StepsPerTick is how many of SQLite's instructions pass between two calls of [Fence.Tick], at most.
	StepsPerTick = 200
	// maxPattern bounds the pattern of LIKE and GLOB, whose time grows with its length times the text's.
	maxPattern = 1000
)

// The errors of [Conn.Fenced] that are not SQLite's own.
var (
	ErrMemoryLimit = errors.New("the statement needs too much memory")
	ErrNoCommit    = errors.New("BEGIN has no COMMIT")
)

// A Fence confines statements that a user wrote. They may select, call functions,
// and read and write the tables that the fence allows. They may also say BEGIN
// and then COMMIT, which do nothing: the transaction is the caller's.
type Fence struct {
	// Allow judges the use of a table. Via names the trigger, view or WITH
	// clause through which it is reached, if any; a user can choose the last.
	Allow func(table string, write bool, via string) bool
	// Tick is called while a statement runs, and ends it by returning false.
	Tick func() bool
	// Inserted is called for each row that goes into a table with rowids.
	Inserted func(table string)
	// MaxValue bounds a string, a blob and a row, in bytes.
	MaxValue int
	// MaxMemory bounds what SQLite allocates. That includes sorts and intermediate results, which never go to files.
	// A callback may raise it.
	MaxMemory int64

	memory      int64
	outOfMemory bool
	begun, open bool // there was a BEGIN; and no COMMIT since
}

// fences leads from a connection's thread state, which every callback gets, to its *Fence.
// The count spares allocations the look-up while there is none.
var (
	fences     sync.Map
	fenceCount atomic.Int32
)

// fenceOf returns nil unless a fence is in force.
func fenceOf(tls *libc.TLS) *Fence {
	if fenceCount.Load() == 0 {
		return nil
	}
	f, _ := fences.Load(tls)
	fence, _ := f.(*Fence)
	return fence
}

// Fenced calls run with the fence in force. No statement may be running.
func (c *Conn) Fenced(f *Fence, run func() error) error {
	if err := cmp.Or(errAllocator, c.replaceSlowFunctions()); err != nil {
		return err
	}
	fences.Store(c.tls, f)
	fenceCount.Add(1)
	lib.Xsqlite3_set_authorizer(c.tls, c.db, callback(authorize), 0)
	lib.Xsqlite3_progress_handler(c.tls, c.db, StepsPerTick, callback(tick), 0)
	lib.Xsqlite3_update_hook(c.tls, c.db, callback(updated), 0)
	lib.Xsqlite3_limit(c.tls, c.db, lib.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, maxPattern)
	length := lib.Xsqlite3_limit(c.tls, c.db, lib.SQLITE_LIMIT_LENGTH, int32(f.MaxValue))
	defer func() {
		lib.Xsqlite3_limit(c.tls, c.db, lib.SQLITE_LIMIT_LENGTH, length)
		lib.Xsqlite3_update_hook(c.tls, c.db, 0, 0)
		lib.Xsqlite3_progress_handler(c.tls, c.db, 0, 0, 0)
		lib.Xsqlite3_set_authorizer(c.tls, c.db, 0, 0)
		fenceCount.Add(-1)
		fences.Delete(c.tls)
	}()
	switch err := run(); {
	case err != nil && f.outOfMemory:
		return ErrMemoryLimit
	case err == nil && f.open:
		return ErrNoCommit
	default:
		return err
	}
}

// callback turns a top-level function into what the translated C takes for a function pointer.
func callback[F any](f F) uintptr { return *(*uintptr)(unsafe.Pointer(&struct{ f F }{f})) }

func tick(tls *libc.TLS, _ uintptr) int32 { return libc.Bool32(!fenceOf(tls).Tick()) }

func updated(tls *libc.TLS, _ uintptr, action int32, _, table uintptr, _ int64) {
	if action == lib.SQLITE_INSERT {
		fenceOf(tls).Inserted(libc.GoString(table))
	}
}

func authorize(tls *libc.TLS, _ uintptr, action int32, subject, _, _, via uintptr) int32 {
	f := fenceOf(tls)
	switch action {
	case lib.SQLITE_SELECT, lib.SQLITE_FUNCTION, lib.SQLITE_RECURSIVE:
		return lib.SQLITE_OK
	case lib.SQLITE_READ, lib.SQLITE_INSERT, lib.SQLITE_UPDATE, lib.SQLITE_DELETE:
		if f.Allow(libc.GoString(subject), action != lib.SQLITE_READ, libc.GoString(via)) {
			return lib.SQLITE_OK
		}
	case lib.SQLITE_TRANSACTION:
		if verb := libc.GoString(subject); verb == "BEGIN" || verb == "COMMIT" && f.begun {
			f.begun, f.open = true, verb == "BEGIN"
			return lib.SQLITE_IGNORE
		}
	}
	return lib.SQLITE_DENY
}
