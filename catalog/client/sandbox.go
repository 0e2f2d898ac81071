package client

import (
	"context"
	"net/http"
	"net/url"
	"strconv"
)

// Put publishes a sandbox, or replaces it whole. Repeating it changes nothing.
func (c *Client) Put(ctx context.Context, s Sandbox, opts ...Option) (Written, error) {
	return call[Written](ctx, c, http.MethodPut, itemPath("sandboxes", s.ID), s, opts...)
}

// Patch changes some fields of a sandbox.
func (c *Client) Patch(ctx context.Context, id string, p Patch, opts ...Option) (Written, error) {
	return call[Written](ctx, c, http.MethodPatch, itemPath("sandboxes", id), p, opts...)
}

// Get reads a sandbox as this node holds it.
func (c *Client) Get(ctx context.Context, id string) (Sandbox, error) {
	return call[Sandbox](ctx, c, http.MethodGet, itemPath("sandboxes", id), nil)
}

// Delete unpublishes a sandbox, and ends its links.
func (c *Client) Delete(ctx context.Context, id string, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodDelete, itemPath("sandboxes", id), nil, opts...)
}

// Touch counts as activity: it restarts the sandbox's idle clock.
func (c *Client) Touch(ctx context.Context, id string) error {
	return c.Do(ctx, http.MethodPost, itemPath("sandboxes", id)+"/touch", nil, nil)
}

// List reads one page of sandboxes.
func (c *Client) List(ctx context.Context, f Filter) (Page, error) {
	query := url.Values{}
	if f.Project != "" {
		query.Set("project", f.Project)
	}
	if f.Label != "" {
		query.Set("label", f.Label)
	}
	if f.Worker != "" {
		query.Set("worker", f.Worker)
	}
	if f.After != "" {
		query.Set("after", f.After)
	}
	if f.Limit != 0 {
		query.Set("limit", strconv.Itoa(f.Limit))
	}
	return call[Page](ctx, c, http.MethodGet, "/v1/sandboxes?"+query.Encode(), nil)
}

// Each calls visit for every sandbox that f selects, page by page. Events from
// the returned cursor on include every change that it may have missed.
func (c *Client) Each(ctx context.Context, f Filter, visit func(Sandbox) error) (cursor string, err error) {
	for {
		page, err := c.List(ctx, f)
		if err != nil {
			return "", err
		}
		if cursor == "" {
			cursor = page.Cursor
		}
		for _, s := range page.Sandboxes {
			if err := visit(s); err != nil {
				return "", err
			}
		}
		if page.Next == "" {
			return cursor, nil
		}
		f.After = page.Next
	}
}
