package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/forwarder"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

func (e *exam) checkKernelTLS() {
	const check = "kernel TLS"
	if _, needed := e.service(ipc.Forwarder); !needed {
		return
	}
	switch err, off := forwarder.CheckKernelTLS(), e.Config.Forwarder.KTLS == "off"; {
	case e.Config.Backhaul.Mode == string(backhaul.Netstack) && off:
		e.note(ok(check, "off, as netstack has no kernel sockets"))
	case e.Config.Backhaul.Mode == string(backhaul.Netstack):
		e.note(fail(check, "netstack has no kernel sockets", `set forwarder.ktls = "off", or use another backhaul.mode`))
	case err == nil && off:
		e.note(warn(check, "this kernel has it, but forwarder.ktls is off", `set forwarder.ktls = "require" to stop copying every byte`))
	case err == nil:
		e.note(ok(check, "available, and required"))
	case off:
		e.note(warn(check, fmt.Sprintf("off; %v", err), `to stop copying every byte, run "modprobe tls" and set forwarder.ktls = "require"`))
	default:
		e.note(fail(check, err.Error(), `run "modprobe tls", or set forwarder.ktls = "off"`))
	}
}

func (e *exam) checkWireGuard() {
	const check = "WireGuard"
	s, needed := e.service(ipc.Backhaul)
	if !needed {
		return
	}
	want, mode := backhaul.Mode(e.Config.Backhaul.Mode), backhaul.Mode(s.Path)
	if !running(s) && want != backhaul.Netstack {
		best, err := backhaul.Detect()
		if err != nil {
			e.note(fail(check, err.Error(), `run this and the backhaul with CAP_NET_ADMIN, after "modprobe wireguard"`))
			return
		}
		if want == backhaul.Kernel && best != want {
			e.note(fail(check, "this kernel has no WireGuard", `run "modprobe wireguard", or set backhaul.mode = "auto"`))
			return
		}
		mode = best
	}
	if want != backhaul.Auto {
		mode = want
	}
	if want == backhaul.Auto && mode == backhaul.Tun {
		e.note(warn(check, "in userspace, as this kernel has no WireGuard", `for less CPU, run "modprobe wireguard" and restart the backhaul`))
	} else {
		e.note(ok(check, "%s mode", mode))
	}
}

// A port is one socket that a service opens on the underlay.
type port struct{ service, key, kind, addr string }

func (e *exam) ports() []port {
	c, bind := e.Config, ""
	if c.Bind.IsValid() {
		bind = c.Bind.String()
	}
	at := func(host string, number uint16) string { return net.JoinHostPort(host, strconv.Itoa(int(number))) }
	ports := []port{
		{ipc.Node, "gossip.port", "udp", at(bind, c.Gossip.Port)}, {ipc.Node, "gossip.port", "tcp", at(bind, c.Gossip.Port)},
		{ipc.Node, "gossip.peer_port", "tcp", at(bind, c.Gossip.PeerPort)},
		{ipc.Node, "admin.listen", "tcp", c.Admin.Listen}, {ipc.Node, "api.listen", "tcp", c.API.Listen},
		{ipc.Edge, "edge.https", "tcp", c.Edge.HTTPS}, {ipc.Edge, "edge.http", "tcp", c.Edge.HTTP},
		{ipc.Edge, "edge.ssh", "tcp", c.Edge.SSH}, {ipc.Edge, "edge.health", "tcp", c.Edge.Health},
		{ipc.Edge, "edge.dns", "udp", c.Edge.DNS}, {ipc.Edge, "edge.dns", "tcp", c.Edge.DNS},
		{ipc.Egress, "egress.port", "udp", at("", c.Egress.Port)}, {ipc.Egress, "egress.port", "tcp", at("", c.Egress.Port)},
	}
	if c.Backhaul.Mode == string(backhaul.Direct) {
		return append(ports, port{ipc.Forwarder, "forwarder.port", "tcp", at(bind, c.Forwarder.Port)})
	}
	return append(ports, port{ipc.Backhaul, "backhaul.port", "udp", at("", c.Backhaul.Port)})
}

