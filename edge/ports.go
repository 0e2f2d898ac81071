package edge

import (
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
)

// IsPublic reports whether an edge lets a visitor without a credential use a port.
// The row has only one say in that: its domain's dialect and its project have the others.
func IsPublic(port catalog.Port, domain *catalog.Domain, project catalog.Project) bool {
	return dialect.PortPolicy(domain, port).Public && project.AllowPublic && port.Protocol != catalog.SSH
}
