package e2e

import (
	"crypto/ed25519"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cgi"
	"net/http/cookiejar"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// An appMesh runs other people's programs, each in a sandbox with an address of its own, as docs/guides/recipes.md has them.
type appMesh struct {
	*mesh
	edge, worker *member
}

func TestRealAppsWorkUnchanged(t *testing.T) {
	m := inNamespaces(t)
	edge := m.add(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge", Set: map[string]string{"edge.ssh": ":22"}})
	worker := m.add(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker"})
	for name, story := range map[string]func(appMesh){
		"nginx": appMesh.nginx, "jupyter": appMesh.jupyter, "psql": appMesh.psql, "git": appMesh.git,
		"paramiko": appMesh.paramiko, "loopback": appMesh.loopbackOnly,
	} {
		t.Run(name, func(t *testing.T) { story(appMesh{&mesh{Rig: m.Rig, t: t, visitor: m.visitor}, edge, worker}) })
	}
}

// sandbox starts a program in a new sandbox, and publishes that.
func (m appMesh) sandbox(id string, cmd *exec.Cmd, flags ...string) *rig.Host {
	m.t.Helper()
	box, err := m.worker.AddSandbox(id)
	check(m.t, err)
	process, err := box.StartCommand(cmd)
	check(m.t, err)
	m.t.Cleanup(process.Kill)
	m.sandmesh(m.worker, append([]string{"publish", id, "--target", box.Addr.String()}, flags...)...)
	return box
}

func (m appMesh) write(path, text string) string {
	m.t.Helper()
	check(m.t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(m.t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func (m appMesh) caFile() string { return filepath.Join(m.edge.Dir, "ca.pem") }

// nginx adds a slash to a folder's name, by a redirect to plain HTTP and the port that it listens on.
func (m appMesh) nginx() {
	dir := m.t.TempDir()
	m.write(filepath.Join(dir, "html", "docs", "index.html"), "the manual")
	conf := m.write(filepath.Join(dir, "nginx.conf"), "daemon off; master_process off; pid nginx.pid; events {} http { access_log off; server { listen 8080; } }")
	m.sandbox("nginx", exec.Command(testenv.Program(m.t, "nginx"), "-p", dir, "-c", conf, "-e", "stderr"), "--public", "--port", "8080")
	client := m.client(m.edge)
	client.CheckRedirect = func(r *http.Request, _ []*http.Request) error {
		if want := rig.URL("nginx", 8080) + "/docs/"; r.URL.String() != want {
			m.t.Fatalf("the visitor is sent to %s, want %s", r.URL, want)
		}
		return nil
	}
	eventually(m.t, func() error { return answers(client, rig.URL("nginx", 8080)+"/docs", http.StatusOK, "the manual") })
}

// jupyter checks both Host and Origin. The visitor sends what a browser would, with Jupyter's own cookie.
func (m appMesh) jupyter() {
	t, dir := m.t, m.t.TempDir()
	cmd := exec.Command(testenv.Program(t, "jupyter-notebook"), "--allow-root", "--no-browser", "--ip=0.0.0.0", "--port=8888",
		"--NotebookApp.token=its-own", "--NotebookApp.allow_remote_access=False")
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir, "PATH=/usr/bin:/bin"}
	m.sandbox("lab", cmd, "--token", "secret", "--port", "8888", "--host-header", "localhost:{port}", "--origin-header", "http://localhost:{port}")

	site, err := url.Parse(rig.URL("lab", 8888))
	check(t, err)
	client := m.client(m.edge)
	client.Jar, err = cookiejar.New(nil)
	check(t, err)
	eventually(t, func() error {
		return answers(client, site.String()+"/?sandmesh_token=secret&token=its-own", http.StatusOK, "Jupyter")
	})
	header := http.Header{"Origin": {site.String()}, "Sec-Fetch-Site": {"same-origin"}}
	for _, cookie := range client.Jar.Cookies(site) {
		if cookie.Name == "_xsrf" {
			header.Set("X-XSRFToken", cookie.Value)
		}
	}
	start, err := http.NewRequestWithContext(t.Context(), http.MethodPost, site.String()+"/api/kernels", nil)
	check(t, err)
	start.Header = header.Clone()
	response, err := client.Do(start)
	check(t, err)
	defer response.Body.Close()
	var kernel struct{ ID string }
	if body, _ := io.ReadAll(response.Body); json.Unmarshal(body, &kernel) != nil || kernel.ID == "" {
		t.Fatalf("no kernel was started: %d %s", response.StatusCode, body)
	}

	socket, _, err := websocket.Dial(t.Context(), site.String()+"/api/kernels/"+kernel.ID+"/channels", &websocket.DialOptions{HTTPClient: client, HTTPHeader: header})
	check(t, err)
	defer socket.CloseNow() //nolint:errcheck // the test is over
	check(t, socket.Write(t.Context(), websocket.MessageText, []byte(`{"channel": "shell", "parent_header": {}, "metadata": {},
		"header": {"msg_id": "1", "session": "s", "username": "", "version": "5.3", "msg_type": "execute_request"},
		"content": {"code": "6 * 7", "silent": false}}`)))
	for {
		var message struct {
			Content struct{ Data map[string]string }
		}
		check(t, wsjson.Read(t.Context(), socket, &message))
		if message.Content.Data["text/plain"] == "42" {
			return
		}
	}
}

// postgres prepares a new PostgreSQL server, which trusts the user dev.
func (m appMesh) postgres() *exec.Cmd {
	t := m.t
	servers, _ := filepath.Glob("/usr/lib/postgresql/*/bin/postgres") // the pattern is sound
	if len(servers) == 0 {
		testenv.Lacks(t, "a PostgreSQL server")
	}
	dir, err := os.MkdirTemp("", "sandmesh-postgres-") // t.TempDir is closed to other users
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o777))
	m.write(filepath.Join(dir, "hba.conf"), "host all all all trust\n")
	cmd := exec.Command(testenv.Program(t, "setpriv"), "--reuid=nobody", "--regid=nogroup", "--clear-groups", "sh", "-c",
		`"$0/initdb" --no-sync -U dev data && exec "$0/postgres" -D data -h '*' -k '' -c hba_file=hba.conf -c shared_memory_type=mmap -c dynamic_shared_memory_type=mmap`, filepath.Dir(servers[0]))
	cmd.Dir, cmd.Env = dir, []string{"PATH=/usr/bin:/bin", "LANG=C"}
	return cmd
}

// psql asks for TLS in PostgreSQL's own way, before any handshake. The port is private, and a link's host name opens it.
func (m appMesh) psql() {
	t, psql := m.t, testenv.Program(m.t, "psql")
	m.sandbox("db", m.postgres(), "--port", "5432/tcp")
	host := strings.TrimPrefix(m.sandmesh(m.worker, "link", "db", "5432", "--host", "--wait", "30s"), "https://")
	for _, mode := range []string{"sslmode=require", "sslmode=verify-full sslrootcert=" + m.caFile()} {
		eventually(t, func() error {
			out, err := m.visitor.Run(t.Context(), psql, "-XAt", "-c", "SELECT 6 * 7",
				fmt.Sprintf("host=%s hostaddr=%s port=443 user=dev dbname=postgres %s", host, m.edge.Addr, mode))
			if err != nil {
				return err
			}
			return holds(out, "42")
		})
	}
}

// git sends the token in its URL only once it has been asked for Basic.
func (m appMesh) git() {
	t, git, dir := m.t, testenv.Program(m.t, "git"), m.t.TempDir()
	run := func(args ...string) string {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), git, append([]string{
			"-c", "user.name=dev", "-c", "user.email=dev@example.com", "-c", "http.sslCAInfo=" + m.caFile(),
			"-c", fmt.Sprintf("http.curloptResolve=80-repo.%s:443:%s", rig.Domain, m.edge.Addr),
		}, args...)...)
		cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir, "PATH=" + os.Getenv("PATH"), "GIT_TERMINAL_PROMPT=0"}
		out, err := m.visitor.RunCommand(cmd)
		check(t, err)
		return out
	}
	run("init", "--bare", "served/app.git")
	target, port := m.app(m.worker, &cgi.Handler{
		Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + filepath.Join(dir, "served"), "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=dev"},
	})
	m.sandmesh(m.worker, "publish", "repo", "--token", "secret", "--target", target, "--port", "80:"+strconv.Itoa(port))
	run("init", "work")
	run("-C", "work", "commit", "--allow-empty", "-m", "through the mesh")
	run("-C", "work", "push", "https://x:secret@80-repo."+rig.Domain+"/app.git", "HEAD:refs/heads/main")
	check(t, holds(run("-C", "served/app.git", "log", "main"), "through the mesh"))
}

