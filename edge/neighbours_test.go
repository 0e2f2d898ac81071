package edge_test

import "testing"

func TestACustomHostCannotSetCookiesForTheSandboxNameAboveIt(t *testing.T) {
	simulate(t, func(t *testing.T, m *mesh) {
		m.publish("evil", m.worker.serve(setsHeader))
		m.publish("web", 1)
		for above, kept := range map[string]bool{hostOf("web"): false, hostOf("future"): false, hostOf("evil"): true, "shop." + testDomain: true} {
			m.sql("INSERT INTO hosts (name, sandbox, port) VALUES (?, 'evil', 80)", "x."+above)
			sent, want := "a=1; Domain="+above, "a=1"
			if kept {
				want = sent
			}
			m.get(urlOf("evil"), "Host", "x."+above, "Set", "Set-Cookie: "+sent).wantHeader("Set-Cookie", want)
		}
	})
}
