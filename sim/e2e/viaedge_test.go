package e2e

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"math/big"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/privateaddr"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// An edgeRoute is a mesh whose sandboxes' connections go by way of its one edge.
// The worker in ams is behind a NAT, and the one in sjc has its network stack in userspace.
type edgeRoute struct {
	appMesh
	ams, sjc *member
	api      *standInAPI
}

func TestByWayOfAnEdge(t *testing.T) {
	m := withInternet(t)
	api := m.standInAPI()
	hook, _ := m.hook()
	edge := m.setUpOnline(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge", Set: map[string]string{
		"egress.ca_file": api.caFile, "edge.access_log": "access.log", "api.audit_log": "audit.log", "log.level": "debug",
	}}, false)
	m.start(edge, "")
	governs := func(mode string) map[string]string {
		return map[string]string{
			"egress.networks": rig.GuestNetworks, "egress.resolvers": rig.Resolver, "egress.log": "egress.log",
			"backhaul.mode": mode, "worker.hook": hook, "log.level": "debug",
		}
	}
	router, err := m.AddNAT(t.Context(), "router")
	check(t, err)
	check(t, m.internet.Connect(t.Context(), router.Host))
	home, err := router.AddMachine(t.Context(), "home")
	check(t, err)
	ams := m.add(rig.NodeSpec{Name: "ams", Region: "ams", Roles: "worker", Host: home, OutboundOnly: true, InviteFlags: []string{}, Set: governs("tun")})
	sjc := m.setUpOnline(rig.NodeSpec{Name: "sjc", Region: "sjc", Roles: "worker", Set: governs("netstack")}, true)
	m.start(sjc, "")
	m.sandmesh(edge, "sql", "INSERT INTO projects (name) VALUES ('acme')")

	on := func(t *testing.T) edgeRoute {
		return edgeRoute{appMesh{mesh: &mesh{Rig: m.Rig, t: t, visitor: m.visitor}, edge: edge}, ams, sjc, api}
	}
	t.Run("secret", func(t *testing.T) { on(t).secret() })
	t.Run("private name", func(t *testing.T) { on(t).privateName() }) // which ends by killing the edge
}

// box publishes a new sandbox.
func (m edgeRoute) box(worker *member, id string, flags ...string) *rig.Host {
	m.t.Helper()
	box, err := worker.AddGuest(m.t.Context(), id)
	check(m.t, err)
	m.sandmesh(m.edge, append([]string{"publish", id, "--worker", worker.Name, "--target", box.Addr.String(), "--wait", "60s"}, flags...)...)
	return box.Host
}

// command prepares a program with none of the test's environment, which may name a proxy.
func (m edgeRoute) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(m.t.Context(), testenv.Program(m.t, program), args...)
	cmd.Env = []string{"PATH=/usr/bin:/bin", "LANG=C"}
	return cmd
}

// prints runs a program until it succeeds, since a starved edge counts as out of reach, and then expects a text in its output.
func (m edgeRoute) prints(box *rig.Host, want string, program func() *exec.Cmd) {
	m.t.Helper()
	var out string
	eventually(m.t, func() (err error) {
		out, err = box.RunCommand(program())
		return err
	})
	check(m.t, holds(out, want))
}

// A standInAPI serves HTTPS for api.example and other.example, at one address.
type standInAPI struct {
	caFile string
	forged atomic.Bool   // it shows a certificate that nobody trusts
	goOn   chan struct{} // lets an answer to /stream end

	mu   sync.Mutex
	keys map[string][]string // each request's Authorization, by its Host and path
}

func selfSigned(t *testing.T, names ...string) *tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), DNSNames: names, NotAfter: time.Now().Add(24 * time.Hour)}
	template.Subject.CommonName = names[0]
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

func (m *outbound) standInAPI() *standInAPI {
	t := m.t
	m.internet.Name("api.example", "198.51.100.1")
	m.internet.Name("other.example", "198.51.100.1")
	api := &standInAPI{caFile: filepath.Join(m.Dir, "api.pem"), goOn: make(chan struct{}, 1), keys: map[string][]string{}}
	genuine, forged := selfSigned(t, "api.example", "other.example"), selfSigned(t, "api.example")
	check(t, os.WriteFile(api.caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: genuine.Certificate[0]}), 0o644))

	ln, err := m.internet.Listen(t.Context(), "tcp", ":443")
	check(t, err)
	server := &http.Server{Handler: api, ErrorLog: log.New(io.Discard, "", 0), TLSConfig: &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			if api.forged.Load() {
				return forged, nil
			}
			return genuine, nil
		},
	}}
	go func() { _ = server.ServeTLS(ln, "", "") }() // ends at Close
	t.Cleanup(func() { server.Close() })
	return api
}

