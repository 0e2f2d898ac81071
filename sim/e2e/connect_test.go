package e2e

import (
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

func TestConnectReachesTCPPorts(t *testing.T) {
	m := onLoopback(t)
	n := m.add(rig.NodeSpec{Name: "ams", Region: "ams", Roles: "edge,worker"})
	app, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer app.Close()
	go func() { // it answers only after the client's half-close
		for {
			conn, err := app.Accept()
			if err != nil {
				return
			}
			question, _ := io.ReadAll(conn)
			fmt.Fprintf(conn, "got %s", question)
			conn.Close()
		}
	}()
	const secretSHA256 = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"
	port := app.Addr().(*net.TCPAddr).Port
	m.sandmesh(n, "sql", fmt.Sprintf(`INSERT INTO sandboxes (id, worker, target, token_sha256, ports) VALUES ('db', 'ams', '127.0.0.1', '%s',
		'[{"port": 1, "target_port": %d, "protocol": "tcp"}, {"port": 2, "target_port": %[2]d, "protocol": "tcp", "access": "public"}]')`, secretSHA256, port))

	ca, err := os.ReadFile(filepath.Join(n.Dir, "ca.pem"))
	check(t, err)
	savedCA := filepath.Join(t.TempDir(), "ca.pem") // as Notepad saves it
	check(t, os.WriteFile(savedCA, []byte("\ufeff"+strings.ReplaceAll(string(ca), "\n", "\r\n")), 0o600))

	// The command needs no node, so it is given a directory without one.
	common := []string{"--dir", t.TempDir(), "--edge", n.ListenAddr("edge.https"), "--cacert", filepath.Join(n.Dir, "ca.pem")}
	for _, c := range []struct {
		args []string
		want string
	}{
		{[]string{rig.URL("db", 1), "--token", "secret"}, "got question"},
		{[]string{rig.URL("db", 1) + "\r", "--token", " secret\r\n"}, "got question"},
		{[]string{rig.URL("db", 1), "--token", "secret", "--cacert", savedCA}, "got question"},
		{[]string{rig.URL("db", 1) + "/?sandmesh_token=secret"}, "got question"},
		{[]string{"2-db." + rig.Domain}, "got question"},
		{[]string{rig.URL("db", 1)}, "exit status 1: sandmesh: token_required"},
		{[]string{rig.URL("db", 1), "--token", "wrong"}, "exit status 1: sandmesh: token_invalid"},
		{[]string{"ftp://2-db." + rig.Domain}, "exit status 2"},
	} {
		eventually(t, func() error {
			cmd := n.Command(t.Context(), append(append([]string{"connect"}, common...), c.args...)...)
			cmd.Stdin = strings.NewReader("question")
			if out, err := n.RunCommand(cmd); out != c.want && (err == nil || !strings.Contains(err.Error(), c.want)) {
				return fmt.Errorf("connect %v: %s, want %q", c.args, fmt.Sprint(out, err), c.want)
			}
			return nil
		})
	}

	listener, err := n.StartCommand(n.Command(t.Context(), append([]string{"connect", rig.URL("db", 1), "--token", "secret", "--listen", "0"}, common...)...))
	check(t, err)
	eventually(t, func() error {
		if !strings.HasSuffix(listener.Log(), "\n") {
			return fmt.Errorf("connect --listen has printed %q", listener.Log())
		}
		return nil
	})
	for _, question := range []string{"one", "two"} {
		conn, err := net.Dial("tcp", strings.TrimSpace(listener.Log()))
		check(t, err)
		defer conn.Close()
		fmt.Fprint(conn, question)
		check(t, conn.(*net.TCPConn).CloseWrite())
		if answer, err := io.ReadAll(conn); err != nil || string(answer) != "got "+question {
			t.Errorf("the local port answers %q, %v", answer, err)
		}
	}
}
