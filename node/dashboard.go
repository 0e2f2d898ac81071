package node

import (
	"context"
	"net/http"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node/internal/dashboard"
)

// SignInToDashboard asks a node, on its socket, for a URL that opens its dashboard.
func SignInToDashboard(ctx context.Context, socket *client.Client) (signIn dashboard.SignIn, err error) {
	err = socket.Do(ctx, http.MethodPost, dashboard.SignInPath, nil, &signIn)
	return signIn, err
}
