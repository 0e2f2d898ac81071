package schema

import (
	"sync"

	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
)

// An Object is a trigger, an index or a view, with the statement that creates it.
type Object struct{ Name, SQL string }

// Views come first, since triggers may be on them.
const selectObjects = `SELECT name, sql FROM sqlite_schema WHERE type <> 'table' AND sql IS NOT NULL ORDER BY type <> 'view'`

// objects are those of a new file.
var objects = sync.OnceValues(func() (all []Object, err error) {
	conn, err := sqlite.Open(":memory:", sqlite.ReadWrite)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := Migrate(conn, 0); err != nil {
		return nil, err
	}
	err = conn.Each(selectObjects, func(s *sqlite.Stmt) bool {
		all = append(all, Object{s.Text(0), s.Text(1)})
		return true
	})
	return all, err
})

// Missing lists what somebody has dropped from a file. A later version may have done so on purpose, so such a file lacks nothing.
func Missing(conn *sqlite.Conn) (missing []Object, err error) {
	all, err := objects()
	if err != nil {
		return nil, err
	}
	for _, o := range all {
		err := conn.Each(`SELECT 1 FROM pragma_user_version WHERE user_version = ? AND NOT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = ?)`,
			func(*sqlite.Stmt) bool {
				missing = append(missing, o)
				return false
			}, Version, o.Name)
		if err != nil {
			return nil, err
		}
	}
	return missing, nil
}
