package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
)

// An Egress is a policy for what a sandbox may reach. In a write, the zero Egress removes the policy.
type Egress struct {
	Default string   `json:"default"`           // "deny" or "allow"
	Allow   []string `json:"allow,omitempty"`   // such as "pypi.org", "*.github.com", "github.com:22" or "198.51.100.0/24:5432"
	Deny    []string `json:"deny,omitempty"`    // wins over Allow
	Secrets []string `json:"secrets,omitempty"` // of the sandbox's project
	Mode    string   `json:"mode,omitempty"`    // "report" lets through, and logs, what the rules would refuse
}

// egressObject is an Egress without its JSON methods.
type egressObject Egress

// MarshalJSON writes an object, or null for the zero Egress.
func (e Egress) MarshalJSON() ([]byte, error) {
	if e.Default == "" && e.Mode == "" && e.Allow == nil && e.Deny == nil && e.Secrets == nil {
		return []byte("null"), nil
	}
	return json.Marshal(egressObject(e))
}

// ParseEgress reads a policy that a person wrote. Unlike [json.Unmarshal] it refuses a misspelled
// field and a missing default, either of which could leave a sandbox open. The node checks the rules.
func ParseEgress(text []byte) (*Egress, error) {
	dec := json.NewDecoder(bytes.NewReader(text))
	dec.DisallowUnknownFields()
	e := new(Egress)
	switch err := dec.Decode(e); {
	case err != nil:
		return nil, err
	case !json.Valid(text):
		return nil, errors.New("text follows the policy")
	case e.Default == "":
		return nil, errors.New(`default: is required: "deny" or "allow"`)
	}
	return e, nil
}

// A Verdict says whether a sandbox may open a connection, and why.
type Verdict struct {
	Allowed  bool     `json:"allowed"`
	Reported bool     `json:"reported,omitempty"` // allowed only because the policy is in report mode
	By       string   `json:"by"`                 // row, project, worker, internal or network
	Rule     string   `json:"rule,omitempty"`     // the entry that decided, or why none did
	Add      string   `json:"add,omitempty"`      // the entry of Allow that is missing
	Secrets  []string `json:"secrets,omitempty"`  // that an edge adds
	Detail   string   `json:"detail"`             // all this in a sentence
}

// ExplainEgress judges a connection from a sandbox to HOST:PORT. It sends nothing, and looks up no name.
func (c *Client) ExplainEgress(ctx context.Context, id, to string) (Verdict, error) {
	return call[Verdict](ctx, c, http.MethodGet, itemPath("sandboxes", id)+"/egress?to="+url.QueryEscape(to), nil)
}
