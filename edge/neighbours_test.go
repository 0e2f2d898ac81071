package edge_test

import (
	"net/http"
	"testing"
)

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

func TestAnAppLeavesNothingBehindOnAHostNameThatServesMany(t *testing.T) {
	lasting := []string{"Service-Worker-Allowed", "Nel", "Report-To", "Clear-Site-Data"}
	speakingDialects(t, func(t *testing.T, m *mesh) {
		app := m.worker.serve(func(w http.ResponseWriter, _ *http.Request) {
			for _, name := range lasting {
				w.Header().Set(name, `"storage"`)
			}
			w.Header().Set("Cache-Control", "max-age=86400")
			w.Header().Set("Content-Security-Policy", "img-src 'none'")
		})
		m.publish("box", app, row{"domain": "e2b.test"})
		shared := m.get("https://sandbox.e2b.test", "E2b-Sandbox-Id", "box", "E2b-Sandbox-Port", "80").wantBody("").
			wantHeader("Cache-Control", "no-store").
			wantHeader("Content-Security-Policy", "img-src 'none'", "sandbox allow-downloads allow-forms allow-modals allow-popups allow-scripts")
		own := m.get("https://80-box.e2b.test").wantHeader("Cache-Control", "max-age=86400").wantHeader("Content-Security-Policy", "img-src 'none'")
		for _, name := range lasting {
			shared.wantHeader(name)
			own.wantHeader(name, `"storage"`)
		}
	})
}
