package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/daemon"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
)

// JoinOptions describes a node that joins a mesh.
type JoinOptions struct {
	Setup
	Token   string          // from [Invite]
	Network network.Network // nil is the host's
}

// Join enrols a node with the control node that invited it. The node's private
// key never leaves its directory. Join is safe to repeat, after a failure or a success.
func Join(ctx context.Context, options JoinOptions) (created bool, err error) {
	token, err := enrol.ParseToken(options.Token)
	if err != nil {
		return false, err
	}
	site, err := options.check("mesh=" + token.Mesh.String())
	if err != nil {
		return false, err
	}
	return site.build(func() (*identity.Self, []byte, error) {
		key, err := identity.LoadOrCreateKey(string(site.dir))
		if err != nil {
			return nil, nil, err
		}
		welcome, err := enrol.Join(ctx, networkOr(options.Network).DialContext, token, site.name, key)
		if err != nil {
			return nil, nil, err
		}
		self, err := identity.NewSelf(key, welcome.Credentials)
		if err != nil {
			return nil, nil, fmt.Errorf("the control node's answer: %w", err)
		}
		if self.Mesh.ID != token.Mesh || self.Name != site.name {
			return nil, nil, errors.New("the control node's answer is for another mesh or name")
		}
		return self, welcome.CAPEM, daemon.SaveSeeds(site.dir, append([]netip.AddrPort{token.Addr}, welcome.Seeds...))
	})
}
