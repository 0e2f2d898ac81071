package confine

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// maxSearch is how long a write may wait for its turn and try one writer after another.
	maxSearch = 20 * time.Second
	// Until restartGrace has passed, a write that all the writers have failed tries them again
	// after each roundPause. That carries it over the restart of the only one.
	restartGrace = 5 * time.Second
	roundPause   = 250 * time.Millisecond
	// avoidFor is how long a writer that could not take a write is tried last.
	avoidFor = 30 * time.Second
)

// ProxyConfig is what a [Proxy] needs.
type ProxyConfig struct {
	Self   *identity.Self
	Region string
	Store  *catalog.Store
	Gossip *gossip.Node
	Log    *slog.Logger
}

// A Proxy takes the place of the catalog's Update and Exec on a confined worker.
type Proxy struct {
	ProxyConfig
	reader *catalog.Reader

	proposing chan struct{} // holds a token for each write under way
	// retrying is held by a write that was stale, until it ends. Of writes that contend for one row,
	// each round lets one through; so those that have lost take turns, and do not all lose again.
	retrying chan struct{}

	mu     sync.Mutex
	failed map[string]time.Time // when a writer last could not take a write
}

// NewProxy returns a proxy.
func NewProxy(c ProxyConfig) *Proxy {
	return &Proxy{
		ProxyConfig: c, reader: c.Store.Reader(), failed: map[string]time.Time{},
		proposing: make(chan struct{}, maxProposals), retrying: make(chan struct{}, 1),
	}
}

// Update is [catalog.Writer.Update] by way of a writer. It may call fn more than once.
func (p *Proxy) Update(ctx context.Context, fn func(*catalog.Tx) error) (catalog.Result, error) {
	return p.write(ctx, func() (catalog.Result, []catalog.Edit, error) { return p.Store.DryRun(ctx, fn) })
}

// Exec is [catalog.SQL.Exec] by way of a writer.
func (p *Proxy) Exec(ctx context.Context, statements ...catalog.Statement) (catalog.Result, error) {
	return p.write(ctx, func() (catalog.Result, []catalog.Edit, error) { return p.Store.DryExec(ctx, statements...) })
}

// Redo proposes an edit of [catalog.Replica.GiveUp], which is made on the writers' version of a sandbox and not on this node's.
//
// If the writer's rules forbid that change, as when another sandbox has taken the token since,
// the sandbox is deleted instead: it must not be served as it was, and nothing else would close it.
func (p *Proxy) Redo(ctx context.Context, e catalog.Edit) error {
	request, err := encodeProposal([]catalog.Edit{e}, true)
	if err != nil {
		return err
	}
	out, err := p.propose(ctx, &search{began: time.Now(), writers: p.writers()}, request)
	switch {
	case e.Sandbox != nil && out.Error != nil && isFinal(out.Error):
		p.Log.Error("a lost change that closed a sandbox cannot be made again, so the sandbox is deleted: publish it anew", "sandbox", e.Key, "err", err)
		return p.Redo(ctx, catalog.Edit{Ref: e.Ref, Existed: true, Base: e.Base})
	case err != nil:
		return fmt.Errorf("close sandbox %q again: %w", e.Key, err)
	case !out.Stale:
		p.Log.Warn("every writer had lost a change that closed a sandbox, and one has made it again", "sandbox", e.Key)
	}
	return nil
}

// isFinal reports whether any writer would refuse a write, at any time.
func isFinal(refusal *client.Error) bool {
	return slices.Contains([]string{client.CodeForbidden, client.CodeInvalid, client.CodeConflict}, refusal.Code)
}

// A search is one write's way through the writers.
type search struct {
	began   time.Time
	writers []string // that are left to try, best first
	why     error    // the best writer did not take the write
	stale   []byte   // the proposal that writers[0] last found stale
}

func (p *Proxy) write(ctx context.Context, dryRun func() (catalog.Result, []catalog.Edit, error)) (catalog.Result, error) {
	s := search{began: time.Now()}
	for attempt := 0; ; attempt++ {
		if attempt == 1 {
			if err := s.acquire(ctx, p.retrying); err != nil {
				return catalog.Result{}, err
			}
			defer func() { <-p.retrying }()
		}
		result, edits, err := dryRun()
		if err != nil || len(edits) == 0 {
			return result, err
		}
		request, err := encodeProposal(edits, false)
		if err != nil {
			return catalog.Result{}, err
		}
		if attempt == 0 {
			s.writers = p.writers()
		}
		out, err := p.propose(ctx, &s, request)
		if err != nil {
			return catalog.Result{}, err
		}
		if !out.Stale {
			maps.Copy(result.Versions, out.Versions)
			result.Stamps, result.Cursor = out.Stamps, p.Store.Cursor()
			return result, nil
		}
	}
}

func (s *search) acquire(ctx context.Context, slots chan<- struct{}) error {
	select {
	case slots <- struct{}{}:
		return nil
	case <-time.After(maxSearch - time.Since(s.began)):
		return catalog.ErrBusy
	case <-ctx.Done():
		return ctx.Err()
	}
}

func encodeProposal(edits []catalog.Edit, redo bool) ([]byte, error) {
	if len(edits) > maxEdits {
		return nil, errTooLarge
	}
	p := proposal{Redo: redo}
	for _, e := range edits {
		next := edit{Ref: e.Ref, Existed: e.Existed, Base: e.Base, Named: e.Named}
		if e.Sandbox != nil {
			next.Sandbox, _ = json.Marshal(e.Sandbox) // strings and numbers always marshal
		}
		for _, l := range e.Lost {
			next.Lost = append(next.Lost, loss{l.Port, l.Rival})
		}
		if l := e.Link; l != nil {
			next.Link = &link{l.Sandbox, l.Port, l.Expires.UnixMilli(), l.Label}
		}
		p.Edits = append(p.Edits, next)
	}
	request, _ := json.Marshal(p) // as above
	if len(request) > maxProposal {
		return nil, errTooLarge
	}
	return request, nil
}

