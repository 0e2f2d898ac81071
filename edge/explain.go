package edge

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/edge/internal/access"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/forwarder/preamble"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// explainDial is how long a bare connection to the worker may take.
const explainDial = 3 * time.Second

// A walk is a request's way, taken one step at a time with the code that requests take.
// Unlike a fault's message, what it reports may name addresses: it is for operators.
type walk struct {
	edge    *Edge
	request *http.Request
	visit   visit
	seat    seat
	worker  catalog.Node
	refusal error // the forwarder's, if it concerns the app
}

// Explain walks the path of a URL up to a trial connection to the app. It sends
// the app no byte, wakes nothing, and needs no token.
func (e *Edge) Explain(ctx context.Context, u *url.URL) client.Explanation {
	w := &walk{edge: e, request: &http.Request{Method: http.MethodGet, URL: u, Host: u.Host, RequestURI: u.RequestURI(), Header: http.Header{}}}
	x := client.Explanation{Edge: e.cfg.Self.Name}
	for _, step := range []struct {
		name string
		take func(context.Context) (string, *fault)
	}{
		{client.StepEdge, w.ready}, {client.StepHost, w.host}, {client.StepRow, w.row}, {client.StepAccess, w.access},
		{client.StepWorker, w.findWorker}, {client.StepBackhaul, w.backhaul}, {client.StepForwarder, w.forwarder}, {client.StepApp, w.app},
	} {
		began := time.Now()
		detail, f := step.take(ctx)
		taken := client.Step{Name: step.name, Millis: time.Since(began).Seconds() * 1000, Detail: detail}
		if f != nil {
			taken.Error, taken.Fix = f.name, f.message
		}
		x.Steps, x.Worker, x.OK = append(x.Steps, taken), w.worker.Name, f == nil
		if !x.OK {
			break
		}
	}
	return x
}

func (w *walk) ready(context.Context) (string, *fault) {
	name, status := w.edge.cfg.Self.Name, w.edge.Status()
	switch {
	case !status.Ready:
		return name + ": " + status.Reason, notReady.at(hopEdge, "see `sandmesh status` on %s", name)
	case !status.Healthy:
		return name + " serves whoever comes, but is out of DNS and anycast: " + status.Reason, nil
	}
	return name + " is serving", nil
}

func (w *walk) host(context.Context) (string, *fault) {
	v, host := &w.visit, hostName(w.request.Host)
	f := w.edge.locate(v, host, w.request)
	switch {
	case f != nil && f.code != unknownSandbox: // which is for the next step to find
		return host + " is not <port>-<id> under one of the domains, and is no custom host", f
	case v.host != nil:
		return fmt.Sprintf("%s is a custom host for port %d of %s", host, v.host.Port, v.id+v.app), nil
	case len(v.creds) > 0:
		return "a link's host name, under " + v.addr.Domain.Name, nil
	case v.addr.Port == 0:
		return fmt.Sprintf("the first port of %s, under %s", v.addr.Name, v.addr.Domain.Name), nil
	}
	return fmt.Sprintf("port %d of %s, under %s", v.addr.Port, v.addr.Name, v.addr.Domain.Name), nil
}

// row picks the sandbox, or the replica that a visitor with the right token would get.
func (w *walk) row(context.Context) (string, *fault) {
	e, v := w.edge, &w.visit
	if v.id == "" && v.app == "" {
		// The name may be in use under another domain. If it is not, rows says so.
		_ = e.identify(v, v.addr.Name, func(*catalog.Sandbox) bool { return true })
	}
	rows, f := e.rows(v)
	if f != nil {
		return "this edge's catalog has no such sandbox, app or link", f
	}
	domains, err := e.routes.Domains()
	if err != nil {
		return err.Error(), e.lookupFault(err)
	}
	var seats []seat
	var detail string
	for _, row := range rows {
		number := v.addr.PortOf(row)
		port, _ := row.Port(number)
		trusted := *v
		trusted.vouched, trusted.raw = &row.Life, port.Protocol == catalog.TCP || port.Protocol == catalog.SSH
		if _, ok := domains.Home(&v.addr, row); !ok {
			detail, f = row.ID+" is served only under "+row.Access.Domain, unknownSandbox.at(hopEdge, "use that domain, and see that it is in the domains table")
		} else if s, refusal := e.admit(&trusted, row); refusal != nil {
			detail, f = fmt.Sprintf("%s publishes %v", row.ID, listedPorts(row)), refusal
		} else {
			seats = append(seats, s)
		}
	}
	if len(seats) == 0 {
		return detail, f
	}
	w.seat = e.order(seats, v.addr.Choice)[0]

	row := w.seat.row
	written := slices.MaxFunc([]catalog.Stamp{row.Placement.Version.Stamp, row.Access.Stamp, row.Settings.Stamp}, catalog.Stamp.Compare)
	age := max(0, e.cfg.Now().Sub(time.UnixMilli(int64(written.Clock>>16)))).Round(time.Second)
	detail = fmt.Sprintf("%s, generation %d, written %v ago", row.ID, row.Placement.Version.Generation, age)
	if v.app != "" {
		detail += fmt.Sprintf("; the best of %d replicas", len(rows))
	}
	switch {
	case row.Placement.Paused && w.seat.port.Wake:
		return detail + ", is paused", paused.at(hopEdge, "a visitor would be held and ask for a wake, which this did not; if that ends in wake_timeout, check the orchestrator")
	case row.Placement.Paused:
		return detail + ", is paused", errPaused(hopEdge)
	}
	return detail, nil
}