// paramiko logs in with the token as its user name. It wants a key to offer, and any will do.
func (m appMesh) paramiko() {
	const python = "/usr/bin/python3" // the system's, which has the system's packages
	t := m.t
	if exec.CommandContext(t.Context(), python, "-c", "import paramiko").Run() != nil {
		testenv.Lacks(t, "Python's paramiko")
	}
	_, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	key, err := ssh.NewSignerFromKey(private)
	check(t, err)
	box, err := m.worker.AddSandbox("sshd")
	check(t, err)
	ln, err := box.Listen(t.Context(), "tcp", net.JoinHostPort(box.Addr.String(), "22"))
	check(t, err)
	t.Cleanup(func() { ln.Close() })
	go serveEchoShell(ln, key)
	m.sandmesh(m.worker, "publish", "box", "--token", "ssh-secret", "--target", box.Addr.String(), "--port", "22/ssh")

	out, err := m.visitor.Run(t.Context(), python, "-c", `
import paramiko, sys
client = paramiko.SSHClient()
client.set_missing_host_key_policy(paramiko.AutoAddPolicy())
client.connect(sys.argv[1], username="ssh-secret", pkey=paramiko.ECDSAKey.generate(), look_for_keys=False, allow_agent=False, banner_timeout=60, auth_timeout=60)
shell = client.invoke_shell()
shell.sendall("through the mesh\n")
print(shell.makefile().readline())`, m.edge.Addr.String())
	check(t, err)
	check(t, holds(out, "through the mesh"))
}

// loopbackOnly is the commonest mistake: a dev server that listens where only its own sandbox can reach it.
func (m appMesh) loopbackOnly() {
	box, err := m.worker.AddSandbox("dev")
	check(m.t, err)
	ln, err := box.Listen(m.t.Context(), "tcp", "127.0.0.1:3000")
	check(m.t, err)
	defer ln.Close()
	m.sandmesh(m.worker, "publish", "dev", "--public", "--target", box.Addr.String(), "--port", "3000")
	out, _ := m.edge.Sandmesh(m.t.Context(), "explain", rig.URL("dev", 3000)) // which fails, as the URL does
	check(m.t, holds(out, "listens only on the sandbox's loopback"))
}
