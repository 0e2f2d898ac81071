package edge_test

import (
	"net"
	"testing"

	"github.com/sandmesh/sandmesh/edge"
)

// BenchmarkCredential sends small requests over one connection, from a client and to an app that allocate nothing.
func BenchmarkCredential(b *testing.B) {
	m := onLoopback(b, func(_ *mesh, cfg *edge.Config) { cfg.AccessLog = nil })
	response := []byte("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")
	m.publish("web", m.worker.serveConns(func(conn net.Conn) {
		for buf := make([]byte, 4096); readUntil(conn, buf, "\r\n\r\n") == nil; {
			_, _ = conn.Write(response)
		}
	}), private("secret"))
	run := func(name, token string) {
		b.Run(name, func(b *testing.B) {
			conn, buf := m.dialTLS(hostOf("web")), make([]byte, 4096)
			request := []byte("GET / HTTP/1.1\r\nHost: " + hostOf("web") + "\r\nX-Sandmesh-Token: " + token + "\r\n\r\n")
			b.ReportAllocs()
			for b.Loop() {
				must(conn.Write(request))
				m.ok(readUntil(conn, buf, "hello"))
			}
		})
	}
	run("token", "secret")
	run("JWT", m.addSigner("default").sign(m.audienceOf("web")))
	m.sql(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
		INSERT INTO projects (name, prefix) SELECT 'p' || i, 'p' || i || '-' FROM n`)
	run("token among 10000 projects", "secret")
}
