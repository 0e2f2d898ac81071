package node

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/sandmesh/sandmesh/backhaul"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/node/internal/daemon"
	"github.com/sandmesh/sandmesh/node/internal/doctor"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
	"github.com/sandmesh/sandmesh/node/internal/probe"
)

// JoinOptions describes a node that joins a mesh.
type JoinOptions struct {
	Setup
	Token      string          // from [Invite]
	Environ    []string        // as for [Options]; the checks go by it, and it is not saved
	SkipChecks bool            // of the host, and of whether the mesh can reach it
	Network    network.Network // nil is the host's
}

// Join enrols a node with the control node that invited it. The node's private key never leaves
// its directory. It first checks that the host can run the node, and that the mesh can reach it.
//
// Join is safe to repeat, after a failure or a success. With another address it moves the
// node there. It reports whether it changed anything.
func Join(ctx context.Context, options JoinOptions) (changed bool, err error) {
	token, err := enrol.ParseToken(options.Token)
	if err != nil {
		return false, err
	}
	site, err := options.check("mesh=" + token.Mesh.String())
	if err != nil {
		return false, err
	}
	if err := checkOutboundMode(site.config); err != nil {
		return false, &OptionError{"outbound-only", err}
	}
	j := joiner{JoinOptions: options, site: site, newcomer: enrol.Newcomer{
		Dial: networkOr(options.Network).DialContext, Token: token, Name: site.name, OutboundOnly: site.config.OutboundOnly,
	}}
	site.checkMove = func(self *identity.Self, file []byte) error { return j.checkMove(ctx, self, file) }
	return site.build(func() (*identity.Self, []byte, error) { return j.enrol(ctx) })
}

// A joiner is one run of [Join].
type joiner struct {
	JoinOptions
	site     *site
	newcomer enrol.Newcomer
}

func (j joiner) enrol(ctx context.Context) (_ *identity.Self, caPEM []byte, err error) {
	dir, token := j.site.dir, j.newcomer.Token
	if j.newcomer.Key, err = identity.LoadOrCreateKey(string(dir)); err != nil {
		return nil, nil, err
	}
	if !j.SkipChecks {
		if err := j.checkAll(ctx, j.site.file); err != nil {
			return nil, nil, err
		}
	}
	welcome, err := j.newcomer.Join(ctx)
	if err != nil {
		return nil, nil, err
	}
	self, err := identity.NewSelf(j.newcomer.Key, welcome.Credentials)
	if err != nil {
		return nil, nil, fmt.Errorf("the control node's answer: %w", err)
	}
	if self.Mesh.ID != token.Mesh || self.Name != j.site.name {
		return nil, nil, errors.New("the control node's answer is for another mesh or name")
	}
	return self, welcome.CAPEM, daemon.SaveSeeds(dir, append([]netip.AddrPort{token.Addr}, welcome.Seeds...))
}

// checkMove tries a member's new address. A move needs no invite and no control node, so
// it is stopped only by the word that the address does not work, or that the node must have one.
func (j joiner) checkMove(ctx context.Context, self *identity.Self, file []byte) (err error) {
	if j.site.config.OutboundOnly && self.Roles != identity.Worker {
		return &OptionError{"outbound-only", enrol.OnlyWorkers(self.Roles)}
	}
	j.newcomer.Key = self.PrivateKey
	switch {
	case j.site.config.OutboundOnly:
		_, err = j.newcomer.Preview(ctx)
	case !j.SkipChecks && !j.site.dir.Running(datadir.APISocket): // a running node holds the ports, and checks them itself
		err = j.checkAll(ctx, file)
	}
	if refusal, ok := errors.AsType[*enrol.Refusal](err); ok && (refusal.Reason == enrol.ReasonUnreachable || refusal.Reason == enrol.ReasonOutboundOnly) {
		return err
	}
	return ctx.Err()
}

// checkAll spends nothing of the invite. It asks for the roles first, since they say what the host needs.
func (j joiner) checkAll(ctx context.Context, file []byte) error {
	c, err := config.Parse(datadir.ConfigFile, file, j.Environ)
	if err != nil {
		return err
	}
	preview, err := j.newcomer.Preview(ctx)
	if err != nil {
		return err
	}
	if err := j.checkHost(ctx, preview.Roles, c); err != nil {
		return err
	}
	ports := portsToReach(c, preview)
	if len(ports) == 0 {
		return nil
	}
	if err := j.newcomer.CheckPorts(ctx, networkOr(j.Network), c.Bind, c.Advertise, ports); err != nil {
		return fmt.Errorf("%w\n%s", err, skipAdvice)
	}
	return nil
}

const skipAdvice = "If that will be mended before the node runs, join with --skip-checks."

func (j joiner) checkHost(ctx context.Context, roles identity.Roles, c *config.Config) error {
	subject := doctor.Subject{Prober: probe.Prober{Dir: j.site.dir, Network: networkOr(j.Network)}, Config: c}
	for _, name := range probe.Needed(roles, c) {
		subject.Status.Services = append(subject.Status.Services, client.Service{Name: name})
	}
	var faults []string
	for _, f := range doctor.ExamineHost(ctx, subject) {
		if f.Verdict == doctor.Fail {
			faults = append(faults, fmt.Sprintf("  %s: %s; %s", f.Check, f.Detail, f.Fix))
		}
	}
	if len(faults) == 0 {
		return nil
	}
	return fmt.Errorf("this host cannot run a node with the roles %s:\n%s\nA key is set with --set KEY=VALUE. %s", roles, strings.Join(faults, "\n"), skipAdvice)
}

// portsToReach lists the ports that the control node must be able to reach. It leaves out those that
// are drawn at each start, and those that a firewall may rightly close to a node with its roles.
func portsToReach(c *config.Config, preview enrol.Preview) (ports []enrol.Port) {
	add := func(needed bool, kind string, number uint16) {
		if needed && number != 0 && !c.OutboundOnly {
			ports = append(ports, enrol.Port{Kind: kind, Number: number})
		}
	}
	direct := c.Backhaul.Mode == string(backhaul.Direct)
	dialled := preview.Roles.Has(identity.Worker) && preview.Control.Has(identity.Edge)
	dials := preview.Roles.Has(identity.Edge) && preview.Control.Has(identity.Worker)
	add(true, "udp", c.Gossip.Port)
	add(true, "tcp", c.Gossip.Port)
	add(true, "tcp", c.Gossip.PeerPort)
	add(!direct && (dials || dialled), "udp", c.Backhaul.Port)
	add(direct && dialled, "tcp", c.Forwarder.Port)
	return ports
}

// checkOutbound refuses to run a node that was made outbound-only by its config, and cannot be.
func (o Options) checkOutbound(roles identity.Roles, c *config.Config) (err error) {
	switch {
	case c.OutboundOnly && roles != identity.Worker:
		err = enrol.OnlyWorkers(roles)
	case o.Locate == nil:
		err = checkOutboundMode(c)
	}
	if err != nil {
		return fmt.Errorf("outbound_only: %w", err)
	}
	return nil
}

func checkOutboundMode(c *config.Config) error {
	if c.OutboundOnly && c.Backhaul.Mode == string(backhaul.Direct) {
		return errors.New(`with backhaul.mode "direct" edges open a connection to the worker for each tunnel, ` +
			"and an outbound-only worker accepts none: use a WireGuard mode, on it and on the edges")
	}
	return nil
}
