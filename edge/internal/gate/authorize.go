package gate

import (
	"errors"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
)

// fallbackPort is meant when neither the address nor the row names a port.
const fallbackPort = 8080

// A Mode is the way in which a client wants to use a port.
type Mode uint8

// The modes.
const (
	// HTTP sends requests that the edge reads, to a port that speaks HTTP.
	HTTP Mode = iota
	// TCP is a raw stream to a tcp port.
	TCP
	// Tunnel is a raw stream to any port. The edge sees no request inside it, so the client could tell
	// an HTTP app any Host and any X-Forwarded-For. Only the sandbox's own token opens such a port.
	Tunnel
	// SSH is a login at an ssh port. It needs a credential even where the port is public.
	SSH
	// Probe is an operator's look at any port. It needs no credential, and must move no bytes.
	Probe
)

// A Query is all that decides whether a client is admitted.
type Query struct {
	Target      Target
	Mode        Mode
	Private     bool // demands a credential even of a public port
	NoWake      bool // a paused sandbox is to say so, whatever its row
	Credentials []Credential
	Extension   Extension // of the link that the target was named by

	Client       netip.Addr // the visitor, behind any trusted proxies
	FromAnywhere bool       // passes over allow_from, for a question that admits nobody
}

// An Extension lets a link admit one client beyond its end. The adapter vouches for it.
type Extension struct {
	From time.Time // the link's end. If that has been changed since, the extension is void.
	To   time.Time
}

// A PortPolicy is a published port as its domain's dialect treats it. Public and Host may differ from the row's.
type PortPolicy struct {
	catalog.Port
	NoLinks  bool // no link to this one port admits
	HTTPOnly bool // no raw stream may reach it, as the edge must see each path
}

// SpeaksHTTP reports whether the app behind the port does.
func (p *PortPolicy) SpeaksHTTP() bool { return p.Protocol != catalog.TCP && p.Protocol != catalog.SSH }

// A Backend is a port of a row that admits a query.
type Backend struct {
	Row    *catalog.Sandbox
	Port   PortPolicy
	Domain *catalog.Domain

	project *routes.Project
	grant   grant
}

// Number returns the port's public number.
func (b *Backend) Number() uint16 { return b.Port.Port.Port }

// LinkLabel returns the label of the link that has admitted the client, or "".
func (b *Backend) LinkLabel() string { return b.grant.label }

// answers reports whether the sandbox runs, or would be woken.
func (b *Backend) answers() bool { return !b.Row.Placement.Paused || b.Port.Wake }

// A grant is what an admission rests on besides the row. The zero grant rests on nothing else, and does not expire.
type grant struct {
	link    string // its key in the catalog
	label   string // the link's
	expires time.Time
	user    string // the sub of a JWT
}

// An authorizer judges one query against one row. It knows nothing of requests, replicas or
// leases, so that the first admission and every later check of a lease cannot differ.
type authorizer struct {
	cfg    *Config
	routes *routes.Cache
	logins *logins
}

// Authorize finds the backends that admit a request, and fails unless there is one. The adapter
// may look at them, and at what they make of its credentials, before it goes on to [Gate.Do].
func (g *Gate) Authorize(r *Request) *Error {
	r.epoch, r.backends, r.refusal, r.partial = g.routes.Epoch(), r.backends[:0], errUnknown, false
	switch refusal := g.authorizer.checkHost(&r.Target); {
	case refusal != nil:
		r.refusal = refusal
	case r.Target.App == "":
		g.consider(r, r.Target.Sandbox)
	default:
		g.considerReplicas(r)
	}
	r.authorized = len(r.backends) > 0
	if !r.authorized {
		return r.refusal
	}
	if r.latest.Row == nil {
		r.latest = r.backends[0]
	}
	return nil
}

// checkHost refuses a target whose custom host has changed since it was resolved. A name is
// resolved once, and its request may be authorized many times, as after a cut or a wake.
func (a *authorizer) checkHost(t *Target) *Error {
	if t.Host == nil {
		return nil
	}
	now, err := a.routes.Host(t.Host.Name)
	if err == nil && *now != *t.Host {
		return errUnknown
	}
	return lookupError(err)
}

