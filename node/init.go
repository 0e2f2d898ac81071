package node

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/typed"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
)

// InitOptions describes a new mesh and its first node.
type InitOptions struct {
	Setup
	Roles   string // must hold control; empty is "control,edge,worker"
	Domain  string // the base domain of the sandboxes' URLs
	Dialect string // one of [Dialects]; empty is native
}

// Dialects lists the ways in which a domain can spell URLs, tokens and errors.
func Dialects() []string {
	return []string{"native", "e2b", "daytona", "tensorlake", "fly", "agent-sandbox"}
}

// Init founds a mesh. It never overwrites a node: with the same options again
// it changes nothing and returns false, and with others it fails.
func Init(ctx context.Context, options InitOptions) (created bool, err error) {
	roles, err := identity.ParseRoles(cmp.Or(options.Roles, "control,edge,worker"))
	if err == nil && !roles.Has(identity.Control) {
		err = fmt.Errorf("the first node admits the others, so it needs control: use control,%s", roles)
	}
	if err != nil {
		return false, &OptionError{"roles", err}
	}
	var domain catalog.Domain
	if domain.Name, err = parseDomain(options.Domain); err != nil {
		return false, &OptionError{"domain", err}
	}
	if domain.Dialect, err = ParseDialect(options.Dialect); err != nil {
		return false, err
	}
	site, err := options.check("roles="+roles.String(), "domain="+domain.Name, "dialect="+domain.Dialect)
	if err != nil {
		return false, err
	}
	if site.config.OutboundOnly {
		return false, &OptionError{"set", enrol.OnlyWorkers(roles)}
	}
	return site.build(func() (*identity.Self, []byte, error) {
		authority, err := identity.NewAuthority()
		if err != nil {
			return nil, nil, err
		}
		self, err := authority.Enrol(identity.Grant{Name: site.name, Roles: roles})
		if err != nil {
			return nil, nil, err
		}
		caPEM, err := found(ctx, site.dir, self, domain)
		return self, caPEM, err
	})
}

// ParseDialect returns the one of [Dialects] that a user means.
func ParseDialect(name string) (string, error) {
	dialect := cmp.Or(strings.ToLower(strings.TrimSpace(name)), "native")
	if !slices.Contains(Dialects(), dialect) {
		guess, _ := typed.Nearest(dialect, Dialects())
		return "", &OptionError{"dialect", fmt.Errorf("%q is not one of %s; did you mean %q?", name, strings.Join(Dialects(), ", "), guess)}
	}
	return dialect, nil
}

// maxDomain leaves room for a sandbox's label in the 253 characters of a host name.
const maxDomain = 253 - 64

// parseDomain also takes a domain as its DNS record spells it: *.example.com.
func parseDomain(text string) (string, error) {
	name := strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "*."), ".")
	_, notAddr := netip.ParseAddr(name)
	valid := notAddr != nil && len(name) <= maxDomain
	for part := range strings.SplitSeq(name, ".") {
		label, err := config.ParseLabel(part)
		valid = valid && err == nil && label == part
	}
	if !valid {
		return "", fmt.Errorf("%q is not a domain name, such as sandboxes.example.com: give no scheme, port or path, and at most %d characters", text, maxDomain)
	}
	return name, nil
}

// found writes a new mesh's first rows.
func found(ctx context.Context, dir datadir.Dir, self *identity.Self, domain catalog.Domain) (caPEM []byte, err error) {
	secrets, caPEM, err := certadmin.FoundingSecrets(self, time.Now())
	if err != nil {
		return nil, err
	}
	store, err := catalog.Open(catalog.Config{Path: dir.Path(datadir.CatalogFile), Self: self, Founder: true})
	if err != nil {
		return nil, err
	}
	defer store.Close()
	if err := store.RaiseLevel(ctx); err != nil {
		return nil, err
	}
	insert := catalog.Statement{SQL: "INSERT INTO domains (name, dialect) VALUES (?, ?)", Args: []any{domain.Name, domain.Dialect}}
	if _, err := store.Exec(ctx, insert); err != nil {
		return nil, err
	}
	for _, secret := range secrets {
		if err := store.PutRecord(ctx, secret); err != nil {
			return nil, err
		}
	}
	return caPEM, nil
}
