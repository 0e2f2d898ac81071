package edge_test

import (
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	neturl "net/url"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/edge"
)

var base64URL = base64.RawURLEncoding.EncodeToString

// A signer is a project's own site.
type signer ed25519.PrivateKey

func (m *mesh) addSigner(project string) signer {
	public, key, _ := ed25519.GenerateKey(nil)
	m.sql("REPLACE INTO projects (name, jwt_keys, login_url) VALUES (?, ?, 'https://site.test/in?p=1')",
		project, fmt.Sprintf(`{"keys": [{"kty": "OKP", "crv": "Ed25519", "x": %q}]}`, base64URL(public)))
	return signer(key)
}

// sign makes a JWT for ann that lasts an hour, unless the claims say otherwise. A nil claim is left out.
func (s signer) sign(audience string, changes ...row) string {
	claims := row{"sub": "ann", "aud": audience, "exp": time.Now().Add(time.Hour).Unix()}
	for _, change := range changes {
		maps.Copy(claims, change)
	}
	maps.DeleteFunc(claims, func(_ string, value any) bool { return value == nil })
	signed := base64URL([]byte(`{"alg":"EdDSA"}`)) + "." + base64URL(must(json.Marshal(claims)))
	return signed + "." + base64URL(ed25519.Sign(ed25519.PrivateKey(s), []byte(signed)))
}

func (m *mesh) audienceOf(id string) string { return id + ":" + must(m.store.Reader().Row(id)).Life }

// saysWho answers with all that a request says of its caller.
func saysWho(w http.ResponseWriter, r *http.Request) {
	for name, values := range r.Header {
		if name := strings.ToLower(name); strings.HasSuffix(name, "user") || strings.HasSuffix(name, "from") || name == "authorization" {
			fmt.Fprint(w, values)
		}
	}
}

func TestAJWTOpensOnlyWhatItsProjectsKeyNames(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		acme, zed := m.addSigner("acme"), m.addSigner("zed")
		web := row{"project": "acme", "access": "private", "app": "shop"}
		m.publish("web", m.worker.serve(saysWho), web)
		earlier := m.audienceOf("web")
		m.sql("DELETE FROM sandboxes")
		m.publish("web", m.worker.serve(saysWho), web)
		aud, cursor := m.audienceOf("web"), m.store.Cursor()

		good := acme.sign(aud)
		for range 5 {
			m.get(urlOf("web"), "Authorization", "Bearer "+good, "X-Sandmesh-User", "root", "x_sandmesh.user", "root", "X-Sandmesh_From", "db").wantBody("[ann]")
		}
		if checks := m.edge.metric("jwt_checks_total", ""); checks != 1 || m.store.Cursor() != cursor {
			t.Errorf("five requests checked %v signatures, and wrote %d changes", checks, m.store.Cursor()-cursor)
		}
		m.get(urlOf("shop"), "X-Sandmesh-Token", acme.sign("app:acme:shop", row{"port": 80})).wantBody("[ann]")

		claims := strings.Split(good, ".")[1]
		for what, token := range map[string]string{
			"alg none":              base64URL([]byte(`{"alg":"none"}`)) + "." + claims + ".",
			"another project's key": zed.sign(aud),
			"another project's app": zed.sign("app:zed:shop"),
			"an earlier life":       acme.sign(earlier),
			"no exp":                acme.sign(aud, row{"exp": nil}),
			"expired":               acme.sign(aud, row{"exp": time.Now().Unix()}),
			"not yet good":          acme.sign(aud, row{"nbf": time.Now().Add(time.Hour).Unix()}),
			"another port":          acme.sign(aud, row{"port": 81}),
			"a line end in sub":     acme.sign(aud, row{"sub": "ann\r\nX: y"}),
		} {
			if r := m.get(urlOf("web"), "X-Sandmesh-Token", token); r.StatusCode != http.StatusForbidden {
				t.Errorf("%s gets %d", what, r.StatusCode)
			}
		}
		if ws, _ := m.tunnelTo(urlOf("web"), "sandmesh-tcp.v1", "X-Sandmesh-Token", good); ws != nil {
			t.Error("a JWT opens an HTTP port as a raw stream")
		}
	})
}

