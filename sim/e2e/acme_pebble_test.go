package e2e

import (
	"crypto/x509"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"
)

// A pebble is Let's Encrypt's test CA, with the little of the internet that it
// needs: a resolver, and ports 80 and 443 of every host. A test chooses the edge
// that each leads to, or none.
type pebble struct {
	settings           map[string]string // for an edge
	roots              *x509.CertPool    // of the certificates it issues
	orders, rollovers  atomic.Int32
	dns, http, tlsALPN atomic.Value // addresses
}

func newPebble(t *testing.T, certificateLife time.Duration, needsEAB bool) *pebble {
	// Not t.Setenv, which parallel tests may not call. Only Pebble reads these.
	check(t, os.Setenv("PEBBLE_VA_NOSLEEP", "1"))
	check(t, os.Setenv("PEBBLE_AUTHZREUSE", "0"))
	p := &pebble{roots: x509.NewCertPool()}
	quiet, store := log.New(io.Discard, "", 0), db.NewMemoryStore()
	issuer := ca.New(quiet, store, "", "ecdsa", 0, 1, map[string]ca.Profile{"default": {ValidityPeriod: uint64(certificateLife.Seconds())}})
	validator := va.New(quiet, relayTo(t, &p.http), relayTo(t, &p.tlsALPN), false, p.resolver(t), store)
	const eabKeyID, eabKey = "customer-1", "YSBrZXkgb2YgdGhpcnR5LXR3byBieXRlcyBvciBtb3JlID8_Pw"
	check(t, store.AddExternalAccountKeyByID(eabKeyID, eabKey))
	front := wfe.New(quiet, store, validator, issuer, []string{"pebble.test"}, false, needsEAB, 1, 1)
	handler := front.Handler()
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// An order is counted by its answer, since some requests are refused for their nonce.
		handler.ServeHTTP(w, r)
		if r.URL.Path == "/order-plz" && w.Header().Get("Location") != "" {
			p.orders.Add(1)
		}
		if r.URL.Path == "/rollover-account-key" && !strings.Contains(w.Header().Get("Content-Type"), "problem") {
			p.rollovers.Add(1)
		}
	}))
	t.Cleanup(server.Close)

	p.roots.AddCert(issuer.GetRootCert(0).Cert)
	caFile := filepath.Join(t.TempDir(), "pebble.pem")
	check(t, os.WriteFile(caFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	p.settings = map[string]string{"acme.directory": server.URL + wfe.DirectoryPath, "acme.email": "ops@example.com", "acme.ca_file": caFile}
	if needsEAB {
		p.settings["acme.eab_key_id"], p.settings["acme.eab_key_file"] = eabKeyID, filepath.Join(t.TempDir(), "eab.key")
		check(t, os.WriteFile(p.settings["acme.eab_key_file"], []byte(eabKey+"==\r\n"), 0o600))
	}
	return p
}

// resolver puts every host at 127.0.0.1, and follows a delegation to an edge for TXT records.
func (p *pebble) resolver(t *testing.T) string {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { ln.Close() })
	server := &dns.Server{Listener: ln, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		switch q := query.Question[0]; q.Qtype {
		case dns.TypeA:
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: net.IPv4(127, 0, 0, 1)}}
		case dns.TypeTXT:
			if edge, _ := p.dns.Load().(string); edge != "" {
				if answer, _, err := (&dns.Client{Timeout: patience}).Exchange(query, edge); err == nil {
					reply = answer
				}
			}
		}
		_ = w.WriteMsg(reply) // a lost answer fails the order
	})}
	go func() { _ = server.ActivateAndServe() }() // ends at Close
	return ln.Addr().String()
}

// relayTo passes connections to the address that the target holds at the time, and returns its own port.
func relayTo(t *testing.T, target *atomic.Value) int {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { ln.Close() })
	go func() {
		for {
			near, err := ln.Accept()
			if err != nil {
				return
			}
			go func() {
				defer near.Close()
				addr, _ := target.Load().(string)
				if addr == "" {
					return
				}
				far, err := net.Dial("tcp", addr)
				if err != nil {
					return
				}
				go func() { _, _ = io.Copy(far, near); far.Close() }()
				_, _ = io.Copy(near, far)
			}()
		}
	}()
	return ln.Addr().(*net.TCPAddr).Port
}
