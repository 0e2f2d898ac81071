package pipe

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

const (
	// peekSize is what Wait reads ahead. A message below it costs one read.
	peekSize = 1 << 10
	// recordSize is the most plaintext that one TLS record carries.
	recordSize = 16 << 10
)

// A Stream makes a [Conn] of any connection, with or without crypto/tls on top.
// It gathers the records that have arrived into one Read, and sends the records
// of one Write in one system call. One goroutine may read while another writes.
type Stream struct {
	net.Conn // the TLS connection, or else the socket
	sock     socket

	ahead []byte // read, and not yet handed out
	more  bool   // whether ahead filled its buffer, so that more may be waiting
	err   error  // what follows ahead
	peek  []byte
}

// Wrap takes over a connection.
func Wrap(raw net.Conn) *Stream {
	s := &Stream{sock: socket{Conn: raw}}
	s.Conn = &s.sock
	if tcp, ok := raw.(*net.TCPConn); ok {
		s.sock.fd, _ = tcp.SyscallConn() // without it, reads are merely not gathered
	}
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

type halfCloser interface{ CloseWrite() error }

// CloseWrite implements [Conn].
func (s *Stream) CloseWrite() error {
	if conn, ok := s.Conn.(*tls.Conn); ok {
		// crypto/tls gives its alert five seconds, and a slow reader may take longer.
		s.sock.cork()
		err := errors.Join(conn.CloseWrite(), s.SetWriteDeadline(time.Time{}))
		if err := errors.Join(err, s.sock.uncork()); err != nil {
			return err
		}
	}
	if raw, ok := s.sock.Conn.(halfCloser); ok {
		return raw.CloseWrite()
	}
	return nil
}

// Abort implements [Conn].
func (s *Stream) Abort() {
	switch raw := s.sock.Conn.(type) {
	case interface{ Abort() }:
		raw.Abort()
		return
	case interface{ SetLinger(int) error }:
		_ = raw.SetLinger(0) // fails only when it is closed already
	}
	s.sock.Close()
}

// A socket is what crypto/tls sees of the connection.
type socket struct {
	net.Conn
	fd    syscall.RawConn // nil unless it is the kernel's
	ahead []byte
	hurry bool // Read fails with a timeout, which crypto/tls survives, instead of waiting

	// mu keeps records in order, as crypto/tls also writes from its Read. Like the
	// lock in crypto/tls itself, it is held while writing.
	mu     sync.Mutex
	corked *Buffer
	held   int
}

func (s *socket) Read(p []byte) (n int, err error) {
	switch {
	case len(s.ahead) > 0:
		n = copy(p, s.ahead)
		if s.ahead = s.ahead[n:]; len(s.ahead) == 0 {
			s.ahead = nil
		}
		return n, nil
	case !s.hurry:
		return s.Conn.Read(p)
	case s.fd == nil:
		return 0, os.ErrDeadlineExceeded
	}
	return readNow(s.fd, p)
}

func readNow(fd syscall.RawConn, p []byte) (n int, err error) {
	if err := fd.Read(func(fd uintptr) bool { n, err = syscall.Read(int(fd), p); return true }); err != nil {
		return 0, err
	}
	switch {
	case errors.Is(err, syscall.EAGAIN), errors.Is(err, syscall.EINTR):
		return 0, os.ErrDeadlineExceeded
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.corked != nil {
		if s.held+len(p) > len(s.corked) {
			if err := s.flush(); err != nil {
				return 0, err
			}
		}
		if len(p) <= len(s.corked) {
			s.held += copy(s.corked[s.held:], p)
			return len(p), nil
		}
	}
	return s.Conn.Write(p)
}

func (s *socket) cork() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corked = Borrow()
}

func (s *socket) uncork() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.flush()
	s.corked.Return()
	s.corked = nil
	return err
}

func (s *socket) flush() (err error) {
	if s.held > 0 {
		_, err = s.Conn.Write(s.corked[:s.held])
		s.held = 0
	}
	return err
}
