package main

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/node"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startMesh runs one node on loopback, with the private sandbox web of the app shop in the project acme, and one in no project.
func startMesh(t *testing.T) (api *client.Client, webURL string) {
	ctx, dir := t.Context(), filepath.Join(t.TempDir(), "n")
	_, err := node.Init(ctx, node.InitOptions{Roles: "control,edge,worker", Domain: "mesh.test", Setup: node.Setup{
		Dir: dir, Name: "solo", Region: "ams", Advertise: netip.MustParseAddr("127.0.0.1"), Set: []string{
			"bind=127.0.0.1", "backhaul.mode=direct", "forwarder.ktls=off", "forwarder.networks=127.0.0.0/8", "forwarder.port=0",
			"gossip.port=0", "gossip.peer_port=0", "edge.https=127.0.0.1:0", "edge.http=", "admin.listen=",
		},
	}})
	check(t, err)
	ended := make(chan error)
	go func() {
		ended <- node.Run(ctx, node.Options{Dir: dir, Log: slog.New(slog.DiscardHandler), Volatile: true})
	}()
	t.Cleanup(func() { check(t, <-ended) })
	if status, err := node.Status(ctx, node.StatusOptions{Dir: dir, Wait: 2 * time.Minute}); err != nil || !status.Ready {
		t.Fatalf("%+v, %v", status, err)
	}

	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		fmt.Fprint(w, r.Header.Get("X-Sandmesh-User"), " at ", r.RequestURI)
	}))
	t.Cleanup(app.Close)
	api = client.Local(dir)
	t.Cleanup(api.Close)
	_, err = api.PutProject(ctx, client.Project{Name: "acme"})
	check(t, err)
	_, err = api.Put(ctx, client.Sandbox{ID: "other", State: client.Paused, Ports: []client.Port{{Port: 80}}})
	check(t, err)
	web, err := api.Put(ctx, client.Sandbox{
		ID: "web", Project: "acme", App: "shop", Worker: "solo", Target: "127.0.0.1",
		Ports: []client.Port{{Port: 80, TargetPort: app.Listener.Addr().(*net.TCPAddr).Port}},
	}, client.Wait(time.Minute))
	check(t, err)
	return api, web.URLs[80]
}

func TestNoCraftedLinkSendsTheJWTElsewhere(t *testing.T) {
	api, webURL := startMesh(t)
	s := newSite(api, "acme", "secret")
	for query, allowed := range map[string]bool{
		"sandbox=web&port=80&return_to=/a?b=c":             true,
		"sandbox=web&port=80&return_to=//evil.test/":       true,
		"sandbox=web&port=80&return_to=/%5Cevil.test/":     true,
		"sandbox=web&port=80&return_to=/?a%23":             true,
		"sandbox=web&port=80&return_to=https://evil.test/": false,
		"sandbox=web&port=80&return_to=@evil.test/":        false,
		"sandbox=web&port=80&return_to=.evil.test/":        false,
		"sandbox=web&port=81&return_to=/":                  false,
		"sandbox=other&port=80&return_to=/":                false,
		"sandbox=web&app=evil.test/&port=80&return_to=/":   false,
	} {
		values, err := url.ParseQuery(query)
		check(t, err)
		back, err := s.wayBack(t.Context(), "ann", values)
		if (err == nil) != allowed || allowed && (!strings.HasPrefix(back, webURL+"/") || strings.Contains(back, "#")) {
			t.Errorf("%s leads to %q, %v", query, back, err)
		}
	}
}

func TestAVisitorSignsInWithChromium(t *testing.T) {
	chromium, program, modules := testenv.Program(t, "chromium"), testenv.Program(t, "node"), testenv.Tool(t, "clients/node_modules")
	api, webURL := startMesh(t)
	s, mux := newSite(api, "acme", "secret"), http.NewServeMux()
	mux.Handle("/login", s)
	mux.HandleFunc("/ide", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `<!doctype html><iframe src="%s/framed?x=1"></iframe>`, webURL)
	})
	server := httptest.NewTLSServer(mux)
	defer server.Close()
	siteURL := strings.Replace(server.URL, "127.0.0.1", "site.test", 1)
	_, err := api.PutDomain(t.Context(), client.Domain{Name: "mesh.test", Origins: []string{siteURL}})
	check(t, err)
	check(t, s.register(t.Context(), siteURL+"/login"))

	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata")))
	check(t, os.Symlink(modules, filepath.Join(dir, "node_modules")))
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	defer cancel()
	script := exec.CommandContext(ctx, program, "visitor.mjs", chromium, webURL, siteURL)
	script.Dir, script.Env, script.WaitDelay = dir, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + dir}, 5*time.Second
	script.Cancel = func() error { return script.Process.Signal(os.Interrupt) } // so that it takes the browser along
	if out, err := script.CombinedOutput(); err != nil || string(out) != "done\n" {
		t.Fatalf("%v\n%s", err, out)
	}
}