func (api *standInAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	api.mu.Lock()
	api.keys[r.Host+r.URL.Path] = append(api.keys[r.Host+r.URL.Path], r.Header.Get("Authorization"))
	api.mu.Unlock()
	switch r.URL.Path {
	case "/redirect":
		http.Redirect(w, r, "https://other.example/landing", http.StatusFound)
	case "/stream":
		fmt.Fprintln(w, r.Proto)
		w.(http.Flusher).Flush()
		select {
		case <-api.goOn:
		case <-r.Context().Done():
		}
	}
	fmt.Fprintln(w, "the end")
}

func (m edgeRoute) wantKeys(at string, want ...string) {
	m.t.Helper()
	m.api.mu.Lock()
	defer m.api.mu.Unlock()
	if got := m.api.keys[at]; fmt.Sprintf("%q", got) != fmt.Sprintf("%q", want) {
		m.t.Errorf("%s got the keys %q, want %q", at, got, want)
	}
	delete(m.api.keys, at)
}

func (m edgeRoute) secret() {
	const (
		value  = "sk-real-7f3a9c1e5b"
		policy = `{"default": "deny", "allow": ["api.example", "other.example"], "secrets": ["api"]}`
	)
	t := m.t
	set := m.edge.Command(t.Context(), "secret", "set", "api", "--host", "api.example", "--header", "Authorization", "--prefix", "Bearer ")
	set.Stdin = strings.NewReader(value + "\n")
	_, err := m.edge.RunCommand(set)
	check(t, err)
	roots := m.write(filepath.Join(m.Dir, "roots.pem"), m.sandmesh(m.edge, "cert", "egress-ca")+"\n"+readFile(t, m.api.caFile))
	curl := func(args ...string) *exec.Cmd {
		return m.command("curl", append([]string{"-sSN", "--cacert", roots, "-H", "Authorization: Bearer dummy"}, args...)...)
	}
	fetch := func(box *rig.Host, want string, args ...string) {
		t.Helper()
		m.prints(box, want, func() *exec.Cmd { return curl(args...) })
	}

	var agent *rig.Host
	for _, worker := range []*member{m.sjc, m.ams} {
		agent = m.box(worker, "agent-"+worker.Name, "--egress", policy)
		eventually(t, func() error { // the worker may not have the secret's hosts yet, or its WireGuard session
			_, err := agent.RunCommand(curl("--fail", "https://api.example/ready"))
			m.api.mu.Lock()
			defer m.api.mu.Unlock()
			defer delete(m.api.keys, "api.example/ready")
			return errors.Join(err, holds(fmt.Sprint(m.api.keys["api.example/ready"]), value))
		})
		for flag, proto := range map[string]string{"--http1.1": "HTTP/1.1", "--http2": "HTTP/2.0"} {
			stream, err := agent.StartCommand(curl(flag, "--retry", "5", "--retry-all-errors", "-w", "over %{http_version}", "https://api.example/stream"))
			check(t, err)
			eventually(t, func() error { return holds(stream.Log(), proto) }) // before the answer has ended
			m.api.goOn <- struct{}{}
			check(t, stream.Wait(t.Context()))
			check(t, holds(stream.Log(), "the end\nover "+strings.TrimSuffix(proto[len("HTTP/"):], ".0")))
			m.wantKeys("api.example/stream", "Bearer "+value)
		}
	}

	fetch(agent, "egress_refused", "-H", "Host: other.example", "https://api.example/fronted")
	m.wantKeys("other.example/fronted")
	fetch(agent, "the end", "--location-trusted", "https://api.example/redirect")
	m.wantKeys("other.example/landing", "Bearer dummy")

	m.api.forged.Store(true)
	fetch(agent, "host_failed", "https://api.example/forged")
	m.wantKeys("api.example/forged")
	m.api.forged.Store(false)

	fetch(m.box(m.sjc, "tenant", "--project", "acme", "--egress", policy), "the end", "https://api.example/tenant")
	m.wantKeys("api.example/tenant", "Bearer dummy")

	check(t, holds(readFile(t, m.edge.Dir, "access.log"), `"path":"/stream"`))
	for _, p := range m.Processes() {
		if strings.Contains(p.Log(), value) {
			t.Errorf("the log of %s holds the secret", p.Name)
		}
	}
	for _, n := range []*member{m.edge, m.ams, m.sjc} {
		m.wantInNoFile(n.Dir, value)
		for _, path := range []string{"secrets", "secrets/api", "sandboxes", "logs"} {
			out, err := n.RunCommand(m.command("curl", "-sS", "--unix-socket", filepath.Join(n.Dir, "api.sock"), "http://node/v1/"+path))
			if err != nil || strings.Contains(out, value) {
				t.Errorf("/v1/%s on %s: %v\n%s", path, n.Name, err, out)
			}
		}
	}
}

