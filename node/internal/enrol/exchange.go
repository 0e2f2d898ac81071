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
	maxExchange                  = 30 * time.Second
	maxDial                      = 10 * time.Second
)

type request struct {
	Secret []byte `json:"secret"`
	Name   string `json:"name"`
	Key    []byte `json:"key"`
	Proof  []byte `json:"proof"`

	Level catalog.Level `json:"level"` // of the newcomer's build; the first release says none
}

type reply struct {
	Refusal *Refusal `json:"refusal,omitempty"`
	Welcome *Welcome `json:"welcome,omitempty"`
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

// Join redeems a token for the holder of key. It may be repeated with the same key and name.
func Join(ctx context.Context, dial network.DialFunc, token Token, name string, key identity.PrivateKey) (*Welcome, error) {
	ctx, cancel := context.WithTimeout(ctx, maxExchange)
	defer cancel()
	dialCtx, cancelDial := context.WithTimeout(ctx, maxDial)
	defer cancelDial()
	raw, err := dial(dialCtx, "tcp", token.Addr.String())
	if err != nil {
		return nil, fmt.Errorf("cannot reach the control node: %w; check `sandmesh status` there, and that TCP port %d is open", err, token.Addr.Port())
	}
	defer raw.Close()
	defer context.AfterFunc(ctx, func() { raw.Close() })()

	config := identity.JoinTLS(token.Mesh)
	config.NextProtos = []string{protocol}
	answer, err := ask(ctx, tls.Client(raw, config), token, name, key)
	switch {
	case errors.Is(err, identity.ErrStranger):
		return nil, fmt.Errorf("wrong invite: %s is not a control node of the mesh that made it; ask for a new one", token.Addr)
	case err != nil:
		return nil, fmt.Errorf("talk to the control node at %s: %w; the same command may be run again", token.Addr, errors.Join(ctx.Err(), err))
	case answer.Refusal != nil:
		return nil, answer.Refusal
	case answer.Welcome == nil:
		return nil, fmt.Errorf("the control node at %s gave an empty answer", token.Addr)
	}
	return answer.Welcome, nil
}

func ask(ctx context.Context, conn *tls.Conn, token Token, name string, key identity.PrivateKey) (answer reply, err error) {
	if err := conn.HandshakeContext(ctx); err != nil {
		return answer, err
	}
	bound, err := binding(conn)
	if err != nil {
		return answer, err
	}
	public := key.Public()
	req := request{Secret: token.secret[:], Name: name, Key: public[:], Proof: key.Sign(purpose, bound), Level: catalog.TopLevel}
	if err := json.NewEncoder(conn).Encode(req); err != nil {
		return answer, err
	}
	err = json.NewDecoder(io.LimitReader(conn, maxReply)).Decode(&answer)
	return answer, err
}
