package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// explained checks that `sandmesh explain` ends at a step, given as "name" or
// "name error_code", that it says the text, and that its exit status agrees.
func explained(t *testing.T, on *member, url, want, text string) error {
	cmd := on.Command(t.Context(), "explain", "--json", url)
	out, err := on.RunCommand(cmd)
	var x client.Explanation
	if json.Unmarshal([]byte(out), &x) != nil || len(x.Steps) == 0 {
		return fmt.Errorf("explain %s printed %q: %w", url, out, err)
	}
	last := x.Steps[len(x.Steps)-1]
	status := 1
	if last.Error == "" {
		status = 0
	}
	if strings.TrimSpace(last.Name+" "+last.Error) != want || !strings.Contains(out, text) || cmd.ProcessState.ExitCode() != status || x.OK != (status == 0) {
		return fmt.Errorf("explain %s exited %d, want it to end at %q and say %q:\n%s", url, cmd.ProcessState.ExitCode(), want, text, out)
	}
	return nil
}

func TestExplainNamesTheStepThatFails(t *testing.T) {
	m := onLoopback(t)
	edge := m.addSplit(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker", Set: map[string]string{"forwarder.networks": "127.0.0.1/32"}})
	var requests atomic.Int64
	target, port := m.app(worker, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests.Add(1) }))
	m.sandmesh(worker, "publish", "web", "--app", "shop", "--token", "right", "--target", target,
		"--port", "80:"+strconv.Itoa(port), "--port", "81:"+strconv.Itoa(m.FreePort()), "--port", "82:"+strconv.Itoa(port)+"/tcp")
	m.sandmesh(worker, "sql", "--wait", "0", `INSERT INTO sandboxes (id, worker, target, ports) VALUES
		('outside', 'worker', '127.0.0.4', '[80]'), ('orphan', 'nobody', '127.0.0.3', '[80]')`) // a wait would find them out
	m.sandmesh(worker, "sql", "--wait", "1m", `
		INSERT INTO domains (name) VALUES ('other.test');
		INSERT INTO hosts (name, sandbox, port) VALUES ('shop.example.com', 'web', 80), ('gone.example.com', 'gone', 80);
		INSERT INTO sandboxes (id, worker, target, state, wake, ports) VALUES ('asleep', 'worker', '127.0.0.2', 'paused', 1, '[80]')`)

	web := rig.URL("web", 80)
	for _, tc := range []struct{ url, want, text string }{
		{web, "app", "a visitor needs the token"},
		{web + "/?sandmesh_token=right", "app", "token opens it"},
		{web + "/?sandmesh_token=wrong", "access token_invalid", "current token"},
		{m.sandmesh(worker, "link", "web", "80", "--host", "--wait", "1m"), "app", "token opens it"},
		{"Shop.example.com", "app", "custom host"},
		{rig.URL("shop", 80), "app", "replicas"},
		{rig.URL("web", 82), "app", "speak tcp"},
		{"https://example.org", "host bad_host", "hosts table"},
		{rig.URL("nothing", 80), "row unknown_sandbox", "publish the sandbox"},
		{"gone.example.com", "row unknown_sandbox", "of gone"},
		{"https://80-web.other.test", "row unknown_sandbox", "only under mesh.test"},
		{rig.URL("web", 83), "row port_not_published", "[80 81 82]"},
		{rig.URL("asleep", 80), "row paused", "ask for a wake"},
		{rig.URL("orphan", 80), "worker worker_unreachable", "nobody"},
		{rig.URL("outside", 80), "forwarder target_not_allowed", "forwarder.networks"},
		{rig.URL("web", 81), "app port_closed", "start the app"},
	} {
		eventually(t, func() error { return explained(t, worker, tc.url, tc.want, tc.text) })
	}
	const traces = "SELECT sandbox FROM activity WHERE wake_since OR last_active OR bytes_in OR bytes_out"
	if found := m.sandmesh(edge, "sql", "--json", traces) + m.sandmesh(worker, "sql", "--json", traces); found != "[][]" || requests.Load() != 0 {
		t.Errorf("explaining sent the app %d requests, and left activity: %s", requests.Load(), found)
	}

	if _, err := worker.Sandmesh(t.Context(), "explain", web, "--edge", "worker"); err == nil || !strings.Contains(err.Error(), "there are edge") {
		t.Errorf("explain through a node that is no edge: %v", err)
	}
	worker.process["forwarder"].Kill()
	check(t, explained(t, edge, web, "forwarder worker_unreachable", "start the forwarder on worker"))
	edge.process["edge"].Kill()
	check(t, explained(t, worker, web, "edge edge_unreachable", "not running"))
}

func TestExplainTellsABlockedWireGuardPortFromADeadForwarder(t *testing.T) {
	m := inNamespaces(t)
	edge := m.add(rig.NodeSpec{Name: "edge", Region: "ams", Roles: "edge"})
	worker := m.addSplit(rig.NodeSpec{Name: "worker", Region: "sjc", Roles: "worker"})
	url := m.publish(worker, "web", says("hello"))
	eventually(t, func() error { return explained(t, worker, url, "app", "last handshake") })

	worker.process["forwarder"].Kill()
	eventually(t, func() error { return explained(t, edge, url, "forwarder worker_unreachable", "carries packets") })

	check(t, worker.Drop(t.Context(), "udp dport 51820"))
	eventually(t, func() error { return explained(t, worker, url, "backhaul worker_unreachable", "UDP port 51820") })
}
