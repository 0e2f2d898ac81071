package gate

import "strings"

// ServesOthersUnder reports whether a host name that is the domain, or lies under it, may lead
// elsewhere than to the target's sandbox or app. While the catalog cannot say, that may be so.
func (g *Gate) ServesOthersUnder(domain string, t *Target) bool {
	domains, err := g.routes.Domains()
	if err != nil {
		return true
	}
	for _, d := range domains.All() {
		if parent, ok := strings.CutSuffix(d.Name, domain); ok && (parent == "" || strings.HasSuffix(parent, ".")) {
			return true
		}
	}
	owners, err := g.routes.HostOwners()
	owner, used := owners[domain]
	return err != nil || used && (owner.Sandbox != t.Sandbox || owner.App != t.App)
}
