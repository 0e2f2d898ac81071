package edge_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

type grpcApp struct {
	testpb.UnimplementedTestServiceServer
}

func (grpcApp) UnaryCall(ctx context.Context, r *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	if r.GetPayload() == nil {
		return nil, status.Error(codes.FailedPrecondition, "no payload") // sent as trailers only
	}
	return &testpb.SimpleResponse{Payload: r.GetPayload()}, grpc.SetTrailer(ctx, metadata.Pairs("cost", "3"))
}

func (grpcApp) StreamingOutputCall(_ *testpb.StreamingOutputCallRequest, s testpb.TestService_StreamingOutputCallServer) error {
	reply := new(testpb.StreamingOutputCallResponse)
	return errors.Join(s.Send(reply), s.Send(reply), s.Send(reply))
}

func (grpcApp) StreamingInputCall(s testpb.TestService_StreamingInputCallServer) error {
	for size := 0; ; {
		r, err := s.Recv()
		size += len(r.GetPayload().GetBody())
		if err != nil {
			return s.SendAndClose(&testpb.StreamingInputCallResponse{AggregatedPayloadSize: int32(size)})
		}
	}
}

func (grpcApp) FullDuplexCall(s testpb.TestService_FullDuplexCallServer) error {
	for {
		r, err := s.Recv()
		if err != nil || r.GetPayload() == nil {
			return status.Error(codes.Aborted, "enough")
		}
		if err := s.Send(&testpb.StreamingOutputCallResponse{Payload: r.GetPayload()}); err != nil {
			return err
		}
	}
}

func TestGRPCInAllFourKinds(t *testing.T) {
	m := onLoopback(t)
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	for protocol, options := range map[string][]grpc.ServerOption{
		"h2c":   nil,
		"https": {grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: certified.TLS.Certificates}))},
	} {
		server := grpc.NewServer(options...)
		testpb.RegisterTestServiceServer(server, grpcApp{})
		l, port := m.listen(m.worker.net, loopback, 0)
		go func() { _ = server.Serve(l) }()
		defer server.Stop()
		m.publish(protocol, 0, private("secret"), row{"ports": ports(port, `"protocol": "`+protocol+`"`)})

		conn := must(grpc.NewClient("passthrough:///"+hostOf(protocol), grpc.WithTransportCredentials(credentials.NewTLS(m.clientTLS(""))),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return m.dialEdge(ctx, "", "") })))
		defer conn.Close()
		client := testpb.NewTestServiceClient(conn)
		if _, err := client.UnaryCall(t.Context(), new(testpb.SimpleRequest)); status.Code(err) != codes.Unauthenticated {
			t.Errorf("%s without a token: %v", protocol, err)
		}
		callAllKinds(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer secret"), t, m, client)
	}
}

func callAllKinds(ctx context.Context, t *testing.T, m *mesh, client testpb.TestServiceClient) {
	payload := &testpb.Payload{Body: make([]byte, 100<<10)}
	var trailer metadata.MD
	unary, err := client.UnaryCall(ctx, &testpb.SimpleRequest{Payload: payload}, grpc.Trailer(&trailer))
	if err != nil || len(unary.GetPayload().GetBody()) != len(payload.Body) || len(trailer["cost"]) != 1 {
		t.Errorf("unary: %v, with the trailers %v", err, trailer)
	}
	if _, err := client.UnaryCall(ctx, new(testpb.SimpleRequest)); status.Code(err) != codes.FailedPrecondition || status.Convert(err).Message() != "no payload" {
		t.Errorf("an error as trailers only: %v", err)
	}

	output := must(client.StreamingOutputCall(ctx, new(testpb.StreamingOutputCallRequest)))
	for range 3 {
		must(output.Recv())
	}
	if _, err := output.Recv(); !errors.Is(err, io.EOF) {
		t.Errorf("the server's stream ended with %v", err)
	}

	input := must(client.StreamingInputCall(ctx))
	for range 3 {
		m.ok(input.Send(&testpb.StreamingInputCallRequest{Payload: payload}))
	}
	if sum, err := input.CloseAndRecv(); int(sum.GetAggregatedPayloadSize()) != 3*len(payload.Body) {
		t.Errorf("the client's stream: %v, %v", sum, err)
	}

	duplex := must(client.FullDuplexCall(ctx))
	for range 3 {
		m.ok(duplex.Send(&testpb.StreamingOutputCallRequest{Payload: payload}))
		must(duplex.Recv())
	}
	// The server ends the call while the client could still send.
	m.ok(duplex.Send(new(testpb.StreamingOutputCallRequest)))
	if _, err := duplex.Recv(); status.Code(err) != codes.Aborted {
		t.Errorf("the duplex call ended with %v", err)
	}
}

// A gRPC server sends its headers with its first message, which may be the answer to the client's last.
func TestAStreamingCallMayBeSilentBeforeItsAnswer(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		app := func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			_, _ = w.Write(body)
		}
		m.publish("h2c", 0, h2cPort(m.worker.serve(app)))
		m.publish("http", m.worker.serve(app))
		call := func(id, kind string) reply {
			body, send := io.Pipe()
			defer send.Close()
			defer time.AfterFunc(ages, func() { _, _ = io.WriteString(send, "late"); send.Close() }).Stop()
			return m.do(m.client2, m.request("POST", urlOf(id), body, "Content-Type", kind))
		}
		for _, kind := range []string{"application/grpc", "application/grpc+proto", "application/connect+json"} {
			call("h2c", kind).wantBody("late")
		}
		call("h2c", "text/plain").wantError(408, "request_timeout")
		call("http", "application/grpc").wantError(408, "request_timeout")
		time.Sleep(time.Second) // for which net/http lingers over the app's broken connection
	})
}
