package catalog

import "context"

// A Table says what kind of row a [Change] is about.
type Table uint8

// The tables in the change feed. Their values are stored.
const (
	// Everything means that the reader missed changes and must forget all it has cached.
	Everything Table = iota
	Sandboxes        // keyed by id
	Domains          // keyed by name
	Hosts            // keyed by name
	Links            // keyed by token hash
	Nodes            // keyed by name; removals and drains too
	Records          // keyed by kind, a slash, and the record's key
	Events           // no rows: things that happened, keyed by a sandbox's id or a node's name

	// The feed shows these as Nodes.
	drains   // keyed by name
	removals // keyed by node key
)

// A Change is one entry of the change feed. It names a row to read again.
type Change struct {
	Cursor  int64
	Table   Table
	Key     string
	Deleted bool
	Event   string // in Events only: its type, such as idle or node_down
	Payload string // in Events only: a JSON object, or empty
}

// A Signal blocks until the feed may hold a change beyond the cursor, or ctx
// ends. It may return early. Calling it also tells the node that the service
// has acted on every change up to the cursor, so each service has its own
// Signal and follows the feed with it once.
type Signal func(ctx context.Context, cursor int64)
