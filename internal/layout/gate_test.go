package layout

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// The gate decides for every protocol because it knows none. It may use the last hop, and no adapter or codec.
func TestTheGateImportsNoProtocol(t *testing.T) {
	const parts = module + "edge/internal/"
	list := exec.Command("go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, parts+"gate")
	list.Dir, list.Stderr = root, os.Stderr
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		part, ok := strings.CutPrefix(fields[0], parts)
		if !ok {
			continue
		}
		if !slices.Contains([]string{"gate", "routes", "budget", "tunnel"}, part) {
			t.Errorf("the gate must not depend on %s", part)
		}
		for _, imported := range fields[1:] {
			if within(imported, "net/http") || within(imported, "golang.org/x/net") || within(imported, "golang.org/x/crypto/ssh") {
				t.Errorf("%s must not import %s", part, imported)
			}
		}
	}
}
