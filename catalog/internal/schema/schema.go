// Package schema holds the catalog's SQL schema, and brings a file up to it.
//
// The files in sql/ are applied in the order of their names; the number in
// front is the schema version that brought them. A migration takes nothing away, so a
// file stays readable to older builds, down to the version in _meta.oldest.
package schema

import (
	"embed"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// Version is the newest schema that this build knows.
const Version = 2

// applicationID marks a SQLite file as a catalog: "smsh".
const applicationID = 0x736d7368

//go:embed sql/*.sql
var files embed.FS

// The reasons why a file cannot be used.
var (
	ErrEmpty   = errors.New("the file holds no catalog yet")
	ErrForeign = errors.New("the file is a SQLite database, but no sandmesh catalog")
	ErrNewer   = errors.New("the catalog was written by a newer sandmesh: upgrade this one")
)

// Check returns the version of a catalog that this build can use.
func Check(conn *sqlite.Conn) (version int64, err error) {
	// One snapshot, or the commit that creates the schema could land between two reads.
	if err := conn.Script("BEGIN"); err != nil {
		return 0, err
	}
	defer conn.Script("ROLLBACK") //nolint:errcheck // it fails only if an error has ended the transaction
	number := func(query string) (n int64) {
		if err == nil {
			err = conn.Statements(query, func(s *sqlite.Stmt) error {
				return s.Run(func(s *sqlite.Stmt) bool { n = s.Int(0); return false })
			})
		}
		return n
	}
	id, version := number("PRAGMA application_id"), number("PRAGMA user_version")
	switch {
	case id != applicationID && number("SELECT count(*) FROM sqlite_schema") > 0:
		return 0, ErrForeign
	case err == nil && version == 0:
		return 0, ErrEmpty
	case version > Version && number("SELECT oldest FROM _meta") > Version:
		return 0, fmt.Errorf("%w (schema %d; this build knows %d)", ErrNewer, version, Version)
	}
	return version, err
}

// Migrate adds what a file of the given version lacks. The caller holds a transaction.
func Migrate(conn *sqlite.Conn, from int64) error {
	if from >= Version {
		return nil
	}
	entries, err := files.ReadDir("sql")
	if err != nil {
		return err
	}
	for _, entry := range entries {
		number, _, _ := strings.Cut(entry.Name(), "_")
		if version, _ := strconv.ParseInt(number, 10, 64); version <= from {
			continue
		}
		script, err := files.ReadFile("sql/" + entry.Name())
		if err == nil {
			err = conn.Script(string(script))
		}
		if err != nil {
			return fmt.Errorf("apply %s: %w", entry.Name(), err)
		}
	}
	return conn.Script(fmt.Sprintf("PRAGMA application_id = %d; PRAGMA user_version = %d", applicationID, Version))
}

// Writable reports whether users may write a table.
func Writable(table string) bool {
	return table == "sandboxes" || table == "domains" || table == "hosts" || table == "links" || table == "projects"
}

// Allow is the fence around users' SQL. A user can name a WITH clause like any
// view, so the internal tables that views and triggers read must hold no secret.
func Allow(table string, write bool, via string) bool {
	table = strings.ToLower(table)
	switch {
	case write:
		return Writable(table) || (table == "_log" || table == "_check_sandbox") && via != ""
	case table == "_meta" || table == "_log" || table == "_check_sandbox" || table == "_usage" || strings.HasPrefix(table, "_activity"):
		return via != ""
	case table == "sqlite_master" || table == "sqlite_schema":
		return true
	}
	return !strings.HasPrefix(table, "_") && !strings.HasPrefix(table, "sqlite_") &&
		!strings.HasPrefix(table, "pragma_") && table != "dbstat"
}