func TestNoTrailerNamesTheCaller(t *testing.T) {
	simulate(t, func(_ *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body) // the trailer follows it
			maps.DeleteFunc(r.Trailer, func(_ string, values []string) bool { return values == nil })
			fmt.Fprint(w, r.Trailer)
		}))
		r := m.request("POST", urlOf("web"), strings.NewReader("body"))
		r.Trailer = http.Header{"X-Sum": {"42"}, "X-Sandmesh-User": {"root"}, "X_sandmesh_user": {"root"}, "X.sandmesh.from": {"db"}}
		m.do(m.client2, r).wantBody("map[X-Sum:[42]]")
	})
}

func TestExplainSaysWhatIsWrongWithAJWT(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		acme, zed := m.addSigner("acme"), m.addSigner("zed")
		m.publish("web", m.worker.serve(saysWho), row{"project": "acme", "access": "private"})
		m.publish("bare", m.worker.serve(saysWho), row{"access": "private"})
		aud := m.audienceOf("web")
		for _, c := range []struct{ id, token, want string }{
			{"web", acme.sign(aud), "token opens it"},
			{"web", "plain", "token is refused"},
			{"web", acme.sign("web"), "its aud must be " + aud},
			{"web", acme.sign(aud, row{"exp": nil}), "it has no exp"},
			{"web", acme.sign(aud, row{"exp": 60}), "its exp was 1970-01-01T00:01:00Z"},
			{"web", acme.sign(aud, row{"nbf": 4102444800}), "its nbf is 2100-01-01T00:00:00Z"},
			{"web", acme.sign(aud, row{"port": 81}), "its port must be 80"},
			{"web", zed.sign(aud), "none of the jwt_keys of the project acme has signed it"},
			{"bare", acme.sign(m.audienceOf("bare")), "the project default has no jwt_keys"},
		} {
			var got string
			for _, step := range m.edge.Explain(t.Context(), must(neturl.Parse(urlOf(c.id)+"?sandmesh_token="+c.token))).Steps {
				if step.Name == "access" {
					got = step.Detail
				}
			}
			if !strings.HasSuffix(got, c.want) {
				t.Errorf("explain says %q, want %q", got, c.want)
			}
		}
	})
}

func TestAJWTOpensALargeApp(t *testing.T) {
	simulate(t, func(_ *testing.T, m *mesh) {
		site := m.addSigner("default")
		for i := range 20 {
			m.publish(fmt.Sprint("web", i), m.worker.serve(says(fmt.Sprint(i))), row{"access": "private", "app": "shop"})
		}
		m.get(urlOf("shop"), "X-Sandmesh-Token", site.sign("app:default:shop")).wantHeader("X-Sandmesh-Error")
		m.get(urlOf("shop"), "X-Sandmesh-Token", site.sign(m.audienceOf("web17"))).wantBody("17")
		m.get(urlOf("shop"), "X-Sandmesh-Token", site.sign("app:default:other")).wantError(403, "token_invalid")
	})
}

func TestOnlyAPageLoadThatALoginWouldHelpIsSentToIt(t *testing.T) {
	simulate(t, func(_ *testing.T, m *mesh) {
		site := m.addSigner("default")
		m.publish("web", m.worker.serve(saysWho), row{"access": "private"})
		const login = "https://site.test/in?p=1&port=80&return_to=%2Fa%3Fb%3Dc&sandbox=web"
		url, expired := urlOf("web")+"/a?b=c", site.sign(m.audienceOf("web"), row{"exp": 1})
		m.get(url, "Accept", "text/html").wantHeader("Location", login)
		m.get(url+"&sandmesh_token="+expired, "Accept", "text/html").wantHeader("Location", login)
		m.get(url, "Accept", "text/html", "Cookie", "__Host-sandmesh="+site.sign("web:earlier")).wantHeader("Location", login)
		m.get(url+"&sandmesh_token=wrong", "Accept", "text/html").wantHeader("X-Sandmesh-Error", "token_invalid")
		m.get(url).wantError(401, "token_required")
	})
}

