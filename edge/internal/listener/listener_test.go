package listener

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log/slog"
	"math/big"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
	"github.com/sandmesh/sandmesh/edge/internal/pipe"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// whoami answers with the client's address and protocol.
type whoami struct{}

func (whoami) Refuse(httpmsg.ResponseWriter, error) {}

func (whoami) Serve(w httpmsg.ResponseWriter, r *httpmsg.Request) {
	r.Hold.Admit("web")
	text := fmt.Sprint(r.Client.Text, " ", r.Proto)
	_ = w.WriteHead(&httpmsg.Response{Status: 200, Length: int64(len(text)), FromApp: true}) // the client sees what has failed
	_, _ = io.WriteString(w, text)
	_ = w.End(nil)
}

func testConfig() Config {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().AddDate(1, 0, 0)}
	cert := &tls.Certificate{Certificate: [][]byte{must(x509.CreateCertificate(rand.Reader, template, template, public, private))}, PrivateKey: private}
	return Config{
		Handler: whoami{}, Certificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return cert, nil },
		IsRaw: func(name string) bool { return name == "raw.test" },
		ServeRaw: func(_ context.Context, client *httpmsg.Client, _ *budget.Holder, conn pipe.Conn) {
			_, _ = io.WriteString(conn, client.ServerName)
		},
		Budget: budget.New(budget.Config{}), TrustedProxies: []netip.Prefix{netip.MustParsePrefix("10.0.0.9/32")},
		Dropped: func(string) {}, Log: slog.New(slog.DiscardHandler),
	}
}

// A site is a Server on a virtual network. The host 10.0.0.9 is its trusted proxy.
type site struct {
	*Server
	t     *testing.T
	hosts map[string]*vnet.Host
}

func start(t *testing.T, cfg Config) *site {
	network := vnet.New(1)
	s := &site{Server: New(cfg), t: t, hosts: map[string]*vnet.Host{}}
	for _, addr := range []string{"10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.9"} {
		s.hosts[addr] = network.Host(netip.MustParseAddr(addr))
	}
	s.Start(t.Context(), must(s.hosts["10.0.0.1"].Listen(t.Context(), "tcp", "10.0.0.1:443")), true)
	t.Cleanup(func() {
		if err := s.Wait(context.Background()); err != nil || cfg.Budget.Used(budget.Memory) != 0 {
			t.Errorf("Wait: %v, with %d bytes still charged", err, cfg.Budget.Used(budget.Memory))
		}
	})
	return s
}

func (s *site) dial(from string) net.Conn {
	conn := must(s.hosts[from].DialContext(s.t.Context(), "tcp", "10.0.0.1:443"))
	s.t.Cleanup(func() { conn.Close() })
	return conn
}

func secure(conn net.Conn, name string, protocols ...string) *tls.Conn {
	return tls.Client(conn, &tls.Config{ServerName: name, NextProtos: protocols, InsecureSkipVerify: true})
}

func (s *site) want(conn net.Conn, want string) {
	s.t.Helper()
	must(io.WriteString(conn, "GET / HTTP/1.1\r\n\r\n"))
	if got := must(io.ReadAll(must(http.ReadResponse(bufio.NewReader(conn), nil)).Body)); string(got) != want {
		s.t.Errorf("got %q, want %q", got, want)
	}
}

func TestAProxyHeaderMayComeInPieces(t *testing.T) {
	for _, header := range []string{
		"PROXY TCP4 198.51.100.7 10.0.0.1 4000 443\r\n",
		"\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c\xc6\x33\x64\x07\x0a\x00\x00\x01\x0f\xa0\x01\xbb",
	} {
		synctest.Test(t, func(t *testing.T) {
			s := start(t, testConfig())
			conn := s.dial("10.0.0.9")
			for i := range len(header) {
				must(io.WriteString(conn, header[i:i+1]))
				time.Sleep(time.Millisecond)
			}
			s.want(secure(conn, "web.test"), "198.51.100.7 HTTP/1.1")
		})
	}
}

func TestATrustedProxyMayIdleForLonger(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := start(t, testConfig())
		proxy := secure(s.dial("10.0.0.9"), "web.test")
		s.want(proxy, "10.0.0.9 HTTP/1.1")
		s.want(secure(s.dial("10.0.0.2"), "web.test"), "10.0.0.2 HTTP/1.1")
		time.Sleep(10*time.Minute + time.Second)
		if s.Connections() != 1 {
			t.Errorf("%d connections are open", s.Connections())
		}
		s.want(proxy, "10.0.0.9 HTTP/1.1")
	})
}

