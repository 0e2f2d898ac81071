// Package client is the Go client of a sandmesh node's API, and the types that
// the API exchanges. It imports only the standard library.
//
// On a node's own host, use [Local]. From elsewhere, give [New] the node's
// api.listen address and a key from `sandmesh apikey create`.
package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"time"
)

const (
	maxIdleConns    = 128 // enough that concurrent writers do not redial
	idleConnTimeout = time.Minute
	maxErrorBody    = 1 << 20 // an error may carry a row
)

// ServerName asks the api.listen of any edge or control node for a certificate from the mesh's CA, which
// is in ca.pem. With a node's name and a dot in front, it asks that node, of whatever role.
const ServerName = "api.sandmesh.internal"

// Config says how to reach a node. Set either Socket or URL.
type Config struct {
	Socket string      // path of api.sock
	URL    string      // of api.listen, such as https://ams-1.example.com:7901
	Key    string      // API key, for URL
	TLS    *tls.Config // for URL; nil trusts the system's roots

	// Dial opens "unix" and "tcp" connections; nil uses the host's network.
	Dial func(ctx context.Context, network, addr string) (net.Conn, error)
}

// A Client talks to one node. It is safe for concurrent use.
type Client struct {
	base      string
	key       string
	transport *http.Transport
}

// Local returns a client of the node whose data directory is dir.
func Local(dir string) *Client { return New(Config{Socket: filepath.Join(dir, "api.sock")}) }

// New returns a client. It connects when first used.
func New(config Config) *Client {
	dial := config.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	c := &Client{base: strings.TrimSuffix(config.URL, "/"), key: strings.TrimSpace(config.Key)}
	c.transport = &http.Transport{
		DialContext:         dial,
		TLSClientConfig:     config.TLS,
		MaxIdleConnsPerHost: maxIdleConns,
		IdleConnTimeout:     idleConnTimeout,
		DisableCompression:  true,
	}
	if config.Socket != "" {
		c.base = "http://sandmesh"
		c.transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dial(ctx, "unix", config.Socket)
		}
	}
	return c
}

// Close releases the connections that are not in use.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// An Option changes one write. [Wait], [Force], [IfMatch], [IfAbsent] and [IfNew] make them.
type Option func(request)

// A request keeps net/http out of the type of an [Option].
type request struct{ *http.Request }

// Wait makes a write answer once every live edge and the workers concerned act
// on it, or after limit with the rest in [Spread.Pending]. A sandbox that is stored but
// cannot be served is then an [Error], which has the row.
func Wait(limit time.Duration) Option {
	return func(r request) {
		query := r.URL.Query()
		query.Set("wait", limit.String())
		r.URL.RawQuery = query.Encode()
	}
}

// Force lets [Client.DeleteDomain] remove a domain that is in use. Its sandboxes stay, with no URL.
func Force() Option {
	return func(r request) {
		query := r.URL.Query()
		query.Set("force", "true")
		r.URL.RawQuery = query.Encode()
	}
}

// IfMatch makes a write of a sandbox fail with [CodePreconditionFailed] unless
// the node still holds that [Sandbox.Version].
func IfMatch(version string) Option {
	return func(r request) { r.Header.Set("If-Match", `"`+version+`"`) }
}

// IfAbsent makes [Client.Put] fail with [CodePreconditionFailed] if the node already holds the id.
// The node asks no other, so use it for an id that is known to be new.
func IfAbsent() Option {
	return func(r request) { r.Header.Set("If-None-Match", "*") }
}

// IfNew is like [IfAbsent], but a node that lacks the id first asks the edges and the worker for it.
func IfNew() Option {
	return func(r request) {
		IfAbsent()(r)
		r.Header.Set("X-Sandmesh-Ask-Peers", "true")
	}
}

// Do calls a route that has no method of its own. It sends in as JSON and
// decodes the answer into out; either may be nil. A refusal is an [*Error].
func (c *Client) Do(ctx context.Context, method, path string, in, out any, opts ...Option) error {
	resp, err := c.send(ctx, method, path, in, opts...)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	if out == nil {
		return nil
	}
	if err := unmarshalExact(data, out); err != nil {
		return fmt.Errorf("read the node's answer: %w", err)
	}
	return nil
}

func (c *Client) send(ctx context.Context, method, path string, in any, opts ...Option) (*http.Response, error) {
	if c.base == "" {
		return nil, errors.New("the client's Config names neither a Socket nor a URL")
	}
	var body io.Reader
	if in != nil {
		data, err := json.Marshal(in)
		if err != nil {
			return nil, fmt.Errorf("encode the request: %w", err)
		}
		body = bytes.NewReader(data)
	}
	req, err := http.NewRequestWithContext(ctx, method, c.base+path, body)
	if err != nil {
		return nil, err
	}
	if in != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	if c.key != "" {
		req.Header.Set("Authorization", "Bearer "+c.key)
	}
	for _, opt := range opts {
		opt(request{req})
	}
	resp, err := c.transport.RoundTrip(req)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoAnswer, err)
	}
	if resp.StatusCode >= http.StatusMultipleChoices {
		defer resp.Body.Close()
		return nil, readError(resp)
	}
	return resp, nil
}

func call[T any](ctx context.Context, c *Client, method, path string, in any, opts ...Option) (T, error) {
	var out T
	err := c.Do(ctx, method, path, in, &out, opts...)
	return out, err
}

// itemPath keeps any key, however wrong, inside its own path segment.
func itemPath(collection, key string) string {
	segment := url.PathEscape(key)
	if key == "." || key == ".." {
		segment = strings.Repeat("%2E", len(key))
	}
	return "/v1/" + collection + "/" + segment
}

// listAll reads every page of a collection, whose items stand under its own name.
func listAll[T any](ctx context.Context, c *Client, collection string, filter url.Values) ([]T, error) {
	all := []T{}
	query := url.Values{}
	maps.Copy(query, filter)
	for {
		page, err := call[map[string]json.RawMessage](ctx, c, http.MethodGet, "/v1/"+collection+"?"+query.Encode(), nil)
		if err != nil {
			return nil, err
		}
		var items []T
		if err := json.Unmarshal(page[collection], &items); err != nil {
			return nil, fmt.Errorf("read the list of %s: %w", collection, err)
		}
		all = append(all, items...)
		var next string
		if json.Unmarshal(page["next"], &next) != nil || next == "" {
			return all, nil
		}
		query.Set("after", next)
	}
}
