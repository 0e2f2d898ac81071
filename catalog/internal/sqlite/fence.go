package sqlite

import (
	"sync"
	"unsafe"

	"modernc.org/libc"
	lib "modernc.org/sqlite/lib"
)

// StepsPerTick is how many of SQLite's instructions pass between two calls of [Fence.Tick].
const StepsPerTick = 2000

// A Fence confines statements that a user wrote. They may select, call
// functions, and read and write the tables that the fence allows: nothing else.
type Fence struct {
	// Allow judges the use of a table. Via names the trigger, view or WITH
	// clause through which it is reached, if any; a user can choose the last.
	Allow func(table string, write bool, via string) bool
	// Tick is called while a statement runs, and ends it by returning false.
	Tick func() bool
	// MaxValue bounds a string, a blob and a row, in bytes.
	MaxValue int
}

// fences leads from a handle, which is all that a C callback can carry, to its *Fence.
var fences sync.Map

// Fenced calls run with the fence in force.
func (c *Conn) Fenced(f *Fence, run func() error) error {
	fences.Store(c.db, f)
	lib.Xsqlite3_set_authorizer(c.tls, c.db, callback(authorize), c.db)
	lib.Xsqlite3_progress_handler(c.tls, c.db, StepsPerTick, callback(tick), c.db)
	length := lib.Xsqlite3_limit(c.tls, c.db, lib.SQLITE_LIMIT_LENGTH, int32(f.MaxValue))
	defer func() {
		lib.Xsqlite3_limit(c.tls, c.db, lib.SQLITE_LIMIT_LENGTH, length)
		lib.Xsqlite3_progress_handler(c.tls, c.db, 0, 0, 0)
		lib.Xsqlite3_set_authorizer(c.tls, c.db, 0, 0)
		fences.Delete(c.db)
	}()
	return run()
}

// callback turns a top-level function into what the translated C takes for a function pointer.
func callback[F any](f F) uintptr { return *(*uintptr)(unsafe.Pointer(&struct{ f F }{f})) }

func fenceOf(db uintptr) *Fence {
	f, _ := fences.Load(db)
	return f.(*Fence)
}

func tick(_ *libc.TLS, db uintptr) int32 { return libc.Bool32(!fenceOf(db).Tick()) }

func authorize(_ *libc.TLS, db uintptr, action int32, table, _, _, via uintptr) int32 {
	switch action {
	case lib.SQLITE_SELECT, lib.SQLITE_FUNCTION, lib.SQLITE_RECURSIVE:
		return lib.SQLITE_OK
	case lib.SQLITE_READ, lib.SQLITE_INSERT, lib.SQLITE_UPDATE, lib.SQLITE_DELETE:
		if fenceOf(db).Allow(libc.GoString(table), action != lib.SQLITE_READ, libc.GoString(via)) {
			return lib.SQLITE_OK
		}
	}
	return lib.SQLITE_DENY
}
