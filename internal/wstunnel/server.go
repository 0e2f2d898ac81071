package wstunnel

import (
	"bufio"
	"net"
	"net/http"

	"github.com/coder/websocket"
)

// frameBuffer holds a frame's header and a small message. Larger ones pass by it.
const frameBuffer = 512

// Accept finishes the handshake of an HTTP/1.1 request that the caller has admitted, its origin included.
// If the handshake is sound it calls upgrade, which must answer with status 101 and the given header,
// and return the connection. Otherwise the request is still the caller's to answer.
func Accept(method string, asked http.Header, upgrade func(answer http.Header) (net.Conn, error)) (*Conn, error) {
	r := &http.Request{Method: method, ProtoMajor: 1, ProtoMinor: 1, Header: asked}
	w := &handshake{header: make(http.Header), upgrade: upgrade}
	ws, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{Subprotocol}, InsecureSkipVerify: true})
	if err != nil {
		return nil, err
	}
	return newConn(ws), nil
}

// A handshake is the [http.ResponseWriter] that package websocket wants. It drops that package's own error pages.
type handshake struct {
	header  http.Header
	upgrade func(http.Header) (net.Conn, error)
}

func (h *handshake) Header() http.Header       { return h.header }
func (*handshake) WriteHeader(int)             {}
func (*handshake) Write(p []byte) (int, error) { return len(p), nil }

func (h *handshake) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, err := h.upgrade(h.header)
	if err != nil {
		return nil, nil, err
	}
	buffers := bufio.NewReadWriter(bufio.NewReaderSize(conn, frameBuffer), bufio.NewWriterSize(conn, frameBuffer))
	return conn, buffers, nil
}
