package client

import (
	"context"
	"net/http"
)

// A Domain is a base domain that sandboxes are served under.
type Domain struct {
	Name    string   `json:"name"`
	Dialect string   `json:"dialect,omitempty"` // native (the default), e2b, daytona, tensorlake, fly or agent-sandbox
	Origins []string `json:"origins"`           // sites that may embed or call its sandboxes
	// Project is the only one whose sandboxes the domain serves. It is empty for a shared domain, and a write that names none keeps it.
	Project string `json:"project,omitempty"`
}

// A Host is a custom host name for one port of a sandbox or an app.
type Host struct {
	Name    string `json:"name"`
	Sandbox string `json:"sandbox,omitempty"` // set either Sandbox or App
	App     string `json:"app,omitempty"`
	Port    int    `json:"port"`
	// Domain is the only one whose sandboxes the host leads to. If it is empty, the node fills it in.
	Domain string `json:"domain,omitempty"`
	// Project is likewise the only one, and likewise filled in.
	Project string `json:"project,omitempty"`
}

// Domains lists the domains, the mesh's first one first.
func (c *Client) Domains(ctx context.Context) ([]Domain, error) {
	list, err := call[struct{ Domains []Domain }](ctx, c, http.MethodGet, "/v1/domains", nil)
	return list.Domains, err
}

// PutDomain adds a domain, or replaces it.
func (c *Client) PutDomain(ctx context.Context, d Domain, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodPut, itemPath("domains", d.Name), d, opts...)
}

// DeleteDomain removes a domain. One that serves sandboxes is a [CodeConflict], unless [Force] is given.
func (c *Client) DeleteDomain(ctx context.Context, name string, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodDelete, itemPath("domains", name), nil, opts...)
}

// Hosts lists the custom host names.
func (c *Client) Hosts(ctx context.Context) ([]Host, error) {
	return listAll[Host](ctx, c, "hosts", nil)
}

// PutHost adds a custom host name, or replaces it.
func (c *Client) PutHost(ctx context.Context, h Host, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodPut, itemPath("hosts", h.Name), h, opts...)
}

// DeleteHost removes a custom host name.
func (c *Client) DeleteHost(ctx context.Context, name string, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodDelete, itemPath("hosts", name), nil, opts...)
}
