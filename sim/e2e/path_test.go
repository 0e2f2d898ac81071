package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestRowFromSQLite3IsServedAcrossRegionsAndNeverInTheClear(t *testing.T) {
	sqlite3 := testenv.Program(t, "sqlite3")
	m := inNamespaces(t)
	edge := m.add(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	bystander := m.add(rig.NodeSpec{Name: "ams-worker", Region: "ams", Roles: "worker"})
	worker := m.add(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	const id, payload = "row-that-must-stay-secret", "payload-that-must-stay-secret"
	target, port := m.app(worker, says(payload))
	captures := []func() []byte{m.capture(worker), m.capture(bystander)}
	client, url := m.client(edge), rig.URL(id, port)
	write := func(statement string) {
		_, err := bystander.Run(t.Context(), sqlite3, "-cmd", ".timeout 30000", filepath.Join(bystander.Dir, "catalog.db"), statement)
		check(t, err)
	}

	write(fmt.Sprintf(`INSERT INTO sandboxes (id, worker, target, ports, access) VALUES ('%s', 'sjc-worker', '%s', '[%d]', 'public')`, id, target, port))
	t.Log("served after", eventually(t, func() error { return answers(client, url, http.StatusOK, payload) }))
	write(`DELETE FROM sandboxes`)
	t.Log("gone after", eventually(t, func() error { return answers(client, url, http.StatusNotFound, "unknown_sandbox") }))

	// The canary shows that the captures are complete up to here, and that the search can find text.
	for i, n := range []*member{worker, bystander} {
		m.sendCanary(n)
		packets := captures[i]()
		if n == worker {
			m.wantOnlyWireGuard(n)
		}
		for _, secret := range []string{id, payload} {
			if bytes.Contains(packets, []byte(secret)) {
				t.Errorf("the underlay of %s shows %q", n.Name, secret)
			}
		}
	}
}

// wantOnlyWireGuard checks in a worker's capture that its tunnels came by WireGuard. TLS alone would hide the payload too.
func (m *mesh) wantOnlyWireGuard(n *member) {
	m.t.Helper()
	seen := func(filter string) bool {
		// The file is still being written, so it may end inside a packet, which tcpdump calls a failure.
		out, _ := exec.Command(testenv.Program(m.t, "tcpdump"), "-n", "-c", "1", "-Z", "root", "-r", m.pcap(n), filter).Output()
		return len(out) > 0
	}
	const data = "udp port 51820 and udp[8] = 4 and udp[4:2] > 40" // longer than a keepalive
	if inside, outside := seen(data), seen("tcp port 7443"); !inside || outside {
		m.t.Errorf("on the underlay of %s: data in WireGuard %t, the forwarder's port %t", n.Name, inside, outside)
	}
}

func (m *mesh) pcap(n *member) string { return filepath.Join(m.Dir, n.Name+".pcap") }

const canary = "canary-in-the-clear"

func (m *mesh) sendCanary(to *member) {
	conn, err := m.visitor.DialContext(m.t.Context(), "udp", to.Addr.String()+":9")
	check(m.t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, canary)
	check(m.t, err)
}

// capture records a node's underlay. The function returns the packets once a canary is among them.
func (m *mesh) capture(n *member) func() []byte {
	file := m.pcap(n)
	tcpdump, err := n.Start(testenv.Program(m.t, "tcpdump"), "-i", "eth0", "-Z", "root", "--immediate-mode", "-U", "-w", file)
	check(m.t, err)
	eventually(m.t, func() error { return holds(tcpdump.Log(), "listening on") })
	return func() (packets []byte) {
		eventually(m.t, func() error {
			if packets, err = os.ReadFile(file); err == nil && !bytes.Contains(packets, []byte(canary)) {
				return errors.New("the capture lacks the canary")
			}
			return err
		})
		check(m.t, tcpdump.Signal(syscall.SIGINT))
		return packets
	}
}

func holds(text, want string) error {
	if !strings.Contains(text, want) {
		return fmt.Errorf("got %q, want it to hold %q", text, want)
	}
	return nil
}

func TestDownloadOutlivesNodeOnBothEnds(t *testing.T) {
	m := inNamespaces(t)
	edge := m.addSplit(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	const size = 32 << 20
	halfway := make(gate)
	url := m.publish(worker, "web", transfers(size, halfway))
	unseen := m.publish(worker, "unseen", says("never asked for before"))
	// Publishing gives up its wait after a few seconds, which a busy machine may need.
	eventually(t, func() error { return holds(m.sandmesh(edge, "ls"), "unseen") })
	eventually(t, func() error { return answers(m.client(edge), url, http.StatusOK, "hello") })
	got := m.download(m.client(edge), url+"/down")

	edge.process["node"].Kill()
	worker.process["node"].Kill()
	check(t, answers(m.client(edge), url, http.StatusOK, "hello"))
	check(t, answers(m.client(edge), unseen, http.StatusOK, "never asked for before"))
	close(halfway)
	check(t, holds(<-got, summary(noise(size))))

	// An edge even starts from the file alone.
	edge.process["edge"].Kill()
	_, err := edge.Serve("edge")
	check(t, err)
	eventually(t, func() error { return answers(m.client(edge), url, http.StatusOK, "hello") })

	// The bytes that moved while no node listened are counted once one does.
	m.start(edge, "node")
	m.start(worker, "node")
	eventually(t, func() error { return atLeast("bytes_out", m.activity(edge, "web").BytesOut, size) })
}

func TestGibibyteCrossesEachWayInFlatMemory(t *testing.T) {
	m := inNamespaces(t)
	edge := m.addSplit(rig.NodeSpec{Name: "ams-edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "sjc-worker", Region: "sjc", Roles: "worker"})
	const size = 1 << 30
	down, up := make(gate), make(gate)
	url, client := m.publish(worker, "bulk", transfers(size, down)), m.client(edge)
	want := summary(noise(size))
	eventually(t, func() error { return answers(client, url, http.StatusOK, "hello") })

	got := m.download(client, url+"/down")
	eventually(t, func() error { return atLeast("bytes_out", m.activity(edge, "bulk").BytesOut, size/4) })
	close(down)
	check(t, holds(<-got, want))

	uploaded := make(chan string, 1)
	go func() { uploaded <- post(client, url+"/up", halting(size, up)) }()
	eventually(t, func() error { return atLeast("bytes_in", m.activity(edge, "bulk").BytesIn, size/4) })
	close(up)
	check(t, holds(<-uploaded, want))

	for _, p := range []*rig.Process{edge.process["edge"], worker.process["forwarder"]} {
		usage, err := p.Usage()
		check(t, err)
		if usage.PeakResident > size/8 {
			t.Errorf("%s grew to %d MiB", p.Name, usage.PeakResident>>20)
		}
	}
}

// post returns the answer's status and body, or the error's text.
func post(client *http.Client, url string, body io.Reader) string {
	resp, err := client.Post(url, "application/octet-stream", body)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if err != nil {
		return err.Error()
	}
	return resp.Status + " " + string(answer)
}

type activityRow struct {
	BytesIn   int64  `json:"bytes_in"`
	BytesOut  int64  `json:"bytes_out"`
	IdleSince *int64 `json:"idle_since"`
	WakeSince *int64 `json:"wake_since"`
}

// activity reads a sandbox's row of the activity table on a node.
func (m *mesh) activity(n *member, id string) activityRow {
	m.t.Helper()
	var rows []activityRow
	out := m.sandmesh(n, "sql", "--json", "SELECT * FROM activity WHERE sandbox = '"+id+"'")
	check(m.t, json.Unmarshal([]byte(out), &rows))
	if len(rows) == 0 {
		return activityRow{}
	}
	return rows[0]
}

func atLeast(what string, got, want int64) error {
	if got < want {
		return fmt.Errorf("%s = %d, want at least %d", what, got, want)
	}
	return nil
}
