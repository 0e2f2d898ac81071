package dashboard

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

const markup = `<b id=bold>bold</b>`

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// filled returns a catalog of sandboxes box-1 and up. Each tenth is on w0, and box-7 has markup for a label.
func filled(t testing.TB, rows int) *catalog.Reader {
	authority, err := identity.NewAuthority()
	check(t, err)
	self, err := authority.Enrol(identity.Grant{Name: "n1", Roles: identity.Control})
	check(t, err)
	store, err := catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true})
	check(t, err)
	t.Cleanup(func() { store.Close() })
	_, err = store.Update(t.Context(), func(tx *catalog.Tx) error {
		err := tx.PutDomain(catalog.Domain{Name: "mesh.test"})
		for i := 1; i <= rows && err == nil; i++ {
			row := catalog.SandboxRow{
				ID: fmt.Sprint("box-", i), Worker: fmt.Sprint("w", i%10), State: "paused", Ports: "[80]", TokenSHA256: strings.Repeat("5ec2e7", 11)[:64],
			}
			if i == 7 {
				row.Labels = `{"note": "` + markup + `"}`
			}
			_, err = tx.PutSandbox(row)
		}
		return err
	})
	check(t, err)
	return store.Reader()
}

// edgeErrors stands in for an edge's metrics.
func edgeErrors() (*prometheus.CounterVec, func(context.Context) ([]*dto.MetricFamily, error)) {
	counter := prometheus.NewCounterVec(prometheus.CounterOpts{Name: errorsMetric}, []string{"code"})
	registry := prometheus.NewRegistry()
	registry.MustRegister(counter)
	return counter, func(context.Context) ([]*dto.MetricFamily, error) { return registry.Gather() }
}

// signedIn returns a dashboard whose node has a key, and takes no API key.
func signedIn(config Config) *Dashboard {
	config.Key, config.Now = identity.NewPrivateKey(), time.Now
	config.RequireKey = func(http.Handler) http.Handler { return http.NotFoundHandler() }
	return New(config)
}

func tokenOf(d *Dashboard) string { return NewSignIn(d.config.Key, netip.AddrPort{}, time.Now()).Token }

func get(d *Dashboard, url string) (int, string) {
	r := httptest.NewRequest(http.MethodGet, url, nil)
	r.Header.Set("Authorization", "Bearer "+tokenOf(d))
	r = r.WithContext(context.WithValue(r.Context(), http.LocalAddrContextKey, &net.TCPAddr{IP: net.ParseIP("192.0.2.1"), Port: 7900}))
	w := httptest.NewRecorder()
	d.ServeHTTP(w, r)
	return w.Code, w.Body.String()
}

func TestForeignHostIsRefused(t *testing.T) {
	d := signedIn(Config{Reader: filled(t, 1), Hosts: []string{"admin.example"}})
	for host, want := range map[string]int{
		"localhost:7900": 200, "LOCALHOST.": 200, "127.0.0.1:7900": 200, "[::1]:7900": 200, "[::1]": 200, "192.0.2.1:7900": 200, "Admin.example:7900": 200,
		"other.example": 403, "localhost.other.example": 403, "127.0.0.1.other.example": 403, "80-web.sandmesh.localhost:7900": 403, "192.0.2.2": 403,
	} {
		for _, path := range []string{"/", "/dashboard/sandboxes"} {
			if status, _ := get(d, "http://"+host+path); status != want {
				t.Errorf("%s%s = %d, want %d", host, path, status, want)
			}
		}
	}
}

func FuzzToken(f *testing.F) {
	key, now := identity.NewPrivateKey(), time.Now()
	f.Add(NewSignIn(identity.NewPrivateKey(), netip.AddrPort{}, now).Token)
	f.Add(NewSignIn(key, netip.AddrPort{}, now.Add(-signInLife)).Token)
	f.Add(tokenPrefix)
	f.Fuzz(func(t *testing.T, token string) {
		if isGood(token, key.Public(), now) {
			t.Errorf("%q was taken", token)
		}
	})
}

