package httpproxy

import (
	"strconv"

	"github.com/sandmesh/sandmesh/edge/internal/dialect"
	"github.com/sandmesh/sandmesh/edge/internal/gate"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// A peer is a sandbox that has connected to an HTTP port by its private name.
type peer struct {
	*Proxy
	id      string
	address gate.Address
	host    string
}

// ForPeer returns the handler for one connection that a sandbox has made to an address in its network.
// The caller vouches for the sandbox, and cuts the connection when it no longer can.
func (p *Proxy) ForPeer(id string, address gate.Address) httpmsg.Handler {
	return &peer{Proxy: p, id: id, address: address, host: privateHost(address.Name, address.Port)}
}

func privateHost(name string, port uint16) string {
	if port == 80 {
		return name + ".internal"
	}
	return name + ".internal:" + strconv.Itoa(int(port))
}

// Serve replaces the request's Host. The connection's address alone routes it, and many an app trusts a request for localhost.
func (p *peer) Serve(w httpmsg.ResponseWriter, r *httpmsg.Request) {
	r.Host = p.host
	p.serve(w, r, p)
}

// servePeer is [exchange.serve] for a peer. It has no token, cookie or login, and whatever it sends that looks like one is the app's.
func (c *exchange) servePeer() (err *gate.Error) {
	g, q := c.proxy.gate, c.query
	c.entry.Client = c.peer.id
	c.addr = dialect.Private(c.peer.address, c.r)
	if malformed := checkAddress(c.r); malformed != nil {
		return malformed
	}
	if q.Target, err = g.Resolve(c.peer.address); err != nil {
		return err
	}
	q.Choice = c.addr.Choice
	if err := g.Authorize(q); err != nil {
		return err
	}
	for _, b := range q.Backends() {
		if dialect.Blocks(b.Domain, b.Number(), c.r) {
			return errPathReserved
		}
	}
	c.prepare()
	c.urls.private = true
	c.r.Header.Add(headerFrom, c.peer.id)
	if _, err := g.Do(q, c); err != nil {
		return err
	}
	c.respond()
	return nil
}
