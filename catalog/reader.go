package catalog

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/sqlite"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A Reader reads each row's last replicated value, never the public tables. It
// needs no Store, and is safe for concurrent use. A missing row is [ErrNotFound];
// while there is no file, every read fails with [ErrNotReady].
type Reader struct {
	pool  *engine.Pool
	owner *tables // nil unless this is a Store's own Reader
}

// OpenReader returns a Reader of the catalog at path, which may not exist yet and may be replaced later.
func OpenReader(path string) *Reader { return &Reader{pool: engine.NewPool(path)} }

// Close frees the Reader's connections.
func (r *Reader) Close() error {
	r.pool.Close()
	return nil
}

// Ready reports whether the node has finished its first sync.
func (r *Reader) Ready() (bool, error) {
	ready, err := read(r.pool, func(v *engine.View) (bool, error) { return v.Number(`SELECT ready FROM _meta`) != 0, nil })
	if errors.Is(err, ErrNotReady) {
		return false, nil
	}
	return ready, err
}

func readOne[T any](r *Reader, table Table, key string, decode func(*row.Row) T) (T, error) {
	return read(r.pool, func(v *engine.View) (T, error) { return get(v, table, key, decode) })
}

// selectSandboxes also says of each row whether an app has its id as a name, whether another row claims its address, and whose prefix its id has.
const selectSandboxes = `SELECT data,
	EXISTS (SELECT 1 FROM _rows INDEXED BY _rows_by_tag WHERE tbl = 1 AND tag = r.key),
	EXISTS (SELECT 1 FROM _rows INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner = r.owner AND key <> r.key), ` + ownerOfKey + ` FROM _rows r `

const sandboxByID = selectSandboxes + `WHERE tbl = 1 AND key = ? AND state = 0`

// readSandboxes runs a query that begins with selectSandboxes.
func readSandboxes(v *engine.View, query string, args ...any) (sandboxes []*Sandbox) {
	v.Each(query, func(st *sqlite.Stmt) {
		r := v.Parse(st.Text(0))
		if r == nil {
			return
		}
		s := sandboxOf(r)
		s.Shadowed = st.Bool(1) && s.Access.App != s.ID
		owner := st.Text(3)
		s.Misnamed = owner != "" && owner != s.Project
		if st.Bool(2) {
			s.readContests(v)
		}
		sandboxes = append(sandboxes, s)
	}, args...)
	return sandboxes
}

func querySandboxes(r *Reader, query string, args ...any) ([]*Sandbox, error) {
	return read(r.pool, func(v *engine.View) ([]*Sandbox, error) { return readSandboxes(v, query, args...), nil })
}

// Sandbox reads a sandbox.
func (r *Reader) Sandbox(id string) (*Sandbox, error) {
	found, err := querySandboxes(r, sandboxByID, id)
	if len(found) == 0 {
		return nil, cmp.Or(err, ErrNotFound)
	}
	return found[0], nil
}

// Replicas lists the sandboxes of an app, by id. They are all in one project.
func (r *Reader) Replicas(app string) ([]*Sandbox, error) {
	return read(r.pool, func(v *engine.View) ([]*Sandbox, error) {
		return rightfulReplicas(v, app, readSandboxes(v, selectSandboxes+`INDEXED BY _rows_by_tag WHERE tbl = 1 AND tag = ? ORDER BY key`, app)), nil
	})
}

// ByToken lists the sandboxes that have an SSH port and the given token, by id.
func (r *Reader) ByToken(tokenSHA256 string) ([]*Sandbox, error) {
	return querySandboxes(r, selectSandboxes+`INDEXED BY _rows_by_login WHERE tbl = 1 AND login = ? ORDER BY key`, tokenSHA256)
}

// OnTarget lists the sandboxes that have a standing claim on one worker's address, paused or not, by id.
func (r *Reader) OnTarget(worker string, target netip.Addr) ([]*Sandbox, error) {
	return querySandboxes(r, selectSandboxes+`INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner = ? ORDER BY key`, addressKey(worker, target.Unmap().String()))
}

// OnWorker lists the sandboxes that name a worker, paused or not.
func (r *Reader) OnWorker(worker string) ([]*Sandbox, error) {
	return querySandboxes(r, selectSandboxes+`INDEXED BY _rows_by_owner WHERE tbl = 1 AND owner >= ? AND owner < ?`, worker+" ", worker+"!")
}

// An Entry is all that a node knows of an id, at one moment.
type Entry struct {
	Sandbox *Sandbox // nil unless a life goes on and is served
	Ended   Stamp    // the life that a tombstone ended, while the tombstone is kept
	Covered bool     // the node has seen the write that was asked about
}

// Lookup reads an id's entry, and whether the node has seen the write s.
func (r *Reader) Lookup(id string, s Stamp) (Entry, error) {
	return readSnapshot(r.pool, func(v *engine.View) (e Entry, _ error) {
		if found := readSandboxes(v, sandboxByID, id); len(found) > 0 {
			e.Sandbox = found[0]
		} else if stored := v.Load(Sandboxes, id); stored.State == engine.Tombstone && stored.Row != nil {
			e.Ended = stored.Life
		}
		e.Covered = v.Seen(s)
		return e, nil
	})
}

