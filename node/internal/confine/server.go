package confine

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/lookup"
)

// MaxServed bounds the proposals that a writer works on at once, from all workers.
const MaxServed = 16 * maxProposals

// ServerConfig is what a [Server] needs.
type ServerConfig struct {
	Store *catalog.Store
	// CatchUp stores what the edges hold of some rows. It fails if this node must not go by its own catalog.
	CatchUp func(context.Context, []catalog.Ref) error

	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Server makes, on a writer, the writes that confined workers may make.
type Server struct {
	ServerConfig
	reader   *catalog.Reader
	hosts    *hostCache
	outcomes *prometheus.CounterVec
	warnings rate.Sometimes // a hostile worker must not fill the log

	mu   sync.Mutex
	open map[identity.Key]int // proposals under way, so that one worker cannot take all of MaxServed
}

// NewServer returns a server.
func NewServer(c ServerConfig) *Server {
	return &Server{
		ServerConfig: c, reader: c.Store.Reader(), hosts: newHostCache(c.Store),
		open: map[identity.Key]int{}, warnings: rate.Sometimes{First: 10, Interval: time.Second},
		outcomes: promauto.With(c.Metrics).NewCounterVec(prometheus.CounterOpts{
			Name: "sandmesh_node_proposals_total", Help: "Writes that confined workers proposed, by outcome: written, stale, or the code of the refusal.",
		}, []string{"outcome"}),
	}
}

// errStale rolls back a proposal that was made on another version of a row.
var errStale = errors.New("stale")

// Serve answers a call of [Topic]. From is the certificate of the connection; nothing in the request says who is asking.
func (s *Server) Serve(ctx context.Context, from identity.Member, request []byte) []byte {
	out, err := s.serve(ctx, from, request)
	switch {
	case err != nil:
		out = outcome{Error: api.Refusal(err)}
		s.outcomes.WithLabelValues(out.Error.Code).Inc()
	case out.Stale:
		s.outcomes.WithLabelValues("stale").Inc()
	default:
		s.outcomes.WithLabelValues("written").Inc()
	}
	if client.HasCode(err, client.CodeForbidden) {
		s.warnings.Do(func() { s.Log.Warn("refused a confined worker's write", "worker", from.Name, "err", err) })
	}
	reply, _ := json.Marshal(out) // strings and numbers always marshal
	return reply
}

func (s *Server) serve(ctx context.Context, from identity.Member, request []byte) (outcome, error) {
	switch {
	case !from.Confined:
		return outcome{}, catalog.ErrReadOnly
	case !s.Store.Ready():
		return outcome{}, catalog.ErrNotReady
	case !s.enter(from.Key):
		return outcome{}, catalog.ErrBusy
	}
	defer s.leave(from.Key)
	p, err := parseProposal(request)
	if err != nil {
		return outcome{}, err
	}
	if slices.ContainsFunc(p.Edits, func(e edit) bool { return e.Table != catalog.Sandboxes && e.Table != catalog.Links }) {
		return outcome{}, forbidden(from.Name, "it cannot write hosts or domains, nor projects")
	}
	if !s.changesOnlyState(p) {
		if err := s.CatchUp(ctx, p.refs()); err != nil {
			return outcome{}, err
		}
	}
	rivals, err := s.findRivals(ctx, from.Name, p)
	if err != nil {
		return outcome{}, err
	}
	result, err := s.Store.Update(ctx, func(tx *catalog.Tx) error {
		if err := checkBases(tx, p); err != nil {
			return err
		}
		for i, e := range p.Edits {
			if err := apply(tx, from.Grant, e, rivals[i], p.Redo); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil && !errors.Is(err, errStale) {
		return outcome{}, err
	}
	// The deletes of a sandbox's links have stamps too, so there may be more stamps than edits.
	out := outcome{Stale: err != nil, Stamps: result.Stamps[max(0, len(result.Stamps)-maxEdits):], Versions: result.Versions}
	// A row that came without those which it displaced would look contested on the worker, until the push arrived.
	refs := p.refs()
	for _, id := range result.Displaced {
		refs = append(refs, catalog.Ref{Table: catalog.Sandboxes, Key: id})
	}
	if out.Rows, out.More, err = s.reader.Export(refs, maxRowBytes); err != nil {
		out.More = true // the write stands, and a sync brings the rows
	}
	return out, nil
}

func (s *Server) enter(worker identity.Key) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open[worker] == maxProposals {
		return false
	}
	s.open[worker]++
	return true
}

func (s *Server) leave(worker identity.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[worker]--
	if s.open[worker] == 0 {
		delete(s.open, worker)
	}
}

func parseProposal(request []byte) (p proposal, err error) {
	if len(request) > maxProposal {
		return p, errTooLarge
	}
	// The edits are counted first, as values of no size: a million empty ones would decode to 100 MB.
	var head struct {
		Edits []struct{} `json:"edits"`
	}
	if json.Unmarshal(request, &head) == nil && len(head.Edits) > maxEdits {
		return p, errTooLarge
	}
	if err := decodeStrictly(request, &p); err != nil {
		return p, err
	}
	writes := len(p.Edits)
	for _, e := range p.Edits {
		writes += len(e.Lost)
	}
	if writes > maxEdits {
		return p, errTooLarge
	}
	if slices.ContainsFunc(p.refs(), func(ref catalog.Ref) bool { return len(ref.Key) > lookup.MaxKey }) {
		return p, &catalog.FieldError{Field: "key", Reason: "is too long"}
	}
	return p, nil
}

var errTooLarge = fmt.Errorf("%w: one write of a confined worker may change %d rows and %d MiB; split it", catalog.ErrTooLarge, maxEdits, maxProposal>>20)

// decodeStrictly refuses a field that this build does not know, since it may be a restriction.
func decodeStrictly(data []byte, v any) error {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	if err := dec.Decode(v); err != nil {
		return &client.Error{Code: client.CodeNoWriter, Message: fmt.Sprintf("it cannot read the write, and may need an upgrade: %.200v", err)}
	}
	return nil
}

// over returns the row that an edit of a sandbox makes of the old one.
func (e edit) over(old catalog.SandboxRow) (catalog.SandboxRow, error) {
	next := old
	next.SSHKeys = slices.Clone(old.SSHKeys) // decoding reuses the array
	err := decodeStrictly(e.Sandbox, &next)
	next.ID, next.ETag = e.Key, old.ETag
	return next, err
}

// changesOnlyState reports whether a proposal only pauses or wakes sandboxes.
//
// That needs no word from the edges. If a row has moved unknown to this node, the move has
// the higher generation and wins over the whole placement. So a visitor waits for one call
// fewer, and sandboxes go on sleeping and waking in a region that is cut off.
func (s *Server) changesOnlyState(p proposal) bool {
	for _, e := range p.Edits {
		old, err := s.reader.Row(e.Key)
		if err != nil || e.Table != catalog.Sandboxes || e.Sandbox == nil || e.Base != old.ETag || len(e.Lost) > 0 {
			return false
		}
		next, err := e.over(old)
		next.State = old.State
		if err != nil || !reflect.DeepEqual(next, old) || slices.ContainsFunc(e.Named, func(column string) bool { return column != "state" }) {
			return false
		}
	}
	return true
}

// checkBases fails unless each sandbox is at the version on which it was edited. It comes
// before all the edits, since one that takes a target writes to the row that it displaces.
//
// A sandbox is edited once, or deleted and then created. Its rivals were found for just that.
func checkBases(tx *catalog.Tx, p proposal) error {
	deleted := map[string]bool{} // of those that are edited so far
	for _, e := range p.Edits {
		if e.Table != catalog.Sandboxes {
			continue
		}
		wasDeleted, again := deleted[e.Key]
		deleted[e.Key] = e.Sandbox == nil
		if again && (!wasDeleted || e.Base != "") {
			return &catalog.FieldError{Field: "edits", Reason: fmt.Sprintf("write sandbox %q twice", e.Key)}
		}
		old, err := tx.Sandbox(e.Key)
		if err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return err
		}
		if !again && old.ETag != e.Base {
			return errStale
		}
	}
	return nil
}

// apply judges one edit and makes it.
func apply(tx *catalog.Tx, from identity.Grant, e edit, r rivals, redo bool) error {
	if e.Table == catalog.Links {
		return applyLink(tx, from, e, r)
	}
	worker := from.Name
	old, err := tx.Sandbox(e.Key)
	if err != nil && !errors.Is(err, catalog.ErrNotFound) {
		return err
	}
	if err != nil && e.Sandbox == nil {
		return errStale
	}
	write := sandboxWrite{id: e.Key, project: from.Project, redo: redo, rivals: r}
	if err == nil {
		write.old = &old
	}
	if e.Sandbox == nil {
		if err := judgeSandbox(worker, write); err != nil {
			return err
		}
		return tx.DeleteSandbox(e.Key)
	}
	next, err := e.over(old)
	if err != nil {
		return err
	}
	next.Project = cmp.Or(next.Project, old.Project, from.Project)
	write.next = &next
	if err := judgeSandbox(worker, write); err != nil {
		return err
	}
	// What is stored is judged too. It differs if the id has a row that this build does not serve, and so does not show.
	if next, err = tx.PutSandbox(next, e.Named...); err != nil {
		return err
	}
	for _, l := range e.Lost {
		if err := tx.Displace(e.Key, catalog.Loss{Port: l.Port, Rival: l.Rival}); err != nil {
			return err
		}
	}
	return judgeSandbox(worker, write)
}

func applyLink(tx *catalog.Tx, from identity.Grant, e edit, r rivals) error {
	old, err := tx.Link(e.Key)
	if err != nil && !errors.Is(err, catalog.ErrNotFound) {
		return err
	}
	existed := err == nil
	if existed != e.Existed { // so that extending a link never brings back one that was revoked
		return errStale
	}
	var ids []string
	write := linkWrite{project: from.Project}
	if existed {
		ids = append(ids, old.Sandbox)
	} else {
		write.shadowed = r.shadowed
	}
	if e.Link != nil {
		ids = append(ids, e.Link.Sandbox)
	}
	for _, id := range ids {
		sandbox, err := tx.Sandbox(id)
		if errors.Is(err, catalog.ErrNotFound) {
			return errStale
		} else if err != nil {
			return err
		}
		write.sandboxes = append(write.sandboxes, sandbox)
	}
	if err := judgeLink(from.Name, write); err != nil {
		return err
	}
	if e.Link == nil {
		return tx.DeleteLink(e.Key)
	}
	return tx.PutLink(catalog.Link{TokenSHA256: e.Key, Sandbox: e.Link.Sandbox, Port: e.Link.Port, Expires: time.UnixMilli(e.Link.Expires), Label: e.Link.Label})
}
