// Package dnsserver is the edge's authoritative DNS server. Every name under a
// domain resolves to the healthy edges, and _acme-challenge.<domain> to the
// pending DNS-01 challenges. It never recurses.
package dnsserver

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"time"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/errgroup"
)

const (
	// maxDatagram crosses any IPv6 path without fragments.
	maxDatagram = 1232
	// maxStreams bounds the open TCP connections; more wait in the listen queue.
	maxStreams = 1024
	// streamTimeout bounds the wait for a query on TCP, and for the client to take an answer.
	streamTimeout = 5 * time.Second
	// packetTimeout only wakes the UDP reader, so it is long.
	packetTimeout = time.Hour
)

// Config is what a Server needs. Either socket may be nil, and so may Metrics.
type Config struct {
	Listener net.Listener
	Packets  net.PacketConn
	// View is called for each query, and must not block. While it returns nil the
	// server answers SERVFAIL, which sends resolvers to another edge.
	View    func() *View
	Metrics prometheus.Registerer
}

// A Server answers over UDP and TCP.
type Server struct {
	cfg     Config
	queries *prometheus.CounterVec
}

// New returns a Server that owns the sockets.
func New(cfg Config) *Server {
	return &Server{cfg: cfg, queries: promauto.With(cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_edge_dns_queries_total",
		Help: "DNS queries, by response code, or as malformed.",
	}, []string{"result"})}
}

// Run serves until ctx ends, answers the queries already read, and closes the sockets.
func (s *Server) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	if s.cfg.Packets != nil {
		group.Go(func() error {
			return s.serve(ctx, &dns.Server{PacketConn: s.cfg.Packets, UDPSize: maxDatagram, ReadTimeout: packetTimeout})
		})
	}
	if s.cfg.Listener != nil {
		group.Go(func() error {
			return s.serve(ctx, &dns.Server{
				Listener:    impatient{netutil.LimitListener(s.cfg.Listener, maxStreams)},
				ReadTimeout: streamTimeout, IdleTimeout: func() time.Duration { return streamTimeout },
			})
		})
	}
	return group.Wait()
}

func (s *Server) serve(ctx context.Context, server *dns.Server) error {
	server.Handler = dns.HandlerFunc(s.handle)
	server.MsgInvalidFunc = func([]byte, error) { s.queries.WithLabelValues("malformed").Inc() }
	stopped := make(chan struct{})
	cancel := func() bool { return true }
	server.NotifyStartedFunc = func() { // a server cannot be shut down before this
		cancel = context.AfterFunc(ctx, func() {
			defer close(stopped)
			_ = server.Shutdown() // fails only if serving has failed, which is reported below
		})
	}
	err := server.ActivateAndServe()
	if !cancel() {
		<-stopped
	}
	if err != nil && ctx.Err() == nil {
		return fmt.Errorf("serve DNS: %w", err)
	}
	return nil
}

func (s *Server) handle(w dns.ResponseWriter, query *dns.Msg) {
	_, overTCP := w.LocalAddr().(*net.TCPAddr)
	reply := respond(s.cfg.View(), query, overTCP)
	s.queries.WithLabelValues(strings.ToLower(dns.RcodeToString[reply.Rcode])).Inc()
	if w.WriteMsg(reply) != nil && overTCP {
		w.Close()
	}
}

func respond(view *View, query *dns.Msg, overTCP bool) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	edns := query.IsEdns0()
	switch {
	case query.Opcode != dns.OpcodeQuery:
		reply.Rcode = dns.RcodeNotImplemented
	case len(query.Question) != 1:
		reply.Rcode = dns.RcodeFormatError
	case edns != nil && edns.Version() != 0:
		reply.Rcode = dns.RcodeBadVers
	case view == nil:
		reply.Rcode = dns.RcodeServerFailure
	default:
		view.answer(reply, query.Question[0], rand.Int())
	}
	size := dns.MinMsgSize
	if edns != nil {
		reply.SetEdns0(maxDatagram, edns.Do())
		size = min(int(edns.UDPSize()), maxDatagram)
	}
	if overTCP {
		size = dns.MaxMsgSize
	}
	reply.Truncate(size)
	reply.Compress = true
	return reply
}

// impatient bounds each write, which package dns does not: a client that never
// reads would keep its slot, and hold up a shutdown.
type impatient struct{ net.Listener }

func (l impatient) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return impatientConn{conn}, nil
}

type impatientConn struct{ net.Conn }

func (c impatientConn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(streamTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}