// propose returns the outcome of the first writer that takes the request, and stores its rows.
func (p *Proxy) propose(ctx context.Context, s *search, request []byte) (outcome, error) {
	if err := s.acquire(ctx, p.proposing); err != nil {
		return outcome{}, err
	}
	defer func() { <-p.proposing }()

	// If the writer's rows changed nothing here, it is the writer that is behind.
	if bytes.Equal(request, s.stale) {
		p.pass(s, errors.New("it has not received the version of the row that this node holds"))
	}
	for p.advance(ctx, s) {
		writer := s.writers[0]
		out, err := p.call(ctx, writer, request)
		switch {
		case errors.Is(err, peer.ErrNoReply):
			// Another writer must not be tried: the write may have been made, and running it again could make it twice.
			p.pass(s, err)
			return out, &client.Error{Code: client.CodeOutcomeUnknown, Message: fmt.Sprintf("%s may or may not have made the write: read the row to see (%v)", writer, err)}
		case ctx.Err() != nil && err != nil:
			return out, ctx.Err()
		case err != nil:
			p.pass(s, err)
		case out.Error != nil && isWritersOwn(out.Error):
			p.pass(s, out.Error)
		case out.Error != nil:
			return out, out.Error
		case out.Stale:
			s.stale = request
			return out, p.keep(ctx, writer, out)
		default:
			if err := p.keep(ctx, writer, out); err != nil {
				return out, &client.Error{Code: client.CodeInternal, Message: fmt.Sprintf("%s has made the write, but this node cannot store it yet: %v", writer, err)}
			}
			return out, nil
		}
	}
	if len(s.writers) > 0 && s.why == nil {
		return outcome{}, catalog.ErrBusy
	}
	why := cmp.Or(s.why, errors.New("none is live: see `sandmesh nodes`"))
	return outcome{}, &client.Error{Code: client.CodeNoWriter, Message: fmt.Sprintf("%s is a confined worker, and no writer takes its write: %v", p.Self.Name, why)}
}

// advance reports whether the search has a writer to try, if need be by beginning another round.
func (p *Proxy) advance(ctx context.Context, s *search) bool {
	if len(s.writers) == 0 && s.why != nil && time.Since(s.began) < restartGrace && wait.Sleep(ctx, roundPause) {
		s.writers = p.writers()
	}
	return len(s.writers) > 0 && time.Since(s.began) < maxSearch
}

// isWritersOwn reports whether a refusal is about the writer and not the write, so that another may take it.
func isWritersOwn(refusal *client.Error) bool {
	return slices.Contains([]string{
		client.CodeNotReady, client.CodeBusy, client.CodeLocked, client.CodeDiskFull, client.CodeCutOff, client.CodeNoWriter,
	}, refusal.Code)
}

func (p *Proxy) call(ctx context.Context, writer string, request []byte) (out outcome, err error) {
	reply, err := p.Gossip.Calls.Call(ctx, writer, Topic, request)
	switch {
	case errors.Is(err, peer.ErrUnknownCall):
		return out, errors.New("it needs an upgrade")
	case errors.Is(err, peer.ErrBusy):
		return out, errors.New("it is busy, or has yet to learn who was removed while it was down")
	case err == nil && json.Unmarshal(reply, &out) != nil:
		return out, peer.ErrNoReply
	}
	return out, err
}

// keep stores a writer's rows, so that this node reads its own writes.
func (p *Proxy) keep(ctx context.Context, writer string, out outcome) error {
	if out.More {
		return p.Gossip.Sync.CatchUp(ctx, writer)
	}
	from, err := p.reader.Node(writer)
	if err != nil {
		return fmt.Errorf("read the member %s: %w", writer, err)
	}
	_, err = p.Gossip.Receiver.Merge(ctx, from.Member, out.Rows)
	return err
}

// pass moves on from the writer that is being tried.
func (p *Proxy) pass(s *search, why error) {
	writer := s.writers[0]
	s.writers, s.stale = s.writers[1:], nil
	if s.why == nil {
		s.why = fmt.Errorf("%s: %w", writer, why)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failed[writer] = time.Now()
}

// writers lists the live writers. This region's edges and control nodes come first,
// then the others by their round trips, and last those that have failed lately.
func (p *Proxy) writers() (names []string) {
	members := slices.DeleteFunc(p.Gossip.Members.List(), func(m membership.Member) bool { return m.ReadOnly || !m.Live })
	distance := map[string]time.Duration{}
	for _, m := range members {
		distance[m.Name] = cmp.Or(m.RTT, time.Second)
		if !m.Roles.Has(identity.Edge|identity.Control) || !p.inRegion(m.Name) { // there may be a thousand of the others
			distance[m.Name] += time.Minute
		}
	}
	p.mu.Lock()
	maps.DeleteFunc(p.failed, func(_ string, at time.Time) bool { return time.Since(at) > avoidFor })
	for name := range p.failed {
		distance[name] += time.Hour
	}
	p.mu.Unlock()
	slices.SortStableFunc(members, func(a, b membership.Member) int { return cmp.Compare(distance[a.Name], distance[b.Name]) })
	for _, m := range members {
		names = append(names, m.Name)
	}
	return names
}

func (p *Proxy) inRegion(name string) bool {
	node, err := p.reader.Node(name)
	return err == nil && node.Region == p.Region
}
