package listener

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"

	"github.com/sandmesh/sandmesh/edge/internal/pipe"
)

const (
	// connectProtocol is the ALPN name by which `sandmesh connect` asks for HTTP on a tcp port.
	connectProtocol = "sandmesh-connect"
	// acmeProtocol is that of a TLS-ALPN-01 challenge, which the handshake itself answers.
	acmeProtocol = "acme-tls/1"
)

func (s *Server) newTLSConfig() *tls.Config {
	protocols := []string{"h2", "http/1.1", "http/1.0", acmeProtocol}
	if s.cfg.DisableHTTP2 {
		protocols = protocols[1:]
	}
	config := &tls.Config{
		MinVersion:         tls.VersionTLS12,
		GetCertificate:     s.cfg.Certificate,
		NextProtos:         protocols,
		GetConfigForClient: s.chooseConfig,
		// For TLS 1.2, only what HTTP/2 allows.
		CipherSuites: []uint16{
			tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
			tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, tls.TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
			tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, tls.TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
		},
	}
	if s.cfg.SharedKey != nil {
		t := &tickets{derive: s.cfg.SharedKey, now: s.cfg.Now}
		config.WrapSession, config.UnwrapSession = t.wrap, t.unwrap
	}
	return config
}

// A greeting is what a TLS handshake settled.
type greeting struct {
	serverName, protocol string
	raw                  bool
}

type greetingKey struct{}

// handshake has a goroutine of its own, so that a connection does not keep the large stack that it grows.
func (s *Server) handshake(stream *pipe.Stream, g *greeting) error {
	if err := answerPostgres(stream); err != nil {
		return err
	}
	conn := stream.StartTLS(tls.Server, s.tls)
	done := make(chan error)
	go func() {
		defer func() {
			if p := recover(); p != nil {
				stream.Abort()
				s.panicked(p)
				done <- net.ErrClosed
			}
		}()
		err := conn.HandshakeContext(context.WithValue(context.Background(), greetingKey{}, g))
		state := conn.ConnectionState()
		g.serverName, g.protocol = state.ServerName, state.NegotiatedProtocol
		done <- err
	}()
	return <-done
}

// chooseConfig lets a raw stream speak whatever protocol its client names. The
// app's own are unknown, so of HTTP's versions it takes the one that all speak.
func (s *Server) chooseConfig(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	offered := hello.SupportedProtos
	if slices.Contains(offered, connectProtocol) || slices.Contains(offered, acmeProtocol) || !s.cfg.IsRaw(hello.ServerName) {
		return nil, nil
	}
	hello.Context().Value(greetingKey{}).(*greeting).raw = true
	config := s.tls.Clone()
	config.NextProtos = append([]string{"http/1.1"}, offered...)
	return config, nil
}

// What a PostgreSQL client sends before it encrypts: a length of 8, and a code. No TLS record begins with a zero.
const (
	postgresGSS = "\x00\x00\x00\x08\x04\xd2\x16\x30"
	postgresTLS = "\x00\x00\x00\x08\x04\xd2\x16\x2f"
)

// answerPostgres agrees to a PostgreSQL client's request for TLS, which precedes its handshake
// and so the server name. It declines the request for GSSAPI that may come before that.
func answerPostgres(stream *pipe.Stream) error {
	for declined := false; ; declined = true {
		first, err := stream.Peek()
		if err != nil || first != 0 {
			return err
		}
		var request [len(postgresTLS)]byte
		if _, err := io.ReadFull(stream, request[:]); err != nil {
			return err
		}
		switch {
		case string(request[:]) == postgresTLS:
			_, err := io.WriteString(stream, "S")
			return err
		case string(request[:]) != postgresGSS || declined:
			return errors.New("the client does not speak TLS")
		}
		if _, err := io.WriteString(stream, "N"); err != nil {
			return err
		}
	}
}
