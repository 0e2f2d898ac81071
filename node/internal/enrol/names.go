package enrol

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/wait"
)

const (
	// maxDying is how long a newcomer waits for the mesh to notice that its predecessor is dead.
	// A container is restarted in less time than that takes.
	maxDying   = 20 * time.Second
	dyingPause = 250 * time.Millisecond
	// startTime is how long a node that was admitted and has no row yet is taken to be starting.
	startTime = 10 * time.Second
)

func nameTaken(name string) *Refusal {
	return &Refusal{"name_taken", fmt.Sprintf("the name %s is taken: choose another, or free it with `sandmesh nodes rm %[1]s`", name)}
}

// A holder is a key that has a name, and has not been removed.
type holder struct {
	key      identity.Key
	listed   bool      // it has a row
	admitted time.Time // by this node; known only of one that has no row
}

// rivals returns the keys other than the newcomer's that hold a name.
func (s *Server) rivals(name string, newcomer identity.Key) (holders []holder, _ error) {
	member, err := s.Members.Node(name)
	if err == nil {
		holders = append(holders, holder{key: member.Key, listed: true})
	} else if !errors.Is(err, catalog.ErrNotFound) {
		return nil, err
	}
	last, err := s.Store.admission(name)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if err == nil && last.key() != member.Key {
		removed, err := s.Members.Removed(last.key())
		if err != nil {
			return nil, err
		}
		if !removed {
			holders = append(holders, holder{key: last.key(), admitted: last.At})
		}
	}
	return slices.DeleteFunc(holders, func(h holder) bool { return h.key == newcomer }), nil
}

// succeeds reports whether a newcomer may take a name once its holders are dead: they are
// ephemeral, and came by the same invite. Whoever has that invite could have been them.
func (s *Server) succeeds(invite Invite, name string, holders []holder) bool {
	return len(holders) > 0 && invite.Ephemeral > 0 && name != s.Self.Name &&
		!slices.ContainsFunc(holders, func(h holder) bool { return s.Store.usedBy(invite, h.key) != name })
}

func (s *Server) anyAlive(name string, holders []holder) bool {
	return slices.ContainsFunc(holders, func(h holder) bool {
		if h.listed {
			return s.Live(name)
		}
		return s.Now().Sub(h.admitted).Abs() < startTime
	})
}

// awaitDeath gives the holders of a name that the newcomer may take some time to be found dead.
// It decides nothing, and runs outside the turn, so that other nodes join meanwhile.
func (s *Server) awaitDeath(ctx context.Context, invite Invite, name string, newcomer identity.Key) {
	ctx, cancel := context.WithTimeout(ctx, maxDying)
	defer cancel()
	for ok := true; ok; ok = wait.Sleep(ctx, dyingPause) {
		holders, err := s.rivals(name, newcomer)
		if err != nil || !s.succeeds(invite, name, holders) || !s.anyAlive(name, holders) {
			return
		}
	}
}

// holderAnswers calls the node that a newcomer is about to replace. Any member can disturb gossip's
// verdicts, and so can a firewall, but a removal is for good. It too runs outside the turn.
func (s *Server) holderAnswers(ctx context.Context, req request) bool {
	_, dead, err := s.judge(req)
	return err == nil && len(dead) > 0 && s.Answers(ctx, req.Name)
}

// replace removes the dead holders of a name, and gives their uses of the invite back.
func (s *Server) replace(ctx context.Context, invite Invite, name string, holders []holder) error {
	for _, h := range holders {
		if err := s.Remove(ctx, name, h.key); err != nil {
			return err
		}
		if err := s.Store.refund(invite, h.key); err != nil {
			return err
		}
	}
	return nil
}
