package lookup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip/membership"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// A write waits for all the members that it asks for allAnswersWait, which is a call to
	// the far side of the world. From then on one answer is enough, up to firstAnswerWait.
	allAnswersWait  = 1500 * time.Millisecond
	firstAnswerWait = 5 * time.Second

	// maxRowBytes keeps an answer within one frame of the peer port.
	maxRowBytes = 4 << 20
)

// A rowsAnswer is what a member holds of some rows.
//
// Routes are unsigned, so only a writer can give them. A read-only member names the lives
// that it holds, and the asker then waits until those reach it in the usual way.
type rowsAnswer struct {
	Rows  [][]byte `json:"rows,omitempty"` // as stored, tombstones included
	More  bool     `json:"more,omitempty"` // the rows did not all fit
	Lives lives    `json:"lives,omitempty"`
}

// lives holds the present life of some sandboxes, by id.
type lives map[string]catalog.Stamp

func (s *Service) answerRows(_ context.Context, refs []catalog.Ref) (answer rowsAnswer, err error) {
	if !s.Self.ReadOnly {
		answer.Rows, answer.More, err = s.reader.Export(refs, maxRowBytes)
		return answer, err
	}
	answer.Lives = lives{}
	for _, ref := range refs {
		sandbox, err := s.reader.Sandbox(ref.Key)
		if err == nil && ref.Table == catalog.Sandboxes {
			answer.Lives[ref.Key] = sandbox.Life
		} else if err != nil && !errors.Is(err, catalog.ErrNotFound) {
			return answer, err
		}
	}
	return answer, nil
}

// fetchFrom stores what one member holds of the rows.
func (s *Service) fetchFrom(ctx context.Context, member string, refs []catalog.Ref) (lives, error) {
	ctx, cancel := context.WithTimeout(ctx, firstAnswerWait)
	defer cancel()
	if len(refs) > maxBatch {
		return nil, s.Gossip.Sync.CatchUp(ctx, member)
	}
	answer, err := call[rowsAnswer](ctx, s, member, rowsTopic, refs)
	switch {
	case answer.More, errors.Is(err, peer.ErrUnknownCall): // the first release knows only syncs
		return nil, s.Gossip.Sync.CatchUp(ctx, member)
	case err != nil || len(answer.Rows) == 0:
		return answer.Lives, err
	}
	from, err := s.reader.Node(member)
	if err != nil {
		return nil, err
	}
	_, err = s.Gossip.Receiver.Merge(ctx, from.Member, answer.Rows)
	return nil, err
}

// Sandbox stores what the live edges and the named worker hold of an id that this node lacks,
// so that a write of it does not begin a new life beside one that is on its way.
//
// It fails if none of them answers, since a node that is cut off cannot tell a new id from one
// that it has missed. Only if none of them can write is there no such doubt.
func (s *Service) Sandbox(ctx context.Context, id, worker string) error {
	if len(id) > MaxKey {
		return nil // the write is about to be refused
	}
	members := s.others(func(m membership.Member) bool { return m.Roles.Has(identity.Edge) || m.Name == worker })
	answers := s.fetch(ctx, members, []catalog.Ref{{Table: catalog.Sandboxes, Key: id}})
	if len(answers) == 0 && slices.ContainsFunc(members, isWriter) {
		return noAnswer("this node has no sandbox %q, and cannot ask %s whether it exists: try again, or create it with If-None-Match: *", id, some(members))
	}
	if _, err := s.reader.Sandbox(id); !errors.Is(err, catalog.ErrNotFound) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, allAnswersWait)
	defer cancel()
	for member, theirs := range answers {
		if life, holds := theirs[id]; holds && !s.Gossip.Receiver.WaitFor(ctx, []catalog.Stamp{life}) {
			return noAnswer("%s holds a sandbox %q that has not reached this node: try again", member, id)
		}
	}
	return nil
}

// Rows stores what the live edges hold of some rows, before this node judges a confined worker's
// write of them. It fails if none answers. But an edge that is the last one live goes by its own
// catalog, or no worker could publish while one of two edges is down.
func (s *Service) Rows(ctx context.Context, refs []catalog.Ref) error {
	edges := s.others(func(m membership.Member) bool { return m.Roles.Has(identity.Edge) && isWriter(m) })
	alone := s.Self.Roles.Has(identity.Edge) && !slices.ContainsFunc(edges, func(m membership.Member) bool { return m.Live })
	if len(edges) == 0 || alone || len(s.fetch(ctx, edges, refs)) > 0 {
		return nil
	}
	return noAnswer("it cannot ask %s where the row is placed", some(edges))
}

func (s *Service) others(wanted func(membership.Member) bool) []membership.Member {
	return slices.DeleteFunc(s.Gossip.Members.List(), func(m membership.Member) bool { return m.Name == s.Self.Name || !wanted(m) })
}

func isWriter(m membership.Member) bool { return !m.ReadOnly }

// fetch asks the live ones among the members at once, and returns the answers by member.
func (s *Service) fetch(ctx context.Context, members []membership.Member, refs []catalog.Ref) map[string]lives {
	type outcome struct {
		member string
		lives  lives
		err    error
	}
	var askers sync.WaitGroup
	defer askers.Wait()
	ctx, cancel := context.WithTimeout(ctx, firstAnswerWait)
	defer cancel()
	outcomes, open := make(chan outcome, len(members)), 0
	for _, m := range members {
		if m.Live {
			open++
			askers.Go(func() {
				theirs, err := s.rows.ask(ctx, m.Name, refs)
				outcomes <- outcome{m.Name, theirs, err}
			})
		}
	}
	answers, patience := map[string]lives{}, time.After(allAnswersWait)
	for open > 0 && (patience != nil || len(answers) == 0) {
		select {
		case o := <-outcomes:
			open--
			if o.err == nil {
				answers[o.member] = o.lives
			}
		case <-patience:
			patience = nil
		}
	}
	return answers
}

func noAnswer(format string, args ...any) error {
	return &client.Error{Code: client.CodeCutOff, Message: fmt.Sprintf(format, args...)}
}

// some names a few of the members.
func some(members []membership.Member) string {
	const maxNamed = 3
	var names []string
	for _, m := range members[:min(len(members), maxNamed)] {
		names = append(names, m.Name)
	}
	if len(members) > maxNamed {
		names = append(names, "any other edge")
	}
	return strings.Join(names, " or ")
}
