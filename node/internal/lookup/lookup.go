// Package lookup asks other members about rows, on behalf of a write.
//
// Before the write, it fetches what the edges hold of the rows concerned. Every write is pushed
// straight to the edges, so they have a row if anyone but its writer does. After the write, it
// asks a sandbox's worker whether it can serve the row.
//
// Both are calls on the peer port, with JSON in each direction.
package lookup

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// The topics carry their format's version.
const (
	rowsTopic    = "rows/1"    // a list of catalog.Ref, answered by a rowsAnswer
	targetsTopic = "targets/1" // a list of version, answered by a verdicts
)

// maxAnswering bounds the calls that a node answers at once, on each topic.
const maxAnswering = 256

// Config is what a [Service] needs.
type Config struct {
	Self   *identity.Self
	Store  *catalog.Store
	Gossip *gossip.Node // not yet running
	Prober probe.Prober // reaches this node's forwarder
}

// A Service is one node's end of the lookups: it asks, and it answers.
type Service struct {
	Config
	reader  *catalog.Reader
	rows    *batcher[catalog.Ref, lives]
	targets *batcher[version, verdicts]
}

// New returns a service, which answers once gossip runs.
func New(config Config) *Service {
	s := &Service{Config: config, reader: config.Store.Reader()}
	s.rows, s.targets = newBatcher(s.fetchFrom), newBatcher(s.askWorker)
	handle(s, rowsTopic, s.answerRows)
	handle(s, targetsTopic, s.answerTargets)
	return s
}

// Run waits until ctx ends, and then ends the calls that are under way.
func (s *Service) Run(ctx context.Context) {
	<-ctx.Done()
	s.rows.close()
	s.targets.close()
}

// A reply holds an answer, or why there is none.
type reply[A any] struct {
	Answer A      `json:"answer"`
	Error  string `json:"error,omitempty"`
}

func handle[Q, A any](s *Service, topic string, answer func(context.Context, []Q) (A, error)) {
	respond := func(ctx context.Context, request []byte) (a A, err error) {
		var questions []Q
		switch {
		case len(request) > maxRequest || json.Unmarshal(request, &questions) != nil || len(questions) > maxBatch:
			return a, fmt.Errorf("the request is no list of at most %d questions", maxBatch)
		case !s.Store.Ready():
			return a, catalog.ErrNotReady
		}
		return answer(ctx, questions)
	}
	s.Gossip.Calls.Handle(topic, maxAnswering, func(ctx context.Context, _ identity.Member, request []byte) []byte {
		a, err := respond(ctx, request)
		r := reply[A]{Answer: a}
		if err != nil {
			r = reply[A]{Error: err.Error()}
		}
		data, _ := json.Marshal(r) // strings and numbers always marshal
		return data
	})
}

const (
	// MaxKey is the length of the longest key of a public table, a DNS name.
	MaxKey = 253
	// maxRequest is more than a full batch of either kind takes, however its keys are escaped.
	maxRequest = maxBatch * 8 * MaxKey
)

func call[A, Q any](ctx context.Context, s *Service, member, topic string, questions []Q) (A, error) {
	var r reply[A]
	request, _ := json.Marshal(questions) // strings and numbers always marshal
	data, err := s.Gossip.Calls.Call(ctx, member, topic, request)
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	if err == nil && r.Error != "" {
		err = fmt.Errorf("%.200q", r.Error)
	}
	return r.Answer, err
}