func listedPorts(row *catalog.Sandbox) (ports []uint16) {
	for _, p := range row.Access.Ports {
		ports = append(ports, p.Port)
	}
	return ports
}

// access checks a token only if the URL holds one, since operators have just the hashes.
func (w *walk) access(context.Context) (string, *fault) {
	v, s := w.visit, w.seat
	if s.domain.Blocks(s.door.Port, w.request) {
		return "the domain's dialect blocks the path", pathReserved.at(hopEdge, "this path is reserved for the orchestrator")
	}
	if s.port.Public && !v.addr.Private {
		return "public", nil
	}
	creds, _ := access.Take(w.request.Header, w.request.RequestURI, v.addr.Domain.Tokens(v.addr.Port), func() bool { return false })
	v.creds, v.raw = append(v.creds, creds...), !s.port.HTTPOnly
	switch {
	case len(v.creds) > 0:
		if _, f := w.edge.admit(&v, s.row); f != nil {
			return "private, and the URL's token is refused", f
		}
		return "private, and the URL's token opens it", nil
	case s.row.Access.TokenSHA256 == "":
		return "private with no token set, so only a link admits; going on as if with one", nil
	}
	return "private: a visitor needs the token or a link; going on as if with one", nil
}

func (w *walk) findWorker(context.Context) (string, *fault) {
	e, name := w.edge, w.seat.row.Placement.Worker
	node, err := e.routes.Node(name)
	if err != nil || !node.Roles.Has(identity.Worker) {
		return "the row names " + name + ", which is no worker of this mesh", workerUnreachable.at(hopBackhaul, "correct the row's worker: `sandmesh nodes` lists them")
	}
	w.worker = node
	detail := fmt.Sprintf("%s in %s, at %s", name, node.Region, node.Advertise)
	if !e.cfg.Node.Live(name) {
		return detail + "; gossip has lost it", nil // its forwarder may be serving all the same
	}
	if rtt, ok := e.cfg.Node.RTT(name); ok {
		detail += fmt.Sprintf(", %v away", rtt.Round(100*time.Microsecond))
	}
	return detail, nil
}

// backhaul opens a bare connection. A refusal comes from the worker's end, so it too proves the way there.
func (w *walk) backhaul(ctx context.Context) (string, *fault) {
	ctx, cancel := context.WithTimeout(ctx, explainDial)
	defer cancel()
	worker := w.worker
	way, port := "WireGuard to "+netip.AddrPortFrom(worker.Advertise, worker.BackhaulPort).String(), fmt.Sprintf("UDP port %d (backhaul.port)", worker.BackhaulPort)
	if worker.BackhaulMode == "direct" {
		way, port = "TCP to "+netip.AddrPortFrom(worker.Advertise, worker.ForwarderPort).String(), fmt.Sprintf("TCP port %d (forwarder.port)", worker.ForwarderPort)
	}
	conn, err := w.edge.cfg.Dial(ctx, worker)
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
	if !w.edge.cfg.Node.Live(worker.Name) {
		return detail, workerUnreachable.at(hopBackhaul, "%s is down or cut off altogether: start it, or check its network", worker.Name)
	}
	return detail, workerUnreachable.at(hopBackhaul, "let %s and %s reach each other on %s, and see `sandmesh status` on both", w.edge.cfg.Self.Name, worker.Name, port)
}

// forwarder asks for a tunnel that moves no bytes. Its one answer covers the app too.
func (w *walk) forwarder(ctx context.Context) (string, *fault) {
	route := preamble.NewRoute(w.seat.row, w.seat.port.Port)
	route.Probe, route.NoWait = true, true
	conn, err := w.edge.tunnels.Open(ctx, route, nil, true)
	refusal, refused := errors.AsType[tunnel.Refusal](err)
	switch status := preamble.Status(refusal); {
	case err == nil:
		conn.Close()
	case status == preamble.PortClosed, status == preamble.TargetTimeout:
		w.refusal = err
	case refused:
		return fmt.Sprintf("it answers %s for %s", status, w.target()), faultOfStatus(status, route.Port)
	default:
		return err.Error(), workerUnreachable.at(hopForwarder, "start the forwarder on %s; `sandmesh status` there says why it is not ready", route.Worker)
	}
	return "it admits the route, and dials " + w.target(), nil
}

func (w *walk) app(context.Context) (string, *fault) {
	if w.refusal != nil {
		return w.target() + " does not accept connections", faultOf(w.refusal, w.seat.door.Port)
	}
	return fmt.Sprintf("%s accepts connections, and is taken to speak %s", w.target(), w.seat.port.Protocol), nil
}

func (w *walk) target() string {
	return netip.AddrPortFrom(w.seat.row.Placement.Target, w.seat.port.TargetPort).String()
}