func (m edgeRoute) wantInNoFile(dir, text string) {
	m.t.Helper()
	check(m.t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		var data []byte
		if err == nil && entry.Type().IsRegular() {
			data, err = os.ReadFile(path)
		}
		switch {
		case bytes.Contains(data, []byte(text)):
			return fmt.Errorf("%s holds %s", path, text)
		case errors.Is(err, fs.ErrNotExist): // the node is running
			return nil
		}
		return err
	}))
}

// database starts PostgreSQL in a new sandbox, and points the row "db" at it.
func (m edgeRoute) database(worker *member) *rig.Host {
	m.t.Helper()
	box := m.box(worker, "db", "--network", "shop", "--internal-port", "5432/tcp", "--wake", "--token", "owner")
	server, err := box.StartCommand(m.postgres())
	check(m.t, err)
	m.t.Cleanup(server.Kill)
	eventually(m.t, func() error { return holds(server.Log(), "ready to accept connections") })
	return box
}

// openSession starts psql until one is connected, since a starved edge counts as out of reach, and returns its input.
func (m edgeRoute) openSession(box *rig.Host, psql func(...string) *exec.Cmd) (session *rig.Process, input io.Writer) {
	t := m.t
	t.Helper()
	eventually(t, func() error {
		if session == nil || strings.Contains(session.Log(), "psql: error") {
			queries, asked, err := os.Pipe()
			check(t, err)
			t.Cleanup(func() { queries.Close(); asked.Close() })
			cmd := psql()
			cmd.Stdin, input = queries, asked
			session, err = box.StartCommand(cmd)
			check(t, err)
			fmt.Fprintln(asked, "SELECT 'connected', 1;")
		}
		return holds(session.Log(), "connected|1")
	})
	return session, input
}

func (m edgeRoute) privateName() {
	t := m.t
	const whoAnswers = "SELECT inet_server_addr();"
	psql := func(args ...string) *exec.Cmd {
		return m.command("psql", append([]string{"-XAt", "-h", "db.internal", "-U", "dev", "postgres"}, args...)...)
	}
	query := func() *exec.Cmd { return psql("-c", whoAnswers) }
	db := m.database(m.sjc)
	web := m.box(m.ams, "web", "--network", "shop", "--egress", `{"default": "deny", "allow": ["other.example"]}`)

	m.sandmesh(m.edge, "sql", "--wait", "60s", "UPDATE sandboxes SET state = 'paused' WHERE id = 'db'")
	m.sees(m.ams, "db", "state = 'paused'")
	m.prints(web, db.Addr.String(), query)
	check(t, holds(readFile(t, m.Dir, "hook.log"), "wake db"))

	web6, err := m.sjc.AddGuest(t.Context(), "web6")
	check(t, err)
	m.sandmesh(m.sjc, "publish", "web6", "--target", web6.Addr6.String(), "--network", "shop", "--wait", "60s")
	m.prints(web6.Host, db.Addr.String(), query)

	for _, stranger := range []*rig.Host{m.box(m.ams, "blog", "--network", "blog"), m.box(m.sjc, "rival", "--project", "acme", "--network", "shop")} {
		// The second knows the address, which is the same in every network.
		for _, cmd := range []*exec.Cmd{query(), psql("-c", whoAnswers, "-h", privateaddr.Of("db")[0].String())} {
			if out, err := stranger.RunCommand(cmd); err == nil {
				t.Errorf("%s has reached the database: %s", stranger.Name, out)
			}
		}
	}
	check(t, answers(m.client(m.edge), rig.URL("db", 5432)+"/?sandmesh_token=owner", http.StatusNotFound, "internal"))

	// One session lasts through the edge's handover, and ends with the move.
	session, asked := m.openSession(web, psql)
	m.handOver(m.edge, "")
	fmt.Fprintln(asked, "SELECT 'after', inet_server_addr();")
	eventually(t, func() error { return holds(session.Log(), "after|"+db.Addr.String()) })

	moved := m.database(m.ams)
	eventually(t, func() error {
		fmt.Fprintln(asked, whoAnswers)
		return holds(session.Log(), "connection to server was lost")
	})
	m.prints(web, moved.Addr.String(), query)

	m.edge.process[""].Kill()
	eventually(t, func() error {
		if _, err := web.RunCommand(query()); err == nil {
			return errors.New("the database answers, though the edge is dead")
		}
		return nil
	})
	eventually(t, func() error { return holds(readFile(t, m.ams.Dir, "egress.log"), "no edge is in reach") })
	m.prints(web, "the end", func() *exec.Cmd { return m.command("curl", "-sS", "--cacert", m.api.caFile, "https://other.example/") })
}
