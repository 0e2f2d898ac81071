// Package confine lets a worker that runs hostile code write its own sandboxes, and no other row.
//
// A confined worker is read-only in gossip, so nothing that it signs changes a route. Its API still
// takes writes. A [Proxy] runs each on the worker's own catalog, rolls it back, and proposes the rows
// that changed to a writer. The writer's [Server] judges them by the certificate of the connection,
// and writes them as its own. It answers with the stored rows, which the worker keeps before it answers
// its client.
//
// Either catalog may be behind the other. So each edit names the version of the row on which it was
// made, and the writer takes it only on that version. Otherwise it sends what it holds, and the worker
// runs the write again. A PATCH therefore never puts back a column that a writer has changed since, and
// the verdict is always on the placement that the write replaces.
package confine

import (
	"encoding/json"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
)

// Topic names the call on the peer port, and the version of its format: a proposal, answered by an outcome, in JSON.
const Topic = "propose/1"

// The limits of one proposal. With them, both it and its outcome fit into one frame of the peer port.
const (
	maxEdits    = 10_000
	maxProposal = 4 << 20
	maxRowBytes = 3 << 20 // in the outcome; the worker syncs to get the rest
)

// maxProposals bounds one worker's proposals that are under way, at both ends.
const maxProposals = 64

// A proposal is one transaction: all its edits are made, or none.
type proposal struct {
	Edits []edit `json:"edits"`
	Redo  bool   `json:"redo,omitempty"` // they repeat what every writer has lost; see [Proxy.Redo]
}

// An edit is a [catalog.Edit] as it travels. With neither a sandbox nor a link, it is a delete.
type edit struct {
	catalog.Ref
	Existed bool   `json:"existed,omitempty"`
	Base    string `json:"base,omitempty"`

	// Sandbox is a [catalog.SandboxRow]. The writer decodes it over the row that it holds,
	// so a worker that is a release behind keeps the columns that it does not know.
	Sandbox json.RawMessage `json:"sandbox,omitempty"`
	Named   []string        `json:"named,omitempty"`
	Lost    []loss          `json:"lost,omitempty"` // the claims that the sandbox gives up
	Link    *link           `json:"link,omitempty"`
}

// A loss is a [catalog.Loss] that is no contest.
type loss struct {
	Port  uint16 `json:"port"`
	Rival string `json:"rival,omitempty"`
}

type link struct {
	Sandbox string `json:"sandbox"`
	Port    int64  `json:"port"`
	Expires int64  `json:"expires"` // Unix milliseconds
	Label   string `json:"label,omitempty"`
}

// An outcome is a writer's answer. With neither Error nor Stale, the edits are on its disk.
type outcome struct {
	Error *client.Error `json:"error,omitempty"`
	Stale bool          `json:"stale,omitempty"` // an edit was made on another version than the writer's

	Rows     [][]byte          `json:"rows,omitempty"` // the edited rows and those that they displaced, as the writer stores them
	More     bool              `json:"more,omitempty"` // they did not all fit
	Stamps   []catalog.Stamp   `json:"stamps,omitempty"`
	Versions map[string]string `json:"versions,omitempty"` // of the sandboxes that were put
}

// refs lists the rows that the verdict depends on.
func (p proposal) refs() (refs []catalog.Ref) {
	for _, e := range p.Edits {
		if e.Link != nil {
			refs = append(refs, catalog.Ref{Table: catalog.Sandboxes, Key: e.Link.Sandbox})
		}
		refs = append(refs, e.Ref)
	}
	return refs
}
