package edge_test

import (
	"encoding/json"
	"fmt"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

func TestADaytonaRowHoldsAnAccountKeyAndAPreviewToken(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("daytona.test", "box", []int{3000, 2280, 22222}, private("account-key"))
		m.under("daytona.test", "other", []int{3000}, private("account-key"))
		m.linkTo("preview", "box", 0, time.Hour)
		m.get("https://daytona.test/toolbox/box/", "Authorization", "Bearer account-key").reaches("2280-box")
		m.get("https://daytona.test/toolbox/box/?DAYTONA_SANDBOX_AUTH_KEY=preview").reaches("2280-box")
		for _, app := range []string{"3000-box", "22222-box"} {
			m.get("https://"+app+".daytona.test", "X-Daytona-Preview-Token", "preview").reaches(app)
		}
		m.get("https://3001-box.daytona.test", "X-Daytona-Preview-Token", "preview").wantError(404, "port_not_published")
		m.get("https://3000-other.daytona.test", "X-Daytona-Preview-Token", "preview").wantError(401, "token_invalid")
	})
}

func TestADaytonaSignedURLAdmitsItsVisitorForAnHour(t *testing.T) {
	speakingDialects(t, func(t *testing.T, m *mesh) {
		m.under("daytona.test", "box", []int{3000}, private("secret"))
		m.under("mesh.test", "native", []int{3000}, private("secret"))
		m.linkTo("nativelink", "native", 3000, time.Minute)
		m.get("https://3000-nativelink.mesh.test").wantHeader("Set-Cookie").reaches("3000-native")

		passes := map[string]string{}
		visit := func(link, pass string) reply {
			return m.get("https://3000-"+link+".daytona.test", "Cookie", cookie+pass)
		}
		for _, link := range []string{"kept", "deleted", "shortened"} {
			m.linkTo(link, "box", 3000, time.Minute)
			passes[link] = visit(link, "").Cookies()[0].Value
		}
		m.sql("DELETE FROM links WHERE token_sha256 = ?", hash("deleted"))
		m.sql("UPDATE links SET expires = expires - 1 WHERE token_sha256 = ?", hash("shortened"))

		time.Sleep(59 * time.Minute)
		visit("kept", passes["kept"]).wantHeader("Set-Cookie").reaches("3000-box").want(t, "localhost:3000", "/", "Cookie", "")
		visit("kept", "").wantError(401, "link_expired")
		visit("kept", passes["shortened"]).wantError(401, "link_expired")
		visit("deleted", passes["deleted"]).wantError(404, "unknown_sandbox")
		visit("shortened", passes["shortened"]).wantError(401, "link_expired")
		time.Sleep(time.Minute)
		visit("kept", passes["kept"]).wantError(401, "link_expired")
	})
}

// daytonaDaemon stands in for the toolbox in a Daytona sandbox.
func daytonaDaemon(w http.ResponseWriter, r *http.Request) {
	var asked struct {
		Command string
		Paths   []string
	}
	switch err := json.NewDecoder(r.Body).Decode(&asked); {
	case err != nil, r.Header.Get("Authorization") != "":
		http.Error(w, "a bad request, or one with the account's key", http.StatusBadRequest)
	case r.URL.Path == "/process/execute":
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"exitCode": 0, "result": %q}`, "ran "+asked.Command)
	case r.URL.Path == "/files/bulk-download":
		parts := multipart.NewWriter(w)
		defer parts.Close()
		w.Header().Set("Content-Type", parts.FormDataContentType())
		for _, path := range asked.Paths {
			fmt.Fprint(must(parts.CreateFormFile("file", path)), "the text of "+path)
		}
	default:
		http.NotFound(w, r)
	}
}

func TestTheDaytonaSDKWorksUnchanged(t *testing.T) {
	m := onLoopback(t)
	m.sql("INSERT INTO domains (name, dialect) VALUES ('daytona.test', 'daytona')")
	m.publish("box", 0, private("account-key"), row{"domain": "daytona.test", "ports": fmt.Sprintf(
		`[{"port": 2280, "target_port": %d}, {"port": 3000, "target_port": %d}]`, m.worker.serve(daytonaDaemon), m.worker.serve(says("the app")))})
	m.linkTo("preview-token", "box", 0, time.Hour)

	domain := "daytona.test:" + portOf(m.edge.https)
	controlPlane := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if strings.HasSuffix(r.URL.Path, "/preview-url") {
			fmt.Fprintf(w, `{"url": "https://3000-box.%s", "token": "preview-token"}`, domain)
		} else {
			fmt.Fprintf(w, `{"id": "box", "state": "started", "toolboxProxyUrl": "https://%s/toolbox"}`, domain)
		}
	}))
	defer controlPlane.Close()
	if out, err := m.nodeScript("daytona.mjs", controlPlane.URL).CombinedOutput(); err != nil || !strings.HasSuffix(string(out), "done\n") {
		t.Fatalf("%v\n%s\nthe edge saw:\n%s", err, out, m.edge.accessLog.String())
	}
}
