package edge_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/internal/logring"
)

func TestRecentEntriesSayWhoAndHowMuchAndHoldNoSecret(t *testing.T) {
	var recent *logring.Ring
	var gateway string
	simulate(t, func(t *testing.T, m *mesh) {
		var cursor uint64
		// logged waits for the next entry, and checks it for parts of its JSON.
		logged := func(parts ...string) {
			t.Helper()
			var page logring.Page
			m.eventually("it is logged", func() bool {
				page = recent.Read(logring.Query{Limit: 1}, cursor)
				return len(page.Entries) > 0
			})
			cursor = page.Cursor
			text := string(must(json.Marshal(page.Entries[0])))
			for _, part := range parts {
				if !strings.Contains(text, part) {
					t.Errorf("the entry lacks %s: %s", part, text)
				}
			}
		}
		acme := m.addSigner("acme")
		web := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			must(io.Copy(io.Discard, r.Body))
			fmt.Fprint(w, "hi")
		})
		m.publish("web", 0, private("secret1"), row{
			"project": "acme", "ssh_keys": fmt.Sprintf("[%q]", strings.TrimSpace(string(ssh.MarshalAuthorizedKey(sshUser.PublicKey())))),
			"ports": fmt.Sprintf(`[{"port": 80, "target_port": %d}, {"port": 81, "target_port": %d, "protocol": "tcp", "access": "public"},
				{"port": 22, "target_port": %d, "protocol": "ssh"}]`, web, m.worker.serveConns(func(c net.Conn) { echo(c, c) }), m.worker.serveConns(agreesToAll)),
		})
		m.link("secret2", "web", time.Hour)
		m.sql("UPDATE links SET label = 'for Bob'")
		m.publish("open", m.worker.serve(says("hi")), row{"project": "acme"})

		const trace = "4bf92f3577b34da6a3ce929d0e0e4736"
		m.post(urlOf("web")+"/up?sandmesh_token=secret1&q=secret3", "12345", "Traceparent", "00-"+trace+"-00f067aa0ba902b7-01").wantBody("hi")
		logged(`"trace_id":"`+trace, `"path":"/up","project":"acme","sandbox":"web","worker":"w1"`, `"bytes_in":5,"bytes_out":2`)
		m.post(urlOf("secret2"), strings.Repeat("x", 300_000)).wantBody("hi")
		logged(`"link":"for Bob"`, `"bytes_in":300000`)
		jwt := acme.sign(m.audienceOf("web"))
		m.get(urlOf("web"), "Authorization", "Bearer "+jwt).wantBody("hi")
		logged(`"user":"ann"`)
		id := m.get(urlOf("web"), "Authorization", "Bearer secret4").wantError(403, "token_invalid").Header.Get("X-Request-Id")
		logged(id, `"project":"acme"`, `"error":"token_invalid","hop":"edge"`)

		m.do(m.newClient(true), m.request(http.MethodConnect, urlOf("secret2"), nil))
		logged(`"method":"CONNECT"`)
		_, in := m.send("web", "GET /?secret5 NONSENSE\r\n\r\n")
		logged(m.read(http.ReadResponse(in, nil)).Header.Get("X-Request-Id"), `"status":400,"error":"bad_request"`)

		m.send("open", "GET /page#secret7 HTTP/1.1\nHost: HOST\n\n")
		logged(`"path":"/page"`)

		raw := m.dialTLS("81-web." + testDomain)
		must(io.WriteString(raw, "ping\n"))
		m.ok(raw.CloseWrite())
		must(io.ReadAll(raw))
		logged(`"protocol":"tcp"`, `"bytes_in":5,"bytes_out":5`)

		logIn := func(user string) {
			conn := must(m.outside.DialContext(t.Context(), "tcp", gateway))
			defer conn.Close()
			config := &ssh.ClientConfig{User: user, Auth: []ssh.AuthMethod{ssh.PublicKeys(sshUser)}, HostKeyCallback: ssh.InsecureIgnoreHostKey()}
			if client, _, _, err := ssh.NewClientConn(conn, "", config); err == nil {
				_, _, err = client.SendRequest("ping", true, nil)
				m.ok(err)
			}
		}
		logIn("web")
		logged(`"user":"SHA256:`, `"protocol":"ssh","project":"acme","sandbox":"web","worker":"w1","port":22`, `"first_byte_ms"`)
		logIn("secret1")
		logged(`"protocol":"ssh"`, `"sandbox":"web"`)
		logIn("open+secret6")
		logged(`"protocol":"ssh","project":"acme","sandbox":"open"`, `"error":"token_invalid"`)

		all := string(must(json.Marshal(recent.Read(logring.Query{Limit: 100}, 0)))) + m.edge.accessLog.String()
		if strings.Contains(all, "secret") || strings.Contains(all, jwt[:20]) {
			t.Errorf("an entry holds a token:\n%s", all)
		}
	}, withGateway(&gateway), func(_ *mesh, cfg *edge.Config) {
		recent = logring.New(time.Now)
		cfg.Recent = recent
	})
}

func TestANameThatNoRowHasIsLoggedAsNoSandbox(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("daytona.test", "box", []int{2280}, private("key"))
		m.linkTo("secret1", "box", 0, time.Hour)
		for _, name := range []string{"box", "secret1", "secret2"} {
			m.get("https://daytona.test/toolbox/" + name + "/files?secret3")
		}
		m.publishCaller("caller", row{"network": "lab"})
		wantRefusal(t, "unknown_sandbox")(m.call("caller", "made-up"))

		m.eventually("all are logged", func() bool { return strings.Count(m.edge.accessLog.String(), "\n") >= 4 })
		all := m.edge.accessLog.String()
		for text, want := range map[string]int{"secret": 0, `"/toolbox/box/files"`: 1, `"/…/files"`: 2, `"app":`: 0, `"host":"made-up.internal"`: 1} {
			if strings.Count(all, text) != want {
				t.Errorf("want %s %d times in:\n%s", text, want, all)
			}
		}
	})
}