// consider adds a sandbox to the request's backends if it admits the request, or else notes why not.
// It reports whether the sandbox is gone, or no longer a replica of the target's app.
func (g *Gate) consider(r *Request, id string) (gone bool) {
	if r.hasBackend(id) {
		return false
	}
	row, err := g.routes.Sandbox(id)
	if err != nil {
		r.refuse(lookupError(err))
		return errors.Is(err, catalog.ErrNotFound)
	}
	if b, refusal := g.authorizer.admit(&r.Query, row); refusal != nil {
		r.refuse(refusal)
	} else {
		r.backends = append(r.backends, b)
	}
	return r.Target.App != "" && row.Access.App != r.Target.App
}

// admit is the one rule of access: it judges a query against a row, at the start and after each
// change. The credentials come before all that would tell a stranger about the sandbox.
func (a *authorizer) admit(q *Query, row *catalog.Sandbox) (Backend, *Error) {
	domains, err := a.routes.Domains()
	if err != nil {
		return Backend{}, lookupError(err)
	}
	b := Backend{Row: row, Domain: domains.Of(row)}
	if !q.Target.Scope.covers(b.Domain) || (q.Target.App != "" && row.Access.App != q.Target.App) {
		return Backend{}, errUnknown
	}
	if q.fromPeer() && q.Target.Network != NetworkOf(row) {
		return Backend{}, errUnknown
	}

	project, refusal := a.projectOf(&q.Target, &b)
	if refusal != nil {
		return Backend{}, refusal
	}

	if !q.comesFromAllowed(row) {
		return Backend{}, errAddressNotAllowed
	}
	b.project = project

	number := q.portOf(row)
	port, published := row.Port(number)
	published = published && number != 0
	if published {
		b.Port = a.cfg.PortPolicy(b.Domain, port)
		b.Port.Wake = b.Port.Wake && !q.NoWake
	} else {
		b.Port.Port = catalog.Port{Port: number, Public: row.Access.Public}
	}

	b.Port.Public = b.Port.Public && project.AllowPublic

	listed := slices.ContainsFunc(q.Credentials, func(c Credential) bool { return c.countsUnder(b.Domain) && c.isListedBy(row) })
	public := b.Port.Public && !q.Private && q.Mode != SSH
	switch {
	case q.Mode == Probe, q.fromPeer():
	case q.Target.ByLink:
		b.grant, refusal = a.checkLink(q.Target.link, &b, q.Extension)
	case !public && !listed:
		b.grant, refusal = a.checkLinks(q.Credentials, &b)
	}
	if project.Keys != nil && !q.Target.ByLink {
		refusal = a.logins.withLogin(q.Credentials, &b, refusal)
	}
	if refusal == nil && published && !q.fromPeer() && isInternal(row, port) {
		refusal = errInternal(number)
	}
	if refusal == nil {
		refusal = checkMode(q.Mode, &b.Port, published, listed)
	}
	if refusal != nil {
		return Backend{}, refusal
	}
	// A paused sandbox is not dialled, and waking it may give it a new target.
	if _, lost := row.Lost(port.TargetPort); lost && !row.Placement.Paused {
		return Backend{}, errTargetTaken
	}
	return b, nil
}

// portOf returns the port that the query means on a sandbox. It is 0 for SSH to a sandbox without an ssh port.
func (q *Query) portOf(row *catalog.Sandbox) uint16 {
	if q.Target.Port != 0 {
		return q.Target.Port
	}
	for _, p := range row.Access.Ports {
		if !p.Internal && (q.Mode != SSH || p.Protocol == catalog.SSH) {
			return p.Port
		}
	}
	if q.Mode == SSH {
		return 0
	}
	return fallbackPort
}

