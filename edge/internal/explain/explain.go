// Package explain walks the path of a URL for an operator, with the code that requests take.
package explain

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// explainDial is how long a bare connection to the worker may take.
const explainDial = 3 * time.Second

// An Explainer is the parts of an edge that a walk looks at.
type Explainer struct {
	Self   string // this node's name
	Gate   *gate.Gate
	Routes *routes.Cache
	Node   gate.Node
	Dial   func(ctx context.Context, worker catalog.Node) (net.Conn, error)
	Now    func() time.Time
	// Status says whether the edge can serve and whether it attracts clients, or else why not.
	Status func() (ready, healthy bool, reason string)
}

// A walk is a request's way, taken one step at a time. Unlike an
// error's message, what it reports may name addresses: it is for operators.
type walk struct {
	edge    *Explainer
	request *httpmsg.Request
	addr    dialect.Address
	target  gate.Target
	backend gate.Backend
	worker  catalog.Node
	refusal error // the forwarder's, if it concerns the app
}

// Explain walks the path of a URL up to a trial connection to the app. It sends
// the app no byte, wakes nothing, and needs no token.
func (e *Explainer) Explain(ctx context.Context, u *url.URL) client.Explanation {
	w := &walk{edge: e, request: &httpmsg.Request{Method: "GET", Host: u.Host, Target: u.RequestURI()}}
	x := client.Explanation{Edge: e.Self}
	for _, step := range []struct {
		name string
		take func(context.Context) (string, *gate.Error)
	}{
		{client.StepEdge, w.ready}, {client.StepHost, w.host}, {client.StepRow, w.row}, {client.StepAccess, w.access},
		{client.StepWorker, w.findWorker}, {client.StepBackhaul, w.backhaul}, {client.StepForwarder, w.forwarder}, {client.StepApp, w.app},
	} {
		began := time.Now()
		detail, err := step.take(ctx)
		taken := client.Step{Name: step.name, Millis: time.Since(began).Seconds() * 1000, Detail: detail}
		if err != nil {
			taken.Error, taken.Fix = string(err.Code), err.Message
		}
		x.Steps, x.Worker, x.OK = append(x.Steps, taken), w.worker.Name, err == nil
		if !x.OK {
			break
		}
	}
	return x
}

func (w *walk) ready(context.Context) (string, *gate.Error) {
	name := w.edge.Self
	ready, healthy, reason := w.edge.Status()
	switch {
	case !ready:
		return name + ": " + reason, gate.NotReady.At(gate.Edge, "see `sandmesh status` on %s", name)
	case !healthy:
		return name + " serves whoever comes, but is out of DNS and anycast: " + reason, nil
	}
	return name + " is serving", nil
}

func (w *walk) host(context.Context) (string, *gate.Error) {
	var err *gate.Error
	w.addr, w.target, err = dialect.Resolve(w.edge.Gate, w.request.Host, w.request)
	a, t, host := &w.addr, &w.target, dialect.HostName(w.request.Host)
	switch {
	case err != nil && err.Code != gate.UnknownSandbox: // which is for the next step to find
		return host + " is not <port>-<id> under one of the domains, and is no custom host", err
	case t.Host != nil:
		return fmt.Sprintf("%s is a custom host for port %d of %s", host, t.Port, t.Sandbox+t.App), nil
	case t.ByLink:
		return "a link's host name, under " + a.Domain.Name, nil
	case a.Port == 0:
		return fmt.Sprintf("the first port of %s, under %s", a.Name, a.Domain.Name), nil
	}
	return fmt.Sprintf("port %d of %s, under %s", a.Port, a.Name, a.Domain.Name), nil
}

