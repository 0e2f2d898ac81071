package gate

import "github.com/sandmesh/sandmesh/edge/internal/routes"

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
