package node

import (
	"context"
	"time"

	"github.com/sandmesh/sandmesh/node/internal/doctor"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// A Finding is the outcome of one of [Doctor]'s checks.
type Finding struct {
	Check   string `json:"check"`
	Verdict string `json:"verdict"` // ok, warn or fail
	Detail  string `json:"detail"`
	Fix     string `json:"fix,omitempty"` // what to do, unless the verdict is ok
}

// Failed reports whether something does not work, as against works less well than it could.
func (f Finding) Failed() bool { return f.Verdict == doctor.Fail }

// Doctor examines a node, its host, and its paths to its peers. The node need not be running.
func Doctor(ctx context.Context, options StatusOptions) (findings []Finding, err error) {
	p := doctor.Subject{Prober: probe.Prober{Network: networkOr(options.Network)}, Now: time.Now()}
	if p.Dir, p.Self, p.Config, err = load(options.Dir, options.Environ); err != nil {
		return nil, err
	}
	if p.Status, err = Status(ctx, options); err != nil {
		return nil, err
	}
	for _, f := range doctor.Examine(ctx, p) {
		findings = append(findings, Finding(f))
	}
	return findings, ctx.Err()
}
