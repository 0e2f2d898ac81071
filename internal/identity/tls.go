package identity

import (
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
)

// ErrAnonymous means that the other end of a connection showed no certificate.
var ErrAnonymous = errors.New("peer showed no certificate")

// Peer returns the member at the other end of a handshaken connection.
func (m Mesh) Peer(state tls.ConnectionState) (Member, error) {
	if len(state.PeerCertificates) == 0 {
		return Member{}, ErrAnonymous
	}
	return m.Member(state.PeerCertificates[0].Raw)
}

// ServerTLS returns a configuration that lets in the members that admit accepts.
func (s *Self) ServerTLS(admit func(Member) error) *tls.Config {
	config := s.tlsConfig()
	config.ClientAuth = tls.RequireAnyClientCert
	config.VerifyConnection = s.Mesh.verifier(admit)
	return config
}

// ClientTLS returns a configuration that talks to the members that admit accepts.
func (s *Self) ClientTLS(admit func(Member) error) *tls.Config {
	config := s.tlsConfig()
	config.VerifyConnection = s.Mesh.verifier(admit)
	return config
}

// PinnedTLS returns a configuration that talks only to the holder of one key.
// The key came from a checked certificate, so the handshake need not check it again.
func (s *Self) PinnedTLS(want Key) *tls.Config {
	config := s.tlsConfig()
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if len(state.PeerCertificates) == 0 {
			return ErrAnonymous
		}
		if !ed25519.PublicKey(want[:]).Equal(state.PeerCertificates[0].PublicKey) {
			return fmt.Errorf("peer does not hold the expected key %s", want)
		}
		return nil
	}
	return config
}

// JoinTLS returns a configuration for a node that has no certificate yet and
// knows only the mesh's ID. It talks only to a control node of that mesh.
func JoinTLS(id MeshID) *tls.Config {
	config := baseTLS()
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if len(state.PeerCertificates) != 2 {
			return ErrStranger
		}
		mesh, err := ParseMesh(state.PeerCertificates[1].Raw)
		if err != nil || mesh.ID != id {
			return ErrStranger
		}
		return mesh.verifier(isControl)(state)
	}
	return config
}

func isControl(m Member) error {
	if !m.Roles.Has(Control) {
		return fmt.Errorf("%s is not a control node", m.Name)
	}
	return nil
}

func (m Mesh) verifier(admit func(Member) error) func(tls.ConnectionState) error {
	return func(state tls.ConnectionState) error {
		peer, err := m.Peer(state)
		if err != nil {
			return err
		}
		return admit(peer)
	}
}

func (s *Self) tlsConfig() *tls.Config {
	chain := [][]byte{s.Cert}
	if s.Roles.Has(Control) {
		chain = append(chain, s.Mesh.Cert) // joining nodes know only its hash
	}
	config := baseTLS()
	config.Certificates = []tls.Certificate{{Certificate: chain, PrivateKey: s.secret}}
	return config
}

func baseTLS() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		// The default post-quantum exchange costs 30% more CPU per tunnel.
		CurvePreferences: []tls.CurveID{tls.X25519},
		// A ticket would be the first record under the traffic keys, which kernel TLS takes over at record 0.
		SessionTicketsDisabled: true,
		// Host names and dates mean nothing here; every caller sets VerifyConnection instead.
		InsecureSkipVerify: true,
	}
}
