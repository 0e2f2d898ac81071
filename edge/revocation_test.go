package edge_test

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"database/sql"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"
	_ "modernc.org/sqlite"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
)

// A way is what admits a stream.
type way int

const (
	anonymously way = iota
	byToken
	byLink
	byCustomHost
	byKey
)

// A protocol opens a stream to its own port of a sandbox. It returns nil for a way that it does not have.
type protocol struct {
	name string
	port int
	open func(m *mesh, host, token string, w way) *openStream
}

var sshUser = must(ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))))

func protocols(gateway *string) []protocol {
	return []protocol{
		{"HTTP/1.1", 80, func(m *mesh, host, token string, _ way) *openStream {
			return m.stream(m.client, "https://"+host, "X-Sandmesh-Token", token)
		}},
		{"HTTP/2", 81, func(m *mesh, host, token string, _ way) *openStream {
			return m.stream(m.client2, "https://"+host, "X-Sandmesh-Token", token)
		}},
		{"WebSocket", 82, func(m *mesh, host, token string, _ way) *openStream {
			conn := m.dialTLS(host)
			write(conn, strings.Replace(upgradeRequest, "HOST", host+"\nX-Sandmesh-Token: "+token, 1))
			in := bufio.NewReader(conn)
			must(http.ReadResponse(in, nil))
			wantText(m.t, in, "hello")
			return m.keepReading("", conn)
		}},
		{"TCP", 83, func(m *mesh, host, token string, w way) *openStream {
			switch w {
			case byToken:
				ws, refusal := m.tunnelTo("https://"+host, "sandmesh-tcp.v1", "X-Sandmesh-Token", token)
				if ws == nil {
					m.t.Fatal(refusal.body)
				}
				return m.endsWith(func() error { _, _, err := ws.Read(m.t.Context()); return err })
			case byLink:
				host = "83-" + token + "." + testDomain
			}
			conn := m.dialTLS(host)
			wantEcho(m.t, conn)
			return m.keepReading("", conn)
		}},
		{"SSH", 84, func(m *mesh, host, token string, w way) *openStream {
			config := &ssh.ClientConfig{User: token, HostKeyCallback: ssh.InsecureIgnoreHostKey()}
			switch w {
			case anonymously, byCustomHost:
				return nil
			case byKey:
				config.User, _, _ = strings.Cut(strings.TrimPrefix(host, "84-"), ".")
				config.Auth = []ssh.AuthMethod{ssh.PublicKeys(sshUser)}
			}
			conn, _, _, err := ssh.NewClientConn(must(m.outside.DialContext(m.t.Context(), "tcp", *gateway)), "", config)
			m.ok(err)
			m.t.Cleanup(func() { conn.Close() })
			if ok, _, err := conn.SendRequest("are-you-there", true, nil); !ok {
				m.t.Fatalf("the sandbox does not answer: %v", err)
			}
			return m.endsWith(conn.Wait)
		}},
	}
}

// endsWith is a stream that lasts until wait returns.
func (m *mesh) endsWith(wait func() error) *openStream {
	r, w := io.Pipe()
	go func() { w.CloseWithError(fmt.Errorf("ended: %w", wait())) }()
	return m.keepReading("", r)
}

// agreesToAll is an SSH server that lets anyone in, and grants every global request.
func agreesToAll(conn net.Conn) {
	config := &ssh.ServerConfig{NoClientAuth: true}
	config.AddHostKey(sshUser)
	if _, _, requests, err := ssh.NewServerConn(conn, config); err == nil {
		for r := range requests {
			_ = r.Reply(true, nil)
		}
	}
}

