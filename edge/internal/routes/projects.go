package routes

import (
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/jwt"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// A Project is one version of a project's row, ready for use. It is never changed.
type Project struct {
	catalog.Project
	Keys   *jwt.Keys      // nil if it has none
	Policy *policy.Policy // its ceiling; likewise
}

func newProject(row catalog.Project) *Project {
	p := &Project{Project: row, Policy: row.Ceiling()}
	if row.JWTKeys != "" {
		p.Keys, _ = jwt.ParseKeys(row.JWTKeys) // a set that this build cannot read admits nobody
	}
	return p
}
