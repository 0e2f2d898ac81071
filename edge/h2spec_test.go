package edge_test

import (
	"encoding/xml"
	"io"
	"maps"
	"net"
	"net/http"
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
		Skipped *string `xml:"skipped"`
	} `xml:"testcase"`
}

type h2specCase struct{ section, name string }

// h2specTries is how often a case or a run must fail to count. On a busy machine
// an answer can come too late, and h2spec gives up on a whole run when one handshake is slow.
const h2specTries = 3

// h2spec runs a section and returns what went wrong in each case: nothing, for one
// that passed. It waits so many seconds for each answer, and longer with each try.
func h2spec(t *testing.T, addr, section string, seconds int) map[h2specCase]string {
	host, port, _ := net.SplitHostPort(addr)
	path := filepath.Join(t.TempDir(), "report.xml")
	var report struct {
		Suites []h2specSuite `xml:"testsuite"`
	}
	for try := 1; ; try++ {
		cmd := exec.CommandContext(t.Context(), testenv.Tool(t, "h2spec"), section, "--strict", "--tls", "--insecure", "--host", host, "--port", port,
			"--junit-report", path, "--timeout", strconv.Itoa(seconds*try))
		out, _ := cmd.CombinedOutput() // it fails when any case does
		text, _ := os.ReadFile(path)
		if xml.Unmarshal(text, &report) == nil {
			break
		}
		t.Logf("h2spec %s left no report: …%s", section, out[max(0, len(out)-300):])
		if try == h2specTries {
			t.FailNow()
		}
	}
	results := map[h2specCase]string{}
	for _, suite := range report.Suites {
		for _, c := range suite.Cases {
			var trouble string
			for _, text := range []*string{c.Failure, c.Error, c.Skipped} {
				if text != nil {
					trouble += "failed: " + *text
				}
			}
			results[h2specCase{suite.Package, c.Name}] += trouble
		}
	}
	return results
}

func TestH2specPassesInFull(t *testing.T) {
	testenv.Tool(t, "h2spec")
	// h2spec dials the host that it names, so the sandbox gets a name that resolves.
	m := onLoopback(t)
	port := m.worker.serve(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, "a body of some length")
	})
	m.publish("web", port, h2cPort(port)) // or one case would open a thousand tunnels
	m.sql("INSERT INTO hosts (name, sandbox, port) VALUES ('localhost', 'web', 80)")
	m.get("https://localhost").wantBody("a body of some length")
	addr := strings.Replace(m.edge.https, "127.0.0.1", "localhost", 1)

	results := map[h2specCase]string{}
	for _, section := range []string{"generic", "http2", "hpack"} {
		maps.Copy(results, h2spec(t, addr, section, 5))
	}
	if len(results) < 140 {
		t.Fatalf("only %d cases ran", len(results))
	}
	for c, trouble := range results {
		for try := 1; trouble != "" && try < h2specTries; try++ {
			t.Logf("%s, %s: %s", c.section, c.name, trouble)
			if again, ok := h2spec(t, addr, c.section, 10*try)[c]; ok {
				trouble = again
			}
		}
		if trouble != "" {
			t.Errorf("%s, %s: %s", c.section, c.name, trouble)
		}
	}
}
