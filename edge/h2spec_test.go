package edge_test

import (
	"encoding/xml"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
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

// h2spec runs some sections, or all, and returns what went wrong in each case: nothing, for one that passed.
func h2spec(t *testing.T, addr string, sections ...string) map[h2specCase]string {
	host, port, _ := net.SplitHostPort(addr)
	path := filepath.Join(t.TempDir(), "report.xml")
	args := append(sections, "--tls", "--insecure", "--host", host, "--port", port, "--junit-report", path)
	out, _ := exec.CommandContext(t.Context(), testenv.Tool(t, "h2spec"), args...).CombinedOutput() // it fails when any case does
	var report struct {
		Suites []h2specSuite `xml:"testsuite"`
	}
	text, _ := os.ReadFile(path)
	if err := xml.Unmarshal(text, &report); err != nil {
		t.Errorf("h2spec left no report: %v\n%s", err, out)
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

	ran := make(chan map[h2specCase]string)
	go func() { ran <- h2spec(t, bare.Listener.Addr().String()) }()
	results, baseline := h2spec(t, addr), <-ran
	if len(results) < 140 || len(results) != len(baseline) {
		t.Fatalf("%d cases ran against the edge and %d against net/http", len(results), len(baseline))
	}
	// Some cases race with the response or wait on a timer, so one must fail several times over to count.
	const tries = 5
	shared := 0
	for c, trouble := range results {
		for try := 1; trouble != "" && baseline[c] == "" && try < tries; try++ {
			if again, ok := h2spec(t, addr, c.section)[c]; ok {
				trouble = again
			}
			baseline[c] = h2spec(t, bare.Listener.Addr().String(), c.section)[c]
		}
		switch {
		case trouble == "":
		case baseline[c] != "":
			shared++
		default:
			t.Errorf("%s, %s: %s", c.section, c.name, trouble)
		}
	}
	t.Logf("%d cases; %d fail on both servers", len(results), shared)
}
