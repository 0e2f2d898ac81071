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
}

// CreateAPIKey makes a key. It works only on the socket of a control node.
func (c *Client) CreateAPIKey(ctx context.Context, name string, readOnly bool) (APIKey, error) {
	return call[APIKey](ctx, c, http.MethodPost, "/v1/apikeys", APIKey{Name: name, ReadOnly: readOnly})
}

// APIKeys lists the keys. It works only on a socket.
func (c *Client) APIKeys(ctx context.Context) ([]APIKey, error) {
	return listAll[APIKey](ctx, c, "apikeys", nil)
}

// DeleteAPIKey revokes a key. It works only on the socket of a control node.
func (c *Client) DeleteAPIKey(ctx context.Context, name string) error {
	return c.Do(ctx, http.MethodDelete, itemPath("apikeys", name), nil, nil)
}
