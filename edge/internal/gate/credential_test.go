package gate

import (
	"encoding/base64"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
)

// The API refuses a line with options, but sqlite3 and the first release store one.
func TestAKeyLineWithOptionsAdmitsNobody(t *testing.T) {
	wire := append([]byte("\x00\x00\x00\x0bssh-ed25519\x00\x00\x00\x20"), make([]byte, 32)...)
	plain := "ssh-ed25519 " + base64.StdEncoding.EncodeToString(wire)
	for line, want := range map[string]bool{plain: true, `command="true" ` + plain: false, "restrict " + plain: false} {
		if got := SSHKey(wire).isListedBy(&catalog.Sandbox{Access: catalog.Access{SSHKeys: []string{line}}}); got != want {
			t.Errorf("%q admits its key: %t", line, got)
		}
	}
}