func TestSearchFindsABoundedPageAndNoSecret(t *testing.T) {
	d := signedIn(Config{Reader: filled(t, 60)})
	for query, want := range map[string]int{
		"": pageSize, "after=box-6": 4, "q=X-5": 11, "q=worker:w0": 6, "q=worker:w0+x-5": 1, "q=label:note": 1, "q=note=other": 0, "q=%25": 0,
	} {
		_, body := get(d, "http://localhost/dashboard/sandboxes?"+query)
		if got := strings.Count(body, `"id":`); got != want {
			t.Errorf("?%s finds %d sandboxes, want %d", query, got, want)
		}
		if strings.Contains(body, "5ec2e7") {
			t.Errorf("?%s shows a token's hash", query)
		}
	}
}

func TestErrorsAgeOutAndSurviveARestartOfTheEdge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counter, scrape := edgeErrors()
		counter.WithLabelValues("paused").Add(1000) // before this node started
		d := New(Config{EdgeMetrics: scrape})
		go d.Run(t.Context()) //nolint:errcheck // it cannot fail
		after := func(wait time.Duration, want string) {
			t.Helper()
			time.Sleep(wait)
			got := ""
			for _, c := range d.errors.recent() {
				got += fmt.Sprintf("%s=%d ", c.Code, c.Count)
			}
			if got != want {
				t.Errorf("recent errors are %q, want %q", got, want)
			}
		}
		after(time.Second, "")
		counter.WithLabelValues("paused").Add(3)
		counter.WithLabelValues("port_closed").Add(5)
		after(10*time.Minute, "port_closed=5 paused=3 ")
		counter.Reset()
		counter.WithLabelValues("paused").Add(4)
		after(time.Minute, "paused=7 port_closed=5 ")
		after(6*time.Minute, "paused=4 ")
		after(time.Hour, "")
	})
}

func TestPageRendersInChromiumAndLabelsStayText(t *testing.T) {
	chromium := testenv.Program(t, "chromium")
	counter, scrape := edgeErrors()
	d := signedIn(Config{
		Reader: filled(t, 20), EdgeMetrics: scrape,
		Status: func(context.Context) client.Status {
			return client.Status{Name: "n1", Services: []client.Service{{Name: "edge", Detail: "it is tired"}}}
		},
		Nodes: func(context.Context) ([]client.Node, error) {
			return []client.Node{
				{Name: "near", Region: "ams", Roles: []string{"worker"}, Status: "up", RTTMillis: 12.34, Lag: 1234, LagAgeMillis: new(int64(5))},
				{Name: "far", Region: markup, Roles: []string{"edge"}, Status: "down"},
			}, nil
		},
	})
	d.sampleErrors(t.Context())
	counter.WithLabelValues("port_closed").Add(42)
	server := httptest.NewServer(d)
	defer server.Close()

	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	open := func(path string) string {
		browser := exec.CommandContext(ctx, chromium, "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--user-data-dir="+t.TempDir(),
			"--no-proxy-server", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
			"--virtual-time-budget=1000", "--dump-dom", server.URL+path)
		browser.Stderr = io.Discard
		out, err := browser.Output()
		check(t, err)
		return string(out)
	}
	if page := open("/"); !strings.Contains(page, `<form id="sign-in">`) || strings.Contains(page, ">box-") {
		t.Errorf("without a sign-in the page is:\n%s", page)
	}
	page := open("/?q=7#token=" + tokenOf(d))
	const asText = "&lt;b id=bold&gt;bold&lt;/b&gt;"
	for _, want := range []string{
		"edge is not ready: it is tired", ">12.3 ms<", ">lag 1,234<", ">down<", "<h3>" + asText,
		"<code>port_closed</code><b>42</b>", ">box-7<", ">box-17<", `href="https://80-box-7.mesh.test"`, ">note=" + asText + "<",
	} {
		if !strings.Contains(page, want) {
			t.Errorf("the page lacks %s", want)
		}
	}
	if strings.Contains(page, `<b id="bold">`) || strings.Contains(page, ">box-8<") || t.Failed() {
		t.Errorf("the page is:\n%s", page)
	}
}

func BenchmarkRefreshWith100000Sandboxes(b *testing.B) {
	d := signedIn(Config{Reader: filled(b, 100_000)})
	for _, query := range []string{"", "q=99999", "q=worker:w3", "q=label:note"} {
		b.Run(query, func(b *testing.B) {
			for b.Loop() {
				if status, body := get(d, "http://localhost/dashboard/sandboxes?"+query); !strings.Contains(body, "box-") {
					b.Fatal(status, body)
				}
			}
		})
	}
}
