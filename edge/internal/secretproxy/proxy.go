// Package secretproxy adds a sandbox's secrets to its requests, so that their values never reach a worker.
//
// A [Conn] is one TLS connection of one sandbox to one host. The edge ends it with a leaf from the egress
// CA, and has connections of its own to that host, which serve no other Conn. A secret goes only into a
// request whose Host is that host, over TLS that has proved to be that host's. Answers pass as they are:
// a redirect goes to the sandbox, which follows it, if its policy lets it, without the secret.
package secretproxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/edge/internal/accesslog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/httpproxy"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// maxSecrets bounds those that are kept unsealed.
const maxSecrets = 1 << 12

// ErrNoSecret refuses a host that none of the caller's secrets names. The edge opens no other.
var ErrNoSecret = gate.EgressRefused.At(gate.Edge, "none of the sandbox's secrets is for this host")

var errUnreadable = gate.NotReady.At(gate.Edge, "the edge cannot read the sandbox's policy or its secrets: try again")

// Config is what a Proxy needs.
type Config struct {
	Self    string // this node's name
	Catalog *catalog.Reader
	Routes  *routes.Cache
	Open    func(project, name string) (secrets.Secret, error)
	Leaf    func(host string) (*tls.Certificate, error)

	Lookup   func(ctx context.Context, host string) ([]netip.Addr, error)
	Dial     network.DialFunc
	Roots    *x509.CertPool               // nil is the system's
	OwnAddrs func() ([]netip.Addr, error) // which are never dialled
	Now      func() time.Time             // the wall clock, by which certificates are judged

	Web          *httpproxy.Proxy // spells errors
	Log          *accesslog.Log
	DisableHTTP2 bool
}

// A Proxy is safe for concurrent use.
type Proxy struct {
	cfg     Config
	secrets *routes.Memo[secretKey, secrets.Secret]
	members *routes.Memo[struct{}, policy.Members]
}

type secretKey struct{ project, name string }

// New returns a Proxy, which needs Apply for every batch of the change feed.
func New(cfg Config) *Proxy {
	p := &Proxy{cfg: cfg}
	p.secrets = routes.NewMemo(maxSecrets, nil, p.openSecret)
	p.members = routes.NewMemo(1, nil, func(struct{}) (policy.Members, error) {
		nodes, err := cfg.Catalog.Nodes()
		return catalog.MembersOf(nodes, cfg.Self), err
	})
	return p
}

// openSecret does not take a catalog that is being refilled for a deletion.
func (p *Proxy) openSecret(key secretKey) (secrets.Secret, error) {
	secret, err := p.cfg.Open(key.project, key.name)
	if errors.Is(err, catalog.ErrNotFound) {
		if ready, _ := p.cfg.Catalog.Ready(); !ready {
			return secret, catalog.ErrNotReady
		}
	}
	return secret, err
}

// Apply forgets what has changed.
func (p *Proxy) Apply(changes []catalog.Change) {
	for _, c := range changes {
		if secrets.Changed(c) {
			p.secrets.Clear()
		}
		if c.Table == catalog.Everything || c.Table == catalog.Nodes {
			p.members.Clear()
		}
	}
}

// A grant is what one version of the rows gives a Conn. It is never changed.
type grant struct {
	caller  *catalog.Sandbox
	judge   policy.Judge
	verdict policy.Verdict
	headers httpmsg.Header // with the secrets' values
}

// grantFor judges a caller's policy as its worker has, and collects its secrets for a host. Of two
// for one header, the one that the policy lists first counts. With a refusal, the grant says only what was known by then.
func (p *Proxy) grantFor(caller *catalog.Sandbox, host string, port uint16) (*grant, *gate.Error) {
	g := &grant{caller: caller}
	if caller.Egress.Policy == nil || port != secrets.Port {
		return g, ErrNoSecret
	}
	project, errProject := p.cfg.Routes.Project(caller.Project)
	worker, errWorker := p.cfg.Routes.Node(caller.Placement.Worker)
	members, errMembers := p.members.Get(struct{}{})
	if errors.Join(errProject, errWorker, errMembers) != nil {
		return g, errUnreadable
	}
	// What a worker's egress.private opens lies behind that worker. From an edge, no internal address is open.
	// Any tenant's change of a secret brings every Conn here, so nothing is parsed.
	g.judge = policy.Judge{Row: caller.Egress.Policy, Ceiling: project.Policy, Worker: policy.Worker{Networks: worker.Egress.Networks}, Members: members}
	g.verdict = g.judge.Host(host, port)
	if !g.verdict.Allowed {
		return g, gate.EgressRefused.At(gate.Edge, "%s", g.verdict)
	}
	for _, name := range caller.Egress.Policy.Secrets {
		secret, err := p.secrets.Get(secretKey{caller.Project, name})
		switch {
		case errors.Is(err, catalog.ErrNotFound):
		case err != nil:
			return g, errUnreadable
		case secret.Covers(host) && !g.headers.Has(secret.Header):
			g.headers.Add(secret.Header, secret.Prefix+secret.Value)
		}
	}
	if len(g.headers) == 0 {
		return g, ErrNoSecret
	}
	return g, nil
}
