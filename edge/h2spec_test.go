package edge_test

import (
	"encoding/xml"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/internal/testenv"
)

// h2specSuite is one section of h2spec's report. Its package is the section's id on the command line.
type h2specSuite struct {
	Package string `xml:"package,attr"`
	Cases   []struct {
		Name    string  `xml:"classname,attr"`
		Failure *string `xml:"failure"`
		Error   *string `xml:"error"`
	} `xml:"testcase"`
}

type h2specCase struct{ section, name string }

// h2specTries is how often a case or a run must fail to count. Some cases race
// with the response or wait on a timer, and h2spec gives up on a whole run when a
// server closes the connection while it is still writing.
const h2specTries = 8

// h2spec runs a section and returns what went wrong in each case: nothing, for one that passed.
func h2spec(t *testing.T, addr, section string) map[h2specCase]string {
	host, port, _ := net.SplitHostPort(addr)
	path := filepath.Join(t.TempDir(), "report.xml")
	var report struct {
		Suites []h2specSuite `xml:"testsuite"`
	}
	for try := 1; ; try++ {
		cmd := exec.CommandContext(t.Context(), testenv.Tool(t, "h2spec"), section, "--tls", "--insecure", "--host", host, "--port", port, "--junit-report", path)
		out, _ := cmd.CombinedOutput() // it fails when any case does
		text, _ := os.ReadFile(path)
		if xml.Unmarshal(text, &report) == nil {
			break
		}
		if t.Logf("h2spec %s left no report: …%s", section, out[max(0, len(out)-300):]); try == h2specTries {
			t.FailNow()
		}
	}
	results := map[h2specCase]string{}
	for _, suite := range report.Suites {
		for _, c := range suite.Cases {
			var trouble string
			for _, text := range []*string{c.Failure, c.Error} {
				if text != nil {
					trouble += "failed: " + *text
				}
			}
			results[h2specCase{suite.Package, c.Name}] += trouble
		}
	}
	return results
}

func TestH2specFindsNothingThatNetHTTPDoesNotHave(t *testing.T) {
	testenv.Tool(t, "h2spec")
	app := func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, "a body of some length")
	}
	bare := httptest.NewUnstartedServer(http.HandlerFunc(app))
	bare.EnableHTTP2, bare.Config.ErrorLog = true, log.New(io.Discard, "", 0)
	bare.StartTLS()
	defer bare.Close()

	// h2spec dials the host that it names, so the sandbox gets a name that resolves.
	m := onLoopback(t)
	m.publish("web", m.worker.serve(app))
	m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('localhost', 'web', 80)")
	m.get("https://localhost").wantBody("a body of some length")
	_, port, _ := net.SplitHostPort(m.edge.https)
	addr := "localhost:" + port

	results := map[h2specCase]string{}
	for _, section := range strings.Fields("generic http2/3 http2/4 http2/5 http2/6 http2/7 http2/8 hpack") {
		maps.Copy(results, h2spec(t, addr, section))
	}
	if len(results) < 140 {
		t.Fatalf("only %d cases ran", len(results))
	}
	shared := 0
	for c, trouble := range results {
		var onBare string
		for try := 0; trouble != "" && onBare == "" && try < h2specTries; try++ {
			if onBare = h2spec(t, bare.Listener.Addr().String(), c.section)[c]; onBare != "" {
				shared++
			} else if again, ok := h2spec(t, addr, c.section)[c]; ok {
				trouble = again
			}
		}
		if trouble != "" && onBare == "" {
			t.Errorf("%s, %s: %s", c.section, c.name, trouble)
		}
	}
	t.Logf("%d cases; %d fail on both servers", len(results), shared)
}
