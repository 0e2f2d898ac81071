package sshgw

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/dialect"
)

// errDenied is all that a client without a credential learns. It never quotes
// the user name, which may be a token.
var errDenied = errors.New("no valid key, token or link")

// A grant is why a client was let in. Exactly one of key, token and link is set.
type grant struct {
	sandbox *catalog.Sandbox
	port    catalog.Port
	key     ssh.PublicKey
	token   string // hash
	link    string // hash
}

func (g *grant) user() string { return cmp.Or(g.port.User, "root") }

// credential names what admitted the client, without giving it away.
func (g *grant) credential() string {
	switch {
	case g.key != nil:
		return ssh.FingerprintSHA256(g.key)
	case g.link != "":
		return "link"
	}
	return "token"
}

// enter counts a connection among those that are logging in.
func (g *Gateway) enter(conn net.Conn) {
	var oldest net.Conn
	g.mu.Lock()
	if g.loggingIn = append(g.loggingIn, conn); len(g.loggingIn) > maxLoggingIn {
		oldest, g.loggingIn = g.loggingIn[0], g.loggingIn[1:]
	}
	g.mu.Unlock()
	if oldest != nil {
		g.refuse("too_many_logins", nil)
		oldest.Close()
	}
}

func (g *Gateway) leave(conn net.Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if i := slices.Index(g.loggingIn, conn); i >= 0 {
		g.loggingIn = slices.Delete(g.loggingIn, i, i+1)
	}
}

// grantKey finds the grant in the permissions of the method that succeeded. A
// variable set by the callbacks could hold a key that was only offered.
type grantKey struct{}

func (g *Gateway) logIn(conn net.Conn) (peer, *grant, error) {
	defer g.leave(conn)
	defer time.AfterFunc(loginTimeout, func() { conn.Close() }).Stop()
	hostKey, err := HostKey.signer(g.cfg.Catalog, g.cfg.Vault)
	if err != nil {
		return peer{}, nil, err
	}
	config := &ssh.ServerConfig{
		ServerVersion: version,
		MaxAuthTries:  maxAuthTries,
		NoClientAuth:  true, // subject to the callback
		NoClientAuthCallback: func(c ssh.ConnMetadata) (*ssh.Permissions, error) {
			return permit(g.byToken(c.User()))
		},
		PublicKeyCallback: func(c ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
			return permit(g.byKey(c.User(), key))
		},
	}
	config.AddHostKey(hostKey)
	server, channels, requests, err := ssh.NewServerConn(conn, config)
	if err != nil {
		return peer{}, nil, err
	}
	return peer{server, channels, requests}, server.Permissions.ExtraData[grantKey{}].(*grant), nil
}

func permit(g *grant, err error) (*ssh.Permissions, error) {
	if err != nil {
		return nil, err
	}
	return &ssh.Permissions{ExtraData: map[any]any{grantKey{}: g}}, nil
}

// tell is an error that the client is shown.
func tell(format string, args ...any) error {
	message := fmt.Sprintf(format, args...)
	return &ssh.BannerError{Err: errors.New(message), Message: "sandmesh: " + message + "\n"}
}

func (g *Gateway) byKey(id string, key ssh.PublicKey) (*grant, error) {
	s, err := g.cfg.Catalog.Sandbox(id)
	if err != nil || !listsKey(s, key) {
		return nil, errDenied
	}
	return withSSHPort(&grant{sandbox: s, key: key})
}

// byToken reads a user name as a sandbox's token, as a link's, or as ID+TOKEN.
func (g *Gateway) byToken(user string) (*grant, error) {
	if ready, _ := g.cfg.Catalog.Ready(); !ready {
		return nil, tell("not_ready: this edge has not synced yet; try again")
	}
	sum := hash(user)
	switch holders, _ := g.cfg.Catalog.ByToken(sum); {
	case len(holders) == 1:
		return withSSHPort(&grant{sandbox: holders[0], token: sum})
	case len(holders) > 1:
		return nil, tell("several sandboxes have this token; log in as ID+TOKEN")
	}
	if link, err := g.cfg.Catalog.Link(sum); err == nil {
		return g.byLink(link)
	}
	if id, token, ok := strings.Cut(user, "+"); ok {
		if s, err := g.cfg.Catalog.Sandbox(id); err == nil && hasToken(s, hash(token)) {
			return withSSHPort(&grant{sandbox: s, token: hash(token)})
		}
	}
	return nil, errDenied
}

func (g *Gateway) byLink(link catalog.Link) (*grant, error) {
	s, err := g.cfg.Catalog.Sandbox(link.Sandbox)
	if err != nil {
		return nil, errDenied
	}
	port, _ := s.Port(link.Port)
	granted := &grant{sandbox: s, port: port, link: link.TokenSHA256}
	_, err = g.holds(granted)
	return granted, err
}

func withSSHPort(g *grant) (*grant, error) {
	for _, p := range g.sandbox.Access.Ports {
		if p.Protocol == catalog.SSH {
			g.port = p
			return g, nil
		}
	}
	return nil, tell(`port_not_published: %s has no port with "protocol": "ssh"`, g.sandbox.ID)
}

// holds judges a grant against the catalog as it is now. For a link it also returns the expiry.
func (g *Gateway) holds(gr *grant) (until time.Time, err error) {
	s, err := g.cfg.Catalog.Sandbox(gr.sandbox.ID)
	if err != nil {
		return time.Time{}, err
	}
	port, published := s.Port(gr.port.Port)
	switch {
	case s.Life != gr.sandbox.Life, !published, port.Protocol != catalog.SSH:
		return time.Time{}, errDenied
	case gr.link != "":
		return g.linkHolds(gr.link, s, port)
	case gr.key != nil && listsKey(s, gr.key), gr.token != "" && hasToken(s, gr.token):
		return time.Time{}, nil
	}
	return time.Time{}, errDenied
}

func (g *Gateway) linkHolds(sum string, s *catalog.Sandbox, port catalog.Port) (until time.Time, err error) {
	link, err := g.cfg.Catalog.Link(sum)
	if err != nil {
		return time.Time{}, err
	}
	domains, err := g.cfg.Catalog.Domains()
	if err != nil {
		return time.Time{}, err
	}
	domain, ok := dialect.NewTable(domains).Of(s)
	switch {
	case !ok, domain.Port(port).NoLinks, link.Sandbox != s.ID, link.Life != s.Life, link.Port != port.Port:
		return time.Time{}, errDenied
	case !g.cfg.Now().Before(link.Expires):
		return time.Time{}, tell("link_expired: ask for a new link")
	}
	return link.Expires, nil
}

func hash(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}

func hasToken(s *catalog.Sandbox, sum string) bool {
	return subtle.ConstantTimeCompare([]byte(s.Access.TokenSHA256), []byte(sum)) == 1
}

// listsKey reports whether the row admits a key. A line with options such as
// command= or from= admits nobody: the gateway could not enforce them.
func listsKey(s *catalog.Sandbox, key ssh.PublicKey) bool {
	offered := key.Marshal()
	return slices.ContainsFunc(s.Access.SSHKeys, func(line string) bool {
		listed, _, options, _, err := ssh.ParseAuthorizedKey([]byte(line))
		return err == nil && len(options) == 0 && bytes.Equal(listed.Marshal(), offered)
	})
}
