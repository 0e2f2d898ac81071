package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"golang.org/x/sync/errgroup"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/forwarder"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/proxyheader"
	"github.com/sandmesh/sandmesh/internal/version"
	"github.com/sandmesh/sandmesh/node/internal/daemon"
	"github.com/sandmesh/sandmesh/node/internal/doctor"
	"github.com/sandmesh/sandmesh/node/internal/explain"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
	"github.com/sandmesh/sandmesh/node/internal/logs"
	"github.com/sandmesh/sandmesh/node/internal/lookup"
	"github.com/sandmesh/sandmesh/node/internal/probe"
	"github.com/sandmesh/sandmesh/node/internal/serve"
)

// open takes a service's lock and sockets, and builds it.
func (p *process) open(ctx context.Context, s *service) (err error) {
	if err := p.lock(s); err != nil {
		return err
	}
	if p.ownProcess && s.name == p.Services[0] {
		own := prometheus.WrapRegistererWith(prometheus.Labels{"services": strings.Join(p.Services, ",")}, s.metrics)
		own.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
		if p.logDrops != nil {
			own.MustRegister(p.logDrops)
		}
	}
	if s.name == ipc.Node {
		err = p.openNode(ctx, s)
	} else {
		err = p.openFollower(ctx, s)
	}
	if err == nil {
		status := s.status
		s.status = func() client.Service {
			own := status()
			own.Name, own.PID, own.Version, own.Listeners = s.name, os.Getpid(), version.Current().Version, s.bound
			own.ReloadError = p.reloadError()
			return own
		}
	}
	return err
}

// openFollower opens one of the services that read the catalog file and talk to the node over its socket.
func (p *process) openFollower(ctx context.Context, s *service) (err error) {
	s.ipc = ipc.New(p.dir, p.Network)
	s.ipc.Withhold = p.reader.Withhold
	s.closers = append(s.closers, s.ipc)
	if s.probe, err = p.listenUnix(ctx, s); err != nil {
		return err
	}
	switch s.name {
	case ipc.Backhaul:
		return p.openBackhaul(s)
	case ipc.Forwarder:
		return p.openForwarder(ctx, s)
	case ipc.Egress:
		return p.openEgress(ctx, s)
	}
	return p.openEdge(ctx, s)
}

func (p *process) openNode(ctx context.Context, s *service) (err error) {
	c := daemon.Config{
		Dir: p.dir, Self: p.self, Settings: p.config, Network: p.Network, Now: p.Now, Log: s.log, Metrics: s.metrics,
		Hook: p.inputs.hook, WebhookSecret: p.inputs.webhookSecret, Listeners: s.bound, ReloadError: p.reloadError,
		Pending: p.Pending, PlainPort: p.PlainPort, Opened: p.Opened, Volatile: p.Volatile, Proofs: p.Proofs, Simulated: p.Locate != nil,
	}
	if c.Socket, err = p.listenUnix(ctx, s); err != nil {
		return err
	}
	if c.Admin, err = p.listen(ctx, s, "admin.listen", p.config.Admin.Listen); err != nil {
		return err
	}
	if c.API, err = p.listen(ctx, s, "api.listen", p.config.API.Listen); err != nil {
		return err
	}
	if c.API != nil {
		if c.APITLS, err = p.apiTLS(s.log); err != nil {
			return fmt.Errorf("api.listen: %w", err)
		}
	}
	if c.AuditLog, err = p.openLog(s, p.config.API.AuditLog); err != nil {
		return fmt.Errorf("api.audit_log: %w", err)
	}
	d, err := daemon.New(c)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, d)
	s.run, s.status = func(ctx context.Context) error { return d.Run(ctx, p.info()) }, d.Status
	p.bound.gossip, p.bound.peer = d.Ports()
	if !p.config.OutboundOnly {
		s.bound["gossip.port"] = netip.AddrPortFrom(p.config.Advertise, p.bound.gossip).String()
		s.bound["gossip.peer_port"] = netip.AddrPortFrom(p.config.Advertise, p.bound.peer).String()
	}
	return nil
}

// info is this node's own row, as far as the config and the opened services tell it.
func (p *process) info() catalog.NodeInfo {
	c := p.config
	info := catalog.NodeInfo{
		Region: c.Region, Advertise: c.Advertise, OutboundOnly: c.OutboundOnly, Version: version.Current().Version,
		BackhaulMode: c.Backhaul.Mode, BackhaulPort: cmp.Or(c.Backhaul.Port, p.bound.backhaul),
	}
	_, info.WireGuardKey = p.self.WireGuard()
	if p.self.Roles.Has(identity.Worker) {
		info.ForwarderPort = cmp.Or(c.Forwarder.Port, p.bound.forwarder)
		for _, network := range c.Forwarder.Networks {
			if network.IsSingleIP() { // which is the only way to allow one of the host's own addresses
				info.SharedAddrs = append(info.SharedAddrs, network.Addr().Unmap())
			}
		}
	}
	if p.self.Roles.Has(identity.Edge) {
		info.PublicIPs, info.HTTPSPort = c.Edge.PublicIPs, cmp.Or(listenPort(c.Edge.HTTPS), p.bound.https)
		info.NoDNS, info.EgressPort = c.Edge.DNS == "", cmp.Or(c.Edge.EgressPort, p.bound.outbound)
	}
	return info
}

