package dialect

import (
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// Private returns the address of a request that came by a private name. That lies under no domain, and is in the native dialect.
func Private(a gate.Address, r *httpmsg.Request) Address {
	return Address{Domain: Domain{Dialect: private{}}, Name: a.Name, Port: a.Port, Choice: native{}.choice(r)}
}

// private leaves a peer's cross-origin requests to the app, as they would be without the mesh.
type private struct{ native }

func (private) CORS(*httpmsg.Request) CORS { return CORSNever }

// Blocks reports whether the dialect of a sandbox's own domain keeps a request from its app.
func Blocks(home *catalog.Domain, port uint16, r *httpmsg.Request) bool {
	return named(home.Dialect).Blocks(port, r)
}