// row picks the sandbox, or the replica that a visitor with the right token would get.
func (w *walk) row(context.Context) (string, *gate.Error) {
	e, t := w.edge, &w.target
	if t.Sandbox == "" && t.App == "" {
		// The name may be in use under another domain. If it is not, Rows says so.
		elsewhere, _ := e.Gate.Resolve(gate.Address{Name: w.addr.Name})
		t.Sandbox, t.App = elsewhere.Sandbox, elsewhere.App
	}
	rows, err := e.Gate.Rows(*t)
	if err != nil {
		return "this edge's catalog has no such sandbox, app or link", err
	}
	r := e.Gate.NewRequest(gate.Probe)
	defer r.Close()
	r.Target, r.Choice = *t, w.addr.Choice
	switch err := e.Gate.Authorize(r); {
	case err != nil && err.Code == gate.UnknownSandbox:
		return rows[0].ID + " is served only under " + rows[0].Access.Domain, gate.UnknownSandbox.At(gate.Edge, "use that domain, and see that it is in the domains table")
	case err != nil && err.Code == gate.TargetTaken && len(rows[0].Losses) > 0:
		return fmt.Sprintf("%s does not own %s: %s", rows[0].ID, rows[0].Placement.Target, rows[0].Losses[0]), err
	case err != nil:
		return fmt.Sprintf("%s publishes %v", rows[0].ID, listedPorts(rows[0])), err
	}
	w.backend = *cmp.Or(e.Gate.Best(r), r.Backend())

	row := w.backend.Row
	written := slices.MaxFunc([]catalog.Stamp{row.Placement.Version.Stamp, row.Access.Stamp, row.Settings.Stamp}, catalog.Stamp.Compare)
	age := max(0, e.Now().Sub(time.UnixMilli(int64(written.Clock>>16)))).Round(time.Second)
	detail := fmt.Sprintf("%s, generation %d, written %v ago", row.ID, row.Placement.Version.Generation, age)
	if t.App != "" {
		detail += fmt.Sprintf("; the best of %d replicas", len(rows))
	}
	switch {
	case row.Placement.Paused && w.backend.Port.Wake:
		return detail + ", is paused", gate.Paused.At(gate.Edge, "a visitor would be held and ask for a wake, which this did not; if that ends in wake_timeout, check the orchestrator")
	case row.Placement.Paused:
		return detail + ", is paused", gate.ErrPaused
	}
	return detail, nil
}

func listedPorts(row *catalog.Sandbox) (ports []uint16) {
	for _, p := range row.Access.Ports {
		ports = append(ports, p.Port)
	}
	return ports
}

// access also names the limits that depend on the visitor, which no URL shows.
func (w *walk) access(ctx context.Context) (string, *gate.Error) {
	detail, err := w.credentials(ctx)
	if networks := w.backend.Row.Access.AllowFrom; len(networks) > 0 {
		detail += fmt.Sprintf("; only from %v", networks)
	}
	if limit := w.backend.Row.Settings.RateLimit; limit > 0 {
		detail += fmt.Sprintf("; at most %d requests a second", limit)
	}
	return detail, err
}

// credentials checks a token only if the URL holds one, since operators have just the hashes.
func (w *walk) credentials(context.Context) (string, *gate.Error) {
	b := &w.backend
	if w.addr.Domain.Blocks(b.Number(), w.request) {
		return "the domain's dialect blocks the path", gate.PathReserved.At(gate.Edge, "this path is reserved for the orchestrator")
	}
	if b.Port.Public && !w.addr.Private {
		return "public", nil
	}
	r := w.edge.Gate.NewRequest(gate.HTTP)
	defer r.Close()
	r.Target, r.Private, r.FromAnywhere = w.target, w.addr.Private, true
	if w.addr.Tunnel || !b.Port.SpeaksHTTP() {
		r.Mode = gate.Tunnel
	}
	tokens := access.Take(nil, w.request, w.addr.Domain.Tokens(w.addr.Port))
	for _, token := range tokens {
		r.Credentials = append(r.Credentials, w.edge.Gate.Credential(token.Text))
	}
	switch {
	case len(tokens) > 0 || w.target.ByLink:
		if err := w.edge.Gate.Authorize(r); err != nil {
			detail := "private, and the URL's token is refused"
			if len(tokens) > 0 {
				if fault := w.edge.Gate.LoginFault(w.edge.Gate.Credential(tokens[0].Text), b); fault != "" {
					detail += ": " + fault
				}
			}
			return detail, err
		}
		return "private, and the URL's token opens it", nil
	case b.Row.Access.TokenSHA256 == "":
		return "private with no token set, so only a link admits; going on as if with one", nil
	}
	return "private: a visitor needs the token or a link; going on as if with one", nil
}

