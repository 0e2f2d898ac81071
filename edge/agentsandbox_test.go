package edge_test

import (
	"testing"

	"github.com/sandmesh/sandmesh/internal/kubename"
)

func TestAgentSandboxRoutesByHeaders(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.sql("INSERT INTO domains (name, dialect) VALUES ('agents.test', 'agent-sandbox')")
		const url, name, namespace, port = "https://agents.test/execute", "X-Sandbox-ID", "X-Sandbox-Namespace", "X-Sandbox-Port"
		home, other := kubename.ID("", "default", "box"), kubename.ID("", "team", "box")
		m.under("agents.test", home, []int{8888, 3000})
		m.under("agents.test", other, []int{8888}, private("secret"))

		m.get(url, name, "box").reaches("8888-"+home).want(t, "agents.test", "/execute")
		m.get(url, name, "box", port, "3000", "X-Sandbox-Pod-IP", "192.0.2.1").reaches("3000-" + home)
		m.get("https://3000-"+home+".agents.test", name, "box", namespace, "team").reaches("3000-" + home)
		m.get(url, name, "box", namespace, "team", "Authorization", "Bearer secret").reaches("8888-"+other).
			want(t, "agents.test", "/execute", "Authorization", "")

		refused := m.get(url, name, "box", namespace, "team")
		refused.wantError(401, "token_required")
		refused.wantFields(map[string]string{"detail": "*"})
		m.get(url, name, "box", namespace, "elsewhere").wantError(502, "unknown_sandbox")
		m.get(url, name, home).wantError(502, "unknown_sandbox")
		for _, headers := range [][]string{{}, {name, "a/b"}, {name, "box", namespace, "a.b"}, {name, "box", port, "0"}} {
			m.get(url, headers...).wantError(400, "bad_host")
		}
		m.get(url, name, "box", namespace, "team", namespace, "default").wantError(400, "bad_host")
	})
}

func TestAgentSandboxTakesThePrefixFromTheDomain(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.sql("INSERT INTO projects (name, prefix) VALUES ('acme', 'acme-')")
		m.sql("INSERT INTO domains (name, dialect, project) VALUES ('acme.test', 'agent-sandbox', 'acme'), ('agents.test', 'agent-sandbox', NULL)")
		id := kubename.ID("acme-", "default", "box")
		m.under("acme.test", id, []int{8888}, row{"project": "acme"})

		m.get("https://acme.test", "X-Sandbox-ID", "box").reaches("8888-" + id)
		m.get("https://agents.test", "X-Sandbox-ID", "box").wantError(502, "unknown_sandbox")
	})
}
