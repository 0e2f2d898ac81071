package gate

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/internal/jwt"
)

const (
	// maxLogins bounds the JWTs whose signatures are remembered.
	maxLogins = 1 << 13
	// maxLoginsJudged bounds the JWTs for one backend that one request can have checked.
	maxLoginsJudged = 4
	// clockSlack lets a JWT in whose nbf was set by a clock that is a little ahead.
	clockSlack = time.Minute
)

// A login is a token that resembles a JWT. It is read when a project with keys first needs it.
//
// Once its signature has checked out, all requests that show the token share the login, so neither step
// is repeated. Strangers cannot push such a login out, since those that fail are never remembered.
type login struct {
	token   func() (*jwt.Token, error)
	verdict atomic.Pointer[verdict]
}

// A verdict says whether one version of a project's keys has signed a login.
type verdict struct {
	keys   *jwt.Keys
	signed bool
}

// logins judges JWTs, and remembers those whose signatures have checked out.
type logins struct {
	cfg    *Config
	signed *lru.Cache[routes.Digest, *login]
	checks prometheus.Counter
}

func newLogins(cfg *Config) *logins {
	signed, _ := lru.New[routes.Digest, *login](maxLogins) // fails only for a size below 1
	return &logins{cfg: cfg, signed: signed, checks: promauto.With(cfg.Metrics).NewCounter(prometheus.CounterOpts{
		Name: "sandmesh_edge_jwt_checks_total", Help: "Times that the signature of a JWT was checked.",
	})}
}

// Credential is [Token] for one that may also be a JWT. It does not keep text.
func (g *Gate) Credential(text string) Credential {
	c := Token(text)
	if !jwt.Resembles(text) {
		return c
	}
	c.login, _ = g.logins.signed.Get(c.digest)
	if c.login == nil {
		own := strings.Clone(text)
		c.login = &login{token: sync.OnceValues(func() (*jwt.Token, error) { return jwt.Parse(own) })}
	}
	return c
}

// addressedTo returns the credential's JWT if that names the row's life or its app, whoever has signed it.
func (c Credential) addressedTo(b *Backend) *jwt.Token {
	if c.login == nil || b.project.Keys == nil {
		return nil
	}
	t, err := c.login.token()
	if err != nil || !slices.ContainsFunc(t.Audiences, func(aud string) bool { return parseAudience(aud).covers(b.Row) }) {
		return nil
	}
	return t
}

// An audience is <id>:<life> or app:<project>:<app>. No life holds a colon, so a sandbox may be called app.
type audience struct{ sandbox, life, project, app string }

func parseAudience(text string) audience {
	first, rest, _ := strings.Cut(text, ":")
	if project, app, ok := strings.Cut(rest, ":"); ok && first == "app" {
		return audience{project: project, app: app}
	}
	return audience{sandbox: first, life: rest}
}

func (a audience) covers(row *catalog.Sandbox) bool {
	if a.app != "" {
		return a.app == row.Access.App && a.project == row.Project
	}
	return a.sandbox == row.ID && catalog.IsLifeName(a.life, row.Life)
}

// coversPort reports whether the JWT names the backend's port, or names none and that is an HTTP port which takes links.
func coversPort(t *jwt.Token, b *Backend) bool {
	return t.Port == b.Number() || t.Port == 0 && b.Port.SpeaksHTTP() && !b.Port.NoLinks
}

func (ls *logins) isSigned(c Credential, t *jwt.Token, keys *jwt.Keys) bool {
	v := c.login.verdict.Load()
	if v == nil || v.keys != keys {
		v = &verdict{keys, t.SignedBy(keys)}
		c.login.verdict.Store(v)
		ls.checks.Inc()
		if v.signed {
			ls.signed.Add(c.digest, c.login)
		}
	}
	return v.signed
}

// checkLogins looks among the credentials for the JWT to the backend that lasts longest.
// If there is none, expired says whether one would have been good, had it come in time.
func (ls *logins) checkLogins(credentials []Credential, b *Backend) (best grant, expired bool) {
	judged := 0
	for _, c := range credentials {
		t := c.addressedTo(b)
		if t == nil || !c.countsUnder(b.Domain) || !coversPort(t, b) {
			continue
		}
		judged++
		if judged > maxLoginsJudged || !ls.isSigned(c, t, b.project.Keys) {
			continue
		}
		switch now := ls.cfg.Now(); {
		case !now.Before(t.Expires):
			expired = true
		case t.Expires.After(best.expires) && !now.Add(clockSlack).Before(t.NotBefore):
			best = grant{expires: t.Expires, user: t.Subject}
		}
	}
	return best, expired
}

