package dashboard

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/logring"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/node/internal/api"
	"github.com/sandmesh/sandmesh/node/internal/logs"
)

// fakeLogs stands in for the mesh's edges, of which far-edge does not answer.
type fakeLogs struct{ *logring.Ring }

var silent = map[string]string{"far-edge": "it is down"}

func (f fakeLogs) ReadNear(_ context.Context, q client.LogQuery, _ string) (client.Logs, error) {
	answer := client.Logs{Entries: []client.LogEntry{}, Reasons: silent}
	for _, e := range f.Read(logring.Query{Kind: q.Kind, Sandbox: q.Sandbox, RequestID: q.RequestID, Errors: q.Errors, Limit: q.Limit}, 0).Entries {
		e.Node = "near-edge"
		answer.Entries = append(answer.Entries, client.LogEntry(e))
	}
	return answer, nil
}

func (f fakeLogs) Failures(_ context.Context, within time.Duration) (logs.Failures, error) {
	answer := logs.Failures{Tallies: []logs.Tally{}, Reasons: silent}
	for _, t := range f.Tallies(within) {
		answer.Tallies = append(answer.Tallies, logs.Tally{Tally: t, Edges: []string{"near-edge"}})
	}
	return answer, nil
}

// The stories are in testdata/dashboard.mjs. They change the mesh by the routes under /test/.
func TestTheDashboardInChromium(t *testing.T) {
	chromium, node, modules := testenv.Program(t, "chromium"), testenv.Program(t, "node"), testenv.Tool(t, "clients/node_modules")
	store := filled(t, 98)
	put(t, store,
		catalog.SandboxRow{ID: "app-down", Worker: "n1", Target: "10.0.0.1", Ports: `[80, {"port": 81, "access": "public"}]`},
		catalog.SandboxRow{ID: "astray", Worker: "misspelt", Target: "10.0.0.2", Ports: "[80]"},
		catalog.SandboxRow{
			ID: "3f2b8c1e-9a4d-4e6f-b7a0-5c1d2e3f4a5b", Worker: "n1", Target: "10.0.0.3", Ports: "[80, 3000, 5173, 8080, 9000]",
			Labels: `{"order": 1234567890123456789, "owner": "Ann Lee", "purpose": "a rather long description of what this is for"}`,
		},
	)
	start := time.Now()
	ring := logring.New(func() time.Time { return start }) // so that no failure ages, however slow the browser
	ring.Add(&logring.Entry{
		Kind: logring.Request, RequestID: "5d0c1f6e", Sandbox: "app-down", Worker: "n1", Port: 80, Method: "GET", Path: "/\u202e" + markup + strings.Repeat("W", 200), User: markup,
		Status: 502, Error: "port_closed", Hop: "app", Message: "nothing listens", FirstByteMillis: 12.5, DurationMillis: 13.5,
	})
	ring.Add(&logring.Entry{Kind: logring.Egress, Sandbox: "app-down", Host: "leak.example", Port: 443, Verdict: logring.Refused, Rule: "default"})
	ring.Add(&logring.Entry{
		Kind: logring.Egress, RequestID: "77aa", Sandbox: "app-down", Host: "api.example", Port: 443, Verdict: logring.Allowed, Method: "POST", Path: "/chat", Status: 503,
	})
	d := signedIn(Config{
		Reader: store.Reader(), Logs: fakeLogs{ring},
		Status: func(context.Context) client.Status {
			return client.Status{Name: "n1", Members: 2, LiveMembers: 1, Services: []client.Service{{Name: "edge", Detail: "it is tired"}}}
		},
		Nodes: func(context.Context) ([]client.Node, error) {
			return []client.Node{
				{Name: "near", Region: "ams", Roles: []string{"worker"}, Status: "up", RTTMillis: 12.34, Lag: 1234, LagAgeMillis: new(int64(5))},
				{Name: "far", Region: markup, Roles: []string{"edge"}, Status: "down"},
			}, nil
		},
	})

	var stopped atomic.Bool
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		for stopped.Load() && r.Context().Err() == nil { // as after SIGSTOP: no answer, and no refusal
			time.Sleep(50 * time.Millisecond)
		}
		if r.Header.Get("Authorization") == "Bearer smk_of_a_project" {
			api.WriteError(w, &client.Error{Code: client.CodeForbidden})
			return
		}
		d.ServeHTTP(w, r)
	})
	mux.HandleFunc("/test/stopped/{state}", func(_ http.ResponseWriter, r *http.Request) { stopped.Store(r.PathValue("state") == "true") })
	mux.HandleFunc("/test/delete/{id}", func(_ http.ResponseWriter, r *http.Request) {
		if _, err := store.Exec(r.Context(), catalog.Statement{SQL: "DELETE FROM sandboxes WHERE id = ?", Args: []any{r.PathValue("id")}}); err != nil {
			t.Error(err)
		}
	})
	server := httptest.NewServer(mux)
	defer server.Close()
	defer stopped.Store(false)

	dir := t.TempDir()
	script, err := os.ReadFile("testdata/dashboard.mjs")
	check(t, err)
	check(t, os.WriteFile(filepath.Join(dir, "dashboard.mjs"), script, 0o600))
	check(t, os.Symlink(modules, filepath.Join(dir, "node_modules")))
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, node, "dashboard.mjs", chromium, server.URL, tokenOf(d))
	cmd.Dir, cmd.WaitDelay, cmd.Env = dir, 5*time.Second, []string{"PATH=" + os.Getenv("PATH"), fmt.Sprint("HOME=", dir)}
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) } // so that it takes the browser along
	if out, err := cmd.CombinedOutput(); err != nil || string(out) != "done\n" {
		t.Fatalf("%v\n%s", err, out)
	}
}
