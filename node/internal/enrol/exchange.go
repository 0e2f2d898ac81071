package enrol

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

// The exchange is one JSON request and one JSON reply, in TLS on the control
// node's peer port. The newcomer knows the server by the mesh's ID, and shows
// that it holds its key by signing the connection's exporter value.
const (
	protocol                     = peer.JoinProtocol
	purpose     identity.Purpose = "join/1"
	maxRequest                   = 4 << 10
	maxReply                     = 256 << 10
	maxExchange                  = 45 * time.Second
	maxDial                      = 10 * time.Second
)

type request struct {
	Secret []byte `json:"secret"`
	Name   string `json:"name"`
	Key    []byte `json:"key"`
	Proof  []byte `json:"proof"`

	Level catalog.Level `json:"level"` // of the newcomer's build; the first release says none

	OutboundOnly bool   `json:"outbound_only,omitzero"`
	DryRun       bool   `json:"dry_run,omitzero"` // asks for a Preview; the first release admits all the same
	Reach        *reach `json:"reach,omitempty"`
}

type reply struct {
	Refusal *Refusal `json:"refusal,omitempty"`
	Welcome *Welcome `json:"welcome,omitempty"`
	Preview *Preview `json:"preview,omitempty"`

	Level catalog.Level `json:"level,omitzero"` // of the control node's build; the first release says none
}

// A Preview says that a node would be admitted, and as what.
type Preview struct {
	Roles   identity.Roles `json:"roles"`
	Control identity.Roles `json:"control"` // those of the node that answers
}

// A Welcome is all that a new node needs before its first sync.
type Welcome struct {
	Credentials identity.Credentials `json:"credentials"`
	CAPEM       []byte               `json:"ca_pem"`
	Seeds       []netip.AddrPort     `json:"seeds"` // peer ports, in case the control node is away at the first run
}

// A Refusal is a control node's no.
type Refusal struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

func (r *Refusal) Error() string { return r.Reason + ": " + r.Message }

func binding(conn *tls.Conn) ([]byte, error) {
	state := conn.ConnectionState()
	return state.ExportKeyingMaterial("EXPORTER-"+protocol, nil, 32)
}

// A Newcomer is a node that asks to join.
type Newcomer struct {
	Dial         network.DialFunc
	Token        Token
	Name         string
	Key          identity.PrivateKey
	OutboundOnly bool
}

// Join redeems the token. It may be repeated with the same key and name.
func (n Newcomer) Join(ctx context.Context) (*Welcome, error) {
	answer, err := n.exchange(ctx, request{})
	if err == nil && answer.Welcome == nil {
		err = fmt.Errorf("the control node at %s gave an empty answer", n.Token.Addr)
	}
	return answer.Welcome, err
}

// Preview fails as Join would, and spends nothing.
func (n Newcomer) Preview(ctx context.Context) (Preview, error) {
	answer, err := n.exchange(ctx, request{DryRun: true})
	switch {
	case err != nil:
		return Preview{}, err
	case answer.Preview != nil:
		return *answer.Preview, nil
	case answer.Welcome == nil:
		return Preview{}, fmt.Errorf("the control node at %s gave an empty answer", n.Token.Addr)
	}
	self, err := identity.NewSelf(n.Key, answer.Welcome.Credentials)
	if err != nil {
		return Preview{}, fmt.Errorf("the control node's answer: %w", err)
	}
	return Preview{Roles: self.Roles}, nil
}

func (n Newcomer) exchange(ctx context.Context, req request) (reply, error) {
	token := n.Token
	ctx, cancel := context.WithTimeout(ctx, maxExchange)
	defer cancel()
	dialCtx, cancelDial := context.WithTimeout(ctx, maxDial)
	defer cancelDial()
	raw, err := n.Dial(dialCtx, "tcp", token.Addr.String())
	if err != nil {
		return reply{}, fmt.Errorf("cannot reach the control node: %w; check `sandmesh status` there, and that TCP port %d is open", err, token.Addr.Port())
	}
	defer raw.Close()
	defer context.AfterFunc(ctx, func() { raw.Close() })()

	config := identity.JoinTLS(token.Mesh)
	config.NextProtos = []string{protocol}
	answer, err := n.ask(ctx, tls.Client(raw, config), req)
	switch {
	case errors.Is(err, identity.ErrStranger):
		return reply{}, fmt.Errorf("wrong invite: %s is not a control node of the mesh that made it; ask for a new one", token.Addr)
	case err != nil:
		return reply{}, fmt.Errorf("talk to the control node at %s: %w; the same command may be run again", token.Addr, errors.Join(ctx.Err(), err))
	case answer.Refusal != nil:
		return reply{}, answer.Refusal
	case n.OutboundOnly && answer.Level < catalog.Level2:
		return reply{}, &Refusal{ReasonOutboundOnly, fmt.Sprintf("%s needs mesh level %d: upgrade every node, the control node at %s too", outboundWorker, catalog.Level2, token.Addr)}
	}
	return answer, nil
}

func (n Newcomer) ask(ctx context.Context, conn *tls.Conn, req request) (answer reply, err error) {
	if err := conn.HandshakeContext(ctx); err != nil {
		return answer, err
	}
	bound, err := binding(conn)
	if err != nil {
		return answer, err
	}
	public := n.Key.Public()
	req.Secret, req.Name, req.Key, req.Proof = n.Token.secret[:], n.Name, public[:], n.Key.Sign(purpose, bound)
	req.Level, req.OutboundOnly = catalog.TopLevel, n.OutboundOnly
	if err := json.NewEncoder(conn).Encode(req); err != nil {
		return answer, err
	}
	err = json.NewDecoder(io.LimitReader(conn, maxReply)).Decode(&answer)
	return answer, err
}
