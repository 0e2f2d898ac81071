package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	wildcard   = "*." + rig.Domain
	anySandbox = "80-web." + rig.Domain
)

// acmeEdge describes an edge on loopback that serves DNS and plain HTTP. With a CA it also orders.
func (m *mesh) acmeEdge(name string, ca *pebble) rig.NodeSpec {
	local := func() string { return "127.0.0.1:" + strconv.Itoa(m.FreePort()) }
	set := map[string]string{"edge.dns": local(), "edge.http": local()}
	if ca != nil {
		maps.Copy(set, ca.settings)
	}
	return rig.NodeSpec{Name: name, Region: name, Roles: "edge", Set: set}
}

// servedSerial returns the serial number of the certificate that all the edges serve for a name, if the roots trust it.
func servedSerial(name string, roots *x509.CertPool, edges ...*member) (serial string, err error) {
	for _, e := range edges {
		conn, err := tls.DialWithDialer(&net.Dialer{Timeout: patience}, "tcp", e.ListenAddr("edge.https"), &tls.Config{ServerName: name, RootCAs: roots})
		if err != nil {
			return "", fmt.Errorf("%s on %s: %w", name, e.Name, err)
		}
		own := conn.ConnectionState().PeerCertificates[0].SerialNumber.Text(16)
		conn.Close()
		if serial != "" && own != serial {
			return "", fmt.Errorf("%s serves another certificate for %s than %s", e.Name, name, edges[0].Name)
		}
		serial = own
	}
	return serial, nil
}

// awaitSerial waits until the edges agree on a certificate other than the old one.
func awaitSerial(t *testing.T, name string, roots *x509.CertPool, old string, edges ...*member) (serial string) {
	t.Helper()
	eventually(t, func() (err error) {
		time.Sleep(100 * time.Millisecond) // handshakes are dear
		if serial, err = servedSerial(name, roots, edges...); err == nil && serial == old {
			return fmt.Errorf("%s still has certificate %s", name, old)
		}
		return err
	})
	return serial
}

// listed waits until `cert ls` shows a name in the wanted way.
func (m *mesh) listed(n *member, name string, wanted func(certadmin.Certificate) bool) (found certadmin.Certificate) {
	m.t.Helper()
	eventually(m.t, func() error {
		var list []certadmin.Certificate
		check(m.t, json.Unmarshal([]byte(m.sandmesh(n, "cert", "ls", "--json")), &list))
		for _, found = range list {
			if found.Name == name && wanted(found) {
				return nil
			}
		}
		time.Sleep(200 * time.Millisecond)
		return fmt.Errorf("cert ls: %s is not as wanted in %+v", name, list)
	})
	return found
}

func (m *mesh) refuses(n *member, text string, args ...string) {
	m.t.Helper()
	if _, err := n.Sandmesh(m.t.Context(), args...); err == nil || !strings.Contains(err.Error(), text) {
		m.t.Fatalf("sandmesh %s: want a failure with %q, got %v", strings.Join(args, " "), text, err)
	}
}

func TestACMEWildcardRenewsWhileItsFirstIssuerIsDead(t *testing.T) {
	t.Parallel()
	ca := newPebble(t, 20*time.Second, false)
	m := onLoopback(t)
	witness := m.add(m.acmeEdge("witness", nil)) // answers every challenge, and never orders
	ca.dns.Store(witness.ListenAddr("edge.dns"))
	issuers := map[string]*member{"ams": m.add(m.acmeEdge("ams", ca)), "sjc": m.add(m.acmeEdge("sjc", ca))}

	awaitSerial(t, anySandbox, ca.roots, "", witness, issuers["ams"], issuers["sjc"])
	first := m.listed(witness, wildcard, func(c certadmin.Certificate) bool { return issuers[c.OrderedBy] != nil })
	issuers[first.OrderedBy].process[""].Kill()
	delete(issuers, first.OrderedBy)

	for name, survivor := range issuers {
		m.listed(witness, wildcard, func(c certadmin.Certificate) bool { return c.OrderedBy == name && c.LastError == "" })
		awaitSerial(t, anySandbox, ca.roots, first.Serial, witness, survivor)
	}
}