// listenPort is the port of a listen address that the config has checked, or 0 if it is off.
func listenPort(addr string) uint16 {
	_, port, _ := net.SplitHostPort(addr)
	n, _ := strconv.ParseUint(port, 10, 16)
	return uint16(n)
}

func (p *process) backhaulConfig() backhaul.Config {
	c := p.config
	return backhaul.Config{
		Self: p.self, Mode: backhaul.Mode(c.Backhaul.Mode), Bind: c.Bind, Port: c.Backhaul.Port, MTU: c.Backhaul.MTU,
		Reader: p.reader, Network: p.Network, OutboundOnly: c.OutboundOnly, Locate: p.Locate,
	}
}

func (p *process) openBackhaul(s *service) error {
	c := p.backhaulConfig()
	if c.Port == 0 && c.Mode != backhaul.Netstack {
		return errors.New("backhaul.port is 0, which only netstack can announce: give it a port")
	}
	if c.Mode == backhaul.Auto {
		if _, err := backhaul.Detect(); err != nil {
			return err
		}
	}
	c.Signal, c.Log, c.Metrics = s.ipc.Signal, s.log, s.metrics
	b, err := backhaul.New(c)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, b)
	p.overlay, p.bound.backhaul = b, b.Port()
	s.bound["backhaul.port"] = fmt.Sprintf(":%d", b.Port())
	s.run = b.Run
	probe.RouteDevice(&s.routes, b)
	s.status = func() client.Service {
		status := b.Status()
		service := client.Service{Ready: status.Ready, Path: string(status.Mode), Detail: status.Reason}
		if status.Ready {
			connected := 0
			for _, peer := range status.Peers {
				if peer.Connected(time.Now()) { // the device stamps handshakes with the host's clock
					connected++
				}
			}
			service.Detail = fmt.Sprintf("%d of %d peers connected, MTU %d", connected, len(status.Peers), status.MTU)
		}
		return service
	}
	return nil
}

// onOverlay returns what edge and forwarder dial and listen with. Only a netstack
// must be the backhaul service's own; any other holds nothing until it is run.
func (p *process) onOverlay() (_ *backhaul.Backhaul, err error) {
	if p.overlay == nil {
		p.overlay, err = backhaul.New(p.backhaulConfig())
	}
	return p.overlay, err
}

func (p *process) openForwarder(ctx context.Context, s *service) error {
	overlay, err := p.onOverlay()
	if err != nil {
		return err
	}
	c := p.config
	ln, err := p.listenOnOverlay(ctx, s, overlay, "forwarder.port", c.Forwarder.Port)
	if err != nil {
		return err
	}
	p.bound.forwarder = network.PortOf(ln)

	fc := forwarder.Config{
		Self: p.self, Reader: p.reader, Signal: s.ipc.Signal, Listener: ln,
		KTLS: c.Forwarder.KTLS == "require", Networks: c.Forwarder.Networks, OwnPorts: p.ownPorts(),
		Dir: string(p.dir), Report: s.ipc.Report, Wake: s.ipc.Wake, Log: s.log, Now: p.Now, Metrics: s.metrics,
	}
	if !p.hostNet {
		fc.Dial = p.Network.DialContext
		fc.HostAddrs = func() ([]netip.Addr, error) { return []netip.Addr{c.Advertise}, nil }
	}
	f, err := forwarder.New(fc)
	if err != nil {
		return err
	}
	s.routes.Handle("POST "+lookup.TargetsPath, lookup.ForForwarder(p.self.Name, p.reader, forwarder.NewTargets(fc)))
	s.run, s.drain = f.Run, f.Drain
	s.status = func() client.Service {
		status := f.Status()
		return client.Service{Ready: status.Ready, Path: status.Path, Detail: cmp.Or(status.Reason, fmt.Sprintf("%d tunnels", status.Tunnels))}
	}
	return nil
}

// ownPorts lists the ports of this host that no sandbox's row may name.
func (p *process) ownPorts() []uint16 {
	c := p.config
	ports := []uint16{c.Gossip.Port, c.Gossip.PeerPort, p.bound.gossip, p.bound.peer, p.bound.forwarder}
	if len(c.Egress.Networks) > 0 {
		ports = append(ports, c.Egress.Port)
	}
	listeners := []string{c.Admin.Listen, c.API.Listen}
	if p.self.Roles.Has(identity.Edge) {
		listeners = append(listeners, c.Edge.HTTPS, c.Edge.HTTP, c.Edge.SSH, c.Edge.DNS, c.Edge.Health)
		ports = append(ports, c.Edge.EgressPort, p.bound.outbound)
	}
	for _, addr := range listeners {
		ports = append(ports, listenPort(addr))
	}
	return slices.DeleteFunc(ports, func(port uint16) bool { return port == 0 })
}