// openAll publishes a sandbox, and opens a stream to it in each protocol that has the way.
func (m *mesh) openAll(all []protocol, id string, w way) (open []*openStream) {
	web := m.worker.serve(streams)
	m.publish(id, 0, row{
		"token_sha256": hash(id + "token"), "ssh_keys": fmt.Sprintf("[%q]", strings.TrimSpace(string(ssh.MarshalAuthorizedKey(sshUser.PublicKey())))),
		"access": map[bool]string{true: "public", false: "private"}[w == anonymously || w == byCustomHost],
		"ports": fmt.Sprintf(`[{"port": 80, "target_port": %d}, {"port": 81, "target_port": %[1]d}, {"port": 82, "target_port": %d},
			{"port": 83, "target_port": %d, "protocol": "tcp"}, {"port": 84, "target_port": %d, "protocol": "ssh"}]`,
			web, m.worker.serveConns(upgrades(echo)), m.worker.serveConns(func(c net.Conn) { echo(c, c) }), m.worker.serveConns(agreesToAll)),
	})
	for _, p := range all {
		host, token := fmt.Sprintf("%d-%s.%s", p.port, id, testDomain), ""
		switch w {
		case byToken:
			token = id + "token"
		case byLink:
			token = fmt.Sprint(id, "link", p.port)
			m.linkTo(token, id, p.port, time.Hour)
		case byCustomHost:
			host = fmt.Sprintf("%s%d.example.test", id, p.port)
			m.sql("INSERT INTO hosts (name, sandbox, port) VALUES (?, ?, ?)", host, id, p.port)
		case byKey:
			if p.name != "SSH" {
				continue
			}
		}
		if s := p.open(m, host, token, w); s != nil {
			s.name = p.name + " to " + id
			open = append(open, s)
		}
	}
	return open
}

// A catalogLink is the path by which the edge reads the catalog, so that a test can put another file there.
type catalogLink string

func (l catalogLink) pointAt(m *mesh, file string) {
	m.ok(os.Symlink(file, string(l)+".new"))
	m.ok(os.Rename(string(l)+".new", string(l)))
}

func (l catalogLink) option(m *mesh, cfg *edge.Config) {
	l.pointAt(m, m.catalogFile)
	reader, signal := catalog.OpenReader(string(l)), cfg.Signal
	m.t.Cleanup(func() { reader.Close() })
	cfg.Reader = reader
	cfg.Signal = func(ctx context.Context, cursor int64) { // nothing tells of another file, so it polls
		ctx, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		defer cancel()
		signal(ctx, cursor)
		<-ctx.Done()
	}
}

func TestRevocationHasOneRuleForEveryProtocol(t *testing.T) {
	withdrawals := []struct {
		name   string
		way    way
		change string
		takes  time.Duration
	}{
		{"the port turns private", anonymously, "UPDATE sandboxes SET access = 'private' WHERE id = 'web'", 0},
		{"the token is rotated", byToken, "UPDATE sandboxes SET token_sha256 = '" + hash("new") + "' WHERE id = 'web'", 0},
		{"the key is removed", byKey, "UPDATE sandboxes SET ssh_keys = '[]' WHERE id = 'web'", 0},
		{"the link is deleted", byLink, "DELETE FROM links WHERE sandbox = 'web'", 0},
		{"the link expires", byLink, "UPDATE links SET expires = NOW + 1000 WHERE sandbox = 'web'", time.Second},
		{"the host is deleted", byCustomHost, "DELETE FROM hosts WHERE sandbox = 'web'", 0},
		{"the port is closed", byToken, "UPDATE sandboxes SET ports = '[3000]' WHERE id = 'web'", 0},
		{"the sandbox is paused", byToken, "UPDATE sandboxes SET state = 'paused' WHERE id = 'web'", 0},
		{"the sandbox moves", byToken, "UPDATE sandboxes SET target = '127.0.0.2' WHERE id = 'web'", 5 * time.Second},
		{"the sandbox is deleted", byLink, "DELETE FROM sandboxes WHERE id = 'web'", 0},
	}
	// A mishap returns the file that the edge is to find in the catalog's place, just after the change.
	mishaps := map[string]func(m *mesh) string{
		"at once": nil,
		"once a lost catalog is refilled": func(m *mesh) string {
			file := filepath.Join(m.t.TempDir(), "catalog.db")
			m.ok(must(catalog.Open(catalog.Config{Path: file, Self: m.self, Volatile: true})).Close())
			return file
		},
		// The feed tells of the change, and will not again when the rows can be read.
		"once the rows can be read": func(m *mesh) string {
			file := filepath.Join(m.t.TempDir(), "catalog.db")
			for _, step := range [][2]string{{m.catalogFile, "VACUUM INTO '" + file + "'"}, {file, "DROP TABLE _rows"}} {
				db := must(sql.Open("sqlite", step[0]))
				must(db.Exec(step[1]))
				m.ok(db.Close())
			}
			return file
		},
	}
	for _, withdrawal := range withdrawals {
		for when, mishap := range mishaps {
			t.Run(withdrawal.name+", "+when, func(t *testing.T) {
				var gateway string
				link := catalogLink(filepath.Join(t.TempDir(), "catalog.db"))
				simulate(t, func(t *testing.T, m *mesh) {
					revoked, spared := m.openAll(protocols(&gateway), "web", withdrawal.way), m.openAll(protocols(&gateway), "other", withdrawal.way)
					m.worker.feed.lag() // the edge must do this by itself
					change := strings.Replace(withdrawal.change, "NOW", fmt.Sprint(time.Now().UnixMilli()), 1)
					must(m.store.Exec(t.Context(), catalog.Statement{SQL: change}))
					if mishap != nil {
						link.pointAt(m, mishap(m))
						time.Sleep(2 * time.Second)
						m.wantOpen(revoked...)
						m.get("http://"+hostOf("unknown")).wantError(503, "not_ready")
						link.pointAt(m, m.catalogFile)
						time.Sleep(300 * time.Millisecond)
					}
					time.Sleep(withdrawal.takes)
					m.wantCut(revoked...)
					m.wantOpen(spared...)
					m.get(urlOf("unknown")).wantError(404, "unknown_sandbox")
				}, link.option, func(m *mesh, cfg *edge.Config) {
					host, addr := m.newHost()
					cfg.SSH, _ = m.listen(host, addr, 22)
					gateway, cfg.ServeHTTP = cfg.SSH.Addr().String(), true
				})
			})
		}
	}
}

