// Package egress governs all that a worker's sandboxes send.
//
// The kernel redirects their TCP connections and their DNS queries to a [Service]. That finds the
// row which owns the source address, and judges by its policy. A query is judged before it leaves the host.
// A connection is judged by its destination and the names that resolved to it, and once more by the name
// that the client opens with; from then on it is only spliced and counted, until its row changes.
//
// Judging and relaying know nothing of nftables, which is package capture's, so they run in the simulator too.
package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/forwarder/egress/internal/capture"
	"github.com/sandmesh/sandmesh/forwarder/egress/viaedge"
	"github.com/sandmesh/sandmesh/forwarder/internal/meter"
	"github.com/sandmesh/sandmesh/forwarder/internal/service"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/policy"
	"github.com/sandmesh/sandmesh/internal/resolver"
	"github.com/sandmesh/sandmesh/internal/wait"
)

// retryPause comes before a change that could not be applied is tried again.
const retryPause = time.Second

// Config is what a Service needs. All from Signal on may be left out.
type Config struct {
	Worker   string // this node's name
	Settings policy.Worker
	Reader   *catalog.Reader
	Streams  net.Listener   // for TCP; closed by Drain, or when Run ends
	Queries  net.PacketConn // for DNS, on the same port; likewise
	Dial     network.DialFunc
	Resolver *resolver.Resolver
	Edges    *viaedge.Dialer

	Signal catalog.Signal
	// Capture has nftables bring the sandboxes' traffic. Without it something else must, and a connection's local address is its destination.
	Capture bool

	Report func(context.Context, catalog.UsageReport) error // hands byte counts to the node
	Dir    string                                           // keeps the sandboxes' DNS answers, and counts that Report did not take

	Recent  *logring.Ring
	Entries io.Writer // for egress.log
	Log     *slog.Logger
	Now     func() time.Time
	Metrics prometheus.Registerer
}

// A Service governs one worker's sandboxes.
type Service struct {
	config  Config
	tables  *capture.Tables // nil without Capture
	roster  *roster
	names   *viaedge.Names
	ledger  *meter.Ledger
	metrics *metrics
	entries *outboundLog

	connSlots, querySlots *slots

	intake *service.Intake
	work   sync.WaitGroup // connections, queries and look-ups
}

// CheckCapture says what this process lacks for [Config.Capture].
func CheckCapture() error { return capture.Check() }

