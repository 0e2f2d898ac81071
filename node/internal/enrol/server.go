package enrol

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/config"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

// Members is what a [Server] asks of the catalog.
type Members interface {
	Ready() (bool, error)
	Level() (catalog.Level, error)
	RequireLevel(catalog.Level, string) error
	Node(name string) (catalog.Node, error)
	Nodes() ([]catalog.Node, error)
	Removed(identity.Key) (bool, error)
	Project(name string) (catalog.Project, error)
	WorkerIsForeign(worker, project string) (bool, error)
}

// ServerConfig is what a control node's [Server] needs.
type ServerConfig struct {
	Store   Store
	Self    *identity.Self
	Members Members
	Extras  func() (caPEM []byte, seeds []netip.AddrPort, err error) // for each [Welcome]
	// Admitted is called before a newcomer gets its answer. After an error it is refused, and may ask again.
	Admitted func(context.Context, identity.Key, identity.Roles) error
	// Live is gossip's verdict on a member, and Answers calls it. Remove revokes one that fails both.
	Live    func(name string) bool
	Answers func(ctx context.Context, name string) bool
	Remove  func(ctx context.Context, name string, key identity.Key) error
	// DirectDialsIn is false only in the simulator, where direct mode stands in for WireGuard.
	DirectDialsIn bool

	Network network.Network
	Now     func() time.Time
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// A Server redeems invites.
type Server struct {
	ServerConfig
	turn    chan struct{} // held from judging a request until its use is on disk
	probing chan struct{} // holds one for each reach that is being served
	joins   *prometheus.CounterVec
}

// NewServer returns a server. Its node must hold the mesh key.
func NewServer(c ServerConfig) *Server {
	joins := promauto.With(c.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "sandmesh_node_joins_total", Help: "Requests to join, by outcome: admitted, or the reason for refusing.",
	}, []string{"outcome"})
	return &Server{ServerConfig: c, turn: make(chan struct{}, 1), probing: make(chan struct{}, maxProbing), joins: joins}
}

// Serve answers one newcomer on a handshaken connection.
func (s *Server) Serve(ctx context.Context, conn *tls.Conn) {
	ctx, cancel := context.WithTimeout(ctx, maxExchange)
	defer cancel()
	var watching sync.WaitGroup
	defer watching.Wait()
	defer network.CloseWith(ctx, conn.NetConn())()

	answer := reply{Level: catalog.TopLevel}
	req, err := readRequest(conn)
	if req.DryRun { // which ends when the newcomer hangs up; an admission is never left half done
		watching.Go(func() {
			defer cancel()
			_, _ = io.CopyN(io.Discard, conn, maxRequest)
		})
	}
	if err == nil {
		err = s.answer(ctx, req, conn, &answer)
	}
	log := s.Log.With("name", req.Name, "from", conn.RemoteAddr())
	if answer.Welcome != nil {
		s.joins.WithLabelValues("admitted").Inc()
		log.Info("admitted a node")
	} else if err != nil {
		if !errors.As(err, &answer.Refusal) {
			answer.Refusal = &Refusal{"control_failed", "the control node could not admit this one: see its log"}
		}
		s.joins.WithLabelValues(answer.Refusal.Reason).Inc()
		log.Warn("refused a node", "err", err)
	}
	_ = json.NewEncoder(conn).Encode(answer) // a newcomer that did not hear asks again
}

func readRequest(conn *tls.Conn) (request, error) {
	var req request
	bad := &Refusal{"bad_request", "the request to join is malformed"}
	if json.NewDecoder(io.LimitReader(conn, maxRequest)).Decode(&req) != nil {
		return request{}, bad
	}
	if name, err := config.ParseLabel(req.Name); err != nil || name != req.Name || len(req.Secret) != secretSize || len(req.Key) != len(identity.Key{}) {
		return request{}, bad
	}
	if req.Reach != nil && !req.Reach.valid() {
		return request{}, bad
	}
	if bound, err := binding(conn); err != nil || !identity.Key(req.Key).Verify(purpose, bound, req.Proof) {
		return request{}, bad
	}
	return req, nil
}