func TestACMEFromRowsToCertificates(t *testing.T) {
	t.Parallel()
	ca := newPebble(t, 90*24*time.Hour, false)
	m := onLoopback(t)
	witness := m.add(m.acmeEdge("witness", nil))
	worker := m.add(rig.NodeSpec{Name: "worker", Region: "ams", Roles: "worker"})
	ca.dns.Store(witness.ListenAddr("edge.dns"))
	edges := []*member{witness, m.add(m.acmeEdge("ams", ca)), m.add(m.acmeEdge("sjc", ca))}
	m.publish(worker, "web", says("hello"))

	// Two edges may order, and one does, once. Names in no row cause no order.
	serial := awaitSerial(t, anySandbox, ca.roots, "", edges...)
	awaitSerial(t, rig.Domain, ca.roots, "", edges...)
	if _, err := servedSerial("stranger.example.org", ca.roots, edges[1]); err == nil {
		t.Error("a name in no row has a certificate")
	}
	m.refuses(witness, "add its row first", "cert", "renew", "stranger.example.org")
	m.sandmesh(worker, "sql", "INSERT INTO hosts (name, sandbox, port) VALUES ('covered."+rig.Domain+"', 'web', 80)")

	// A custom host needs one row, by either challenge, answered by an edge that did not order.
	ca.http.Store(witness.ListenAddr("edge.http"))
	m.sandmesh(worker, "sql", "INSERT INTO hosts (name, sandbox, port) VALUES ('by-http.example.org', 'web', 80)")
	awaitSerial(t, "by-http.example.org", ca.roots, "", edges...)
	if n := ca.orders.Load(); n < 2 || n > 3 {
		t.Errorf("%d orders, want one for the wildcard and one for each kind of challenge tried", n)
	}
	ca.http.Store("")
	ca.tlsALPN.Store(witness.ListenAddr("edge.https"))
	m.sandmesh(worker, "sql", "INSERT INTO hosts (name, sandbox, port) VALUES ('by-alpn.example.org', 'web', 80)")
	awaitSerial(t, "by-alpn.example.org", ca.roots, "", edges...)
	client := m.client(edges[2])
	client.Transport.(*http.Transport).TLSClientConfig.RootCAs = ca.roots
	check(t, answers(client, "https://by-alpn.example.org", http.StatusOK, "hello"))

	// An edge that joins later serves the same wildcard, while a worker cannot touch its key.
	edges = append(edges, m.add(m.acmeEdge("late", nil)))
	if got := awaitSerial(t, anySandbox, ca.roots, "", edges...); got != serial {
		t.Errorf("the wildcard was ordered again: %s, then %s", serial, got)
	}
	m.refuses(worker, "only edge and control nodes", "cert", "renew")

	// A failed renewal keeps the old certificate and says why; the next need not wait for the backoff.
	ca.dns.Store("")
	m.refuses(witness, "_acme-challenge", "cert", "renew", rig.Domain)
	m.listed(worker, wildcard, func(c certadmin.Certificate) bool { return c.LastError != "" && c.Serial == serial })
	if got, err := servedSerial(anySandbox, ca.roots, edges...); got != serial {
		t.Errorf("after a failed order the edges serve %s: %v", got, err)
	}
	ca.dns.Store(witness.ListenAddr("edge.dns"))
	m.sandmesh(witness, "cert", "renew", wildcard)
	awaitSerial(t, anySandbox, ca.roots, serial, edges...)
}

func TestExternalAccountGetsANewKeyOnceAnEdgeIsRemoved(t *testing.T) {
	t.Parallel()
	ca := newPebble(t, 90*24*time.Hour, true)
	m := onLoopback(t)
	spec := m.acmeEdge("ams", ca)
	ca.dns.Store(spec.Set["edge.dns"])
	ams := m.add(spec)
	m.add(rig.NodeSpec{Name: "stolen", Region: "ams", Roles: "edge"})
	serial := awaitSerial(t, anySandbox, ca.roots, "", ams)

	// An edge without edge.dns is no name server.
	m.sandmesh(ams, "drain", "stolen") // returns once ams acts on that member's row
	reply, _, err := (&dns.Client{Timeout: patience}).Exchange(new(dns.Msg).SetQuestion(rig.Domain+".", dns.TypeNS), ams.ListenAddr("edge.dns"))
	check(t, err)
	if len(reply.Answer) != 1 {
		t.Errorf("the name servers are %v", reply.Answer)
	}

	m.sandmesh(ams, "nodes", "rm", "stolen")
	for range 2 {
		m.sandmesh(ams, "cert", "renew")
		serial = awaitSerial(t, anySandbox, ca.roots, serial, ams)
	}
	if n := ca.rollovers.Load(); n != 1 {
		t.Errorf("the account's key was replaced %d times", n)
	}
}

func TestImportedCertificateReachesEveryEdge(t *testing.T) {
	m := onLoopback(t)
	ams, sjc := m.add(m.acmeEdge("ams", nil)), m.add(m.acmeEdge("sjc", nil))
	own, err := ams.Roots()
	check(t, err)

	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{DNSNames: []string{wildcard}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour)}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	save := func(label string, der []byte) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		check(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der}), 0o600))
		return path
	}
	certFile, keyFile := save("CERTIFICATE", certDER), save("PRIVATE KEY", keyDER)
	cert, err := x509.ParseCertificate(certDER)
	check(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(cert)

	m.refuses(sjc, "no private key", "cert", "import", certFile)
	m.sandmesh(sjc, "cert", "import", keyFile, certFile)
	awaitSerial(t, anySandbox, roots, "", ams, sjc)
	m.listed(ams, wildcard, func(c certadmin.Certificate) bool {
		return c.Source == "import" && c.Expires == cert.NotAfter.UnixMilli()
	})

	m.sandmesh(ams, "cert", "rm", wildcard)
	awaitSerial(t, anySandbox, own, "", sjc)
	m.refuses(ams, "no certificate is stored", "cert", "rm", wildcard)

	gateway := m.sandmesh(ams, "cert", "ssh-key")
	if !strings.HasPrefix(gateway, "ssh-ed25519 ") || m.sandmesh(sjc, "cert", "ssh-key") != gateway {
		t.Errorf("the edges disagree about the gateway key %q", gateway)
	}
}
