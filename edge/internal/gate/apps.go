package gate

import (
	"errors"
	"slices"
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
)

const (
	// maxApps bounds the apps whose replicas are remembered.
	maxApps = 1 << 14
	// maxReadBack is how many changed sandboxes of one batch are read to learn
	// their apps. Beyond it, forgetting every app is cheaper.
	maxReadBack = 64
)

// An app is an index of the replicas that it had at one moment. It only suggests which rows to
// consider, and each is judged as it is now.
//
// A write to a row forgets the app that the row is then in. The feed does not say which app a row
// has left, so such a row stays in the index until a request comes upon it, and has the app read again.
type app struct {
	replicas []*catalog.Sandbox
	byToken  map[routes.Digest][]*catalog.Sandbox
	samples  []*catalog.Sandbox // the first under each domain
	pools    *routes.Memo[poolKey, *pool]
}

// apps remembers the apps that have been asked for.
type apps struct {
	routes *routes.Cache
	memo   *routes.Memo[string, *app]
}

func newApps(g *Gate) *apps {
	return &apps{routes: g.routes, memo: routes.NewMemo(maxApps, strings.Clone, g.readApp)}
}

func (g *Gate) readApp(name string) (*app, error) {
	rows, err := g.routes.ReadReplicas(name)
	if err != nil {
		return nil, err
	}
	if len(rows) == 0 {
		return nil, catalog.ErrNotFound
	}
	a := &app{replicas: rows, byToken: make(map[routes.Digest][]*catalog.Sandbox)}
	for _, row := range rows {
		if digest, ok := routes.ParseDigest(row.Access.TokenSHA256); ok {
			a.byToken[digest] = append(a.byToken[digest], row)
		}
		if !slices.ContainsFunc(a.samples, func(s *catalog.Sandbox) bool { return s.Access.Domain == row.Access.Domain }) {
			a.samples = append(a.samples, row)
		}
	}
	if len(rows) > maxConsidered {
		a.pools = routes.NewMemo(maxPools, nil, func(key poolKey) (*pool, error) { return g.newPool(a, key) })
	}
	return a, nil
}

func (as *apps) get(name string) (*app, error) {
	if len(name) > routes.MaxKey {
		return nil, catalog.ErrNotFound
	}
	return as.memo.Get(name)
}

// sample returns the first replica of an app that counts. What counts may depend only on a row's domain and project.
func (as *apps) sample(name string, counts func(*catalog.Sandbox) bool) (*catalog.Sandbox, error) {
	for reread := false; ; reread = true {
		a, err := as.get(name)
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(a.samples, counts)
		if i < 0 {
			return nil, catalog.ErrNotFound
		}
		row, err := as.routes.Sandbox(a.samples[i].ID)
		if err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return nil, err
		}
		if reread || (err == nil && row.Access.App == name && row.Project == a.samples[i].Project) {
			return a.samples[i], nil
		}
		as.memo.Forget(name)
	}
}

// apply forgets the apps that the written sandboxes are in.
func (as *apps) apply(changes []catalog.Change) {
	if as.memo.Empty() {
		return
	}
	var written []string
	for _, change := range changes {
		if change.Table == catalog.Sandboxes && !change.Deleted {
			written = append(written, change.Key)
		}
	}
	if len(written) > maxReadBack || touches(changes, catalog.Domains) || touches(changes, catalog.Projects) {
		as.memo.Clear()
		return
	}
	for _, id := range written {
		row, err := as.routes.ReadSandbox(id)
		switch {
		case err == nil:
			as.memo.Forget(row.Access.App)
		case !errors.Is(err, catalog.ErrNotFound):
			as.memo.Clear()
		}
	}
}