// checkPorts opens, for a moment, those of the services that are not running.
func (e *exam) checkPorts(ctx context.Context) {
	const check = "ports"
	var good []string
	for _, p := range e.ports() {
		s, needed := e.service(p.service)
		if !needed || p.addr == "" || e.Config.OutboundOnly && strings.HasPrefix(p.key, "gossip.") {
			continue
		}
		var err error
		if !running(s) {
			err = e.tryPort(ctx, p)
		}
		name := fmt.Sprintf("%s %s %s", p.key, p.kind, p.addr)
		switch {
		case err == nil:
			good = append(good, p.kind+" "+cmp.Or(s.Listeners[p.key], p.addr))
		case errors.Is(err, syscall.EADDRINUSE) && p.service == ipc.Backhaul && e.Self != nil && e.hasOverlayAddress():
			good = append(good, p.kind+" "+p.addr) // a kernel device outlives its service
		case errors.Is(err, syscall.EADDRINUSE):
			e.note(fail(check, name+" is taken", `find what holds it with "ss -tulpn" and stop that, or change `+p.key))
		case errors.Is(err, syscall.EACCES):
			e.note(warn(check, name+" is not open to this user", "run the service with CAP_NET_BIND_SERVICE, or change "+p.key))
		default:
			e.note(fail(check, fmt.Sprintf("%s: %v", name, err), "change "+p.key+", or bind, to an address of this host"))
		}
	}
	if len(good) > 0 {
		e.note(ok(check, "%s", strings.Join(good, ", ")))
	}
}

func (e *exam) tryPort(ctx context.Context, p port) (err error) {
	var socket io.Closer
	if p.kind == "udp" {
		socket, err = e.Network.ListenPacket(ctx, p.kind, p.addr)
	} else {
		socket, err = e.Network.Listen(ctx, p.kind, p.addr)
	}
	if err != nil {
		return err
	}
	return socket.Close()
}

func (e *exam) hasOverlayAddress() bool {
	addrs, _ := net.InterfaceAddrs() // none means no
	return slices.ContainsFunc(addrs, func(a net.Addr) bool {
		return strings.HasPrefix(a.String(), e.Self.Mesh.ID.Overlay(e.Self.Key).String()+"/")
	})
}

// checkDescriptors reads the limit of each running process from its metrics.
func (e *exam) checkDescriptors(ctx context.Context) {
	type usage struct{ open, limit float64 }
	byProcess := map[string]usage{}
	for _, s := range e.Status.Services {
		families, _ := e.Metrics(ctx, s.Name) // a silent service has its finding
		for _, family := range families {
			if name := family.GetName(); name != "process_open_fds" && name != "process_max_fds" {
				continue
			}
			for _, metric := range family.Metric {
				services := ""
				for _, label := range metric.Label {
					services += label.GetValue()
				}
				u := byProcess[services]
				if family.GetName() == "process_open_fds" {
					u.open = metric.GetGauge().GetValue()
				} else {
					u.limit = metric.GetGauge().GetValue()
				}
				byProcess[services] = u
			}
		}
	}
	var own syscall.Rlimit
	if len(byProcess) == 0 && syscall.Getrlimit(syscall.RLIMIT_NOFILE, &own) == nil {
		byProcess["a process started from here"] = usage{limit: float64(own.Cur)}
	}
	for _, services := range slices.Sorted(maps.Keys(byProcess)) {
		e.note(judgeDescriptors(services, byProcess[services].open, byProcess[services].limit))
	}
}

// minDescriptors allows for 32,000 streams, at two descriptors each.
const minDescriptors = 65536

func judgeDescriptors(services string, open, limit float64) Finding {
	const check, fix = "descriptors", `raise LimitNOFILE in the systemd unit, or "ulimit -Hn", and restart`
	detail := fmt.Sprintf("%s: %.0f of %.0f in use", services, open, limit)
	switch {
	case open > 0.9*limit:
		return fail(check, detail, fix)
	case limit < minDescriptors && services != ipc.Node && services != ipc.Backhaul:
		return warn(check, fmt.Sprintf("%s, which allows about %.0f streams", detail, limit/2), fix)
	}
	return ok(check, "%s", detail)
}
