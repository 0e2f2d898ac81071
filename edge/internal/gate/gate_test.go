package gate

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge/internal/routes"
	"github.com/sandmesh/sandmesh/edge/internal/tunnel"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// What the gate does for each protocol is tested through a real edge, in package edge. These are its costs, and large apps.

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A fixture is a gate on a real catalog, whose one member is also the worker. It plays the node, and an app that accepts all.
type fixture struct {
	*Gate
	t        *testing.T
	store    *catalog.Store
	cursor   int64
	measured int // how often a round trip was asked for
}

func (f *fixture) Live(string) bool                                { return true }
func (f *fixture) RTT(string) (time.Duration, bool)                { f.measured++; return time.Millisecond, true }
func (f *fixture) Wake(context.Context, catalog.WakeRequest) error { return nil }
func (f *fixture) Touch(context.Context, string) error             { return nil }
func (f *fixture) Try(*Lease) error                                { return nil }
func (f *fixture) Repeatable() bool                                { return true }

func newFixture(t *testing.T) *fixture {
	self := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "n1", Roles: identity.Control | identity.Edge | identity.Worker}))
	f := &fixture{t: t, store: must(catalog.Open(catalog.Config{Path: filepath.Join(t.TempDir(), "catalog.db"), Self: self, Founder: true, Volatile: true}))}
	t.Cleanup(func() { f.store.Close() })
	if err := f.store.SetNodeInfo(t.Context(), catalog.NodeInfo{Region: "ams", Advertise: netip.MustParseAddr("192.0.2.1")}); err != nil {
		t.Fatal(err)
	}
	cache := routes.New(f.store.Reader(), func() {})
	tunnels := tunnel.NewDialer(tunnel.Config{Self: self, Node: cache.Node, Live: f.Live})
	t.Cleanup(tunnels.Close)
	f.Gate = New(Config{
		Self: "n1", Routes: cache, Tunnels: tunnels, Node: f, MaxSandboxConnections: 100, Now: time.Now, Log: slog.New(slog.DiscardHandler),
		PortPolicy: func(_ *catalog.Domain, p catalog.Port) PortPolicy { return PortPolicy{Port: p} },
	})
	f.sql("INSERT INTO domains (name) VALUES ('mesh.test')")
	return f
}

func (f *fixture) sql(statement string, args ...any) {
	must(f.store.Exec(f.t.Context(), catalog.Statement{SQL: statement, Args: args}))
	f.Apply(must(f.store.Changes(f.cursor, 0)))
	f.cursor = f.store.Cursor()
}

