package gate

import (
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
)

// Prefix returns how the ids of a domain's project begin. A shared domain has no prefix.
func (g *Gate) Prefix(domain *catalog.Domain) (string, *Error) {
	if domain.Project == "" {
		return "", nil
	}
	project, err := g.routes.Project(domain.Project)
	if err != nil {
		return "", lookupError(err)
	}
	return project.Prefix, nil
}

// projectOf returns the project of a backend's row, if the row may answer for the target at all.
//
// Writers keep the projects apart, but one that is cut off goes by old rows. So the edge checks again.
func (a *authorizer) projectOf(t *Target, b *Backend) (*routes.Project, *Error) {
	name := b.Row.Project
	if b.Row.Misnamed || t.Project != "" && t.Project != name || b.Domain.Project != "" && b.Domain.Project != name {
		return nil, errUnknown
	}
	project, err := a.routes.Project(name)
	return project, lookupError(err)
}
