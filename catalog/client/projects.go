package client

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// A Project is a customer or a team.
type Project struct {
	Name         string   `json:"name"`
	Prefix       string   `json:"prefix,omitempty"` // its ids and apps begin with this, and no other project's may
	Workers      []string `json:"workers"`          // on which its keys may place; a final * stands for any ending
	Hosts        []string `json:"hosts"`            // the suffixes under which its keys may write custom hosts
	MaxSandboxes int64    `json:"max_sandboxes"`    // 0 is no limit
	AllowPublic  *bool    `json:"allow_public"`     // false makes all its ports private; nil is true

	JWTKeys  json.RawMessage `json:"jwt_keys,omitempty"`  // a JWK set of the public keys that sign its visitors' tokens
	LoginURL string          `json:"login_url,omitempty"` // where a browser gets such a token

	Egress *Egress `json:"egress,omitempty"` // must allow its sandboxes' connections too
}

// Projects lists the projects that have a row.
func (c *Client) Projects(ctx context.Context) ([]Project, error) {
	return listAll[Project](ctx, c, "projects", nil)
}

// Project reads a project.
func (c *Client) Project(ctx context.Context, name string) (Project, error) {
	return call[Project](ctx, c, http.MethodGet, itemPath("projects", name), nil)
}

// PutProject adds a project, or replaces it.
func (c *Client) PutProject(ctx context.Context, p Project, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodPut, itemPath("projects", p.Name), p, opts...)
}

// DeleteProject removes a project. One that anything names is a [CodeConflict].
func (c *Client) DeleteProject(ctx context.Context, name string, opts ...Option) (Spread, error) {
	return call[Spread](ctx, c, http.MethodDelete, itemPath("projects", name), nil, opts...)
}

// Scopes is a set of what an [APIKey] may do. It travels as an array of names.
type Scopes uint8

// The scopes.
const (
	ScopeRead  Scopes = 1 << iota // read sandboxes, links, hosts, events and usage
	ScopeShare                    // write links, touch, and change who may visit a sandbox
	ScopePlace                    // make all other writes of sandboxes and hosts
)

// scopeNames is indexed by a scope's bit.
var scopeNames = [...]string{"read", "share", "place"}

// ParseScopes reads names such as "read".
func ParseScopes(names ...string) (scopes Scopes, err error) {
	for _, name := range names {
		bit := slices.Index(scopeNames[:], name)
		if bit < 0 {
			return 0, fmt.Errorf("%.40q is no scope: use read, share or place", name)
		}
		scopes |= 1 << bit
	}
	return scopes, nil
}

// Names lists the scopes.
func (s Scopes) Names() []string {
	names := []string{}
	for bit, name := range scopeNames {
		if s&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	return names
}

func (s Scopes) String() string { return strings.Join(s.Names(), ",") }

// MarshalJSON writes an array of names.
func (s Scopes) MarshalJSON() ([]byte, error) { return json.Marshal(s.Names()) }

// UnmarshalJSON reads an array of names.
func (s *Scopes) UnmarshalJSON(data []byte) (err error) {
	var names []string
	if err = json.Unmarshal(data, &names); err == nil {
		*s, err = ParseScopes(names...)
	}
	return err
}
