package client

import (
	"context"
	"net/http"
	"net/url"
)

// A Secret is a header that the edges set on a sandbox's HTTPS requests to some hosts, if its [Egress] names it.
type Secret struct {
	Name    string   `json:"name"`
	Project string   `json:"project,omitempty"` // the key's own, or else default
	Hosts   []string `json:"hosts"`             // such as "api.openai.com" or "*.example.com"
	Header  string   `json:"header"`
	Prefix  string   `json:"prefix,omitempty"` // comes before the value, such as "Bearer "
	Value   string   `json:"value,omitempty"`  // needed in every write, and never read back

	// These are filled in by the node, and ignored in a write.
	Updated int64 `json:"updated,omitempty"` // Unix milliseconds
	Exposed bool  `json:"exposed,omitempty"` // a node that was removed since may know the value
}

func secretPath(project, name string) string {
	if project == "" {
		return itemPath("secrets", name)
	}
	return itemPath("secrets", name) + "?project=" + url.QueryEscape(project)
}

// Secrets lists the secrets of one project, or of all if it is empty, without their values.
func (c *Client) Secrets(ctx context.Context, project string) ([]Secret, error) {
	return listAll[Secret](ctx, c, "secrets", url.Values{"project": {project}})
}

// PutSecret adds a secret, or replaces it. It works on an edge or a control node.
func (c *Client) PutSecret(ctx context.Context, s Secret, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodPut, itemPath("secrets", s.Name), s, opts...)
}

// DeleteSecret removes a secret. With no project named, that is the key's own, or else default.
func (c *Client) DeleteSecret(ctx context.Context, project, name string, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodDelete, secretPath(project, name), nil, opts...)
}
