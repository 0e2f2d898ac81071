package routes

import (
	"strings"

	"github.com/sandmesh/sandmesh/catalog"
)

// A HostOwner is the sandbox or app that some custom hosts all lead to. It is empty if they differ.
type HostOwner struct{ Sandbox, App string }

// HostOwners gives, for each custom host and each domain above one, the owner of all the hosts at or under that name.
type HostOwners map[string]HostOwner

func newHostOwners(hosts []catalog.Host) HostOwners {
	owners := make(HostOwners)
	for _, h := range hosts {
		for name := h.Name; name != ""; _, name, _ = strings.Cut(name, ".") {
			owner := HostOwner{Sandbox: h.Sandbox, App: h.App}
			if earlier, ok := owners[name]; ok && earlier != owner {
				owner = HostOwner{}
			}
			owners[name] = owner
		}
	}
	return owners
}

// HostOwners reads all custom hosts after each change to one, so it is for what is rare. The result is shared.
func (c *Cache) HostOwners() (HostOwners, error) { return c.owners.Get(struct{}{}) }