func (s *Server) answer(ctx context.Context, req request, conn net.Conn, answer *reply) error {
	invite, err := s.findInvite(req)
	if err != nil {
		return err
	}
	s.awaitDeath(ctx, invite, req.Name, identity.Key(req.Key))
	if !req.DryRun {
		if s.holderAnswers(ctx, req) {
			return nameTaken(req.Name)
		}
		answer.Welcome, err = s.admit(ctx, req)
		return err
	}
	if invite, _, err = s.judge(req); err != nil {
		return err
	}
	if req.Reach != nil {
		if err := s.sendProbes(ctx, req.Reach, conn); err != nil {
			return err
		}
	}
	answer.Preview = &Preview{Roles: invite.Roles, Control: s.Self.Roles}
	return nil
}

func (s *Server) findInvite(req request) (Invite, error) {
	invite, err := s.Store.find(secret(req.Secret))
	if errors.Is(err, fs.ErrNotExist) {
		err = &Refusal{"invite_unknown", "the invite is wrong or was revoked: make another with `sandmesh invite`"}
	}
	return invite, err
}

// judge changes nothing. It returns the invite that admits the newcomer, and the dead nodes whose name it takes.
func (s *Server) judge(req request) (invite Invite, dead []holder, err error) {
	if invite, err = s.findInvite(req); err != nil {
		return invite, nil, err
	}
	key := identity.Key(req.Key)
	holders, err := s.rivals(req.Name, key)
	if err != nil {
		return invite, nil, err
	}
	succeeds := s.succeeds(invite, req.Name, holders)
	if succeeds {
		invite.Used -= len(holders)
	}
	if s.Store.usedBy(invite, key) != req.Name {
		if err := usable(invite, s.Now()); err != nil {
			return invite, nil, err
		}
	}
	if err := s.checkKey(key); err != nil {
		return invite, nil, err
	}
	if len(holders) > 0 && (!succeeds || s.anyAlive(req.Name, holders)) {
		return invite, nil, nameTaken(req.Name)
	}
	if err := s.checkProject(req.Name, invite.Project); err != nil {
		return invite, nil, err
	}
	if err := s.checkLevel(max(req.Level, catalog.Level1)); err != nil {
		return invite, nil, err
	}
	if req.OutboundOnly {
		err = s.checkOutbound(invite.Roles)
	}
	return invite, holders, err
}

func (s *Server) admit(ctx context.Context, req request) (*Welcome, error) {
	s.turn <- struct{}{}
	defer func() { <-s.turn }()

	key := identity.Key(req.Key)
	invite, dead, err := s.judge(req)
	if err != nil {
		return nil, err
	}
	welcome := new(Welcome)
	if welcome.CAPEM, welcome.Seeds, err = s.Extras(); err != nil {
		return nil, err
	}
	grant := identity.Grant{Name: req.Name, Roles: invite.Roles, ReadOnly: invite.ReadOnly, Confined: invite.Confined, Project: invite.Project, Ephemeral: invite.Ephemeral}
	if welcome.Credentials, err = s.Self.Authority.Admit(key, grant); err != nil {
		return nil, err
	}
	if err := s.replace(ctx, invite, req.Name, dead); err != nil {
		return nil, err
	}
	if err := s.Store.spend(invite, req.Name, key, s.Now()); err != nil {
		return nil, err
	}
	if err := s.Admitted(ctx, key, grant.Roles); err != nil {
		return nil, err
	}
	return welcome, nil
}

// usable says why an invite admits no further node, if it does not.
func usable(invite Invite, now time.Time) error {
	switch {
	case invite.Expired(now):
		return &Refusal{"invite_expired", fmt.Sprintf("the invite expired at %s: make another with `sandmesh invite`", invite.Expires.UTC().Format(time.RFC3339))}
	case invite.UsedUp():
		return &Refusal{"invite_used_up", fmt.Sprintf("the invite is used up (%d of %d): make another with `sandmesh invite`", invite.Used, invite.Uses)}
	}
	return nil
}

