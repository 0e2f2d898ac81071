package dashboard

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

const markup = `<b id=bold>bold</b>`

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// filled returns a catalog of sandboxes box-1 and up. Each tenth is on w0, and box-7 has markup for a label.
func filled(t testing.TB, rows int) *catalog.Store {
	authority, err := identity.NewAuthority()
	check(t, err)
	self, err := authority.Enrol(identity.Grant{Name: "n1", Roles: identity.Control | identity.Worker})
	check(t, err)
	store, err := catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true})
	check(t, err)
	t.Cleanup(func() { store.Close() })
	check(t, store.SetNodeInfo(t.Context(), catalog.NodeInfo{Region: "ams", Advertise: netip.MustParseAddr("192.0.2.1"), Level: catalog.TopLevel}))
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
	return store
}

func put(t testing.TB, store *catalog.Store, rows ...catalog.SandboxRow) {
	t.Helper()
	for _, row := range rows {
		_, err := store.Update(t.Context(), func(tx *catalog.Tx) error {
			_, err := tx.PutSandbox(row)
			return err
		})
		check(t, err)
	}
}

// signedIn returns a dashboard whose node has a key, and takes no API key.
func signedIn(config Config) *Dashboard {
	config.Key, config.Now = identity.NewPrivateKey(), time.Now
	if config.Live == nil {
		config.Live = func(string) bool { return true }
	}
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
	d := signedIn(Config{Reader: filled(t, 1).Reader(), Hosts: []string{"admin.example"}})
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

func list(t *testing.T, d *Dashboard, query string) (page sandboxPage) {
	t.Helper()
	status, body := get(d, "http://localhost/dashboard/sandboxes?"+query)
	if status != http.StatusOK || strings.Contains(body, "5ec2e7") {
		t.Fatalf("?%s fails, or shows a token's hash: %s", query, body)
	}
	check(t, json.Unmarshal([]byte(body), &page))
	return page
}

func execute(t *testing.T, store *catalog.Store, statements ...string) {
	t.Helper()
	for _, sql := range statements {
		_, err := store.Exec(t.Context(), catalog.Statement{SQL: sql})
		check(t, err)
	}
}

func TestSearchFindsTheRightRowsAndCountsThem(t *testing.T) {
	store := filled(t, 60)
	execute(t, store,
		`UPDATE sandboxes SET labels = '{"team": "red", "tier": 1}', app = 'shop' WHERE id IN ('box-1', 'box-2')`,
		`UPDATE sandboxes SET labels = '{"team": "red", "tier": 2, "owner": "Ann Lee", "repo": "https://git.example/a"}' WHERE id = 'box-3'`,
		`UPDATE sandboxes SET labels = '{"team": "blue", "tier": 1, "owner": "Ann"}' WHERE id = 'box-4'`,
		`INSERT INTO hosts (name, sandbox, port) VALUES ('www.example.test', 'box-5', 80)`)
	d := signedIn(Config{Reader: store.Reader()})
	for text, want := range map[string]string{
		"worker:w0 X-5": "box-50", "x-5 8": "box-58", "label:note": "box-7", "note=other": "", "%": "", "project:other": "",
		"team=red tier=1": "box-1 box-2", "tier=1 team=blue": "box-4", "team=red x-2": "box-2", "repo=https://git.example/a": "box-3",
		"owner=Ann": "box-4", "owner=Ann Lee": "box-3", `owner="Ann Lee" tier=2`: "box-3", "owner=Ann Lee tier=1": "",
		"https://80-box-1.mesh.test:8443/a?b=c": "box-1", "80-BOX-1.mesh.test": "box-1", "https://box-6.mesh.test": "box-6",
		"http://80-shop.mesh.test": "box-1 box-2", "https://www.example.test/": "box-5", "https://80-nobody.mesh.test": "", "https://": "",
	} {
		page := list(t, d, "q="+url.QueryEscape(text))
		var ids []string
		for _, s := range page.Sandboxes {
			ids = append(ids, s.ID)
		}
		if got := strings.Join(ids, " "); got != want || page.Matches != int64(len(ids)) {
			t.Errorf("%q finds %q and counts %d, want %q", text, got, page.Matches, want)
		}
	}
	for query, want := range map[string]int{"": pageSize, "q=box": pageSize, "after=box-6": 4, "q=box&after=box-6": 4} {
		if page := list(t, d, query); len(page.Sandboxes) != want || page.Matches != 60 {
			t.Errorf("?%s shows %d of %d, want %d of 60", query, len(page.Sandboxes), page.Matches, want)
		}
	}
}

func FuzzSearch(f *testing.F) {
	for _, seed := range []string{`a="b c" d`, `label: x`, `"`, `label:a=b c worker:d e`, "://"} {
		f.Add(seed, true)
	}
	f.Fuzz(func(t *testing.T, text string, spaced bool) {
		if s := parseSearch(text, spaced); strings.Contains(strings.Join(append(s.labels, s.parts...), ""), `"`) {
			t.Errorf("%q is read as %+v", text, s)
		}
	})
}

func TestARowIsShownAsTheEdgesTreatIt(t *testing.T) {
	store := filled(t, 0)
	check(t, store.RaiseLevel(t.Context()))
	execute(t, store,
		`INSERT INTO domains (name, dialect) VALUES ('daytona.test', 'daytona'), ('dev.localhost', 'native')`,
		`INSERT INTO projects (name, allow_public) VALUES ('closed', 0)`)
	put(t, store,
		catalog.SandboxRow{ID: "a", Worker: "n1", Target: "10.0.0.1", Access: "public", AllPorts: true, Ports: `[80,
			{"port": 81, "access": "private"}, {"port": 82, "access": "internal"}, {"port": 22, "protocol": "ssh"}, {"port": 5432, "protocol": "tcp"}]`},
		catalog.SandboxRow{ID: "b", State: "paused", Access: "public", Ports: "[22222]", Domain: "daytona.test"},
		catalog.SandboxRow{ID: "c", State: "paused", Access: "public", Ports: "[80]", Project: "closed"},
		catalog.SandboxRow{ID: "d", Worker: "typo", Target: "10.0.0.2", Ports: "[80]", Domain: "dev.localhost"})
	d := signedIn(Config{Reader: store.Reader(), Live: func(string) bool { return false }, PlainPort: func() uint16 { return 8080 }})
	var got []string
	for _, s := range list(t, d, "").Sandboxes {
		got = append(got, fmt.Sprint(s.Problem, s.Ports))
	}
	want := []string{
		"worker is down[{80 http public https://80-a.mesh.test} {81 http private https://81-a.mesh.test} {82 http internal } {22 ssh private } {5432 tcp public } {0 http public }]",
		"[{22222 http private https://22222-b.daytona.test}]",
		"[{80 http private https://80-c.mesh.test}]",
		"no such worker[{80 http private http://80-d.dev.localhost:8080}]",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func BenchmarkRefreshWith100000Sandboxes(b *testing.B) {
	d := signedIn(Config{Reader: filled(b, 100_000).Reader()})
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