// LoginFault says what keeps a JWT from opening the backend, or "" if nothing does or it is no JWT.
// It names the audience that would, so it is for operators: a visitor learns only token_invalid.
func (g *Gate) LoginFault(c Credential, b *Backend) string {
	if c.login == nil {
		return ""
	}
	project, err := g.routes.Project(b.Row.Project)
	if err != nil || project.Keys == nil {
		return fmt.Sprintf("the project %s has no jwt_keys", b.Row.Project)
	}
	t, err := c.login.token()
	if err != nil {
		return fmt.Sprintf("it cannot be read as a JWT: %.200s", err)
	}
	switch now := g.logins.cfg.Now(); {
	case !t.SignedBy(project.Keys):
		return fmt.Sprintf("none of the jwt_keys of the project %s has signed it", b.Row.Project)
	case !slices.ContainsFunc(t.Audiences, func(aud string) bool { return parseAudience(aud).covers(b.Row) }):
		return fmt.Sprintf("its aud must be %s:%s", b.Row.ID, catalog.LifeName(b.Row.Life))
	case !coversPort(t, b):
		return fmt.Sprintf("its port must be %d", b.Number())
	case !now.Before(t.Expires):
		return "its exp was " + t.Expires.UTC().Format(time.RFC3339)
	case now.Add(clockSlack).Before(t.NotBefore):
		return "its nbf is " + t.NotBefore.UTC().Format(time.RFC3339)
	}
	return ""
}

// withLogin adds a JWT's say to the verdict of all other credentials. A client whom those admit
// does not rely on the JWT, but the app is still told who it is.
func (ls *logins) withLogin(credentials []Credential, b *Backend, refusal *Error) *Error {
	found, expired := ls.checkLogins(credentials, b)
	switch {
	case found.expires.IsZero():
		if expired && refusal == errTokenInvalid {
			return ErrLoginExpired
		}
		return refusal
	case refusal != nil:
		b.grant = found
	default:
		b.grant.user = found.user
	}
	return nil
}

// User returns the sub of the JWT that the client has shown, or "".
func (b *Backend) User() string { return b.grant.user }

// resolveLogin finds what a JWT is addressed to, for a client that gives no other name.
func (rs *resolver) resolveLogin(a Address) (Target, *Error) {
	t, err := jwt.Parse(a.Name)
	if err != nil || len(t.Audiences) == 0 {
		return Target{}, errUnknown
	}
	aud := parseAudience(t.Audiences[0])
	if aud.app == "" {
		return rs.resolveID(Address{Name: aud.sandbox, Port: t.Port, Scope: a.Scope})
	}
	return Target{App: aud.app, Project: aud.project, Port: t.Port, Scope: a.Scope}, nil
}

// considerLogin finds the replicas of a large app that a JWT may open. For the whole app it draws from
// the pool of all that publish the port, and each that is drawn is judged by the request's credentials.
func (g *Gate) considerLogin(r *Request, a *app, key poolKey, c Credential) (outdated bool) {
	project, err := g.routes.Project(r.Target.Project)
	if err != nil || project.Keys == nil {
		return false
	}
	t, err := c.login.token()
	if err != nil {
		return false
	}
	key.token, key.mode = Credential{}, Probe
	for _, text := range t.Audiences {
		if aud := parseAudience(text); aud.app == "" {
			g.consider(r, aud.sandbox)
		} else if aud.app == r.Target.App {
			outdated = g.considerPool(r, a, key) || outdated
		}
	}
	return outdated
}

// LoginURL returns where the visitor of a request that was refused can sign in, or "", and the port that it asked for.
func (g *Gate) LoginURL(r *Request) (url string, port uint16) {
	row, err := g.routes.Sandbox(r.Target.Sandbox)
	if r.Target.App != "" {
		row, err = g.apps.sample(r.Target.App, func(*catalog.Sandbox) bool { return true })
	}
	if err != nil {
		return "", 0
	}
	project, err := g.routes.Project(row.Project)
	if err != nil || project.Keys == nil {
		return "", 0
	}
	return project.LoginURL, r.portOf(row)
}
