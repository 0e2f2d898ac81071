package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/schema"
)

// A Level says which features all nodes of a mesh understand.
//
// A mesh is upgraded node by node, and an old node ignores what it does not know:
// it would serve a restricted row openly. So each node announces the lowest level
// among its running services, and once every member announces a new one, a control
// node signs a record that raises the mesh to it. Until then, whatever an old node
// must not ignore is refused. A level is never lowered.
type Level int

// The levels.
const (
	Level1 Level = 1 // the first release, which announces none
	Level2 Level = 2

	// TopLevel is the level of this build.
	TopLevel = Level2
)

// levelRecord has one record for each raise, keyed by the level. Such a record is
// never deleted and says nothing else, so no order of arrival can lower the level.
const levelRecord RecordKind = "level"

func levelKey(level Level) string { return recordKey(levelRecord, strconv.Itoa(int(level))) }

// readLevel returns the mesh's level, as far as this build knows levels.
func readLevel(v *engine.View) Level {
	level := TopLevel
	for level > Level1 && !v.Load(Records, levelKey(level)).Served() {
		level--
	}
	return level
}

// below names the members that announce less than a level.
func below(v *engine.View, level Level) (names []string) {
	for _, r := range v.All(Nodes) {
		if n := nodeOf(r); n.Level < level {
			names = append(names, n.Name)
		}
	}
	slices.Sort(names)
	return names
}

// A LevelError refuses something that needs a higher level than the mesh has.
type LevelError struct {
	What  string // such as "a new vault key"
	Needs Level
	Nodes []string // that must be upgraded; none if only the raise itself is missing
}

// maxNamedNodes is how many nodes the text of a [LevelError] lists.
const maxNamedNodes = 10

func (e *LevelError) Error() string {
	needs := fmt.Sprintf("%s needs mesh level %d", e.What, e.Needs)
	if len(e.Nodes) == 0 {
		return needs + ", which every node has but no control node has signed yet: check that one is running, and try again"
	}
	names := strings.Join(e.Nodes[:min(len(e.Nodes), maxNamedNodes)], ", ")
	if more := len(e.Nodes) - maxNamedNodes; more > 0 {
		names += fmt.Sprintf(" and %d more", more)
	}
	return needs + ": upgrade all services on " + names + ", or remove those that are gone with `sandmesh nodes rm`"
}

func requireLevel(v *engine.View, level Level, what string) error {
	if readLevel(v) >= level {
		return v.Err
	}
	return &LevelError{What: what, Needs: level, Nodes: below(v, level)}
}

// Level returns the mesh's level. Its raise appears in the feed as a change of [Records].
func (r *Reader) Level() (Level, error) {
	return read(r.pool, func(v *engine.View) (Level, error) { return readLevel(v), nil })
}

// RequireLevel fails with a [*LevelError] unless the mesh has a level. What is the subject of the error's text.
func (r *Reader) RequireLevel(level Level, what string) error {
	return r.pool.Snapshot(func(v *engine.View) error { return requireLevel(v, level, what) })
}

// RequireLevel is [Reader.RequireLevel] within a transaction.
func (tx *Tx) RequireLevel(level Level, what string) error {
	return requireLevel(tx.view(), level, what)
}

// RaiseLevel raises the mesh to [TopLevel], or fails with a [*LevelError] that names
// the members which do not announce it yet. Only a control node may.
func (m *Membership) RaiseLevel(ctx context.Context) error {
	if m.tables.self.Authority == nil {
		return errors.New("only a control node can raise the mesh's level")
	}
	_, err := m.tables.write(ctx, func(t txn) error {
		if err := mayWriteRoutes(t); err != nil || readLevel(&t.View) == TopLevel {
			return err
		}
		if old := below(&t.View, TopLevel); len(old) > 0 {
			return &LevelError{What: "the raise", Needs: TopLevel, Nodes: old}
		}
		return putSigned(t, Records, levelKey(TopLevel), "")
	})
	return err
}

// levelChanged follows the record of a raise.
func levelChanged(t txn) {
	ts, was := t.tables, t.tables.level
	ts.level = readLevel(&t.View)
	t.Finally(nil, func() { ts.level = was })
	findContests(t, "")
	closeFileToOldBuilds(t)
}

// closeFileToOldBuilds follows a change of the mesh's level or of this node's own row.
//
// An old process that has the file open would fail at its next new connection. So
// the file is closed to old builds only once this node itself announces the top
// level, which it does not while any old service of its own is running.
func closeFileToOldBuilds(t txn) {
	own := t.Load(Nodes, t.tables.self.Key.String())
	if own.Served() && nodeOf(own.Row).Level >= TopLevel && readLevel(&t.View) == TopLevel {
		t.Exec(`UPDATE _meta SET oldest = ?1 WHERE oldest < ?1`, schema.Version)
	}
}
