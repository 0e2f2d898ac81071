package egress

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/internal/logqueue"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/policy"
)

// overloadEvery is how often it is logged that a sandbox has too many connections.
const overloadEvery = 10 * time.Second

// The messages for what no rule refuses.
const (
	tooFast = "the sandbox starts connections or sends DNS queries too fast, so some are delayed or lost"
	tooMany = "the sandbox has too many open connections, so new ones are reset"
	noQUIC  = "refused: UDP port 443 is closed to a sandbox that has secrets or is denied a name; use TCP"
)

// An outboundLog counts and logs each connection when it ends, and each query or UDP flow that a policy objects to.
type outboundLog struct {
	worker  string
	recent  *logring.Ring
	file    *logqueue.Writer // nil without egress.log
	now     func() time.Time
	metrics *metrics
}

func newOutboundLog(config Config, m *metrics) *outboundLog {
	l := &outboundLog{worker: config.Worker, recent: config.Recent, now: config.Now, metrics: m}
	if config.Entries != nil {
		l.file = logqueue.New(config.Entries, func(lines int) { m.logDropped.Add(float64(lines)) })
	}
	return l
}

func (l *outboundLog) close() error {
	if l.file == nil {
		return nil
	}
	return l.file.Close()
}

func (l *outboundLog) connection(c *conn) {
	c.mu.Lock()
	e := logring.Entry{
		Protocol: "tcp", Address: c.to.Addr().String(), Port: c.to.Port(),
		BytesIn: c.in.Load(), BytesOut: c.out.Load(), DurationMillis: logring.Millis(time.Since(c.began)),
	}
	e.Host, _ = policy.Name(c.hello) // a malformed one is left out
	if c.hello == "" && len(c.names) > 0 {
		e.Host = c.names[0]
	}
	verdict, f := c.verdict, c.failure
	c.mu.Unlock()

	outcome := describe(&e, verdict)
	if f != nil {
		e.Error, e.Message, outcome = f.code, f.message, f.code
		if f.byPolicy() {
			e.Verdict = logring.Refused
		}
	}
	if isDummy(c.to.Addr()) {
		e.Address = ""
	}
	l.metrics.countConnection(outcome)
	l.add(c.box, &e)
}

// query takes a name that [policy.Name] has passed, or none.
func (l *outboundLog) query(box *sandbox, name string, v policy.Verdict) {
	e := logring.Entry{Protocol: "dns", Host: name}
	describe(&e, v)
	l.add(box, &e)
}

// datagram takes a message for a refusal that is not the verdict's.
func (l *outboundLog) datagram(box *sandbox, to netip.AddrPort, v policy.Verdict, message string) {
	e := logring.Entry{Protocol: "udp", Address: to.Addr().String(), Port: to.Port()}
	if names := box.answers.Names(to.Addr(), l.now()); len(names) > 0 {
		e.Host = names[0]
	}
	describe(&e, v)
	e.Message = cmp.Or(message, e.Message)
	l.add(box, &e)
}

func (l *outboundLog) overload(box *sandbox, message string) {
	l.add(box, &logring.Entry{Verdict: logring.Refused, Error: codeOverloaded, Message: message})
}

func describe(e *logring.Entry, v policy.Verdict) (outcome string) {
	e.Rule = v.Rule
	switch {
	case !v.Allowed:
		e.Verdict, e.Error, e.Message = logring.Refused, codeRefused, v.String()
		return codeRefused
	case v.Reported:
		e.Verdict, e.Message = logring.Reported, v.String()
		return outcomeReported
	}
	e.Verdict = logring.Allowed
	return outcomeAllowed
}

func (l *outboundLog) add(box *sandbox, e *logring.Entry) {
	e.Kind, e.Project, e.Sandbox, e.Worker = logring.Egress, box.project, box.id, l.worker
	if g := box.grant.Load(); g != nil {
		e.App = g.row.Access.App
	}
	l.recent.Add(e)
	if l.file != nil {
		_ = logring.WriteLine(l.file, l.now(), logring.Egress, *e) // the queue neither blocks nor fails
	}
}