// New reads the catalog and, with Capture, installs the tables: if it succeeds, the policies are in force.
func New(config Config) (*Service, error) {
	config = config.withDefaults()
	s := &Service{
		config: config, names: viaedge.NewNames(config.Reader), intake: service.NewIntake(),
		connSlots: newSlots(connectionLimit(), maxSandboxConns), querySlots: newSlots(maxQueries, maxSandboxQueries),
	}
	s.metrics = newMetrics(config.Metrics, s)
	s.entries = newOutboundLog(config, s.metrics)
	s.ledger = meter.NewLedger(meter.Config{
		Egress: true, Report: config.Report, Dir: config.Dir, Now: config.Now, Log: config.Log, Failed: s.metrics.reportsFailed.Inc,
	})
	var err error
	if s.roster, err = newRoster(config, s.ledger); err != nil {
		return nil, err
	}
	_ = s.roster.apply([]catalog.Change{{Table: catalog.Everything}}) // without a catalog nobody has a row; Run tries again
	if !config.Capture {
		return s, nil
	}
	queries, kernel := config.Queries.(*net.UDPConn)
	if !kernel {
		return nil, errors.New("capturing needs the kernel's sockets")
	}
	if err := capture.PrepareDNS(queries); err != nil {
		return nil, err
	}
	s.tables, err = capture.Install(
		capture.Config{Networks: config.Settings.Networks, Port: queries.LocalAddr().(*net.UDPAddr).AddrPort().Port(), Log: config.Log},
		s.roster.takeChange())
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (c Config) withDefaults() Config {
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	if c.Now == nil {
		c.Now = time.Now
	}
	if c.Report == nil {
		c.Report = func(context.Context, catalog.UsageReport) error { return nil }
	}
	return c
}

// Close leaves the tables in place, where they let nothing out until another Service takes over.
func (s *Service) Close() error {
	s.stopServing()
	return s.entries.close()
}

// Run serves until ctx ends. It then cuts the connections that are left, and reports their bytes.
func (s *Service) Run(ctx context.Context) error {
	s.config.Log.Info("egress is governing", "networks", s.config.Settings.Networks, "address", s.config.Streams.Addr())
	stopCounting := s.ledger.Start(ctx)
	defer stopCounting()

	serving, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var loops, readers sync.WaitGroup
	loops.Go(func() {
		stop(s.config.Reader.Follow(serving, s.config.Signal, func(changes []catalog.Change) { s.apply(serving, changes) }))
	})
	loops.Go(func() { s.config.Edges.Run(serving) })
	if s.tables != nil {
		loops.Go(func() { s.tables.Run(s.intake.Context(), s.countDatagrams, s.logNote) })
	}
	for _, loop := range []func(context.Context) error{s.acceptStreams, s.readQueries} {
		readers.Go(func() {
			if err := loop(serving); err != nil && !s.intake.Stopped() {
				stop(err)
			}
		})
	}
	go func() {
		defer s.intake.MarkDrained()
		readers.Wait()
		s.work.Wait()
		s.config.Queries.Close()
	}()

	<-serving.Done()
	s.stopServing()
	readers.Wait()
	loops.Wait()
	s.roster.revokeAll()
	_ = s.intake.Wait(context.Background()) // only a context that ends gives an error
	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(serving)
}

// stopServing leaves new connections and queries, and the tables, to a successor. The socket for queries stays open for the last replies.
func (s *Service) stopServing() {
	s.intake.Stop()
	_ = s.config.Streams.Close() // its owner may have closed it first
	_ = s.config.Queries.SetReadDeadline(time.Unix(1, 0))
	if s.tables != nil {
		s.tables.Release()
	}
}

// apply acts on one batch of the feed. It does not return before it has, because the
// node then tells whoever waits for the write that it is enforced.
func (s *Service) apply(ctx context.Context, changes []catalog.Change) {
	s.names.Apply(changes)
	s.config.Edges.Apply(changes)
	for logged := false; ; logged = true {
		err := s.roster.apply(changes)
		if change := s.roster.takeChange(); s.tables != nil {
			err = errors.Join(err, s.tables.Apply(change))
		}
		if err == nil {
			return
		}
		if !logged {
			s.config.Log.Warn("cannot apply a change; the last policies stay in force until it can", "err", err)
		}
		if !wait.Sleep(ctx, retryPause) {
			return
		}
		changes = []catalog.Change{{Table: catalog.Everything}}
	}
}

func (s *Service) acceptStreams(ctx context.Context) error {
	if err := s.intake.Accept(s.config.Streams, func(stream net.Conn) { s.admit(ctx, stream) }, func() {}); err != nil {
		return fmt.Errorf("accept connections: %w", err)
	}
	return nil
}

func (s *Service) countDatagrams(source netip.Addr, moved capture.Count) {
	box := s.roster.at(source)
	if box == nil {
		return
	}
	m := s.ledger.Open(box.id, box.life)
	defer s.ledger.Close(m)
	m.In.Add(moved.In)
	m.Out.Add(moved.Out)
	m.Touch(s.config.Now())
	s.metrics.bytesIn.Add(float64(moved.In))
	s.metrics.bytesOut.Add(float64(moved.Out))
}

// logNote tells a sandbox's owner of the UDP that its policy objects to, and of a rate that it has exceeded.
func (s *Service) logNote(note capture.Note) {
	box := s.roster.at(note.Source)
	if box == nil {
		return
	}
	switch g := box.grant.Load(); {
	case g == nil || note.At.Before(g.since): // it may be from the address's last tenant, or from under another policy
	case !note.To.IsValid():
		s.entries.overload(box, tooFast)
	case note.To.Port() == securePort && g.closesQUIC():
		s.entries.datagram(box, note.To, policy.Verdict{}, noQUIC)
	default:
		if v := g.judge.Datagram(note.To); !v.Allowed || v.Reported {
			s.entries.datagram(box, note.To, v, "")
		}
	}
}

// Drain stops accepting, and returns when the open connections have ended or ctx does.
// Run goes on judging those, and counting their bytes.
func (s *Service) Drain(ctx context.Context) error {
	s.stopServing()
	if err := s.intake.Wait(ctx); err != nil {
		return fmt.Errorf("%d connections are still open: %w", s.connSlots.inUse(), err)
	}
	return nil
}

// Status is what an operator wants to know of the service.
type Status struct {
	Ready       bool     `json:"ready"`
	Reason      string   `json:"reason,omitempty"` // why it is not ready
	Sandboxes   int      `json:"sandboxes"`
	Connections int      `json:"connections"`
	Unbound     []string `json:"unbound,omitempty"` // sandboxes that get nothing, as they are on a bridge and name no device
}

// Status reports whether an allowed connection would be served.
func (s *Service) Status() Status {
	status := Status{Sandboxes: s.roster.size(), Connections: s.connSlots.inUse()}
	var errTables error
	if s.tables != nil {
		errTables, status.Unbound = s.tables.Err(), s.roster.idsAt(s.tables.Unbound())
	}
	status.Reason = s.intake.WhyNotReady(s.config.Reader.Ready, errTables)
	status.Ready = status.Reason == ""
	return status
}