func (p *process) openEdge(ctx context.Context, s *service) error {
	overlay, err := p.onOverlay()
	if err != nil {
		return err
	}
	c := p.config.Edge
	ec := edge.Config{
		Self: p.self, Reader: p.reader, Signal: s.ipc.Signal, Node: s.ipc, Dial: overlay.Dial,
		ServeHTTP: c.HTTPMode == "serve", DisableHTTP2: !c.HTTP2,
		TrustedProxies: c.TrustedProxies, PublicIPs: c.PublicIPs, AnycastIPs: c.AnycastIPs,
		WakeTimeout: c.WakeTimeout, MaxConnections: p.edgeConnections(), MaxSandboxConnections: c.MaxSandboxConnections, MaxMemory: p.edgeMemory(),
		ACME: edge.ACMEConfig{
			Directory: p.config.ACME.Directory, Email: p.config.ACME.Email, RootsPEM: p.inputs.acmeRoots,
			EABKeyID: p.config.ACME.EABKeyID, EABKey: p.inputs.eabKey, Dial: p.Network.DialContext,
		},
		Log: s.log, Now: p.Now, Metrics: s.metrics,
	}
	p.limitHeap(ec.MaxMemory)
	var health net.Listener
	for _, l := range []struct {
		ln        *net.Listener
		key, addr string
	}{
		{&ec.HTTPS, "edge.https", c.HTTPS}, {&ec.HTTP, "edge.http", c.HTTP}, {&ec.SSH, "edge.ssh", c.SSH},
		{&ec.DNS, "edge.dns", c.DNS}, {&health, "edge.health", c.Health},
	} {
		if *l.ln, err = p.listen(ctx, s, l.key, l.addr); err != nil {
			return err
		}
	}
	if ec.HTTPS != nil {
		p.bound.https = network.PortOf(ec.HTTPS)
	}
	if ec.DNS != nil {
		host, _, _ := net.SplitHostPort(c.DNS) // checked by the config
		if ec.DNSPacket, err = p.listenPacket(ctx, s, "edge.dns", net.JoinHostPort(host, strconv.Itoa(int(network.PortOf(ec.DNS))))); err != nil {
			return err
		}
	}
	if ec.Egress, err = p.edgeEgress(ctx, s, overlay); err != nil {
		return err
	}
	if ec.Egress.Listener != nil {
		p.bound.outbound = network.PortOf(ec.Egress.Listener)
	}
	if ec.AccessLog, err = p.openLog(s, c.AccessLog); err != nil {
		return fmt.Errorf("edge.access_log: %w", err)
	}
	ec.Recent = logring.New(p.Now)
	logs.Route(&s.routes, ec.Recent)
	e, err := edge.New(ec)
	if err != nil {
		return err
	}
	s.routes.Handle("GET "+doctor.ReachPath, doctor.ReachHandler(p.self, p.reader, overlay, p.config.Backhaul.MTU))
	s.routes.Handle("POST "+explain.Path, explain.ForEdge(e.Explain))
	s.run, s.withdraw, s.drain = e.Run, e.Withdraw, e.Drain
	s.status = func() client.Service {
		status := e.Status()
		return client.Service{
			Ready: status.Ready, Withdrawn: !status.Healthy,
			Detail: cmp.Or(status.Reason, fmt.Sprintf("%d connections, %d streams", status.Connections, status.Streams)),
		}
	}
	if health != nil {
		p.addHealth(s, health)
	}
	return nil
}

// addHealth has the edge's own process answer a load balancer, which must not withdraw it for a stopped node.
func (p *process) addHealth(s *service, ln net.Listener) {
	run, drain := s.run, s.drain
	s.run = func(ctx context.Context) error {
		handler := probe.Health(func(context.Context) []client.Service { return []client.Service{s.status()} })
		group, ctx := errgroup.WithContext(ctx)
		group.Go(func() error { return serve.HTTP(ctx, proxyheader.Skip(ln), handler, s.log) })
		group.Go(func() error { return run(ctx) })
		return group.Wait()
	}
	s.drain = func(ctx context.Context) error {
		ln.Close() // checks now fail, or reach the successor
		return drain(ctx)
	}
}

// openLog opens a file of lines, or stdout for "-". It returns nil for a log that is off.
func (p *process) openLog(s *service, name string) (io.Writer, error) {
	switch name {
	case "":
		return nil, nil
	case "-":
		return os.Stdout, nil
	default:
		path, mode := p.dir.Resolve(name), os.O_WRONLY
		if info, err := os.Stat(path); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
			mode = os.O_RDWR // or the open would wait for a reader
		}
		file, err := os.OpenFile(path, mode|os.O_APPEND|os.O_CREATE, 0o640)
		if err != nil {
			return nil, err
		}
		s.closers = append(s.closers, file)
		return file, nil
	}
}
