package edge

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
)

// A visit is what a request or raw stream asks for, and what it showed. It does not change once it is carried.
type visit struct {
	addr  dialect.Address
	id    string        // the sandbox meant; or else
	app   string        // the app
	host  *catalog.Host // the custom host that said so, if any
	creds []access.Credential

	raw bool // it wants the port's bytes, whatever the port speaks
	// vouched is the life of the sandbox for which the caller has checked access, if any.
	// Of such a visit's address only the port counts.
	vouched *catalog.Stamp
}

// A seat is a port of a row that admits a visit.
type seat struct {
	row    *catalog.Sandbox
	port   dialect.Port
	domain *dialect.Domain
	door   access.Door
	until  time.Time // when the link that admits it expires; zero if it needs none
}

func (s seat) speaksHTTP() bool {
	return s.port.Protocol != catalog.TCP && s.port.Protocol != catalog.SSH
}

// hostName drops the case, the port and the trailing dot.
func hostName(host string) string {
	if i := strings.LastIndexByte(host, ':'); i > strings.LastIndexByte(host, ']') {
		host = host[:i]
	}
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

// locate fills in what a host name means. For a bare server name, r is nil.
// Whatever it returns, the visit's address has a domain to spell an error with.
func (e *Edge) locate(v *visit, host string, r *http.Request) *fault {
	domains, err := e.routes.Domains()
	addr, spelled := domains.Locate(host, r)
	v.addr = addr
	if !e.synced.Load() {
		return notReady.at(hopEdge, "this edge has not synced its catalog yet: try again")
	}
	if err != nil {
		return e.lookupFault(err)
	}
	if spelled {
		for a := &addr; a != nil; a = a.Else {
			atHome := func(row *catalog.Sandbox) bool { _, ok := domains.Home(a, row); return ok }
			if err := e.identify(v, a.Name, atHome); !errors.Is(err, catalog.ErrNotFound) {
				v.addr = *a
				return e.lookupFault(err)
			}
		}
	}
	// A custom host comes second, so that none can take over a sandbox's own name.
	custom, err := e.routes.Host(host)
	switch {
	case errors.Is(err, catalog.ErrNotFound) && !spelled:
		return badHost.at(hopEdge, "this host name means no sandbox: use <port>-<id>.<domain>, or add it to the hosts table")
	case err != nil:
		return e.lookupFault(err)
	}
	v.id, v.app, v.host = custom.Sandbox, custom.App, &custom
	rows, f := e.rows(v)
	if f != nil {
		return f
	}
	domain, ok := domains.Of(rows[0])
	if !ok {
		return errUnknown()
	}
	v.addr = domain.Custom(v.id+v.app, custom.Port, r)
	return nil
}

// identify finds what has a name: a sandbox, else an app, else a link. It passes
// over rows that do not count, so that a name under one domain hides nothing under another.
func (e *Edge) identify(v *visit, name string, counts func(*catalog.Sandbox) bool) error {
	switch row, err := e.routes.Sandbox(name); {
	case err == nil && counts(row):
		v.id = name
		return nil
	case err != nil && !errors.Is(err, catalog.ErrNotFound):
		return err
	}
	switch rows, err := e.routes.Replicas(name); {
	case err == nil && slices.ContainsFunc(rows, counts):
		v.app = name
		return nil
	case err != nil && !errors.Is(err, catalog.ErrNotFound):
		return err
	}
	cred := access.NewCredential(access.Host, name)
	link, err := e.routes.Link(cred.Hash)
	if err == nil {
		v.id, v.creds = link.Sandbox, append(v.creds, cred)
	}
	return err
}

func (e *Edge) lookupFault(err error) *fault {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, catalog.ErrNotFound):
		return errUnknown()
	}
	e.cfg.Log.Warn("cannot read the catalog", "err", err)
	return notReady.at(hopEdge, "this edge cannot read its catalog: try again")
}

// rows returns the visit's sandbox, or its app's replicas.
func (e *Edge) rows(v *visit) ([]*catalog.Sandbox, *fault) {
	if v.app != "" {
		rows, err := e.routes.Replicas(v.app)
		return rows, e.lookupFault(err)
	}
	row, err := e.routes.Sandbox(v.id)
	return []*catalog.Sandbox{row}, e.lookupFault(err)
}

// seats returns at least one place that admits the visit.
func (e *Edge) seats(v *visit) ([]seat, *fault) {
	rows, f := e.rows(v)
	if f != nil {
		return nil, f
	}
	seats := make([]seat, 0, len(rows))
	for _, row := range rows {
		s, refusal := e.admit(v, row)
		if refusal == nil {
			seats = append(seats, s)
		} else if f == nil || f.code == unknownSandbox {
			f = refusal
		}
	}
	if len(seats) == 0 {
		return nil, f
	}
	return seats, nil
}

// admit judges a visit against one row. It is asked again of every open stream
// when the row changes. The token comes before all that would tell about the sandbox.
func (e *Edge) admit(v *visit, row *catalog.Sandbox) (seat, *fault) {
	domains, err := e.routes.Domains()
	if err != nil {
		return seat{}, e.lookupFault(err)
	}
	s := seat{row: row}
	var ok bool
	if v.vouched != nil {
		s.domain, ok = domains.Of(row)
		ok = ok && row.Life == *v.vouched
	} else {
		s.domain, ok = domains.Home(&v.addr, row)
	}
	if !ok || (v.app != "" && row.Access.App != v.app) {
		return seat{}, errUnknown()
	}

	number := v.addr.PortOf(row)
	port, published := row.Port(number)
	s.door = access.Door{Sandbox: row, Port: number, Public: row.Access.Public}
	if published {
		s.port = s.domain.Port(port)
		s.door.Public, s.door.NoLinks = s.port.Public, s.port.NoLinks
	}
	s.door.Public = v.vouched != nil || (s.door.Public && !v.addr.Private)

	var verdict access.Verdict
	switch verdict, s.until = access.Judge(s.door, v.creds, e.routes.Link, e.cfg.Now); {
	case verdict == access.TokenRequired:
		return seat{}, tokenRequired.at(hopEdge, "this port is private: send its token as X-Sandmesh-Token, or open a link to it")
	case verdict == access.TokenInvalid:
		return seat{}, tokenInvalid.at(hopEdge, "the token does not open this port: ask for the current token or a new link")
	case verdict == access.LinkExpired:
		return seat{}, linkExpired.at(hopEdge, "the link has expired: ask for a new one")
	case !published:
		return seat{}, errNotPublished(hopEdge, number)
	case v.raw && s.port.HTTPOnly:
		return seat{}, portNotPublished.at(hopEdge, "port %d is published for HTTP only", number)
	case !v.raw && !s.speaksHTTP():
		return seat{}, portNotPublished.at(hopEdge, "port %d is published for %s, not HTTP: use `sandmesh connect`", number, port.Protocol)
	}
	return s, nil
}

// sameSandbox reports whether a page's host leads to the visit's own sandbox or app.
func (e *Edge) sameSandbox(v *visit, host string) bool {
	var page visit
	return e.locate(&page, hostName(host), nil) == nil && !page.addr.Shared && page.id == v.id && page.app == v.app
}
