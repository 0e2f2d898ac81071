//go:build linux

package kubernetes

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	patience       = 4 * time.Minute
	controllerUser = "system:serviceaccount:sandmesh:sandmesh-kube"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, try func() error) {
	t.Helper()
	began := time.Now()
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		err := try()
		if err == nil {
			t.Logf("%s: %.1f s", what, time.Since(began).Seconds())
			return
		}
		if time.Since(began) > patience {
			t.Fatalf("%s: %v", what, err)
		}
		time.Sleep(pause)
	}
}

// A cluster is an API server with its etcd, as an administrator sees it.
type cluster struct {
	rig        *rig.Rig
	host       *rig.Host
	addr       string
	token      string
	kubeconfig string
	kubectlBin string
	http       *http.Client
}

func (c *cluster) loopback() string { return fmt.Sprintf("127.0.0.1:%d", c.rig.FreePort()) }

func (c *cluster) write(name, content string) string {
	path := filepath.Join(c.rig.Dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
		panic(err)
	}
	return path
}

// lazyGC spends a few hundred megabytes to save the time that a small heap's collections take.
var lazyGC = []string{"GOGC=300", "GOMEMLIMIT=768MiB"}

func (c *cluster) start(program string, args ...string) {
	cmd := exec.Command(program, args...)
	cmd.Env = lazyGC
	must(c.host.StartCommand(cmd))
}

func startCluster(t *testing.T, r *rig.Rig) *cluster {
	bin := testenv.Tool(t, "kubernetes/bin")
	c := &cluster{rig: r, host: must(r.AddHost("kubernetes")), token: rand.Text(), kubectlBin: filepath.Join(bin, "kubectl")}
	c.addr = c.loopback()

	etcd := "http://" + c.loopback()
	c.start(filepath.Join(bin, "etcd"), "--data-dir", filepath.Join(r.Dir, "etcd"), "--unsafe-no-fsync",
		"--listen-client-urls", etcd, "--advertise-client-urls", etcd, "--listen-peer-urls", "http://"+c.loopback())

	key := x509.MarshalPKCS1PrivateKey(must(rsa.GenerateKey(rand.Reader, 2048)))
	keyFile := c.write("accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: key})))
	audit := `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "Metadata", "users": ["` + controllerUser + `"], "omitStages": ["RequestReceived"]}]}`
	_, port, _ := net.SplitHostPort(c.addr)
	c.start(filepath.Join(bin, "kube-apiserver"), "--etcd-servers", etcd, "--enable-priority-and-fairness=false",
		"--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--secure-port", port, "--endpoint-reconciler-type", "none",
		"--cert-dir", r.Dir, "--service-cluster-ip-range", "198.51.100.0/24", "--authorization-mode", "RBAC",
		"--token-auth-file", c.write("tokens.csv", c.token+",admin,admin,system:masters\n"),
		"--service-account-issuer", "https://kubernetes.test", "--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile,
		"--audit-policy-file", c.write("audit.json", audit), "--audit-log-path", filepath.Join(r.Dir, "audit.jsonl"))

	eventually(t, "the API server is ready", func() error {
		roots := x509.NewCertPool()
		if ca, err := os.ReadFile(filepath.Join(r.Dir, "apiserver.crt")); err != nil || !roots.AppendCertsFromPEM(ca) {
			return errors.New("it has no certificate yet")
		}
		c.http = &http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}}
		_, errReady := c.call("GET /readyz", "")
		_, errDefault := c.call("GET /api/v1/namespaces/default", "")
		return errors.Join(errReady, errDefault)
	})
	c.kubeconfig = c.writeKubeconfig("admin", c.addr, c.token)
	return c
}

func (c *cluster) writeKubeconfig(name, addr, token string) string {
	return c.write(name+".kubeconfig", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"clusters": [{"name": "c", "cluster": {"server": "https://%s", "certificate-authority": "apiserver.crt"}}],
		"users": [{"name": "c", "user": {"token": %q}}],
		"contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": "sandmesh"}}]}`, addr, token))
}

func (c *cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	out, err := c.host.Run(t.Context(), c.kubectlBin, append([]string{"--kubeconfig", c.kubeconfig, "--cache-dir", filepath.Join(c.rig.Dir, "kubectl")}, args...)...)
	check(t, err)
	return out
}

// call makes a request such as "GET /readyz".
func (c *cluster) call(line, body string) ([]byte, error) { return c.callAs(c.token, line, body) }

func (c *cluster) callAs(token, line, body string) ([]byte, error) {
	method, path, _ := strings.Cut(line, " ")
	request := must(http.NewRequest(method, "https://"+c.addr+path, strings.NewReader(body)))
	request.Header.Set("Authorization", "Bearer "+token)
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s: %s: %.600s", line, response.Status, answer)
	}
	return answer, err
}

// An object has the fields that the tests read, of any kind.
type object struct {
	Metadata struct {
		Name, UID   string
		Annotations map[string]string
	}
	Spec struct {
		OperatingMode string
		Template      struct{ Spec json.RawMessage }
	}
	Status struct{ Token string }

	Data           map[string]string
	Items          []object
	Rules          []struct{ Resources, Verbs []string }
	Message        string
	InvolvedObject struct{ UID string }
}

// do is call for a request that must succeed. The body is a format.
func (c *cluster) do(t *testing.T, line, body string, args ...any) (o object) {
	t.Helper()
	answer, err := c.call(line, fmt.Sprintf(body, args...))
	check(t, err)
	if !strings.HasPrefix(line, http.MethodDelete) {
		check(t, json.Unmarshal(answer, &o))
	}
	return o
}

// A request is one that the controller made, as the audit log has it.
type request struct {
	Verb           string
	RequestURI     string
	User           struct{ Extra map[string][]string }
	ObjectRef      struct{ Resource, Name string }
	ResponseStatus struct{ Code int }
}

// credential tells apart the tokens of one service account.
func (r request) credential() string {
	return strings.Join(r.User.Extra["authentication.kubernetes.io/credential-id"], "")
}

func (c *cluster) requests(t *testing.T) (all []request) {
	t.Helper()
	for line := range strings.Lines(string(must(os.ReadFile(filepath.Join(c.rig.Dir, "audit.jsonl"))))) {
		if strings.HasSuffix(line, "\n") { // or else it is being written
			all = append(all, request{})
			check(t, json.Unmarshal([]byte(line), &all[len(all)-1]))
		}
	}
	return all
}

// A path relays TCP to the API server, until it is cut.
type path struct {
	addr string

	mu    sync.Mutex
	down  bool
	conns []net.Conn
}

func (c *cluster) newPath(t *testing.T) *path {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	p := &path{addr: listener.Addr().String()}
	t.Cleanup(func() {
		listener.Close()
		p.cut(true)
	})
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", c.addr)
			if err != nil {
				near.Close()
				continue
			}
			p.relay(near, far)
		}
	}()
	return p
}

func (p *path) relay(a, b net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns = append(p.conns, a, b)
	if p.down {
		a.Close()
	}
	for _, ends := range [][2]net.Conn{{a, b}, {b, a}} {
		go func() {
			_, _ = io.Copy(ends[0], ends[1]) // it ends with either connection
			ends[0].Close()
		}()
	}
}

func (p *path) cut(down bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.conns {
		conn.Close()
	}
	p.down, p.conns = down, nil
}
