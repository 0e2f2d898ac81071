package dialect

import (
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// The mesh's own header and query parameter count in every dialect, so that
// `sandmesh link` and `sandmesh connect` work under every domain.
const (
	meshHeader = "X-Sandmesh-Token"
	meshQuery  = "sandmesh_token"
)

var nativeTokens = &Tokens{Headers: []string{meshHeader}, Bearer: true, Query: []QueryToken{{Name: meshQuery}}}

// native is sandmesh's own dialect: <port>-<id>, and no reserved ports.
type native struct{}

func (native) locate(label string, _ *httpmsg.Request) (Address, bool) { return portAndName(label) }

func (native) choice(r *httpmsg.Request) gate.Choice {
	return gate.Choice{
		PreferRegion:  routingHeader(r, "X-Sandmesh-Prefer-Region"),
		ForceRegion:   routingHeader(r, "X-Sandmesh-Force-Region"),
		PreferSandbox: routingHeader(r, "X-Sandmesh-Prefer-Sandbox"),
		ForceSandbox:  routingHeader(r, "X-Sandmesh-Force-Sandbox"),
	}
}

func (native) Tokens(uint16) *Tokens                   { return nativeTokens }
func (native) Port(p catalog.Port) gate.PortPolicy     { return gate.PortPolicy{Port: p} }
func (native) Blocks(uint16, *httpmsg.Request) bool    { return false }
func (native) OnlyLooks(uint16, *httpmsg.Request) bool { return false }
func (native) CORS(*httpmsg.Request) CORS              { return CORSPrivate }
func (native) Annotate(*httpmsg.Header, RequestInfo)   {}
func (native) Refuse(f Failure) (int, []byte)          { return f.Status, nil }
