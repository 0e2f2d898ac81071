package identity

import (
	"fmt"
	"strings"
)

// Roles is the set of jobs that a node's certificate grants it.
type Roles uint8

// The values are part of the certificate format.
const (
	Control Roles = 1 << iota // holds the mesh key; admits and removes nodes
	Edge                      // takes public traffic
	Worker                    // hosts sandboxes
)

// roleNames is indexed by a role's bit.
var roleNames = [...]string{"control", "edge", "worker"}

// ParseRoles reads a comma-separated list, such as "edge,worker".
func ParseRoles(list string) (Roles, error) {
	var roles Roles
	for word := range strings.SplitSeq(list, ",") {
		role := roleNamed(strings.TrimSpace(word))
		if role == 0 {
			return 0, fmt.Errorf("unknown role %q: use control, edge or worker", word)
		}
		roles |= role
	}
	return roles, nil
}

func roleNamed(word string) Roles {
	for bit, name := range roleNames {
		if strings.EqualFold(word, name) {
			return 1 << bit
		}
	}
	return 0
}

// Has reports whether r holds at least one of the wanted roles.
func (r Roles) Has(wanted Roles) bool { return r&wanted != 0 }

// Names lists the roles in alphabetical order.
func (r Roles) Names() []string {
	names := []string{}
	for bit, name := range roleNames {
		if r.Has(1 << bit) {
			names = append(names, name)
		}
	}
	return names
}

func (r Roles) String() string { return strings.Join(r.Names(), ",") }
