package sshgw

import (
	"bufio"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/internal/network"
	"github.com/sandmesh/sandmesh/internal/proxyheader"
)

// errDenied is all that a client without a credential learns. It never quotes
// the user name, which may be a token.
var errDenied = errors.New("no valid key, token or link")

// A login is a query that the gate has admitted.
type login struct {
	query gate.Query
	by    string // names the credential, without giving it away
	key   string // the fingerprint, if it is a key
}

// A caller is a client that is logging in.
type caller struct {
	addr netip.Addr
	// The sandbox that has refused it last, and why. Nothing else of a refused user name is kept, as it may be a token.
	wanted  gate.Target
	refusal *gate.Error
}

// A proxied is a connection from a trusted proxy, after its PROXY header.
type proxied struct {
	net.Conn
	in     *bufio.Reader
	client net.Addr
}

func (c *proxied) Read(p []byte) (int, error) { return c.in.Read(p) }
func (c *proxied) RemoteAddr() net.Addr       { return c.client }

// identify returns the connection as that of the client that a trusted proxy names, if one does.
func (g *Gateway) identify(conn net.Conn) (net.Conn, error) {
	peer := network.AddrOf(conn.RemoteAddr())
	if !slices.ContainsFunc(g.cfg.TrustedProxies, func(p netip.Prefix) bool { return p.Contains(peer) }) {
		return conn, nil
	}
	c := &proxied{Conn: conn, in: bufio.NewReader(conn), client: conn.RemoteAddr()}
	// A client may wait for the server to speak first, and so does a proxy that sends no header.
	_ = conn.SetReadDeadline(time.Now().Add(proxyHeaderTimeout)) // on a closed connection the read fails anyway
	defer func() { _ = conn.SetReadDeadline(time.Time{}) }()
	if _, err := c.in.Peek(1); errors.Is(err, os.ErrDeadlineExceeded) {
		return conn, nil
	}
	named, err := proxyheader.Read(c.in)
	if named != nil {
		c.client = named
	}
	return c, err
}

// loginKey finds the login in the permissions of the method that succeeded. A
// variable set by the callbacks could hold a key that was only offered.
type loginKey struct{}

func (g *Gateway) logIn(raw net.Conn, hold *budget.Holder, from *caller) (peer, *login, error) {
	defer time.AfterFunc(loginTimeout, func() { raw.Close() }).Stop()
	conn, err := g.identify(raw)
	if err != nil {
		return peer{}, nil, err
	}
	from.addr = network.AddrOf(conn.RemoteAddr())
	hold.SetClient(from.addr)
	hostKeys, err := g.signers(HostKey)
	if err != nil {
		return peer{}, nil, err
	}
	config := &ssh.ServerConfig{
		ServerVersion: version,
		MaxAuthTries:  maxAuthTries,
		NoClientAuth:  true, // subject to the callback
		NoClientAuthCallback: func(c ssh.ConnMetadata) (*ssh.Permissions, error) {
			return permit(g.byToken(from, c.User()))
		},
		PublicKeyCallback: func(c ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
			admitted, err := g.byKey(from, c.User(), key)
			if errors.Is(err, errDenied) { // some libraries offer a key at once, and never try the method "none"
				admitted, err = g.byToken(from, c.User())
			}
			return permit(admitted, err)
		},
	}
	config.AddHostKey(hostKeys[0])
	counted := &backlog{Conn: conn, hold: hold}
	server, channels, requests, err := ssh.NewServerConn(counted, config)
	if err != nil {
		return peer{}, nil, err
	}
	return peer{server, channels, requests, counted}, server.Permissions.ExtraData[loginKey{}].(*login), nil
}

func permit(l *login, err error) (*ssh.Permissions, error) {
	if err != nil {
		return nil, err
	}
	return &ssh.Permissions{ExtraData: map[any]any{loginKey{}: l}}, nil
}

// tell is an error that the client is shown.
func tell(message string) error {
	return &ssh.BannerError{Err: errors.New(message), Message: "sandmesh: " + message + "\n"}
}

func (g *Gateway) byKey(from *caller, id string, key ssh.PublicKey) (*login, error) {
	admitted, err := g.authorize(from, gate.Address{Kind: gate.ByID, Name: id}, gate.SSHKey(key.Marshal()), ssh.FingerprintSHA256(key))
	if err == nil {
		admitted.key = admitted.by
	}
	return admitted, err
}

// byToken reads a user name as a sandbox's token, as a link's, or as ID+TOKEN. A sandbox's id is none
// of these, or a tenant who made that id its own token would get the other sandbox's visitors.
func (g *Gateway) byToken(from *caller, user string) (*login, error) {
	if _, err := g.cfg.Gate.Resolve(gate.Address{Kind: gate.ByID, Name: user}); err == nil {
		return nil, errDenied
	}
	admitted, err := g.authorize(from, gate.Address{Kind: gate.ByToken, Name: user}, g.cfg.Gate.Credential(user), "token")
	if id, token, ok := strings.Cut(user, "+"); ok && errors.Is(err, errDenied) {
		return g.authorize(from, gate.Address{Kind: gate.ByID, Name: id}, g.cfg.Gate.Credential(token), "token")
	}
	return admitted, err
}

func (g *Gateway) authorize(from *caller, address gate.Address, credential gate.Credential, by string) (*login, error) {
	target, err := g.cfg.Gate.Resolve(address)
	admitted := &login{query: gate.Query{Target: target, Mode: gate.SSH, Client: from.addr, Credentials: []gate.Credential{credential}}, by: by}
	if err == nil {
		r := g.cfg.Gate.NewRequest(gate.SSH)
		defer r.Close()
		r.Target, r.Client, r.Credentials = target, from.addr, append(r.Credentials, credential)
		if err = g.cfg.Gate.Authorize(r); err != nil {
			from.wanted, from.refusal = target, err
		}
	}
	switch {
	case err == gate.ErrSharedToken:
		return nil, tell("several sandboxes have this token; log in as ID+TOKEN")
	case err == nil && target.ByLink:
		admitted.by = "link"
	case err == nil:
	case err.Code == gate.UnknownSandbox, err.Code == gate.TokenInvalid:
		return nil, errDenied
	default:
		return nil, tell(err.Error())
	}
	return admitted, nil
}
