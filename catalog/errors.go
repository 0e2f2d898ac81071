package catalog

import (
	"errors"
	"fmt"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// The errors that callers tell apart, with errors.Is.
var (
	ErrNotFound          = errors.New("no such row")
	ErrNotReady          = engine.ErrNotReady
	ErrReadOnly          = errors.New("this node or key is read-only for that write; use another (`sandmesh nodes` marks the read-only nodes)")
	ErrGenerationLowered = errors.New("generation may be raised, but never lowered; read the row again")
	ErrQuota             = errors.New("the project has its limit of sandboxes")
	ErrLocked            = engine.ErrLocked
	ErrBusy              = engine.ErrBusy
	ErrDiskFull          = engine.ErrDiskFull
	ErrTooLarge          = engine.ErrTooLarge
	ErrTimeLimit         = errors.New("the SQL ran for too long; narrow it down, or use sqlite3 on the file")
	ErrCursor            = engine.ErrCursor
	ErrRemoved           = errors.New("the node was removed from the mesh")
	ErrDamaged           = engine.ErrDamaged
	ErrClosed            = engine.ErrClosed
)

// A FieldError says which column of a row was refused, and why.
type FieldError struct {
	Field  string
	Reason string
}

func (e *FieldError) Error() string { return e.Field + ": " + e.Reason }

// A ConflictError refuses a write because of what other rows hold.
type ConflictError FieldError

func (e *ConflictError) Error() string { return e.Field + ": " + e.Reason }

// An SQLError says what is wrong with a statement.
type SQLError struct {
	Message string
}

func (e *SQLError) Error() string { return "SQL: " + e.Message }

// faults collects the first fault that the checks of a row find.
type faults struct{ err error }

func (f *faults) add(field, reason string) {
	if f.err == nil && reason != "" {
		f.err = &FieldError{field, reason}
	}
}

// statementError names the faults of a user's statement.
func statementError(err error) error {
	e, ok := errors.AsType[*sqlite.Error](err)
	switch {
	case !ok:
		return err
	case e.Constraint():
		return constraintError(e.Message)
	case e.Interrupted():
		return ErrTimeLimit
	case e.TooBig():
		return fmt.Errorf("%w: a value in SQL may have %d bytes", ErrTooLarge, maxSQLValue)
	case e.BadStatement() && (strings.Contains(e.Message, "not authorized") || strings.HasSuffix(e.Message, "is prohibited")):
		return &SQLError{e.Message + ": SQL may read the public tables, and write sandboxes, domains, hosts, links and projects; each request is one transaction"}
	case e.BadStatement():
		return &SQLError{e.Message}
	}
	return engine.StorageError(err)
}

// constraintError reads SQLite's message. The schema's own are "field: reason".
func constraintError(message string) error {
	column := message[strings.LastIndexByte(message, '.')+1:]
	field, reason, named := strings.Cut(strings.TrimPrefix(message, "CHECK constraint failed: "), ": ")
	switch {
	case field == "NOT NULL constraint failed":
		return &FieldError{column, "is required"}
	case field == "UNIQUE constraint failed":
		return &FieldError{column, "is taken; use UPDATE or REPLACE to change that row"}
	case strings.HasPrefix(message, "cannot store "):
		return &FieldError{column, "has the wrong type: " + message}
	case field == "conflict":
		field, reason, _ = strings.Cut(reason, ": ")
		return &ConflictError{field, reason}
	case field == "read_only":
		return ErrReadOnly
	case field == "not_ready":
		return ErrNotReady
	case field == "generation" && strings.HasSuffix(reason, "lowered"):
		return ErrGenerationLowered
	case named:
		return &FieldError{field, reason}
	}
	return &SQLError{message}
}
