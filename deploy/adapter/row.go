package adapter

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
	"strings"

	"github.com/sandmesh/sandmesh/catalog/client"
)

// A putBody is a whole row. A PUT keeps the restrictions that it leaves out, so
// they are named here even when empty: a label that is removed must lift its restriction.
type putBody struct {
	client.Sandbox
	TokenSHA256 *string         `json:"token_sha256,omitempty"` // nil keeps it
	AllowFrom   []string        `json:"allow_from"`
	RateLimit   int64           `json:"rate_limit"`
	Egress      json.RawMessage `json:"egress"`
	Network     *string         `json:"network"`
	Device      *string         `json:"device"`
}

// rowFor lays an object over its present row, if it has one. The columns that no label sets stay as they are.
func rowFor(o Object, owner string, present *client.Sandbox) putBody {
	old := cmp.Or(present, new(client.Sandbox))
	body := putBody{
		Sandbox: client.Sandbox{
			ID: o.ID, Project: o.Project, Domain: cmp.Or(o.Domain, old.Domain),
			State: client.Paused, Worker: o.Worker, Target: o.Target,
			Ports: o.Ports, Access: o.Access, App: o.App, IdleTimeout: o.IdleTimeout, Wake: o.Wake,
			SSHKeys: old.SSHKeys, MaxConnections: old.MaxConnections, Labels: client.Labels{},
		},
		AllowFrom: o.AllowFrom, RateLimit: o.RateLimit, Egress: o.Egress, Network: orNil(o.Network), Device: orNil(o.Device),
	}
	if o.State == Running {
		body.State = client.Running
	}
	for _, port := range o.Ports {
		body.AllPorts = body.AllPorts || port.Port == client.OtherPorts
	}

	maps.Copy(body.Labels, old.Labels)
	body.Labels[OwnerLabel], body.Labels[ObjectLabel], body.Labels[UIDLabel] = owner, o.Name, o.UID
	if o.TokenSHA256 != "" {
		body.TokenSHA256, body.Labels[tokenLabel] = &o.TokenSHA256, true
	} else if old.Labels[tokenLabel] != nil {
		body.TokenSHA256 = new("")
		delete(body.Labels, tokenLabel)
	}
	return body
}

func orNil(s string) *string {
	if s == "" {
		return nil
	}
	return &s
}

func sandboxPath(id string) string {
	return "/v1/sandboxes/" + strings.ReplaceAll(url.PathEscape(id), ".", "%2E")
}

// explain words the node's refusal for someone who wrote labels, and no row.
func explain(o Object, refusal *client.Error) error {
	column := refusal.Field
	if end := strings.IndexAny(column, ".["); end >= 0 {
		column = column[:end]
	}
	if parsers[column] != nil {
		return &LabelError{Label: Prefix + column, Problem: strings.TrimPrefix(refusal.Message, column+": "), cause: refusal}
	}
	if label := sharingLabel(o.Settings); label != "" && refusal.Code == client.CodeForbidden {
		return &LabelError{Label: label, cause: refusal, Problem: fmt.Sprintf(
			"a worker may set this only if it joined with `sandmesh invite --roles worker --project %s` (%s)", cmp.Or(o.Project, "default"), refusal.Message)}
	}
	return refusal
}

// sharingLabel returns a label by which a sandbox shares in what is not its own, if one is set.
func sharingLabel(s Settings) string {
	var policy struct{ Secrets []string }
	_ = json.Unmarshal(s.Egress, &policy) // one that is absent or wrong names none
	switch {
	case s.App != "":
		return Prefix + "app"
	case s.Network != "":
		return Prefix + "network"
	case len(policy.Secrets) > 0:
		return Prefix + "egress"
	}
	return ""
}