// Expired reports whether the invite's time is over.
func (i Invite) Expired(now time.Time) bool { return !i.Expires.IsZero() && !now.Before(i.Expires) }

// UsedUp reports whether the invite has admitted all the nodes that it may.
func (i Invite) UsedUp() bool { return i.Uses > 0 && i.Used >= i.Uses }

// checkLevel refuses a build that would not understand all of the mesh's rows.
func (s *Server) checkLevel(build catalog.Level) error {
	mesh, err := s.Members.Level()
	if err == nil && build < mesh {
		return &Refusal{"too_old", fmt.Sprintf("this sandmesh has level %d and the mesh %d: upgrade it, and join with the same invite", build, mesh)}
	}
	return err
}

// checkProject refuses an invite that has outlasted its project. It also keeps a project's worker,
// which chooses its own name, from taking one by which it would get another project's sandboxes.
func (s *Server) checkProject(name, project string) error {
	if project == "" {
		return nil
	}
	p, err := s.Members.Project(project)
	if err != nil && !errors.Is(err, catalog.ErrNotFound) {
		return err
	}
	if p.Prefix == "" && project != catalog.DefaultProject {
		return &Refusal{"invite_unknown", fmt.Sprintf("the invite is to the project %s, which has been deleted or has lost its prefix", project)}
	}
	foreign, err := s.Members.WorkerIsForeign(name, project)
	if foreign {
		return &Refusal{"name_taken", fmt.Sprintf("the name %s is another project's, and the invite is to %s: choose another", name, project)}
	}
	return err
}

// ReasonOutboundOnly is the refusal of a node that cannot be outbound-only in this mesh.
const ReasonOutboundOnly = "outbound_only"

// outboundWorker is the subject of the refusals that concern one.
const outboundWorker = "an outbound-only worker"

// OnlyWorkers says why a node with these roles cannot be outbound-only.
func OnlyWorkers(roles identity.Roles) error {
	return fmt.Errorf("only a node that is just a worker can be outbound-only: others must reach one with the roles %s", roles)
}

// checkOutbound refuses a worker that this mesh could not use without dialling it.
func (s *Server) checkOutbound(roles identity.Roles) error {
	if roles != identity.Worker {
		return &Refusal{ReasonOutboundOnly, OnlyWorkers(roles).Error()}
	}
	err := s.Members.RequireLevel(catalog.Level2, outboundWorker)
	if _, low := errors.AsType[*catalog.LevelError](err); low {
		return &Refusal{ReasonOutboundOnly, err.Error()}
	} else if err != nil {
		return err
	}
	nodes, err := s.Members.Nodes()
	i := slices.IndexFunc(nodes, func(n catalog.Node) bool { return n.Roles.Has(identity.Edge) && n.BackhaulMode == "direct" })
	if i >= 0 && s.DirectDialsIn {
		return &Refusal{ReasonOutboundOnly, fmt.Sprintf(`the edge %s has backhaul.mode "direct", so it opens a connection to the worker for each tunnel, `+
			"and %s accepts none: use a WireGuard mode on the edges", nodes[i].Name, outboundWorker)}
	}
	return err
}

// checkKey refuses a removed key.
func (s *Server) checkKey(key identity.Key) error {
	if ready, err := s.Members.Ready(); err != nil {
		return err
	} else if !ready {
		return &Refusal{"not_ready", "the control node has not synced its catalog yet: try again when its `sandmesh status` is content"}
	}
	if removed, err := s.Members.Removed(key); err != nil {
		return err
	} else if removed {
		return &Refusal{"key_removed", "this directory's key was removed from the mesh: join from an empty directory"}
	}
	return nil
}
