package edge_test

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"math/big"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/coder/websocket"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/forwarder/egress/viaedge"
	"github.com/sandmesh/sandmesh/internal/vnet"
)

const (
	apiHost = "api.example"
	apiURL  = "https://" + apiHost
	realKey = "sk-real-0123456789"
)

var withSecret = row{"egress": `{"default": "deny", "allow": ["*.example"], "secrets": ["api"]}`}

// An internet is the stand-in hosts of one test. The mesh has a secret for apiHost, and a sandbox "agent" that names it.
type internet struct {
	*mesh
	trusted  *x509.CertPool // by the edge
	egressCA *x509.CertPool

	mu    sync.Mutex
	addrs map[string][]netip.Addr
	seen  []string // each request that a host has had, as its Host and Authorization
}

func withInternet(t *testing.T, story func(t *testing.T, in *internet)) {
	synctest.Test(t, func(t *testing.T) {
		in := &internet{trusted: x509.NewCertPool(), egressCA: x509.NewCertPool(), addrs: map[string][]netip.Addr{}}
		in.mesh = startMesh(t, vnet.New(1), []option{func(_ *mesh, cfg *edge.Config) {
			cfg.Egress.Roots = in.trusted
			cfg.Egress.HostAddrs = func() ([]netip.Addr, error) { return []netip.Addr{netip.MustParseAddr("203.0.113.1")}, nil }
			cfg.Egress.Lookup = func(_ context.Context, host string) ([]netip.Addr, error) {
				in.mu.Lock()
				defer in.mu.Unlock()
				return in.addrs[host], nil
			}
		}})
		in.egressCA.AppendCertsFromPEM(must(certadmin.EgressCAPEM(in.store.Reader(), time.Now())))
		in.setSecret("default", "api", realKey, apiHost)
		in.publishCaller("agent", withSecret)
		story(t, in)
	})
}

func (m *mesh) setSecret(project, name, value, host string) {
	m.t.Helper()
	secret := secrets.Secret{Project: project, Name: name, Hosts: []string{host}, Header: "Authorization", Prefix: "Bearer ", Value: value}
	sealed := must(secrets.Seal(vault.NewKeyring(m.self, m.store.Reader()), secret))
	must(m.store.Update(m.t.Context(), func(tx *catalog.Tx) error { return tx.PutSecret(project, name, sealed) }))
	m.settle()
}

func (m *mesh) removeSecret(project, name string) {
	m.t.Helper()
	must(m.store.Update(m.t.Context(), func(tx *catalog.Tx) error { return tx.DeleteSecret(project, name) }))
	m.settle()
}

func selfSigned(host string) tls.Certificate {
	public, private, _ := ed25519.GenerateKey(rand.Reader)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), DNSNames: []string{host}, NotAfter: time.Now().Add(24 * time.Hour)}
	der := must(x509.CreateCertificate(rand.Reader, template, template, public, private))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: must(x509.ParseCertificate(der))}
}

func (in *internet) certify(host string) tls.Certificate {
	cert := selfSigned(host)
	in.trusted.AddCert(cert.Leaf)
	return cert
}

// host starts a server, and points apiHost at it.
func (in *internet) host(at string, cert tls.Certificate, http2 bool, handler http.HandlerFunc) {
	addr := netip.MustParseAddr(at)
	l, _ := in.listen(in.net.Host(addr), addr, 443)
	server := &http.Server{
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{cert}}, Protocols: new(http.Protocols), ErrorLog: log.New(io.Discard, "", 0),
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			in.mu.Lock()
			in.seen = append(in.seen, r.Host+" "+strings.Join(r.Header["Authorization"], ","))
			in.mu.Unlock()
			handler(w, r)
		}),
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(http2)
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.ServeTLS(l, "", "") })
	in.t.Cleanup(func() { server.Close(); serving.Wait() })
	in.mu.Lock()
	defer in.mu.Unlock()
	in.addrs[apiHost] = []netip.Addr{addr}
}

// wantSeen compares the requests since it was last called.
func (in *internet) wantSeen(want ...string) {
	in.t.Helper()
	in.mu.Lock()
	defer in.mu.Unlock()
	if fmt.Sprint(in.seen) != fmt.Sprint(want) {
		in.t.Errorf("the hosts saw %q, want %q", in.seen, want)
	}
	in.seen = nil
}

func (in *internet) open(caller, host string) (*viaedge.Conn, error) {
	conn, err := in.worker.dialer().Secret(in.t.Context(), in.row(caller), host, 443)
	if err == nil {
		in.t.Cleanup(conn.Abort)
	}
	return conn, err
}

