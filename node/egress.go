package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/forwarder/egress"
	"github.com/sandmesh/sandmesh/forwarder/egress/viaedge"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/resolver"
	"github.com/sandmesh/sandmesh/node/internal/doctor"
	"github.com/sandmesh/sandmesh/node/internal/logs"
)

// maxEgressDial is how long a sandbox's connection waits for its destination.
const maxEgressDial = 30 * time.Second

// egressNetwork leaves keepalive to the service, which turns it on only for connections that last.
func (p *process) egressNetwork() network.Network {
	if !p.hostNet {
		return p.Network
	}
	system := &network.System{ListenConfig: net.ListenConfig{KeepAlive: -1}, Dialer: net.Dialer{KeepAlive: -1, Timeout: maxEgressDial}}
	system.ListenConfig.SetMultipathTCP(false) // a further subflow would be judged as another connection
	return system
}

// checkEgress refuses the settings with which the service could not start.
func checkEgress(c *config.Config, hostNet bool) error {
	if c.Egress.Port == 0 {
		return errors.New("egress.port is 0: give it a port, since nftables goes on redirecting to it while the service is down")
	}
	if !hostNet {
		return nil
	}
	return checkGovernable(c.Egress.Networks)
}

// checkGovernable refuses loopback. What is sent from there is the host's own, which no rule of ours stops.
func checkGovernable(networks []netip.Prefix) error {
	for _, n := range networks {
		if n.Overlaps(netip.MustParsePrefix("127.0.0.0/8")) || n.Contains(netip.IPv6Loopback()) {
			return fmt.Errorf("egress.networks: %s takes in loopback, and the host's own traffic cannot be governed: list the networks of the sandboxes alone", n)
		}
	}
	return nil
}

func (p *process) openEgress(ctx context.Context, s *service) (err error) {
	c, nw := p.config, p.egressNetwork()
	if err := checkEgress(c, p.hostNet); err != nil {
		return err
	}
	if p.hostNet {
		if err := egress.CheckCapture(); err != nil {
			return err
		}
	}
	overlay, err := p.onOverlay()
	if err != nil {
		return err
	}
	// A reader of its own, since a forwarder in this process would take a withheld row for a deleted one.
	reader := catalog.OpenReader(p.dir.Path(datadir.CatalogFile))
	reader.LogTo(s.log)
	s.closers, s.ipc.Withhold = append(s.closers, reader), reader.Withhold
	ec := egress.Config{
		Worker: p.self.Name, Settings: c.EgressWorker(), Reader: reader, Signal: s.ipc.Signal, Capture: p.hostNet,
		Dial: nw.DialContext, Resolver: resolver.New(c.Egress.Resolvers, nw),
		Edges: viaedge.NewDialer(viaedge.Config{
			Self: p.self, Reader: reader, Dial: overlay.DialEdge, Live: s.ipc.Live, RTT: s.ipc.RTT, Log: s.log, Metrics: s.metrics,
		}),
		Dir: string(p.dir), Report: s.ipc.Report, Recent: logring.New(p.Now), Log: s.log, Now: p.Now, Metrics: s.metrics,
	}
	// A redirected packet arrives at the address of whichever device it came in on.
	addr := fmt.Sprintf(":%d", c.Egress.Port)
	ec.Streams, err = inherit(p, s, "egress.port tcp "+addr, net.FileListener, func() (net.Listener, error) { return nw.Listen(ctx, "tcp", addr) })
	if err != nil {
		return explainListen("egress.port", addr, err)
	}
	s.bound["egress.port"] = ec.Streams.Addr().String()
	if ec.Queries, err = p.listenPacket(ctx, s, "egress.port", addr); err != nil {
		return err
	}
	if ec.Entries, err = p.openLog(s, c.Egress.Log); err != nil {
		return fmt.Errorf("egress.log: %w", err)
	}
	e, err := egress.New(ec)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, e)
	logs.Route(&s.routes, ec.Recent)
	s.routes.Handle("GET "+doctor.EgressPath, doctor.EgressHandler(e))
	s.routes.Handle("GET "+doctor.ReachPath, doctor.EdgesHandler(p.self, reader, overlay))
	s.ipc.SetGoverns(ec.Settings)
	s.run, s.drain = e.Run, e.Drain
	s.status = func() client.Service {
		status := e.Status()
		detail := fmt.Sprintf("%d sandboxes, %d connections", status.Sandboxes, status.Connections)
		if len(status.Unbound) > 0 {
			detail += fmt.Sprintf("; %d on a bridge name no device, and get nothing", len(status.Unbound))
		}
		return client.Service{Ready: status.Ready, Detail: cmp.Or(status.Reason, detail)}
	}
	return nil
}
