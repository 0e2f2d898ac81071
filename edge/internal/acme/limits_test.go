package acme

import (
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/internal/certs"
	"github.com/sandmesh/sandmesh/edge/internal/sealed"
)

// A busyCA gives advice, and refuses every order for a day.
type busyCA struct {
	mu      sync.Mutex
	renewAt time.Time
	orders  []string // their payloads
}

func (ca *busyCA) RoundTrip(r *http.Request) (*http.Response, error) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	w := httptest.NewRecorder()
	w.Header().Set("Replay-Nonce", "nonce")
	w.Header().Set("Content-Type", "application/json")
	switch route, _, _ := strings.Cut(r.URL.Path[1:], "/"); route {
	case "dir":
		fmt.Fprintf(w, `{"newNonce": "%s/nonce", "newAccount": "%[1]s/account", "newOrder": "%[1]s/order", "renewalInfo": "%[1]s/advice"}`, "https://"+r.URL.Host)
	case "account":
		w.Header().Set("Location", r.URL.String())
		fmt.Fprint(w, `{"status": "valid"}`)
	case "advice":
		w.Header().Set("Retry-After", "7200")
		fmt.Fprintf(w, `{"suggestedWindow": {"start": %q, "end": %q}}`, ca.renewAt.Format(time.RFC3339), ca.renewAt.Add(time.Minute).Format(time.RFC3339))
	case "order":
		var signed struct{ Payload string }
		if err := json.NewDecoder(r.Body).Decode(&signed); err != nil {
			return nil, err
		}
		ca.orders = append(ca.orders, string(must(base64.RawURLEncoding.DecodeString(signed.Payload))))
		w.Header().Set("Content-Type", "application/problem+json")
		w.Header().Set("Retry-After", "86400")
		w.WriteHeader(http.StatusTooManyRequests)
		fmt.Fprint(w, `{"type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many"}`)
	}
	return w.Result(), nil
}

// ordersAfter lets time pass, and returns the orders so far.
func (ca *busyCA) ordersAfter(d time.Duration) []string {
	time.Sleep(d)
	synctest.Wait()
	ca.mu.Lock()
	defer ca.mu.Unlock()
	return ca.orders
}

func (m *mesh) put(record catalog.Record, err error) {
	if err := errors.Join(err, m.store.PutRecord(m.t.Context(), record)); err != nil {
		m.t.Fatal(err)
	}
}

func TestRetryAfterIsObeyedAndTheCauseStays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, ca := newMesh(t, "a"), new(busyCA)
		m.sql("INSERT INTO domains (name) VALUES ('mesh.test')")
		before := Attempt{}.failed(errors.New("validation failed"))
		before.At = time.Now()
		m.put(sealed.Plain(catalog.CertRecord, attemptPrefix+"*.mesh.test", before))
		m.ca = ca
		m.run("a")
		if inADay, later := len(ca.ordersAfter(24*time.Hour)), len(ca.ordersAfter(time.Hour)); inADay != 1 || later != 2 {
			t.Errorf("%d orders within the CA's day, and %d after it", inADay, later)
		}
		if got := must(ReadState(m.store.Reader(), "*.mesh.test")).Attempt.Error; !strings.HasPrefix(got, "validation failed; since then") || strings.Count(got, "too many") != 1 {
			t.Errorf("the last error is %q", got)
		}
	})
}

func TestRevokedCertificateIsReplacedOnTheCAsAdvice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, ca := newMesh(t, "a"), &busyCA{renewAt: time.Now().Add(3 * 24 * time.Hour)}
		m.sql("INSERT INTO domains (name) VALUES ('mesh.test')")
		key, template := must(certs.NewKey()), &x509.Certificate{NotBefore: time.Now(), NotAfter: time.Now().Add(6 * 24 * time.Hour)}
		leaf := must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))))
		m.put(certs.NewPublic(certs.ACME, []*x509.Certificate{leaf}).Record(vault.Founding(m.self), "*.mesh.test", key))
		m.put(sealed.Plain(catalog.CertRecord, attemptPrefix+"*.mesh.test", Attempt{At: time.Now()}))
		m.ca = ca
		m.run("a")
		orders := ca.ordersAfter(24 * time.Hour)
		if due := must(ReadState(m.store.Reader(), "*.mesh.test")).Due(time.Now()); len(orders) != 0 || due.Sub(ca.renewAt).Abs() > time.Minute {
			t.Fatalf("the CA advised %v; the order is due %v, and these were made: %v", ca.renewAt, due, orders)
		}
		if !certs.OverdueAt(leaf).After(certs.LatestRenewal(leaf)) {
			t.Error("a certificate of six days is overdue before its renewal")
		}

		ca.mu.Lock()
		ca.renewAt = time.Now().Add(-time.Hour)
		ca.mu.Unlock()
		if orders := ca.ordersAfter(2*time.Hour + time.Minute); len(orders) != 1 || !strings.Contains(orders[0], `"replaces"`) {
			t.Errorf("after the revocation, the orders are %v", orders)
		}
	})
}

func TestHostThatNeverValidatesStaysUnderFiveFailuresAnHour(t *testing.T) {
	var state State
	var failures []time.Time
	for now := time.Now(); len(failures) < 50; now = state.Due(now) {
		for range challengeKinds("shop.example.org", state, true) {
			failures = append(failures, now)
			if len(failures) >= 5 && now.Sub(failures[len(failures)-5]) <= time.Hour {
				t.Fatalf("five failures within an hour: %v", failures)
			}
		}
		state.Attempt = state.Attempt.failed(errors.New("validation failed"))
		state.Attempt.At = now
	}
}

func FuzzRetryAfter(f *testing.F) {
	f.Add("120")
	f.Add("Fri, 31 Dec 2999 23:59:59 GMT")
	f.Fuzz(func(t *testing.T, value string) {
		if wait := parseRetryAfter(value, time.Now()); wait < 0 || wait > maxRetryAfter {
			t.Errorf("%q is %v", value, wait)
		}
	})
}