// agent is an HTTPS client in the sandbox, whose every connection the worker has taken for one to apiHost.
func (in *internet) agent(http2 bool) *http.Client {
	client := in.newClient(http2)
	transport := client.Transport.(*http.Transport)
	transport.TLSClientConfig.RootCAs = in.egressCA
	transport.DialContext = func(context.Context, string, string) (net.Conn, error) { return in.open("agent", apiHost) }
	return client
}

func (in *internet) ask(client *http.Client, method, path string, headers ...string) reply {
	in.t.Helper()
	return in.do(client, in.request(method, apiURL+path, nil, append(headers, "Authorization", "Bearer dummy")...))
}

const withKey = apiHost + " Bearer " + realKey

func TestAHostSeesTheSecretAndStreamsItsAnswer(t *testing.T) {
	withInternet(t, func(t *testing.T, in *internet) {
		next := make(chan struct{})
		for i, c := range []struct {
			client2, host2 bool
			proto          string
		}{{false, true, "HTTP/1.1"}, {true, true, "HTTP/2.0"}, {true, false, "HTTP/1.1"}} {
			in.host(fmt.Sprint("198.51.100.", i+1), in.certify(apiHost), c.host2, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				w.Header().Set("Alt-Svc", `h3=":443"`)
				fmt.Fprintln(w, r.Proto, len(body))
				w.(http.Flusher).Flush()
				<-next
				fmt.Fprint(w, "the end")
			})
			client := in.agent(c.client2)
			for _, size := range []int{10, 1 << 20} {
				r := in.request("POST", apiURL+"/v1/chat?user=private", strings.NewReader(strings.Repeat("x", size)), "Authorization", "Bearer dummy", "Authorization", "again")
				response := must(client.Do(r))
				body := bufio.NewReader(response.Body)
				if first := must(body.ReadString('\n')); first != fmt.Sprintln(c.proto, size) || response.Header.Get("Alt-Svc") != "" {
					t.Errorf("%+v: the answer begins with %q, under %v", c, first, response.Header)
				}
				time.Sleep(ages)
				next <- struct{}{}
				if rest := must(io.ReadAll(body)); string(rest) != "the end" {
					t.Errorf("%+v: the answer ends with %q", c, rest)
				}
				response.Body.Close()
			}
			in.wantSeen(withKey, withKey)
		}
		synctest.Wait()
		if log := in.edge.accessLog.String(); strings.Contains(log, realKey) || strings.Contains(log, "private") || !strings.Contains(log, `"path":"/v1/chat"`) {
			t.Errorf("the log is\n%s", log)
		}
	})
}

func TestAWebSocketGetsTheSecret(t *testing.T) {
	withInternet(t, func(t *testing.T, in *internet) {
		in.host("198.51.100.1", in.certify(apiHost), true, func(w http.ResponseWriter, r *http.Request) {
			echoes(websocket.NetConn(t.Context(), must(websocket.Accept(w, r, nil)), websocket.MessageBinary))
		})
		conn, _, err := websocket.Dial(t.Context(), apiURL, &websocket.DialOptions{HTTPClient: in.agent(false)})
		in.ok(err)
		t.Cleanup(func() { _ = conn.CloseNow() })
		wantEcho(t, websocket.NetConn(t.Context(), conn, websocket.MessageBinary))
		in.wantSeen(withKey)
	})
}

func TestASecretGoesToItsHostAlone(t *testing.T) {
	withInternet(t, func(t *testing.T, in *internet) {
		in.host("198.51.100.1", in.certify(apiHost), true, func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "https://other.example/", http.StatusFound)
		})
		for _, http2 := range []bool{false, true} {
			client := in.agent(http2)
			for _, host := range []string{"other.example", apiHost + ":8443", apiHost + ".other.example", "198.51.100.1"} {
				in.ask(client, "GET", "/", "Host", host).wantError(http.StatusForbidden, "egress_refused")
			}
			in.ask(client, "TRACE", "/").wantError(http.StatusForbidden, "egress_refused")
			in.ask(client, "POST", "/", "X-HTTP-Method-Override", "GET, trace").wantError(http.StatusForbidden, "egress_refused")
			in.wantSeen()
			for _, host := range []string{"API.example:443", "api.example.", "api.example.:443"} {
				in.ask(client, "POST", "/", "Host", host, "X-HTTP-Method-Override", "PATCH").wantHeader("Location", "https://other.example/")
				in.wantSeen(withKey)
			}
		}

		// The target may name a host too, and Connection may name the header.
		conn := tls.Client(must(in.open("agent", apiHost)), &tls.Config{RootCAs: in.egressCA, ServerName: apiHost})
		answers := bufio.NewReader(conn)
		write(conn, "GET https://other.example/ HTTP/1.1\nHost: "+apiHost+"\n\n")
		in.read(http.ReadResponse(answers, nil)).wantError(http.StatusForbidden, "egress_refused")
		write(conn, "GET / HTTP/1.1\nHost: "+apiHost+"\nConnection: Authorization\n\n")
		in.read(http.ReadResponse(answers, nil))
		in.wantSeen(withKey)

		// The edge opens no other host, and signs no other name.
		wantRefusal(t, "egress_refused")(in.open("agent", "other.example"))
		if tls.Client(must(in.open("agent", apiHost)), &tls.Config{RootCAs: in.egressCA, ServerName: "other.example"}).Handshake() == nil {
			t.Error("the edge has a certificate for another host")
		}

		in.sql("INSERT INTO projects (name) VALUES ('acme')")
		in.publishCaller("tenant", withSecret, row{"project": "acme"})
		in.publishCaller("unnamed", row{"egress": `{"default": "allow"}`})
		in.publishCaller("unallowed", row{"egress": `{"default": "deny", "secrets": ["api"]}`})
		for _, caller := range []string{"tenant", "unnamed", "unallowed"} {
			wantRefusal(t, "egress_refused")(in.open(caller, apiHost))
		}
	})
}

