package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	// lastRelease is the commit that today's tree must run beside, and keep the promises of.
	// .ci/tools/release.sh names it too.
	lastRelease = "e0b7190"
	root        = "../.."
)

// A release is an earlier commit, checked out and built.
type release struct{ source, binary string }

// buildRelease keeps the checkout among the test tools, because Go's build cache knows a package by its path.
var buildRelease = sync.OnceValues(func() (release, error) {
	r := release{filepath.Join(testenv.ToolDir(), "release-"+lastRelease), filepath.Join(binDir, "sandmesh-"+lastRelease)}
	const script = `set -e
		git cat-file -e "$1^{commit}"
		if [ ! -d "$2" ]; then mkdir -p "$2.$$"; git archive "$1" | tar -x -C "$2.$$"; mv "$2.$$" "$2"; fi
		GOPROXY=off CGO_ENABLED=0 go build -C "$2" -buildvcs=false -o "$3" ./cmd/sandmesh`
	build := exec.Command("sh", "-c", script, "sh", lastRelease, r.source, r.binary)
	build.Dir = root
	if out, err := build.CombinedOutput(); err != nil {
		return r, fmt.Errorf("%w: %s", err, out)
	}
	return r, nil
})

func released(t *testing.T) release {
	t.Helper()
	r, err := buildRelease()
	if err != nil {
		testenv.Lacks(t, fmt.Sprintf("commit %s in the git history, and its modules in the cache: %v", lastRelease, err))
	}
	return r
}

// installed is the path from which a node of an upgrade test runs sandmesh.
func (m *mesh) installed(name string) string { return filepath.Join(m.Dir, name+".sandmesh") }

// install puts a binary at a node's path, as a package does.
func (m *mesh) install(name, binary string) {
	m.t.Helper()
	check(m.t, os.Symlink(binary, m.installed(name)+".next"))
	check(m.t, os.Rename(m.installed(name)+".next", m.installed(name)))
}

// setUpReleased sets up a node with the last release.
func (m *mesh) setUpReleased(name, roles string) *member {
	m.t.Helper()
	m.install(name, released(m.t).binary)
	return m.setUp(rig.NodeSpec{Name: name, Region: "ams", Roles: roles, Binary: m.installed(name), InviteFlags: []string{}})
}

// upgradeInPlace installs today's binary on a node, and sends SIGHUP to each of its processes in turn.
func (m *mesh) upgradeInPlace(n *member, afterEach func()) {
	m.t.Helper()
	today, err := binary()
	check(m.t, err)
	m.install(n.Name, today)
	for _, service := range append([]string{""}, n.Services()...) {
		if n.process[service] != nil {
			m.handOver(n, service)
			check(m.t, n.WaitReady(m.t.Context()))
			afterEach()
		}
	}
}

// A visit is a request, and the answer that it must get.
type visit struct {
	url    string
	status int
	text   string
}

func (m *mesh) wantAnswers(edge *member, visits ...visit) {
	m.t.Helper()
	for _, v := range visits {
		eventually(m.t, func() error { return answers(m.client(edge), v.url, v.status, v.text) })
	}
}

// writeEveryTable writes rows of each kind through one node, and returns the visits that they must answer.
func (m *mesh) writeEveryTable(on, worker *member, id string) []visit {
	m.t.Helper()
	publish := func(id string, flags ...string) {
		target, port := m.app(worker, says("I am "+id))
		m.sandmesh(on, append([]string{"publish", id, "--worker", worker.Name, "--target", target, "--port", "80:" + strconv.Itoa(port)}, flags...)...)
	}
	const token = "a-token-of-some-length"
	public, private, gone := id+"-public", id+"-private", id+"-gone"
	publish(public, "--public", "--app", id+"-app", "--label", "by="+on.Name)
	publish(private, "--token", token)
	publish(gone, "--public")
	m.sandmesh(on, "unpublish", gone)
	m.sandmesh(on, "sql", "INSERT INTO hosts (name, app, port) VALUES (?, ?, 80)", id+".example.com", id+"-app")
	link := m.sandmesh(on, "link", private, "80", "--host")
	return []visit{
		{rig.URL(public, 80), http.StatusOK, "I am " + public},
		{rig.URL(id+"-app", 80), http.StatusOK, "I am " + public},
		{"https://" + id + ".example.com", http.StatusOK, "I am " + public},
		{rig.URL(private, 80), http.StatusUnauthorized, "token_required"},
		{rig.URL(private, 80) + "/?sandmesh_token=" + token, http.StatusOK, "I am " + private},
		{link, http.StatusOK, "I am " + private},
		{rig.URL(gone, 80), http.StatusNotFound, "unknown_sandbox"},
	}
}

// releasedRows reads a node's tables, in the columns that the last release has.
func (m *mesh) releasedRows(n *member) (rows string) {
	m.t.Helper()
	for _, query := range []string{
		`SELECT id, worker, target, state, generation, ports, all_ports, access, token_sha256, ssh_keys, domain, app,
			idle_timeout, wake, max_connections, labels FROM sandboxes ORDER BY 1`,
		"SELECT token_sha256, sandbox, port, expires FROM links ORDER BY 1",
		"SELECT name, sandbox, app, port FROM hosts ORDER BY 1",
		"SELECT name, dialect, origins FROM domains ORDER BY 1",
	} {
		rows += m.sandmesh(n, "sql", "--json", query)
	}
	return rows
}