// Link reads a link whose sandbox lives. It may have expired.
func (r *Reader) Link(tokenSHA256 string) (Link, error) {
	return readSnapshot(r.pool, func(v *engine.View) (Link, error) { return readLink(v, tokenSHA256) })
}

// Host reads a custom host name.
func (r *Reader) Host(name string) (Host, error) {
	return readSnapshot(r.pool, func(v *engine.View) (Host, error) {
		return get(v, Hosts, name, func(r *row.Row) Host { return withDomain(v, hostOf(r)) })
	})
}

// Hosts lists the custom host names.
func (r *Reader) Hosts() ([]Host, error) {
	return read(r.pool, func(v *engine.View) ([]Host, error) { return convert(v.All(Hosts), hostOf), nil })
}

// Domains lists the domains. The mesh's first comes first.
func (r *Reader) Domains() ([]Domain, error) {
	return read(r.pool, func(v *engine.View) ([]Domain, error) { return readNaming(v).domains, nil })
}

func namingOf(r *Reader) (*naming, error) {
	if r.owner != nil {
		return r.owner.committedNaming.Load(), nil
	}
	return read(r.pool, func(v *engine.View) (*naming, error) { return readNaming(v), nil })
}

// Routes spells the URLs of a sandbox's listed ports. It has none if its domain is missing.
func (r *Reader) Routes(c SandboxRow) ([]Route, error) {
	n, err := namingOf(r)
	if err != nil {
		return nil, err
	}
	return n.routes(c), nil
}

// URL spells the URL of one port of a sandbox, an app or a link's token, in the form that every dialect takes.
func (r *Reader) URL(domain Domain, name string, port uint16) (string, error) {
	n, err := namingOf(r)
	if err != nil {
		return "", err
	}
	return n.url(domain, name, port), nil
}

// Nodes lists the current members, by name.
func (r *Reader) Nodes() ([]Node, error) {
	return readSnapshot(r.pool, func(v *engine.View) ([]Node, error) {
		defer v.Conn.Shrink() // a large mesh's rows would fill the cache, and are seldom read again
		return readNodes(v), nil
	})
}

// Node reads a current member.
func (r *Reader) Node(name string) (Node, error) {
	return readSnapshot(r.pool, func(v *engine.View) (Node, error) { return readNode(v, name) })
}

// Removed reports whether a key was removed from the mesh.
func (r *Reader) Removed(key identity.Key) (bool, error) {
	return read(r.pool, func(v *engine.View) (bool, error) { return isRemoved(v, key.String()), nil })
}

// CountRemoved returns how many keys have been removed from the mesh. It never falls.
func (r *Reader) CountRemoved() (int, error) {
	return read(r.pool, func(v *engine.View) (int, error) {
		return int(v.Number(`SELECT count(*) FROM _rows WHERE tbl = ?`, int(removals))), nil
	})
}

// Record reads a record.
func (r *Reader) Record(kind RecordKind, key string) (Record, error) {
	return readOne(r, Records, recordKey(kind, key), recordOf)
}

// Records lists the records of a kind whose keys begin with prefix, by key.
func (r *Reader) Records(kind RecordKind, prefix string) ([]Record, error) {
	return read(r.pool, func(v *engine.View) ([]Record, error) {
		from := recordKey(kind, prefix) // no valid UTF-8 holds the byte 0xff
		rows := v.Rows(`SELECT data FROM _rows WHERE tbl = 6 AND key >= ? AND key < ? AND state = 0 ORDER BY key`, from, from+"\xff")
		return convert(rows, recordOf), nil
	})
}

// Row reads a sandbox's columns.
func (r *Reader) Row(id string) (SandboxRow, error) { return readOne(r, Sandboxes, id, sandboxRowOf) }

// SandboxIDs lists the ids of all sandboxes, in order.
func (r *Reader) SandboxIDs() ([]string, error) {
	return read(r.pool, func(v *engine.View) (ids []string, _ error) {
		v.Each(`SELECT key FROM _rows WHERE tbl = 1 AND state = 0 ORDER BY key`, func(s *sqlite.Stmt) { ids = append(ids, s.Text(0)) })
		return ids, nil
	})
}

// read is [engine.Pool.Read] for a function with a result.
func read[T any](pool *engine.Pool, fn func(*engine.View) (T, error)) (T, error) {
	return readBy(pool.Read, fn)
}

// readSnapshot is like read, but all statements see the same commit.
func readSnapshot[T any](pool *engine.Pool, fn func(*engine.View) (T, error)) (T, error) {
	return readBy(pool.Snapshot, fn)
}

func readBy[T any](open func(func(*engine.View) error) error, fn func(*engine.View) (T, error)) (T, error) {
	var value, zero T
	err := open(func(v *engine.View) (err error) {
		value, err = fn(v)
		return err
	})
	if err != nil {
		return zero, err
	}
	return value, nil
}

// get reads one served row.
func get[T any](v *engine.View, table Table, key string, decode func(*row.Row) T) (value T, err error) {
	stored := v.Load(table, key)
	if !stored.Served() {
		return value, cmp.Or(v.Err, ErrNotFound)
	}
	return decode(stored.Row), nil
}

func convert[T any](rows []*row.Row, f func(*row.Row) T) []T {
	out := make([]T, len(rows))
	for i, r := range rows {
		out[i] = f(r)
	}
	return out
}
