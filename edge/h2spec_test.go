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
	"strconv"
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
// with the response or wait on a timer, and h2spec gives up on a whole run when one
// handshake is slow.
const h2specTries = 8

// h2spec runs a section and returns what went wrong in each case: nothing, for one
// that passed. It waits so many seconds for each answer, and longer with each try.
func h2spec(t *testing.T, addr, section string, seconds int) map[h2specCase]string {
	host, port, _ := net.SplitHostPort(addr)
	path := filepath.Join(t.TempDir(), "report.xml")
	var report struct {
		Suites []h2specSuite `xml:"testsuite"`
	}
	for try := 1; ; try++ {
		cmd := exec.CommandContext(t.Context(), testenv.Tool(t, "h2spec"), section, "--tls", "--insecure", "--host", host, "--port", port,
			"--junit-report", path, "--timeout", strconv.Itoa(seconds*try))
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
	port := m.worker.serve(app)
	m.publish("web", port, row{"ports": ports(port, `"protocol": "h2c"`)}) // or one case would open a thousand tunnels
	m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('localhost', 'web', 80)")
	m.get("https://localhost").wantBody("a body of some length")
	addr := strings.Replace(m.edge.https, "127.0.0.1", "localhost", 1)

	results := map[h2specCase]string{}
	for _, section := range strings.Fields("generic http2/3 http2/4 http2/5 http2/6 http2/7 http2/8 hpack") {
		maps.Copy(results, h2spec(t, addr, section, 2))
	}
	if len(results) < 140 {
		t.Fatalf("only %d cases ran", len(results))
	}
	shared := 0
	for c, trouble := range results {
		var onBare string
		for try := 0; trouble != "" && onBare == "" && try < h2specTries; try++ {
			if onBare = h2spec(t, bare.Listener.Addr().String(), c.section, 2)[c]; onBare != "" {
				shared++
			} else if again, ok := h2spec(t, addr, c.section, 5*(try+1))[c]; ok {
				trouble = again
			}
		}
		if trouble != "" && onBare == "" {
			t.Errorf("%s, %s: %s", c.section, c.name, trouble)
		}
	}
	t.Logf("%d cases; %d fail on both servers", len(results), shared)
}
