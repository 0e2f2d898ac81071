package edge_test

import (
	"net/http"
	"testing"
)

func TestACustomHostServesAReusedIDOnlyWithinItsProject(t *testing.T) {
	simulate(t, func(_ *testing.T, m *mesh) {
		m.sql("INSERT INTO projects (name) VALUES ('acme'), ('zed')")
		m.publish("web", m.worker.serve(says("first")), row{"project": "acme"})
		m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('www.test', 'web', 80)")
		m.get("https://www.test").wantBody("first")

		m.sql("DELETE FROM sandboxes")
		m.publish("web", m.worker.serve(says("stranger")), row{"project": "zed"})
		m.get("https://www.test").wantError(http.StatusNotFound, "unknown_sandbox")

		m.sql("DELETE FROM sandboxes")
		m.publish("web", m.worker.serve(says("second")), row{"project": "acme"})
		m.get("https://www.test").wantBody("second")
	})
}

func TestAProjectsCeilingMakesItsPortsPrivate(t *testing.T) {
	simulate(t, func(_ *testing.T, m *mesh) {
		m.publish("web", m.worker.serve(says("hello")), row{"token_sha256": hash("secret")})
		m.get(urlOf("web")).wantBody("hello")
		m.sql("INSERT INTO projects (name, allow_public) VALUES ('default', 0)")
		m.get(urlOf("web")).wantError(http.StatusUnauthorized, "token_required")
		m.get(urlOf("web") + "/?sandmesh_token=secret").wantBody("hello")
		m.sql("DELETE FROM projects")
		m.get(urlOf("web")).wantBody("hello")
	})
}