// replicas publishes an app whose sandboxes are numbered from 1, and have the app's name for a token.
func (f *fixture) replicas(app string, n int) {
	f.sql(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?1)
		INSERT INTO sandboxes (id, app, worker, target, ports, token_sha256, idle_timeout)
		SELECT ?2 || i, ?2, 'n1', '10.' || (?1 % 256) || '.' || (i / 256) || '.' || (i % 256), '[80]', ?3, 300 FROM n`, n, app, digestOf(app))
}

func digestOf(token string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(token))) }

// do returns the id of the sandbox that a request reaches, or the error's code.
func (f *fixture) do(r *Request, name, token string) string {
	var err *Error
	if r.Target, err = f.Resolve(Address{Name: name, Port: 80}); err != nil {
		return string(err.Code)
	}
	r.Credentials = append(r.Credentials[:0], Token(token))
	l, err := f.Do(r, f)
	if err != nil {
		return string(err.Code)
	}
	return l.Backend.Row.ID
}

func (f *fixture) want(name, token string, choice Choice, prefix string) {
	f.t.Helper()
	r := f.NewRequest(HTTP)
	defer r.Close()
	r.Choice = choice
	if got := f.do(r, name, token); !strings.HasPrefix(got, prefix) {
		f.t.Errorf("%s with the token %q and %+v gave %s, want %s", name, token, choice, got, prefix)
	}
}

func TestARequestAllocatesNothingAndCostsTheSameWithAnyNumberOfReplicas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.replicas("small", 3)
		f.replicas("large", 3000)
		f.sql("INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'small1', 80, ?)", digestOf("link"), time.Now().Add(time.Hour).UnixMilli())
		for _, row := range must(f.routes.ReadReplicas("large")) {
			f.want(row.ID, "large", Choice{}, row.ID) // so that it is cached
		}
		for _, c := range [][2]string{{"small1", "small"}, {"small1", "link"}, {"link", ""}, {"small", "small"}, {"large", "large"}} {
			r := f.NewRequest(HTTP)
			request := func() {
				if got := f.do(r, c[0], c[1]); !strings.HasPrefix(got, "small") && !strings.HasPrefix(got, "large") {
					t.Fatalf("%v: %s", c, got)
				}
				r.lease.Release()
			}
			request()
			f.measured = 0
			const runs = 200
			if allocations := testing.AllocsPerRun(runs-1, request); allocations > 0 || f.measured > runs*drawn {
				t.Errorf("%v: a request makes %v allocations, and looks at %d replicas", c, allocations, f.measured/runs)
			}
			r.Close()
		}
	})
}

func TestALargeAppBehavesAsASmallOneDoes(t *testing.T) {
	for _, n := range []int{maxConsidered, 200} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t)
			f.replicas("shop", n)
			f.want("shop", "wrong", Choice{}, "token_invalid")
			f.want("shop", "shop", Choice{PreferSandbox: "shop7"}, "shop7")
			f.want("shop", "shop", Choice{ForceRegion: "ams"}, "shop")
			f.want("shop", "shop", Choice{ForceRegion: "syd"}, "unknown_sandbox")

			f.sql("UPDATE sandboxes SET token_sha256 = ? WHERE id = 'shop9'", digestOf("own"))
			f.sql("INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'shop8', 80, ?)", digestOf("link"), time.Now().Add(time.Hour).UnixMilli())
			f.want("shop", "own", Choice{}, "shop9")
			f.want("shop", "link", Choice{}, "shop8")
			f.sql("UPDATE sandboxes SET access = 'public' WHERE id = 'shop6'")
			f.want("shop", "wrong", Choice{}, "shop6")

			// Every replica is used before any request is refused.
			f.sql("UPDATE sandboxes SET access = 'public', max_connections = 1")
			var held []*Request
			for range n {
				held = append(held, f.NewRequest(HTTP))
				if got := f.do(held[len(held)-1], "shop", ""); !strings.HasPrefix(got, "shop") {
					t.Fatalf("with %d replicas, request %d gave %s", n, len(held), got)
				}
			}
			f.want("shop", "", Choice{}, "too_many_connections")
			time.Sleep(time.Second)
			f.want("shop", "", Choice{}, "too_many_connections")
			freed := held[n/2].Backend().Row.ID
			held[n/2].lease.Release()
			f.want("shop", "", Choice{}, freed)
			for _, r := range held {
				r.Close()
			}

			f.sql("UPDATE sandboxes SET state = 'paused' WHERE id != 'shop5'")
			f.want("shop", "", Choice{}, "shop5")
			f.sql("DELETE FROM sandboxes WHERE id = 'shop5'")
			f.want("shop", "", Choice{}, "paused")
			f.sql("DELETE FROM sandboxes")
			f.want("shop", "", Choice{}, "unknown_sandbox")
		})
	}
}

func TestACancelThatComesLateSparesTheNextRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.replicas("web", 1)
		ctx, cancel := context.WithCancel(t.Context())
		r := f.NewRequest(HTTP)
		defer r.Close()
		r.Bind(ctx)
		r.lease.recycle() // as Close does, when it is too late to stop the cancel
		f.do(r, "web", "web")
		cancel()
		synctest.Wait()
		if r.lease.Err() != nil {
			t.Errorf("the lease was cut: %v", r.lease.Err())
		}
	})
}

func FuzzParseKeyLine(f *testing.F) {
	const key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
	f.Add(key + " me@example.test")
	f.Add(`command="x ` + key + `" ` + key)
	f.Fuzz(func(t *testing.T, line string) {
		if _, ok := parseKeyLine(line); !ok {
			return
		}
		for _, options := range []string{"restrict ", `command="true" `, `from="a b" `} {
			if _, ok := parseKeyLine(options + line); ok {
				t.Errorf("%q admits a key in spite of its options", options+line)
			}
		}
	})
}
