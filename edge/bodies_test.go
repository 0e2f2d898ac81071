package edge_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

// largeBody is several times every window and buffer on its way.
func largeBody() []byte {
	data := make([]byte, 12<<20+17)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	return data
}

func TestRealClientsMoveLargeBodiesBothWays(t *testing.T) {
	m, data := onLoopback(t), largeBody()
	m.publish("web", m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/page":
			w.Header().Set("Content-Type", "text/html")
		case "/file":
			_, _ = w.Write(data)
		default:
			got, _ := io.ReadAll(r.Body) // the client compares what comes back
			_, _ = w.Write(got)
		}
	}))
	file, ca := filepath.Join(t.TempDir(), "body"), filepath.Join(t.TempDir(), "ca.pem")
	m.ok(os.WriteFile(file, data, 0o600))
	m.ok(os.WriteFile(ca, m.caPEM, 0o600))
	program := func(name string, args ...string) func(*testing.T) *exec.Cmd {
		return func(t *testing.T) *exec.Cmd {
			return exec.CommandContext(t.Context(), testenv.Program(t, name), args...)
		}
	}
	curl := func(version string) func(*testing.T) *exec.Cmd {
		return program("curl", "-sS", "--noproxy", "*", version, "--cacert", ca, "--connect-to", "::"+m.edge.https, "--data-binary", "@"+file, urlOf("web"))
	}
	nghttp := func(args ...string) func(*testing.T) *exec.Cmd {
		return program("nghttp", append(args, "--no-verify-peer", "-H", ":authority: "+hostOf("web"), "-d", file, "https://"+m.edge.https)...)
	}
	node := func(how string) func(*testing.T) *exec.Cmd {
		return func(t *testing.T) *exec.Cmd {
			testenv.Program(t, "node")
			testenv.Tool(t, "clients/node_modules")
			args := []string{how, m.edge.https, urlOf("web"), file}
			if how == "chromium" {
				args = append(args, testenv.Program(t, "chromium"))
			}
			return m.nodeScript("bodies.mjs", args...)
		}
	}
	digest := sha256.Sum256(data)
	for _, c := range []struct {
		name, protocol string
		command        func(*testing.T) *exec.Cmd
		want           []byte
	}{
		{"curl", "HTTP/1.1", curl("--http1.1"), data},
		{"curl", "HTTP/2.0", curl("--http2"), data},
		{"nghttp2", "HTTP/2.0", nghttp(), data},
		{"nghttp2 with small windows, padding and no table", "HTTP/2.0", nghttp("-w", "13", "-W", "14", "-b", "100", "-c", "0", "--continuation"), data},
		{"Node", "HTTP/1.1", node("http1"), data},
		{"Node", "HTTP/2.0", node("http2"), data},
		{"Chromium", "HTTP/2.0", node("chromium"), digest[:]},
	} {
		t.Run(c.name, func(t *testing.T) {
			posts := func() int {
				return strings.Count(m.edge.accessLog.String(), `"protocol":"`+c.protocol+`","method":"POST"`)
			}
			before, command := posts(), c.command(t)
			var complaints bytes.Buffer
			command.Stderr = &complaints
			if got, err := command.Output(); err != nil || !bytes.Equal(got, c.want) {
				t.Fatalf("over %s, %d of %d bytes came back, or other ones: %v\n%.2000s", c.protocol, len(got), len(c.want), err, &complaints)
			}
			m.eventually("the edge has logged a POST over "+c.protocol, func() bool { return posts() == before+1 })
		})
	}
}

func TestGRPCMovesLargeMessagesBothWaysAtOnce(t *testing.T) {
	m, data := onLoopback(t), largeBody()
	server := grpc.NewServer()
	testpb.RegisterTestServiceServer(server, grpcApp{})
	l, port := m.listen(m.worker.net, loopback, 0)
	go func() { _ = server.Serve(l) }()
	defer server.Stop()
	m.publish("web", 0, h2cPort(port))
	conn := must(grpc.NewClient("passthrough:///"+hostOf("web"), grpc.WithTransportCredentials(credentials.NewTLS(m.clientTLS(""))),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return m.dialEdge(ctx, "", "") })))
	defer conn.Close()

	const message = 3 << 20
	group, ctx := errgroup.WithContext(t.Context())
	for range 3 {
		call := must(testpb.NewTestServiceClient(conn).FullDuplexCall(ctx))
		group.Go(func() (err error) {
			for at := 0; at < len(data) && err == nil; at += message {
				err = call.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: data[at:min(at+message, len(data))]}})
			}
			return err
		})
		group.Go(func() error {
			for rest := data; len(rest) > 0; {
				reply, err := call.Recv()
				if err != nil {
					return err
				}
				var right bool
				rest, right = bytes.CutPrefix(rest, reply.GetPayload().GetBody())
				if !right {
					t.Errorf("other bytes came back, %d before the end", len(rest))
					break
				}
			}
			return nil
		})
	}
	m.ok(group.Wait())
}
