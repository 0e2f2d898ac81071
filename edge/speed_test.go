package edge_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/internal/logring"
)

// smallRequests returns, for each version of HTTP, a function that sends one request to a private port.
// Client and app allocate nothing of their own, so the allocations are those of the edge and the forwarder.
func smallRequests(tb testing.TB, recent *logring.Ring) map[string]func() {
	body := strings.Repeat("x", 100)
	response := []byte("HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 100\r\n\r\n" + body)
	m := onLoopback(tb, func(_ *mesh, cfg *edge.Config) { cfg.AccessLog, cfg.Recent = nil, recent })
	m.publish("web", m.worker.serveConns(func(conn net.Conn) {
		for buf := make([]byte, 4096); readUntil(conn, buf, "\r\n\r\n") == nil; {
			_, _ = conn.Write(response)
		}
	}), private("secret"))
	conn1, conn2, buf := m.dialTLS(hostOf("web")), m.dialTLS(hostOf("web"), "h2"), make([]byte, 4096)
	request := []byte("GET / HTTP/1.1\r\nHost: " + hostOf("web") + "\r\nUser-Agent: bench\r\nAccept: */*\r\nX-Sandmesh-Token: secret\r\n\r\n")

	var block bytes.Buffer
	frames, encoder, id := http2.NewFramer(conn2, nil), hpack.NewEncoder(&block), uint32(1)
	must(io.WriteString(conn2, http2.ClientPreface))
	m.ok(errors.Join(frames.WriteSettings(), frames.WriteWindowUpdate(0, 1<<30)))
	fields := [][2]string{
		{":method", "GET"}, {":scheme", "https"}, {":authority", hostOf("web")}, {":path", "/"},
		{"user-agent", "bench"}, {"accept", "*/*"}, {"x-sandmesh-token", "secret"},
	}
	return map[string]func(){
		"HTTP1": func() {
			must(conn1.Write(request))
			m.ok(readUntil(conn1, buf, body))
		},
		"HTTP2": func() {
			block.Reset()
			for _, f := range fields {
				_ = encoder.WriteField(hpack.HeaderField{Name: f[0], Value: f[1]}) // a buffer takes all
			}
			m.ok(frames.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndStream: true, EndHeaders: true}))
			id += 2
			m.ok(readUntil(conn2, buf, body))
		},
	}
}

func BenchmarkSmallRequest(b *testing.B) {
	for version, request := range smallRequests(b, logring.New(time.Now)) {
		b.Run(version, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				request()
			}
		})
	}
}

// BenchmarkRingCost reports the request rate with the ring of recent entries as a share of the rate without it.
// The edges take turns in short rounds, and the median round counts, so that other load on the machine hits all alike.
// A second edge without a ring shows how far two edges differ by chance.
func BenchmarkRingCost(b *testing.B) {
	const round = 10
	timed := func(request func()) float64 {
		began := time.Now()
		for range round {
			request()
		}
		return float64(time.Since(began))
	}
	ring := logring.New(time.Now)
	for range 10_000 { // an edge's ring is full within seconds, and its pages are then mapped
		ring.Add(&logring.Entry{Sandbox: "web"})
	}
	with, without, twin := smallRequests(b, ring), smallRequests(b, nil), smallRequests(b, nil)
	for version := range with {
		b.Run(version, func(b *testing.B) {
			edges := []func(){with[version], without[version], twin[version]}
			var cost, noise []float64
			for b.Loop() {
				var took [3]float64
				for _, i := range rand.Perm(len(edges)) {
					edges[i]() // warms the caches
					took[i] = timed(edges[i])
				}
				cost, noise = append(cost, took[1]/took[0]), append(noise, took[1]/took[2])
			}
			slices.Sort(cost)
			slices.Sort(noise)
			b.ReportMetric(cost[len(cost)/2], "with/without")
			b.ReportMetric(noise[len(noise)/2], "without/without")
		})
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
		n += more
		if err != nil {
			return err
		}
	}
	return nil
}
