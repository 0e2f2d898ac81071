// Package proxyheader reads the PROXY protocol's header, with which a load balancer names its own client.
package proxyheader

import (
	"bufio"
	"bytes"
	"errors"
	"net"
	"sync"

	"github.com/pires/go-proxyproto"
)

// maxLine is the longest header of version 1.
const maxLine = 107

// Read takes a header of either version, in however many pieces it comes, off the start of
// a stream. It returns the client that this names, or nil if it names none or there is no header.
func Read(in *bufio.Reader) (*net.TCPAddr, error) {
	awaitLine(in)
	header, err := proxyproto.Read(in)
	switch {
	case errors.Is(err, proxyproto.ErrNoProxyProtocol):
		return nil, nil
	case err != nil || !header.Command.IsProxy():
		return nil, err
	}
	client, _ := header.SourceAddr.(*net.TCPAddr)
	return client, nil
}

// awaitLine buffers the whole of a header of version 1, since the parser refuses one that comes in pieces.
func awaitLine(in *bufio.Reader) {
	for n := 1; n <= maxLine; n++ {
		got, err := in.Peek(n) // the parser meets a failure again
		if err != nil || got[n-1] == '\n' || n <= len(proxyproto.SIGV1) && !bytes.HasPrefix(proxyproto.SIGV1, got) {
			return
		}
	}
}

// Skip returns a listener whose connections may begin with a header, which is discarded.
// It is for a server that does not care who its clients are, and so need trust nobody.
func Skip(l net.Listener) net.Listener { return skipper{l} }

type skipper struct{ net.Listener }

func (l skipper) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &skipping{Conn: conn, in: bufio.NewReader(conn)}, nil
}

// skipping reads the header with its first Read, and so under the server's own deadline.
type skipping struct {
	net.Conn
	in   *bufio.Reader
	once sync.Once
	err  error
}

func (c *skipping) Read(p []byte) (int, error) {
	c.once.Do(func() { _, c.err = Read(c.in) })
	if c.err != nil {
		return 0, c.err
	}
	return c.in.Read(p)
}
