package edge_test

import (
	"bytes"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/edge"
)

// BenchmarkSmallRequest sends one request at a time to a private port. Client and app
// allocate nothing, so the allocations are those of the edge and the forwarder.
func BenchmarkSmallRequest(b *testing.B) {
	body := strings.Repeat("x", 100)
	response := []byte("HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 100\r\n\r\n" + body)
	request := []byte("GET / HTTP/1.1\r\nHost: " + hostOf("web") + "\r\nUser-Agent: bench\r\nAccept: */*\r\nX-Sandmesh-Token: secret\r\n\r\n")
	m := onLoopback(b, func(_ *mesh, cfg *edge.Config) { cfg.AccessLog = nil })
	m.publish("web", m.worker.serveConns(func(conn net.Conn) {
		for buf := make([]byte, 4096); readUntil(conn, buf, "\r\n\r\n") == nil; {
			_, _ = conn.Write(response)
		}
	}), private("secret"))
	conn, buf := m.dialTLS(hostOf("web")), make([]byte, 4096)
	b.ReportAllocs()
	for b.Loop() {
		must(conn.Write(request))
		m.ok(readUntil(conn, buf, body))
	}
}

// BenchmarkDownload takes one endless response, a mebibyte at a time, through edge and forwarder.
func BenchmarkDownload(b *testing.B) {
	const step = 1 << 20
	m := onLoopback(b, func(_ *mesh, cfg *edge.Config) { cfg.AccessLog = nil })
	m.publish("web", m.worker.serveConns(func(conn net.Conn) {
		buf := make([]byte, step)
		err := readUntil(conn, buf, "\r\n\r\n")
		if err == nil {
			_, err = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 1000000000000000\r\n\r\n")
		}
		for err == nil {
			_, err = conn.Write(buf)
		}
	}))
	conn, buf := m.dialTLS(hostOf("web")), make([]byte, step)
	defer conn.Close()
	must(io.WriteString(conn, "GET / HTTP/1.1\r\nHost: "+hostOf("web")+"\r\n\r\n"))
	b.SetBytes(step)
	b.ReportAllocs()
	for b.Loop() {
		must(io.ReadFull(conn, buf))
	}
}

func readUntil(from io.Reader, buf []byte, end string) error {
	for n := 0; !bytes.HasSuffix(buf[:n], []byte(end)); {
		more, err := from.Read(buf[n:])
		if n += more; err != nil {
			return err
		}
	}
	return nil
}
