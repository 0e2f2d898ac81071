package pipe

import (
	"crypto/tls"
	"errors"
	"net"
	"os"
	"time"

	"github.com/sandmesh/sandmesh/internal/socket"
)

const (
	// peekSize is what Wait reads ahead. A message below it costs one read.
	peekSize = 1 << 10
	// recordSize is the most plaintext that one TLS record carries.
	recordSize = 16 << 10
	// MaxOffer is the most that still fits a Buffer once it is encrypted.
	MaxOffer = BufferSize + slack/2
)

// A Stream makes a [Conn] of any connection, with or without crypto/tls on top.
// It gathers the records that have arrived into one Read, and sends the records
// of one Write in one system call. One goroutine may read while another writes.
type Stream struct {
	net.Conn // the TLS connection, or else the socket
	sock     wire

	ahead []byte // read, and not yet handed out
	more  bool   // whether ahead filled its buffer, so that more may be waiting
	err   error  // what follows ahead
	peek  []byte
}

// Wrap takes over a connection.
func Wrap(raw net.Conn) *Stream {
	s := &Stream{sock: wire{Conn: socket.New(raw)}}
	s.Conn = &s.sock
	return s
}

// Unread puts bytes back in front of the stream, and keeps the slice.
func (s *Stream) Unread(p []byte) {
	if len(p) > 0 {
		s.ahead, s.more = append(p[:len(p):len(p)], s.ahead...), false
	}
}

// StartTLS puts tls.Client or tls.Server on top. The caller does the handshake.
func (s *Stream) StartTLS(side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) *tls.Conn {
	s.sock.ahead, s.ahead = s.ahead, nil
	conn := side(&s.sock, config)
	s.Conn = conn
	return conn
}

// Wait implements [Conn].
func (s *Stream) Wait() error {
	if s.peek == nil {
		s.peek = make([]byte, peekSize)
	}
	for len(s.ahead) == 0 && s.err == nil {
		n, err := s.Conn.Read(s.peek)
		if n == 0 && errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		s.ahead, s.more, s.err = s.peek[:n], n == peekSize, err
	}
	if len(s.ahead) > 0 {
		return nil
	}
	return s.err
}

// Peek waits for the next byte, and leaves it to be read.
func (s *Stream) Peek() (byte, error) {
	if err := s.Wait(); err != nil {
		return 0, err
	}
	return s.ahead[0], nil
}

func (s *Stream) Read(p []byte) (n int, err error) {
	switch {
	case len(s.ahead) > 0:
		n = copy(p, s.ahead)
		s.ahead = s.ahead[n:]
		if !s.more {
			return n, nil
		}
	case s.err != nil:
		return 0, s.err
	default:
		if n, err = s.Conn.Read(p); err != nil || n < peekSize {
			return n, err
		}
	}
	return n + s.gather(p[n:]), nil
}

// gather reads what has already arrived. An error is kept for the next read.
func (s *Stream) gather(p []byte) (n int) {
	s.sock.hurry = true
	for n < len(p) && s.err == nil {
		m, err := s.Conn.Read(p[n:])
		n += m
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		s.err = err
	}
	s.sock.hurry = false
	return n
}

// Buffered reports whether bytes or an error can be read without waiting.
func (s *Stream) Buffered() bool {
	if len(s.ahead) == 0 {
		one := make([]byte, 1)
		s.sock.empty = false
		s.ahead = one[:s.gather(one)]
	}
	return len(s.ahead) > 0 || s.err != nil
}

func (s *Stream) Write(p []byte) (int, error) {
	if len(p) <= recordSize || s.Conn == &s.sock {
		return s.Conn.Write(p)
	}
	if err := s.WriteAll(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

// WriteAll sends the parts together.
func (s *Stream) WriteAll(parts ...[]byte) (err error) {
	s.sock.cork()
	for _, p := range parts {
		if len(p) > 0 && err == nil {
			_, err = s.Conn.Write(p)
		}
	}
	return errors.Join(err, s.sock.uncork())
}

// Offer takes up to MaxOffer bytes, and sends what the socket has room for without waiting.
// Unless that is the whole, the stream holds a Buffer with the rest, and Finish must be the next to write.
func (s *Stream) Offer(p []byte) (whole bool, err error) {
	s.sock.cork()
	if _, err := s.Conn.Write(p); err != nil {
		return false, errors.Join(err, s.sock.uncork())
	}
	return s.sock.offer()
}

// Finish sends what an Offer has left, if anything.
func (s *Stream) Finish() error { return s.sock.uncork() }

// LimitUnsent keeps the kernel from queueing much more than n bytes that it cannot send yet.
func (s *Stream) LimitUnsent(n int) { s.sock.LimitUnsent(n) }

// SetWriteDeadline implements [net.Conn].
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.sock.Conn.SetWriteDeadline(t) }

// CloseWrite implements [Conn].
func (s *Stream) CloseWrite() error {
	if conn, ok := s.Conn.(*tls.Conn); ok {
		// crypto/tls gives its alert five seconds, and a slow reader may take longer.
		s.sock.keepDeadline.Store(true)
		if err := conn.CloseWrite(); err != nil {
			return err
		}
	}
	if err := s.sock.CloseWrite(); !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// Abort implements [Conn].
func (s *Stream) Abort() { s.sock.Abort() }