func TestHTTP2CanBeTurnedOff(t *testing.T) {
	for off, want := range map[bool]string{false: "h2", true: "http/1.1"} {
		synctest.Test(t, func(t *testing.T) {
			cfg := testConfig()
			cfg.DisableHTTP2 = off
			conn := secure(start(t, cfg).dial("10.0.0.2"), "web.test", "h2", "http/1.1")
			if err := conn.Handshake(); err != nil || conn.ConnectionState().NegotiatedProtocol != want {
				t.Errorf("negotiated %q, %v; want %q", conn.ConnectionState().NegotiatedProtocol, err, want)
			}
		})
	}
}

func TestAPanicInAHandshakeEndsOnlyItsConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := testConfig()
		cfg.IsRaw = func(name string) bool {
			if name == "panic.test" {
				panic("in the handshake")
			}
			return false
		}
		s := start(t, cfg)
		if secure(s.dial("10.0.0.2"), "panic.test").Handshake() == nil {
			t.Error("the handshake has succeeded")
		}
		s.want(secure(s.dial("10.0.0.2"), "web.test"), "10.0.0.2 HTTP/1.1")
	})
}

func TestAPostgreSQLClientIsToldToGoOnWithTLS(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn := start(t, testConfig()).dial("10.0.0.2")
		for _, step := range [][2]string{{postgresGSS, "N"}, {postgresTLS, "S"}} {
			must(io.WriteString(conn, step[0]))
			if got := must(io.ReadAll(io.LimitReader(conn, 1))); string(got) != step[1] {
				t.Fatalf("got %q, want %q", got, step[1])
			}
		}
		if got := must(io.ReadAll(secure(conn, "raw.test", "postgresql"))); string(got) != "raw.test" {
			t.Errorf("the stream has %q", got)
		}
	})
}

func TestASessionResumesOnAnotherEdgeForAWhile(t *testing.T) {
	for _, c := range []struct {
		story   string
		version uint16
		secret  string
		later   time.Duration
		resumes bool
	}{
		{"at once", tls.VersionTLS13, "mesh", 0, true},
		{"under the next key", tls.VersionTLS13, "mesh", ticketPeriod, true},
		{"with a clock that is behind", tls.VersionTLS13, "mesh", -time.Minute, true},
		{"after two rotations", tls.VersionTLS13, "mesh", 2 * ticketPeriod, false},
		{"in another mesh", tls.VersionTLS13, "other", 0, false},
		{"without forward secrecy", tls.VersionTLS12, "mesh", 0, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			edge := func(secret string, offset time.Duration) *site {
				cfg := testConfig()
				cfg.SharedKey = func(purpose string) [32]byte { return sha256.Sum256([]byte(secret + purpose)) }
				cfg.Now = func() time.Time { return time.Now().Add(offset) }
				return start(t, cfg)
			}
			config := &tls.Config{ServerName: "web.test", InsecureSkipVerify: true, MaxVersion: c.version, ClientSessionCache: tls.NewLRUClientSessionCache(1)}
			resumes := func(s *site) bool {
				conn := tls.Client(s.dial("10.0.0.2"), config)
				s.want(conn, "10.0.0.2 HTTP/1.1")
				return conn.ConnectionState().DidResume
			}
			first := edge("mesh", 0)
			if got := []bool{resumes(first), resumes(first), resumes(edge(c.secret, c.later))}; !slices.Equal(got, []bool{false, true, c.resumes}) {
				t.Errorf("%s: the sessions resumed: %v", c.story, got)
			}
		})
	}
}

func TestSilentConnectionsMakeRoomForAVisitor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := testConfig()
		cfg.Budget = budget.New(budget.Config{Slots: 20})
		s := start(t, cfg)
		served := secure(s.dial("10.0.0.3"), "web.test")
		s.want(served, "10.0.0.3 HTTP/1.1")
		var visitor net.Conn
		for i := range 200 {
			s.dial("10.0.0.2")
			if i == 100 {
				visitor = s.dial("10.0.0.3")
			}
		}
		s.want(secure(visitor, "web.test"), "10.0.0.3 HTTP/1.1")
		s.want(served, "10.0.0.3 HTTP/1.1")
		synctest.Wait()
		if s.Connections() != 20 {
			t.Errorf("%d connections are open", s.Connections())
		}
	})
}
