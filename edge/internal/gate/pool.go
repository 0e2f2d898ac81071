package gate

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
)

// A request's cost must not grow with the number of replicas. Up to maxConsidered of them it
// judges and ranks all. Beyond that, the replicas that admit like requests form a pool, which is
// ranked a few times a second for all of them. A request draws a few from the pool's best, and
// goes on as if the app had only those.
const (
	maxConsidered = 16
	// drawn is how many replicas a request takes from a pool. The least loaded of a few that
	// are drawn at random is nearly as good as the least loaded of all.
	drawn = 4
	// rerankEvery is how old a pool's ranking may be.
	rerankEvery = 250 * time.Millisecond
	// maxPools bounds the pools of one app.
	maxPools = 32
)

// A poolKey is a query with at most one credential, which is the token of some of the app's replicas.
type poolKey struct {
	target  Target
	mode    Mode
	private bool
	token   Credential
}

// A pool is the replicas that admit one poolKey.
type pool struct {
	members []replica
	refuser *catalog.Sandbox // a replica in the target's scope that does not, if there is one

	ranking   atomic.Pointer[ranking]
	reranking atomic.Bool
}

// A ranking is a pool's order at one moment.
type ranking struct {
	made     time.Time
	all      order
	byRegion map[string]*order
}

// An order lists replicas from best to worst, with those that were full at the end.
type order struct {
	candidates []candidate
	equals     int // how many at the front differ only in their load
}

// considerReplicas finds the backends of a request for an app.
func (g *Gate) considerReplicas(r *Request) {
	for range 2 { // once more if the index proves to be outdated
		a, err := g.apps.get(r.Target.App)
		if err != nil {
			r.refuse(lookupError(err))
			return
		}
		if outdated := g.considerApp(r, a); !outdated {
			return
		}
		g.apps.memo.Forget(r.Target.App)
	}
}

// considerApp and its helpers report whether they came upon a row that has left the app.
func (g *Gate) considerApp(r *Request, a *app) (outdated bool) {
	if len(a.replicas) <= maxConsidered {
		return g.considerAll(r, a.replicas)
	}
	if id := cmp.Or(r.Choice.ForceSandbox, r.Choice.PreferSandbox); id != "" {
		g.consider(r, id)
	}
	key := poolKey{target: Target{App: r.Target.App, Port: r.Target.Port, Scope: r.Target.Scope, Network: r.Target.Network}, mode: r.Mode, private: r.Private}
	r.refuser = nil
	outdated = g.considerPool(r, a, key)
	for _, c := range r.Credentials {
		key.token = Credential{kind: c.kind, digest: c.digest}
		switch holders := a.byToken[c.digest]; {
		case c.login != nil && len(holders) == 0:
			outdated = g.considerLogin(r, a, key, c) || outdated
		case len(holders) > maxConsidered:
			outdated = g.considerPool(r, a, key) || outdated
		case len(holders) > 0:
			outdated = g.considerAll(r, holders) || outdated
		default:
			g.considerLink(r, c.digest)
		}
	}
	if len(r.backends) == 0 && r.refuser != nil {
		outdated = g.consider(r, r.refuser.ID) || outdated // so that the request's own credentials decide what it is told
	}
	return outdated
}

func (g *Gate) considerAll(r *Request, rows []*catalog.Sandbox) (outdated bool) {
	for _, row := range rows {
		outdated = g.consider(r, row.ID) || outdated
	}
	return outdated
}

func (g *Gate) considerLink(r *Request, token routes.Digest) {
	link, err := g.routes.Link(token)
	if err != nil {
		r.refuse(lookupError(err))
		return
	}
	g.consider(r, link.Sandbox)
}

