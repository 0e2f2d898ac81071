package edge_test

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/edge"
)

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // which empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// A field of three bytes takes more than ten times that once it is parsed.
func TestAnAppsFieldsThatWaitForAClientStayWithinTheBudget(t *testing.T) {
	const streams, budget = 48, 8 << 20
	fields := strings.Repeat("a:\n", 20000)
	for name, answer := range map[string]string{
		"an interim head":        "HTTP/1.1 102 Processing\r\n" + fields + "\r\n",
		"a head that is refused": "HTTP/1.1 200 OK\r\n" + fields + "Content-Length: x\r\n\r\n",
	} {
		story := func(t *testing.T, m *mesh) {
			m.publish("web", m.worker.serveConns(scripted(func(conn net.Conn, _ string) bool {
				_, err := io.WriteString(conn, answer)
				return err == nil
			})))
			conn := m.dialTLS(hostOf("web"), "h2")
			var reading sync.WaitGroup
			defer reading.Wait()
			defer conn.Close()
			reading.Go(func() { _, _ = io.Copy(io.Discard, conn) })

			var block bytes.Buffer
			frames, encoder := http2.NewFramer(conn, nil), hpack.NewEncoder(&block)
			must(io.WriteString(conn, http2.ClientPreface))
			m.ok(frames.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: 0}))
			before := liveHeap()
			for i := range uint32(streams) {
				block.Reset()
				m.ok(errors.Join(
					encoder.WriteField(hpack.HeaderField{Name: ":method", Value: "GET"}),
					encoder.WriteField(hpack.HeaderField{Name: ":scheme", Value: "https"}),
					encoder.WriteField(hpack.HeaderField{Name: ":authority", Value: hostOf("web")}),
					encoder.WriteField(hpack.HeaderField{Name: ":path", Value: "/"}),
				))
				m.ok(frames.WriteHeaders(http2.HeadersFrameParam{StreamID: 2*i + 1, BlockFragment: block.Bytes(), EndStream: true, EndHeaders: true}))
				time.Sleep(50 * time.Millisecond)
			}
			// The forwarder, the app and the network share the heap.
			if grown := liveHeap() - before; grown > 3*budget {
				t.Errorf("the heap has grown by %d MiB", grown>>20)
			}
		}
		t.Run(name, func(t *testing.T) { simulate(t, story, func(_ *mesh, cfg *edge.Config) { cfg.MaxMemory = budget }) })
	}
}

func TestAnH2CAppIsLeftOnlySoManyIdleSessions(t *testing.T) {
	const burst, kept = 40, 32
	simulate(t, func(t *testing.T, m *mesh) {
		l, port := m.listen(m.worker.net, loopback, 0)
		m.worker.serveOn(l, &http.Server{
			HTTP2:   &http.HTTP2Config{MaxConcurrentStreams: 1},
			Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(5 * time.Second) }),
		})
		m.publish("web", 0, h2cPort(port))
		var requests sync.WaitGroup
		for range burst {
			requests.Go(func() { m.do(m.client2, m.request("GET", urlOf("web"), nil)).wantBody("") })
			time.Sleep(100 * time.Millisecond)
		}
		requests.Wait()
		time.Sleep(time.Second)
		if m.worker.Status().Tunnels != kept {
			t.Errorf("the app has %d connections", m.worker.Status().Tunnels)
		}
	})
}

// Many servers never read the body of a GET, and take it for the next request on the connection.
func TestTheAnswerToARequestInsideAGETsBodyReachesNoOtherVisitor(t *testing.T) {
	simulate(t, func(_ *testing.T, m *mesh) {
		m.publish("web", m.worker.serveConns(func(conn net.Conn) {
			for in := bufio.NewReader(conn); ; {
				head, err := readHead(in)
				if err != nil {
					return
				}
				time.Sleep(time.Second)
				write(conn, "HTTP/1.1 200 OK\nContent-Length: 2\n\n"+strings.Fields(head)[1])
			}
		}))
		m.do(m.client, m.request("GET", urlOf("web")+"/a", strings.NewReader("GET /x HTTP/1.1\r\n\r\n"))).wantBody("/a")
		m.get(urlOf("web") + "/b").wantBody("/b")
	})
}
