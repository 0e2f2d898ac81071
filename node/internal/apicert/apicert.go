// Package apicert gives every node's api.listen a certificate from the mesh's CA, so that a client trusts one file for all.
//
// A client asks for it by server name. All others get the node's own api.pem, which they may have pinned.
// Edges and control nodes hold the CA's key and sign their own. A worker asks one of them, and gets only the
// name that is its own, so a stolen worker cannot pass for another node and collect API keys.
package apicert

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// topic is a call on the peer port: a P-256 public key in PKIX form, answered by a certificate in DER, or by nothing.
	topic      = "apicert/1"
	maxSigning = 4
	// renewEvery is short, so that a new CA is taken up soon. A certificate that cannot be renewed is good for a month.
	renewEvery = time.Minute
	// maxAsking bounds the search for a node that signs.
	maxAsking = 3 * time.Second
)

// Config is what a [Source] needs.
type Config struct {
	Self   *identity.Self
	Reader *catalog.Reader
	Gossip *gossip.Node // not yet running
	Now    func() time.Time
}

// A Source has the node's certificate, and on an edge or a control node signs those of workers.
type Source struct {
	Config
	turn chan struct{} // held while the rest is used

	cert  *tls.Certificate
	tried time.Time
}

// New returns a Source. It gets its certificate when the first client asks for it.
func New(c Config) *Source {
	s := &Source{Config: c, turn: make(chan struct{}, 1)}
	if holdsCA(c.Self.Grant) {
		c.Gossip.Calls.Handle(topic, maxSigning, func(_ context.Context, from identity.Member, request []byte) []byte {
			der, _ := s.sign(from.Grant, request) // the caller tries another node
			return der
		})
	}
	return s
}

func holdsCA(g identity.Grant) bool { return g.Roles.Has(identity.Edge | identity.Control) }

func namesOf(g identity.Grant) []string {
	names := []string{strings.ToLower(g.Name) + "." + client.ServerName}
	if holdsCA(g) {
		names = append(names, client.ServerName)
	}
	return names
}

func (s *Source) sign(member identity.Grant, pkix []byte) ([]byte, error) {
	parsed, err := x509.ParsePKIXPublicKey(pkix)
	if key, ok := parsed.(*ecdsa.PublicKey); err != nil || !ok || key.Curve != elliptic.P256() {
		return nil, errors.New("the request is no P-256 key")
	}
	return certadmin.Certify(s.Self, s.Reader, parsed, namesOf(member), s.Now())
}

// Certificate is a [tls.Config.GetCertificate]. It returns nil for a client that asks for none of the node's names.
func (s *Source) Certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if !slices.Contains(namesOf(s.Self.Grant), strings.ToLower(hello.ServerName)) {
		return nil, nil
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-hello.Context().Done():
		return nil, hello.Context().Err()
	}
	if s.cert != nil && time.Since(s.tried) < renewEvery {
		return s.cert, nil
	}
	cert, err := s.obtain(hello.Context())
	s.tried = time.Now()
	if err == nil {
		s.cert = cert
	} else if s.cert == nil {
		return nil, fmt.Errorf("get a certificate for %s: %w", hello.ServerName, err)
	}
	return s.cert, nil
}

func (s *Source) obtain(ctx context.Context) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	request, _ := x509.MarshalPKIXPublicKey(key.Public()) // that curve always marshals
	var der []byte
	if holdsCA(s.Self.Grant) {
		der, err = s.sign(s.Self.Grant, request)
	} else {
		der, err = s.ask(ctx, request)
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}

func (s *Source) ask(ctx context.Context, request []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, maxAsking)
	defer cancel()
	for _, m := range s.Gossip.Members.List() {
		if !m.Live || !m.Roles.Has(identity.Edge|identity.Control) {
			continue
		}
		if der, err := s.Gossip.Calls.Call(ctx, m.Name, topic, request); err == nil && len(der) > 0 {
			return der, nil
		}
	}
	return nil, errors.New("no edge or control node signs one")
}