// openEach opens a stream to the sandbox web in every protocol, with a token for each port.
func (m *mesh) openEach(gateway *string, tokenFor func(port int) string) (open []*openStream) {
	for _, p := range protocols(gateway) {
		open = append(open, p.open(m, fmt.Sprintf("%d-web.%s", p.port, testDomain), tokenFor(p.port), byToken))
	}
	return open
}

func withGateway(addr *string) option {
	return func(m *mesh, cfg *edge.Config) {
		host, ip := m.newHost()
		cfg.SSH, _ = m.listen(host, ip, 22)
		*addr = cfg.SSH.Addr().String()
	}
}

func TestAJWTsStreamsEndAtItsExpiryOrWithItsKey(t *testing.T) {
	var gateway string
	simulate(t, func(_ *testing.T, m *mesh) {
		site := m.addSigner("default")
		others := m.openAll(protocols(&gateway), "web", byToken)
		lasting := func(d time.Duration) []*openStream {
			return m.openEach(&gateway, func(port int) string {
				return site.sign(m.audienceOf("web"), row{"port": port, "exp": time.Now().Add(d).Unix()})
			})
		}
		short, long := lasting(10*time.Second), lasting(time.Hour)
		time.Sleep(11 * time.Second)
		m.wantCut(short...)
		m.wantOpen(long...)
		m.addSigner("default")
		m.wantCut(long...)
		m.wantOpen(others...)
	}, withGateway(&gateway))
}

func TestAllowFromHoldsInEveryProtocolAndOutlastsAReplace(t *testing.T) {
	var gateway string
	simulate(t, func(t *testing.T, m *mesh) {
		open := m.openAll(protocols(&gateway), "web", byToken)
		m.sql(`UPDATE sandboxes SET allow_from = '["10.0.0.1", "2001:db8::/32"]'`)
		m.wantOpen(open...)
		m.sql(`UPDATE sandboxes SET allow_from = '["198.51.100.0/24"]'`)
		m.wantCut(open...)

		m.publish("web", m.worker.serve(says("hello")))
		m.get(urlOf("web"), "X-Forwarded-For", "198.51.100.7").wantError(403, "address_not_allowed")
		m.publish("web", 0, tcpPort(m.worker.serveConns(func(conn net.Conn) { _, _ = io.WriteString(conn, "hello") })))
		if _, err := m.dialTLS(hostOf("web")).Read(make([]byte, 1)); err == nil {
			t.Error("a tcp port answers")
		}
		m.publish("web", 0, private("secret"), row{"ports": ports(m.worker.serveConns(agreesToAll), `"protocol": "ssh"`)})
		config := &ssh.ClientConfig{User: "secret", HostKeyCallback: ssh.InsecureIgnoreHostKey()}
		if _, _, _, err := ssh.NewClientConn(must(m.outside.DialContext(t.Context(), "tcp", gateway)), "", config); err == nil {
			t.Error("the gateway admits")
		}
	}, withGateway(&gateway))
}

func TestRestrictionsSeeTheClientBehindATrustedProxy(t *testing.T) {
	simulate(t, func(_ *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hello")), private("secret"), row{"allow_from": `["198.51.100.0/24"]`, "rate_limit": 2})
		visit := func(from, token string) reply {
			return m.get(urlOf("web"), "X-Forwarded-For", from, "X-Sandmesh-Token", token)
		}
		for range 2 {
			// Those who are refused use none of the rate.
			visit("198.51.100.7, 203.0.113.9", "secret").wantError(403, "address_not_allowed")
			visit("198.51.100.7", "wrong").wantError(403, "token_invalid")
			visit("198.51.100.7", "secret").wantBody("hello")
			visit("198.51.100.8", "secret").wantBody("hello")
			visit("198.51.100.7", "secret").wantError(429, "rate_limited").wantHeader("Retry-After", "1")
			time.Sleep(time.Second)
			m.publish("web", m.worker.serve(says("hello")), private("secret"))
		}
	}, func(_ *mesh, cfg *edge.Config) {
		cfg.TrustedProxies = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}
	})
}