func (g *Gate) considerPool(r *Request, a *app, key poolKey) (outdated bool) {
	p, err := a.pools.Get(key)
	if err != nil {
		r.refuse(lookupError(err))
		return false
	}
	if len(p.members) == 0 {
		r.refuser = cmp.Or(p.refuser, r.refuser)
		return false
	}
	ranked := g.ranker.rankingOf(p)
	if in := ranked.byRegion[cmp.Or(r.Choice.ForceRegion, r.Choice.PreferRegion)]; in != nil {
		outdated = g.draw(r, in)
	}
	return g.draw(r, &ranked.all) || outdated
}

// draw considers a few replicas that are as fit as they were ranked, and have room. It starts at a
// random one of the best and goes down the order, so it walks far only when nearly all are full.
func (g *Gate) draw(r *Request, o *order) (outdated bool) {
	start, found := rand.IntN(o.equals), 0
	for i := 0; i < len(o.candidates) && found < drawn; i++ {
		c := &o.candidates[i]
		if i < o.equals {
			c = &o.candidates[(start+i)%o.equals]
		}
		if g.leases.count(c.row.ID) < g.ranker.limitOf(c.row) && !slices.Contains(r.failed, c.row.ID) && g.ranker.fitnessOf(c.replica) <= c.fitness {
			found++
			outdated = g.consider(r, c.row.ID) || outdated
		}
	}
	if found == drawn {
		r.partial = true
		return outdated
	}
	// Those that were passed over are still better than none, or say why the request fails.
	for i := range min(drawn, len(o.candidates)) {
		outdated = g.consider(r, o.candidates[i].row.ID) || outdated
	}
	return outdated
}

func (g *Gate) newPool(a *app, key poolKey) (*pool, error) {
	q, rows := Query{Target: key.target, Mode: key.mode, Private: key.private, FromAnywhere: true}, a.replicas
	if key.token != (Credential{}) {
		q.Credentials, rows = []Credential{key.token}, a.byToken[key.token.digest]
	}
	p := new(pool)
	for _, row := range rows {
		b, refusal := g.authorizer.admit(&q, row)
		switch {
		case refusal == nil:
			p.members = append(p.members, replicaOf(&b))
		case refusal.Code == NotReady:
			return nil, refusal
		case refusal.Code != UnknownSandbox && p.refuser == nil:
			p.refuser = row
		}
	}
	p.ranking.Store(g.ranker.rankPool(p))
	return p, nil
}

// rankingOf has one request renew an old ranking, while the others go on with it.
func (k *ranker) rankingOf(p *pool) *ranking {
	if time.Since(p.ranking.Load().made) >= rerankEvery && p.reranking.CompareAndSwap(false, true) {
		defer p.reranking.Store(false)
		p.ranking.Store(k.rankPool(p))
	}
	return p.ranking.Load()
}

func (k *ranker) rankPool(p *pool) *ranking {
	var roomy, full []candidate
	for _, member := range p.members {
		if c := k.describe(member); c.load < k.limitOf(c.row) && c.fitness != asleep {
			roomy = append(roomy, c)
		} else {
			full = append(full, c)
		}
	}
	ranked := &ranking{made: time.Now(), byRegion: make(map[string]*order)}
	for _, c := range append(rank(roomy, &Choice{}), rank(full, &Choice{})...) {
		hasRoom := len(ranked.all.candidates) < len(roomy)
		ranked.all.add(c, hasRoom)
		if c.region == "" {
			continue
		}
		if ranked.byRegion[c.region] == nil {
			ranked.byRegion[c.region] = new(order)
		}
		ranked.byRegion[c.region].add(c, hasRoom)
	}
	return ranked
}

// add appends the next best. Paused replicas are never equals, so that all who wait wake the same one.
func (o *order) add(c candidate, hasRoom bool) {
	o.candidates = append(o.candidates, c)
	best := &o.candidates[0]
	equal := hasRoom && c.fitness == best.fitness && c.fitness != wakeable && c.rtt == best.rtt
	if o.equals == 0 || (equal && o.equals == len(o.candidates)-1) {
		o.equals++
	}
}