func TestALinkOpensAnHTTPPortOnlyAsHTTP(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hi")), private("secret"))
		m.link("l1nk", "web", time.Hour)
		m.get(urlOf("l1nk")).wantBody("hi")
		for _, url := range []string{urlOf("l1nk"), urlOf("web") + "?sandmesh_token=l1nk"} {
			ws, refusal := m.tunnelTo(url, "sandmesh-tcp.v1")
			if ws != nil {
				t.Fatalf("%s opens a tunnel", url)
			}
			refusal.wantError(404, "port_not_published")
		}
	})
}

func TestARequestThatWaitsIsNotRepeatedOnceItsCustomHostIsGone(t *testing.T) {
	for _, state := range []string{"running", "paused"} {
		simulate(t, func(t *testing.T, m *mesh) {
			m.publish("web", m.worker.serve(func(_ http.ResponseWriter, r *http.Request) {
				select {
				case <-r.Context().Done():
				case <-time.After(10 * time.Second):
				}
			}), row{"state": state, "wake": 1})
			m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('www.example.test', 'web', 80)")
			replies := make(chan reply)
			go func() { replies <- m.get(urlOf("web"), "Host", "www.example.test") }()
			time.Sleep(time.Second)
			m.sql("DELETE FROM hosts")
			time.Sleep(time.Second)
			m.sql("UPDATE sandboxes SET state = 'running'")
			(<-replies).wantError(404, "unknown_sandbox")
		})
	}
}

func TestAnOriginThatIsNoLongerListedLosesItsStreams(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.sql(`UPDATE domains SET origins = '["https://old.test", "https://kept.test"]'`)
		m.publish("web", m.worker.serve(streams), private("secret"))
		m.link("l1nk", "web", time.Hour)
		from := func(origin, token string, headers ...string) *openStream {
			return m.stream(m.client, urlOf("web"), append(headers, "Origin", origin, "Cookie", cookie+token)...)
		}
		revoked := []*openStream{from("https://old.test", "secret"), from("https://old.test", "l1nk")}
		spared := []*openStream{from("https://kept.test", "secret"), from(urlOf("web"), "l1nk"), from("https://old.test", "l1nk", "X-Sandmesh-Token", "secret")}
		m.sql(`UPDATE domains SET origins = '["https://kept.test"]'`)
		m.wantCut(revoked...)
		m.wantOpen(spared...)
	})
}