func TestASecretGoesOnlyToAProvenPublicHost(t *testing.T) {
	withInternet(t, func(_ *testing.T, in *internet) {
		for _, c := range []struct {
			addr   string
			cert   tls.Certificate
			status int
			code   string
		}{
			{"198.51.100.1", selfSigned(apiHost), http.StatusBadGateway, "host_failed"},
			{"198.51.100.2", in.certify("other.example"), http.StatusBadGateway, "host_failed"},
			{"10.9.9.9", in.certify(apiHost), http.StatusForbidden, "egress_refused"},
			{"203.0.113.1", in.certify(apiHost), http.StatusForbidden, "egress_refused"}, // the edge's own
		} {
			in.host(c.addr, c.cert, true, says("hello"))
			in.ask(in.agent(false), "GET", "/").wantError(c.status, c.code)
			in.ask(in.agent(true), "GET", "/").wantError(c.status, c.code)
		}
		in.wantSeen()

		in.host("198.51.100.3", in.certify(apiHost), true, says("hello"))
		in.addrs[apiHost] = []netip.Addr{netip.MustParseAddr("10.9.9.9"), netip.MustParseAddr("198.51.100.99"), netip.MustParseAddr("198.51.100.3")}
		in.ask(in.agent(true), "GET", "/").wantBody("hello")
		in.wantSeen(withKey)
	})
}

func TestAConnectionWithASecretFollowsTheRows(t *testing.T) {
	withInternet(t, func(t *testing.T, in *internet) {
		in.addWorker("w2", "sjc")
		in.host("198.51.100.1", in.certify(apiHost), true, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/events" {
				w.(http.Flusher).Flush()
				<-r.Context().Done()
			}
		})
		client := in.agent(true)
		in.ask(client, "GET", "/")
		in.setSecret("default", "api", "rotated", apiHost)
		in.ask(client, "GET", "/")
		in.wantSeen(withKey, apiHost+" Bearer rotated")
		if opened := in.edge.metric("outbound_tunnels_total", "opened"); opened != 1 {
			t.Errorf("%v tunnels were opened, though the first could stay", opened)
		}

		update := func(set string) func() { return func() { in.sql("UPDATE sandboxes SET " + set) } }
		for name, change := range map[string]func(){
			"the secret is dropped":  update(`egress = '{"default": "allow"}'`),
			"the host is denied":     update(`egress = '{"default": "allow", "deny": ["api.example"], "secrets": ["api"]}'`),
			"its address is denied":  update(`egress = '{"default": "allow", "deny": ["198.51.100.0/24"], "secrets": ["api"]}'`),
			"the sandbox moves":      update(`worker = 'w2'`),
			"the sandbox goes":       func() { in.sql("DELETE FROM sandboxes") },
			"the project is closed":  func() { in.sql(`INSERT INTO projects (name, egress) VALUES ('default', '{"default": "deny"}')`) },
			"the secret is diverted": func() { in.setSecret("default", "api", realKey, "other.example") },
			"the secret is removed":  func() { in.removeSecret("default", "api") },
		} {
			in.sql("DELETE FROM sandboxes")
			in.sql("DELETE FROM projects")
			in.setSecret("default", "api", realKey, apiHost)
			in.publishCaller("agent", withSecret)
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			response := must(in.agent(true).Do(in.request("GET", apiURL+"/events", nil).WithContext(ctx)))
			change()
			if _, err := io.ReadAll(response.Body); err == nil || ctx.Err() != nil {
				t.Errorf("%s, and the answer is not cut: %v", name, err)
			}
			response.Body.Close()
			cancel()
		}
	})
}
