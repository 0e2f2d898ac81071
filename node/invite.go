package node

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/enrol"
)

// InviteOptions says whom an invite admits.
type InviteOptions struct {
	Dir       string        // of a control node, which need not be running
	Environ   []string      // as for [Options]
	Roles     string        // such as "edge,worker"
	TTL       time.Duration // 0 is no limit
	Uses      int           // 0 is no limit
	ReadOnly  bool          // the node may write no route
	Writer    bool          // a worker may write every route, and is not confined to its own sandboxes
	Project   string        // confines a worker to one project, in which it may also name apps
	Ephemeral time.Duration // remove the node once it has been dead this long; 0 is never
}

// Invite returns a token for [Join]. Only the control node that made it can redeem it.
func Invite(options InviteOptions) (token string, err error) {
	terms, err := options.terms()
	if err != nil {
		return "", err
	}
	dir, self, c, err := load(options.Dir, options.Environ)
	if err != nil {
		return "", err
	}
	if self.Authority == nil {
		return "", notControl(self)
	}
	addr := netip.AddrPortFrom(c.Advertise, c.Gossip.PeerPort)

	// The node's own row has what it really bound, whatever its environment was.
	reader := catalog.OpenReader(dir.Path(datadir.CatalogFile))
	defer reader.Close()
	if own, err := reader.Node(self.Name); err == nil && own.PeerPort != 0 && (addr.Port() == 0 || dir.Running(datadir.APISocket)) {
		addr = netip.AddrPortFrom(own.Advertise, own.PeerPort)
	}
	if addr.Port() == 0 {
		return "", errors.New("gossip.peer_port is 0, so it is not known yet: start the node first")
	}
	if err := checkInvitedProject(reader, options.Project); err != nil {
		return "", &OptionError{"project", err}
	}
	made, err := enrol.Store{Dir: dir}.Add(terms, self.Mesh.ID, addr)
	if err != nil {
		return "", fmt.Errorf("store the invite: %w", err)
	}
	return made.String(), nil
}

// checkInvitedProject wants a prefix, without which the worker could take any free name.
func checkInvitedProject(reader *catalog.Reader, name string) error {
	if name == "" {
		return nil
	}
	if err := reader.RequireLevel(catalog.Level2, "a project's worker"); err != nil {
		return err
	}
	project, err := reader.Project(name)
	switch {
	case errors.Is(err, catalog.ErrNotFound):
		return fmt.Errorf("%q is not in the projects table: add it there first", name)
	case err == nil && project.Prefix == "" && name != catalog.DefaultProject:
		return fmt.Errorf("%s has no prefix: give it one first", name)
	}
	return err
}

func (o InviteOptions) terms() (enrol.Terms, error) {
	roles, err := identity.ParseRoles(o.Roles)
	terms := enrol.Terms{Roles: roles, ReadOnly: o.ReadOnly, Project: o.Project, Ephemeral: o.Ephemeral, Uses: o.Uses, Created: time.Now()}
	if roles == identity.Worker && !o.Writer && !o.ReadOnly {
		terms.ReadOnly, terms.Confined = true, true
	}
	if o.TTL > 0 {
		terms.Expires = terms.Created.Add(o.TTL)
	}
	negative := errors.New("it cannot be negative; 0 is no limit")
	switch {
	case err != nil:
		return terms, &OptionError{"roles", err}
	case o.TTL < 0:
		return terms, &OptionError{"ttl", negative}
	case o.Uses < 0:
		return terms, &OptionError{"uses", negative}
	case o.Ephemeral < 0:
		return terms, &OptionError{"ephemeral", negative}
	case o.Project != "" && !terms.Confined:
		return terms, &OptionError{"project", errors.New("only a confined worker has one: give --roles worker, without --writer or --read-only")}
	case o.ReadOnly && o.Writer:
		return terms, &OptionError{"writer", errors.New("a node cannot be both a writer and read-only")}
	case o.ReadOnly && roles.Has(identity.Control):
		return terms, &OptionError{"read-only", errors.New("a control node could admit writers, so it cannot be read-only")}
	}
	return terms, nil
}

func notControl(self *identity.Self) error {
	return fmt.Errorf("%s is not a control node: run this on one; `sandmesh nodes` lists them", self.Name)
}

// An Invitation is an invite as its control node keeps it, without the secret.
type Invitation struct {
	ID        string   `json:"id"`
	Roles     []string `json:"roles"`
	State     string   `json:"state"` // open, expired or used_up
	Used      int      `json:"used"`
	Uses      int      `json:"uses"`    // 0 is no limit
	Expires   int64    `json:"expires"` // Unix milliseconds; 0 is never
	ReadOnly  bool     `json:"read_only"`
	Confined  bool     `json:"confined"`
	Project   string   `json:"project,omitempty"`
	Ephemeral float64  `json:"ephemeral"` // seconds
}

// Invitations lists a control node's invites, oldest first.
func Invitations(dir string) ([]Invitation, error) {
	store, err := openInvites(dir)
	if err != nil {
		return nil, err
	}
	invites, err := store.List()
	list := make([]Invitation, len(invites))
	for i, invite := range invites {
		list[i] = Invitation{
			ID: invite.ID(), Roles: invite.Roles.Names(), State: "open", Used: invite.Used, Uses: invite.Uses,
			ReadOnly: invite.ReadOnly, Confined: invite.Confined, Project: invite.Project, Ephemeral: invite.Ephemeral.Seconds(),
		}
		if !invite.Expires.IsZero() {
			list[i].Expires = invite.Expires.UnixMilli()
		}
		if invite.UsedUp() {
			list[i].State = "used_up"
		} else if invite.Expired(time.Now()) {
			list[i].State = "expired"
		}
	}
	return list, err
}

// RevokeInvite removes the invite with the given id or token. The nodes that it admitted stay.
func RevokeInvite(dir, idOrToken string) error {
	store, err := openInvites(dir)
	if err != nil {
		return err
	}
	return store.Revoke(idOrToken)
}

func openInvites(path string) (enrol.Store, error) {
	dir, self, _, err := load(path, nil)
	if err == nil && self.Authority == nil {
		err = notControl(self)
	}
	return enrol.Store{Dir: dir}, err
}