// checkLinks looks among the credentials for the link to the backend that lasts longest.
// If there is none, the refusal is the one that says most. A link that cannot be read outranks
// all others, because it might have admitted the client.
func (a *authorizer) checkLinks(credentials []Credential, b *Backend) (best grant, refusal *Error) {
	refusal = errTokenRequired
	for _, c := range credentials {
		if !c.countsUnder(b.Domain) {
			continue
		}
		found, err := grant{}, errTokenInvalid
		if c.kind == token {
			found, err = a.checkLink(c.digest, b, Extension{})
		}
		switch {
		case err == nil && found.expires.After(best.expires):
			best = found
		case err != nil && refusal.Code != NotReady && (err != errTokenInvalid || refusal == errTokenRequired):
			refusal = err
		}
	}
	if best.link != "" {
		return best, nil
	}
	return grant{}, refusal
}

func (a *authorizer) checkLink(digest routes.Digest, b *Backend, e Extension) (grant, *Error) {
	link, err := a.routes.Link(digest)
	if link.Expires.Equal(e.From) && e.To.After(e.From) {
		link.Expires = e.To
	}
	switch {
	case err != nil && !errors.Is(err, catalog.ErrNotFound):
		return grant{}, lookupError(err)
	case err != nil, link.Sandbox != b.Row.ID, link.Life != b.Row.Life, link.Port != catalog.AllPorts && (link.Port != int64(b.Number()) || b.Port.NoLinks):
		return grant{}, errTokenInvalid
	case !a.cfg.Now().Before(link.Expires):
		return grant{}, errLinkExpired
	}
	return grant{link: link.TokenSHA256, label: link.Label, expires: link.Expires}, nil
}

// checkMode says why an admitted client cannot use a port in that mode. owner means that it has shown a credential that the row lists.
func checkMode(mode Mode, p *PortPolicy, published, owner bool) *Error {
	number := p.Port.Port
	switch {
	case mode == SSH && (!published || p.Protocol != catalog.SSH):
		return PortNotPublished.At(Edge, `the sandbox has no such port with "protocol": "ssh"`)
	case !published:
		return errNotPublished(Edge, number)
	case mode == HTTP && !p.SpeaksHTTP():
		return PortNotPublished.At(Edge, "port %d is published for %s, not HTTP: use `sandmesh connect`", number, p.Protocol)
	case mode == HTTP, mode == Probe:
		return nil
	case p.HTTPOnly:
		return PortNotPublished.At(Edge, "port %d is published for HTTP only", number)
	case mode == TCP && p.Protocol != catalog.TCP:
		return PortNotPublished.At(Edge, "port %d is not published for tcp", number)
	case mode == Tunnel && p.SpeaksHTTP() && !owner:
		return PortNotPublished.At(Edge, "port %d is published for HTTP, so a tunnel to it needs the sandbox's own token: send that, or publish the port for tcp", number)
	}
	return nil
}

// OpensUntil returns how long one credential by itself would open a backend of an authorized request, if its port
// were private. That is the zero time if it would not, and later than any link's end if the row itself lists it.
func (g *Gate) OpensUntil(r *Request, c Credential) (until time.Time) {
	for i := range r.backends {
		b := &r.backends[i]
		if c.isListedBy(b.Row) {
			return time.UnixMilli(math.MaxInt64)
		}
		if found, _ := g.authorizer.checkLink(c.digest, b, Extension{}); found.expires.After(until) {
			until = found.expires
		}
		if found, _ := g.logins.checkLogins([]Credential{c}, b); found.expires.After(until) {
			until = found.expires
		}
	}
	return until
}

// Owns reports whether a token is that of an authorized request's sandbox, of a replica of its app,
// of any link, or a JWT for it. Such a token is none of the app's business. One that cannot be checked counts too.
func (g *Gate) Owns(r *Request, c Credential) bool {
	for i := range r.backends {
		if c.isListedBy(r.backends[i].Row) || c.addressedTo(&r.backends[i]) != nil {
			return true
		}
	}
	if r.Target.App != "" {
		if app, err := g.apps.get(r.Target.App); err == nil && len(app.byToken[c.digest]) > 0 {
			return true
		}
	}
	_, err := g.routes.Link(c.digest)
	return !errors.Is(err, catalog.ErrNotFound)
}
