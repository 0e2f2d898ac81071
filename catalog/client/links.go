package client

import (
	"context"
	"net/http"
	"net/url"
	"time"
)

// A Link admits the bearer of a token to one port, until it expires or its sandbox is deleted.
type Link struct {
	TokenSHA256 string `json:"token_sha256"` // names the link
	Sandbox     string `json:"sandbox"`
	Port        int    `json:"port"`    // 0 is all
	Expires     int64  `json:"expires"` // Unix milliseconds
	Label       string `json:"label,omitempty"`
}

// A NewLink is a link with its secret, which the node does not keep.
type NewLink struct {
	Link
	Token   string `json:"token"`
	URL     string `json:"url"`      // carries the token in its query
	HostURL string `json:"host_url"` // carries it in its host name
	Spread
}

// linkRequest is the body that makes or extends a link.
type linkRequest struct {
	Sandbox string `json:"sandbox,omitempty"`
	Port    int    `json:"port,omitempty"`
	TTL     int64  `json:"ttl,omitempty"`
}

// seconds rounds away from zero, so that only a zero ttl asks for the default.
func seconds(ttl time.Duration) int64 {
	if ttl < 0 {
		return int64((ttl - time.Second + 1) / time.Second)
	}
	return int64((ttl + time.Second - 1) / time.Second)
}

// CreateLink makes a link that lasts for ttl, or for the node's default if ttl is 0.
func (c *Client) CreateLink(ctx context.Context, sandbox string, port int, ttl time.Duration, opts ...Option) (NewLink, error) {
	return call[NewLink](ctx, c, http.MethodPost, "/v1/links", linkRequest{sandbox, port, seconds(ttl)}, opts...)
}

// CreateLabelledLink is like [Client.CreateLink], but the link has a label, which may be empty, and port 0 opens all ports.
func (c *Client) CreateLabelledLink(ctx context.Context, sandbox string, port int, label string, ttl time.Duration, opts ...Option) (NewLink, error) {
	return call[NewLink](ctx, c, http.MethodPost, "/v1/links", struct {
		linkRequest
		Port  int    `json:"port"`
		Label string `json:"label,omitempty"`
	}{linkRequest{Sandbox: sandbox, TTL: seconds(ttl)}, port, label}, opts...)
}

// ExtendLink makes a link expire ttl from now.
func (c *Client) ExtendLink(ctx context.Context, tokenSHA256 string, ttl time.Duration, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodPatch, itemPath("links", tokenSHA256), linkRequest{TTL: seconds(ttl)}, opts...)
}

// DeleteLink revokes a link, and ends the streams that it admitted.
func (c *Client) DeleteLink(ctx context.Context, tokenSHA256 string, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodDelete, itemPath("links", tokenSHA256), nil, opts...)
}

// Links lists the links of one sandbox, or of all if sandbox is empty.
func (c *Client) Links(ctx context.Context, sandbox string) ([]Link, error) {
	query := url.Values{}
	if sandbox != "" {
		query.Set("sandbox", sandbox)
	}
	return listAll[Link](ctx, c, "links", query)
}