func (w *walk) findWorker(context.Context) (string, *gate.Error) {
	e, name := w.edge, w.backend.Row.Placement.Worker
	node, err := e.Routes.Node(name)
	if err != nil || !node.Roles.Has(identity.Worker) {
		return "the row names " + name + ", which is no worker of this mesh", gate.WorkerUnreachable.At(gate.Backhaul, "correct the row's worker: `sandmesh nodes` lists them")
	}
	w.worker = node
	detail := fmt.Sprintf("%s in %s, at %s", name, node.Region, node.Advertise)
	if node.OutboundOnly {
		detail = fmt.Sprintf("%s in %s, outbound-only", name, node.Region)
	}
	if !e.Node.Live(name) {
		return detail + "; gossip has lost it", nil // its forwarder may be serving all the same
	}
	if rtt, ok := e.Node.RTT(name); ok {
		detail += fmt.Sprintf(", %v away", rtt.Round(100*time.Microsecond))
	}
	return detail, nil
}

// backhaul opens a bare connection. A refusal comes from the worker's end, so it too proves the way there.
func (w *walk) backhaul(ctx context.Context) (string, *gate.Error) {
	ctx, cancel := context.WithTimeout(ctx, explainDial)
	defer cancel()
	worker := w.worker
	way, port := "WireGuard to "+netip.AddrPortFrom(worker.Advertise, worker.BackhaulPort).String(), fmt.Sprintf("UDP port %d (backhaul.port)", worker.BackhaulPort)
	if worker.BackhaulMode == "direct" {
		way, port = "TCP to "+netip.AddrPortFrom(worker.Advertise, worker.ForwarderPort).String(), fmt.Sprintf("TCP port %d (forwarder.port)", worker.ForwarderPort)
	}
	if worker.OutboundOnly {
		way = "the WireGuard session that " + worker.Name + " opens"
	}
	conn, err := w.edge.Dial(ctx, worker)
	if err == nil {
		conn.Close()
	}
	if err == nil || strings.Contains(err.Error(), "refused") { // a userspace stack has no ECONNREFUSED
		return way + " carries packets", nil
	}
	if timeout, ok := errors.AsType[net.Error](err); ctx.Err() != nil || ok && timeout.Timeout() {
		err = fmt.Errorf("no answer in %v", explainDial)
	}
	detail := fmt.Sprintf("%s: %v", way, err)
	if !w.edge.Node.Live(worker.Name) {
		return detail, gate.WorkerUnreachable.At(gate.Backhaul, "%s is down or cut off altogether: start it, or check its network", worker.Name)
	}
	if worker.OutboundOnly {
		return detail, gate.WorkerUnreachable.At(gate.Backhaul, "let %s send UDP to the backhaul.port of %s, and see `sandmesh doctor` on it", worker.Name, w.edge.Self)
	}
	return detail, gate.WorkerUnreachable.At(gate.Backhaul, "let %s and %s reach each other on %s, and see `sandmesh status` on both", w.edge.Self, worker.Name, port)
}

// forwarder asks for a tunnel that moves no bytes. Its one answer covers the app too.
func (w *walk) forwarder(ctx context.Context) (string, *gate.Error) {
	status, err := w.edge.Gate.Probe(ctx, &w.backend)
	switch {
	case err != nil:
		return err.Error(), gate.WorkerUnreachable.At(gate.Forwarder, "start the forwarder on %s; `sandmesh status` there says why it is not ready", w.worker.Name)
	case status == preamble.PortClosed, status == preamble.TargetTimeout:
		w.refusal = tunnel.Refusal(status)
	case status != preamble.OK:
		return fmt.Sprintf("it answers %s for %s", status, w.appAddr()), gate.ErrorOf(tunnel.Refusal(status), w.backend.Number())
	}
	return "it admits the route, and dials " + w.appAddr(), nil
}

func (w *walk) app(context.Context) (string, *gate.Error) {
	if w.refusal != nil {
		detail, err := w.appAddr()+" does not accept connections", gate.ErrorOf(w.refusal, w.backend.Number())
		if err.Code == gate.PortClosed && !w.backend.Row.Placement.Target.IsLoopback() {
			err = gate.PortClosed.At(gate.App, "start the app; if it runs, it probably listens only on the sandbox's loopback: have it listen on 0.0.0.0")
		}
		return detail, err
	}
	return fmt.Sprintf("%s accepts connections, and is taken to speak %s", w.appAddr(), w.backend.Port.Protocol), nil
}

func (w *walk) appAddr() string {
	return netip.AddrPortFrom(w.backend.Row.Placement.Target, w.backend.Port.TargetPort).String()
}