func (m *mesh) wantRows(want string, nodes ...*member) {
	m.t.Helper()
	for _, n := range nodes {
		eventually(m.t, func() error {
			if got := m.releasedRows(n); got != want {
				return fmt.Errorf("%s holds\n%s\nwant\n%s", n.Name, got, want)
			}
			return nil
		})
	}
}

func (m *mesh) wantStatus(n *member, text string) {
	m.t.Helper()
	eventually(m.t, func() error {
		if status := m.sandmesh(n, "status"); !strings.Contains(status, text) {
			return fmt.Errorf("the status of %s lacks %q:\n%s", n.Name, text, status)
		}
		return nil
	})
}

// wantReleaseShutOut checks that the last release can neither join the mesh nor open a member's catalog.
func (m *mesh) wantReleaseShutOut(n *member) {
	m.t.Helper()
	old := released(m.t).binary
	_, err := m.AddNode(m.t.Context(), rig.NodeSpec{Name: "late", Region: "ams", Roles: "worker", Binary: old})
	if err == nil || !strings.Contains(err.Error(), "upgrade it") {
		m.t.Errorf("a join by the last release gives %v", err)
	}
	eventually(m.t, func() error {
		if out, _ := exec.Command(old, "--dir", n.Dir, "cert", "ssh-key").CombinedOutput(); !strings.Contains(string(out), "newer sandmesh") {
			return fmt.Errorf("the last release reads the catalog: %s", out)
		}
		return nil
	})
}

// replaceWriter follows the changelog: it moves a released worker's sandboxes to a confined one, and removes it.
// On loopback the apps keep their addresses.
func (m *mesh) replaceWriter(control, worker *member) {
	m.t.Helper()
	wantNamed := func(want bool) {
		report, _ := control.Sandmesh(m.t.Context(), "doctor") // other checks may fail on a test's host
		if named := strings.Contains(report, "can write every route: "+worker.Name); named != want {
			m.t.Errorf("doctor names %s: %t, want %t:\n%s", worker.Name, named, want, report)
		}
	}
	wantNamed(true)
	m.add(rig.NodeSpec{Name: "confined", Region: "ams", Roles: "worker", InviteFlags: []string{}})
	m.sandmesh(control, "sql", "UPDATE sandboxes SET worker = 'confined'")
	m.sandmesh(control, "nodes", "rm", worker.Name)
	wantNamed(false)
}

// Each order passes through one of the two mixed meshes. The edge is the control node in both.
// The mesh in namespaces is on WireGuard, and leaves forwarder.networks to its default, which differs between the releases.
func TestUpgradeFromTheLastRelease(t *testing.T) {
	released(t)
	for name, story := range map[string]struct {
		edgeFirst, split bool
		mesh             func(*testing.T) *mesh
	}{
		"edge first, a process for each service":  {edgeFirst: true, split: true, mesh: onLoopback},
		"worker first, one process for each node": {mesh: onLoopback},
		"worker first, in namespaces":             {split: true, mesh: inNamespaces},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := story.mesh(t)
			run := func(name string) *member {
				n, services := m.setUpReleased(name, name), []string{""}
				if story.split {
					services = n.Services()
				}
				m.start(n, services...)
				return n
			}
			edge, worker := run("edge"), run("worker")
			var visits []visit
			writeOnBothSides := func(stage string) {
				visits = append(visits, m.writeEveryTable(edge, worker, stage+"-e")...)
				visits = append(visits, m.writeEveryTable(worker, worker, stage+"-w")...)
				m.wantAnswers(edge, visits...)
				m.wantRows(m.releasedRows(worker), edge)
			}
			term := m.webSocket(m.client(edge), m.publish(worker, "term", http.HandlerFunc(echoSocket)))
			writeOnBothSides("old")

			order := []*member{worker, edge}
			if story.edgeFirst {
				order = []*member{edge, worker}
			}
			for _, n := range order {
				before := m.releasedRows(n)
				m.upgradeInPlace(n, func() {
					check(t, term.echoes("still here"))
					m.wantRows(before, n)
					m.wantAnswers(edge, visits...)
				})
				writeOnBothSides("after-" + n.Name)
			}

			// The stream is still in the hands of the last release's processes, which must obey today's catalog.
			check(t, term.echoes("and here"))
			m.wantStatus(edge, "mesh level: 1")
			m.sandmesh(worker, "sql", "UPDATE sandboxes SET access = 'private' WHERE id = 'term'")
			wantClosed(t, term)
			m.wantStatus(worker, "mesh level: 2")
			m.wantAnswers(edge, visits...)
			m.wantReleaseShutOut(worker)
			if worker.Addr.IsLoopback() {
				m.replaceWriter(edge, worker)
				m.wantAnswers(edge, visits...)
			}
		})
	}
}
