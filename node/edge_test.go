package node_test

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/sandmesh/sandmesh/catalog/client"
)

func TestASandboxIsNotIdleWhileItsAnswerIsDue(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge := home.admit("edge", "edge").up()
		isIdle := func() bool {
			result, err := home.SQL(t.Context(), []client.Statement{{SQL: "SELECT 1 FROM activity WHERE idle_since IS NOT NULL"}})
			return err == nil && len(result.Results[0].Rows) > 0
		}
		ln, err := home.host.Listen(t.Context(), "tcp", "127.0.0.1:3000")
		check(t, err)
		app := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			for range 80 {
				time.Sleep(100 * time.Millisecond)
				if isIdle() {
					fmt.Fprint(w, "idle ")
				}
			}
			fmt.Fprint(w, "done")
		})}
		go func() { _ = app.Serve(ln) }() // ends at Close
		defer app.Close()
		row := client.Sandbox{ID: "slow", Worker: "home", Target: "127.0.0.1", Access: client.Public, Ports: []client.Port{{Port: 80, TargetPort: 3000}}, IdleTimeout: 3}
		_, err = home.Put(t.Context(), row, client.Wait(5*time.Second))
		check(t, err)

		wantText(t, edge.visit("slow"), "200 done")
		within(t, 10*time.Second, "idle once it has answered", isIdle)
	})
}

func TestAHealthCheckMayBeginWithAPROXYHeader(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		balancer := &net.TCPAddr{IP: net.IPv4(192, 0, 2, 7), Port: 1}
		for _, version := range []byte{1, 2} {
			header, err := proxyproto.HeaderProxyFromAddrs(version, balancer, balancer).Format()
			check(t, err)
			conn, err := home.host.DialContext(t.Context(), "tcp", "127.0.0.1:8081")
			check(t, err)
			for _, piece := range []string{string(header[:9]), string(header[9:]), "GET /healthz HTTP/1.0\r\n\r\n"} {
				fmt.Fprint(conn, piece)
				time.Sleep(time.Second)
			}
			response, err := http.ReadResponse(bufio.NewReader(conn), nil)
			check(t, err)
			wantText(t, response.Status, "200")
			conn.Close()
		}
	}, "edge.health=:8081")
}

func TestAnEdgeWhoseEgressPortIsTakenStillServesVisitors(t *testing.T) {
	inMesh(t, "control,edge,worker", func(t *testing.T, _ *mesh, home *member) {
		home.publish("web")
		wantText(t, home.visit("web"), "200 web")
	}, "edge.health=:7445")
}
