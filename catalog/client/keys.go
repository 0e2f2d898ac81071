package client

import (
	"context"
	"net/http"
)

// An APIKey admits its bearer to api.listen on every node.
type APIKey struct {
	Name     string `json:"name"`
	ReadOnly bool   `json:"read_only"`
	Created  int64  `json:"created,omitempty"` // Unix milliseconds
	Key      string `json:"key,omitempty"`     // only when it is made; the mesh keeps its hash

	Project string `json:"project,omitempty"` // the only one that it sees; empty for all
	Scopes  Scopes `json:"scopes,omitempty"`  // empty allows every route, or ScopeRead and ScopeShare in a project
	Expires int64  `json:"expires,omitempty"` // Unix milliseconds; 0 is never
}

// CreateAPIKey makes a key. It works only on the socket of a control node.
func (c *Client) CreateAPIKey(ctx context.Context, name string, readOnly bool) (APIKey, error) {
	return call[APIKey](ctx, c, http.MethodPost, "/v1/apikeys", APIKey{Name: name, ReadOnly: readOnly})
}

// CreateScopedAPIKey is like [Client.CreateAPIKey], for a key with a project, scopes or an expiry.
func (c *Client) CreateScopedAPIKey(ctx context.Context, key APIKey) (APIKey, error) {
	return call[APIKey](ctx, c, http.MethodPost, "/v1/apikeys", key)
}

// APIKeys lists the keys. It works only on a socket.
func (c *Client) APIKeys(ctx context.Context) ([]APIKey, error) {
	return listAll[APIKey](ctx, c, "apikeys", nil)
}

// DeleteAPIKey revokes a key. It works only on the socket of a control node.
func (c *Client) DeleteAPIKey(ctx context.Context, name string) error {
	return c.Do(ctx, http.MethodDelete, itemPath("apikeys", name), nil, nil)
}
