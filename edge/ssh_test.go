package edge_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"
	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/edge"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/testenv"
)

// An sshMesh has OpenSSH at both ends: sshd in the sandbox "box", and its clients outside.
type sshMesh struct {
	*mesh
	dir     string
	gateway net.Addr // of the edge started last
	sshd    uint16
}

func newSSHMesh(t *testing.T) *sshMesh {
	sshd, keygen := testenv.Program(t, "sshd"), testenv.Program(t, "ssh-keygen")
	if os.Geteuid() == 0 {
		if err := os.MkdirAll("/run/sshd", 0o755); err != nil {
			testenv.Lacks(t, "/run/sshd, without which sshd does not run as root")
		}
	}
	s := &sshMesh{dir: t.TempDir()}
	s.mesh = onLoopback(t, s.listenSSH)
	for _, name := range []string{"host", "alice", "mallory"} {
		s.ok(exec.Command(keygen, "-q", "-t", "ed25519", "-N", "", "-f", s.path(name)).Run())
	}
	gatewayKey, hostKey, err := certadmin.SSHKeys(s.store.Reader(), time.Now())
	s.ok(err)
	s.write("known_hosts", "mesh "+hostKey[0]+"\n")
	s.write("sshd_config", fmt.Sprintf("HostKey %s\nAuthorizedKeysFile %s\nStrictModes no\nUsePAM no\nPermitUserRC no\n"+
		"PasswordAuthentication no\nKbdInteractiveAuthentication no\nSubsystem sftp internal-sftp\nSetEnv HOME=%s\n", s.path("host"), s.path("authorized_keys"), s.dir))
	s.write("ssh_config", fmt.Sprintf("HostName 127.0.0.1\nHostKeyAlias mesh\nUserKnownHostsFile %s\nGlobalKnownHostsFile /dev/null\n"+
		"StrictHostKeyChecking yes\nUpdateHostKeys yes\nBatchMode yes\nIdentitiesOnly yes\nIdentityAgent none\nKexAlgorithms curve25519-sha256\n", s.path("known_hosts")))
	s.needAccount(sshd)
	s.write("authorized_keys", gatewayKey[0]+"\n")
	s.sshd = s.worker.serveConns(func(conn net.Conn) {
		socket := must(conn.(*net.TCPConn).File())
		defer socket.Close()
		server := exec.CommandContext(t.Context(), sshd, "-i", "-f", s.path("sshd_config"), "-E", s.path("sshd.log"))
		server.Stdin, server.Stdout = socket, socket
		_ = server.Run() // it reports every disconnection as a failure
	})
	s.publishBox(nil)
	return s
}

// needAccount logs in with no mesh in between. sshd admits no account that is locked, or has no shell.
func (s *sshMesh) needAccount(sshd string) {
	s.write("authorized_keys", s.read("alice.pub"))
	s.write("sshd.log", "")
	direct := exec.Command(testenv.Program(s.t, "ssh"), "-F", s.path("ssh_config"), "-i", s.path("alice"),
		"-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-o", "LogLevel=ERROR",
		"-o", fmt.Sprintf("ProxyCommand=%s -i -f %s -E %s", sshd, s.path("sshd_config"), s.path("sshd.log")), "sandbox", "true")
	direct.Env = append(os.Environ(), "SHELL=/bin/sh") // for the ProxyCommand
	if out, err := direct.CombinedOutput(); err != nil {
		testenv.Lacks(s.t, fmt.Sprintf("an account that sshd admits (%s%s)", out, s.read("sshd.log")))
	}
}

func (s *sshMesh) listenSSH(m *mesh, cfg *edge.Config) {
	cfg.SSH, _ = m.listen(m.outside, loopback, 0)
	s.gateway = cfg.SSH.Addr()
}

func (s *sshMesh) path(name string) string { return filepath.Join(s.dir, name) }
func (s *sshMesh) read(name string) string { return string(must(os.ReadFile(s.path(name)))) }
func (s *sshMesh) write(name, text string) { s.ok(os.WriteFile(s.path(name), []byte(text), 0o600)) }

// publishBox lets in Alice's key and the token "secret". The port is public, which SSH must not mind.
func (s *sshMesh) publishBox(change row) {
	s.publish("box", 0, row{
		"ports":    ports(s.sshd, `"protocol": "ssh", "user": `+strconv.Quote(must(user.Current()).Username)),
		"ssh_keys": "[" + strconv.Quote(strings.TrimSpace(s.read("alice.pub"))) + "]", "token_sha256": hash("secret"),
	}, change)
}

// client prepares ssh or sftp with a key and a user name.
func (s *sshMesh) client(program, key, login string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	s.t.Cleanup(cancel)
	options := []string{"-F", s.path("ssh_config"), "-i", s.path(key), "-o", "User=" + login, "-o", fmt.Sprint("Port=", s.gateway.(*net.TCPAddr).Port)}
	return exec.CommandContext(ctx, testenv.Program(s.t, program), append(options, args...)...)
}

// expect runs a client to its end, and checks its exit status and that its output holds the text.
func (s *sshMesh) expect(cmd *exec.Cmd, status int, text string) {
	s.t.Helper()
	out, _ := cmd.CombinedOutput()
	if got := cmd.ProcessState.ExitCode(); got != status || !strings.Contains(string(out), text) {
		log, _ := os.ReadFile(s.path("sshd.log"))
		s.t.Errorf("%s: status %d and %q, want %d and %q\nsshd: %s", cmd.Args[5:], got, out, status, text, log)
	}
}

// A shell is a session that echoes lines until it is cut.
type shell struct {
	*exec.Cmd
	in  io.Writer
	out *bufio.Reader
}

func (s *sshMesh) openShell(key, login string, options ...string) *shell {
	s.t.Helper()
	cmd := s.client("ssh", key, login, append(options, "edge", "cat")...)
	sh := &shell{cmd, must(cmd.StdinPipe()), bufio.NewReader(must(cmd.StdoutPipe()))}
	s.ok(cmd.Start())
	s.t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it
	if !sh.echoes() {
		s.t.Fatalf("%s cannot log in", login)
	}
	return sh
}

func (sh *shell) echoes() bool {
	fmt.Fprintln(sh.in, "ping")
	line, _ := sh.out.ReadString('\n')
	return line == "ping\n"
}

// wantCut waits until ssh gives up by itself. Killed for lack of patience, it would have no status.
func (s *sshMesh) wantCut(sh *shell) {
	s.t.Helper()
	_ = sh.Wait()
	if sh.ProcessState.ExitCode() != 255 {
		s.t.Errorf("%s ended with %v, want a lost connection", sh.Args[5:], sh.ProcessState)
	}
}

func TestSSHCarriesWhatOpenSSHDoes(t *testing.T) {
	s := newSSHMesh(t)
	ssh := func(args ...string) *exec.Cmd { return s.client("ssh", "alice", "box", args...) }
	s.expect(ssh("edge", "cat; echo failed >&2; exit 42"), 42, "failed")

	// The command ends only if it learns that its output has no reader left.
	endless := ssh("edge", "yes")
	output := must(endless.StdoutPipe())
	s.ok(endless.Start())
	wantText(t, output, "y\n")
	s.ok(output.Close())
	_ = endless.Wait()
	if !endless.ProcessState.Exited() {
		t.Error("a command whose output was closed did not end")
	}

	terminal := ssh("-tt", "edge")
	terminal.Stdin = strings.NewReader("test -t 0 && echo $((6*7))-on-a-terminal; exit 3\n")
	s.expect(terminal, 3, "42-on-a-terminal")

	data := make([]byte, 3<<20) // more than a channel's window
	_, _ = rand.Read(data)
	pipe := ssh("edge", "cat")
	pipe.Stdin = bytes.NewReader(data)
	if out, err := pipe.Output(); err != nil || !bytes.Equal(out, data) {
		t.Errorf("%d bytes came back from cat: %v", len(out), err)
	}

	s.write("sent", string(data[:100<<10]))
	sftp := s.client("sftp", "alice", "box", "-b", "-", "edge")
	sftp.Stdin = strings.NewReader(fmt.Sprintf("put %s %s\nget %[2]s %s\n", s.path("sent"), s.path("remote"), s.path("back")))
	s.expect(sftp, 0, "")
	if s.read("back") != s.read("sent") {
		t.Error("sftp changed the file")
	}

	// The port inside is not published, and answers only after the client's half-close.
	inside := s.worker.serveConns(func(conn net.Conn) { fmt.Fprintf(conn, "got %s", must(io.ReadAll(conn))) })
	socket := filepath.Join(must(os.MkdirTemp("", "ssh")), "L") // a test's own folder is too long a path
	defer os.RemoveAll(filepath.Dir(socket))
	s.openShell("alice", "box", "-L", fmt.Sprintf("%s:127.0.0.1:%d", socket, inside))
	conn := must(net.Dial("unix", socket)).(*net.UnixConn)
	defer conn.Close()
	must(io.WriteString(conn, "forwarded"))
	s.ok(conn.CloseWrite())
	if got, err := io.ReadAll(conn); string(got) != "got forwarded" {
		t.Errorf("-L returned %q, %v", got, err)
	}

	s.startEdge(s.listenSSH)
	s.expect(ssh("edge", "echo through another edge"), 0, "through another edge")
	if known := s.read("known_hosts"); strings.Count(known, "\n") != 1 {
		t.Errorf("the client has learnt other keys for the edges:\n%s", known)
	}
}

func TestSSHAdmitsOnlyWhomTheRowAllows(t *testing.T) {
	s := newSSHMesh(t)
	try := func(key, login string, status int, text string) {
		t.Helper()
		s.expect(s.client("ssh", key, login, "edge", "echo inside"), status, text)
	}
	const denied = "Permission denied"
	try("mallory", "box", 255, denied)
	try("alice", "other", 255, denied)
	try("mallory", "wrong", 255, denied)
	try("mallory", hash("secret"), 255, denied)
	try("mallory", "secret", 0, "inside")

	s.publish("twin", 0, row{"ports": `[{"port": 22, "protocol": "ssh"}]`, "token_sha256": hash("secret")})
	try("mallory", "secret", 255, "log in as ID+TOKEN")
	try("mallory", "box+secret", 0, "inside")
	try("mallory", "box+wrong", 255, denied)

	// A tenant who makes another's id its own token gets none of that sandbox's visitors.
	s.publish("thief", 0, row{"ports": `[{"port": 23, "protocol": "ssh"}]`, "token_sha256": hash("box")})
	try("alice", "box", 0, "inside")

	s.link("outdated", "box", -time.Second)
	try("mallory", "outdated", 255, "link_expired")

	// Daytona's clients give a token as the user name too.
	s.sql("INSERT INTO domains (name, dialect) VALUES ('daytona.test', 'daytona')")
	s.publishBox(row{"domain": "daytona.test", "token_sha256": hash("daytonatoken")})
	try("mallory", "daytonatoken", 0, "inside")

	s.publishBox(row{"ports": "[3000]"})
	try("alice", "box", 255, "port_not_published")
	s.publishBox(row{"state": "paused"})
	try("alice", "box", 255, "sandmesh: paused")
	s.publishBox(nil)
	s.write("authorized_keys", "")
	try("alice", "box", 255, "sandmesh cert ssh-key")
}

func TestSSHSessionsEndWithWhatAdmittedThem(t *testing.T) {
	s := newSSHMesh(t)
	s.link("deleted", "box", time.Hour)
	s.link("expiring", "box", time.Hour)
	shells := []*shell{s.openShell("mallory", "secret"), s.openShell("mallory", "deleted"), s.openShell("mallory", "expiring"), s.openShell("alice", "box")}
	for _, change := range []string{
		"UPDATE sandboxes SET token_sha256 = '" + hash("rotated") + "'",
		"DELETE FROM links WHERE token_sha256 = '" + hash("deleted") + "'",
		"UPDATE links SET expires = unixepoch() * 1000 + 1500",
		"UPDATE sandboxes SET ssh_keys = '[]'",
	} {
		s.sql(change)
		s.wantCut(shells[0])
		shells = shells[1:]
		if slices.ContainsFunc(shells, func(sh *shell) bool { return !sh.echoes() }) {
			t.Fatalf("%s also ended a session that is still allowed", change)
		}
	}

	last := s.openShell("mallory", "rotated")
	s.sql("DELETE FROM sandboxes")
	s.wantCut(last)
	s.eventually("nothing is left open", func() bool {
		return s.edge.metric("ssh_connections", "") == 0 && s.edge.Status().Streams == 0 && s.worker.Status().Tunnels == 0
	})
}

func TestSSHBehindAProxyLogsTheClientAndNoToken(t *testing.T) {
	s := newSSHMesh(t)
	var log lockedBuffer
	s.startEdge(s.listenSSH, func(_ *mesh, cfg *edge.Config) {
		cfg.TrustedProxies, cfg.Log = []netip.Prefix{netip.PrefixFrom(loopback, 32)}, slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	})
	conn := must(net.Dial("tcp", s.gateway.String()))
	defer conn.Close()
	must(proxyproto.HeaderProxyFromAddrs(2, &net.TCPAddr{IP: net.IPv4(192, 0, 2, 7), Port: 1}, s.gateway).WriteTo(conn))
	_, _, _, err := ssh.NewClientConn(conn, "", &ssh.ClientConfig{User: "secret", HostKeyCallback: ssh.InsecureIgnoreHostKey()})
	s.ok(err)
	s.expect(s.client("ssh", "mallory", "secret-misspelt", "edge"), 255, "Permission denied")
	s.eventually("both are logged", func() bool {
		return strings.Contains(log.String(), "client=192.0.2.7:1 by=token") && strings.Contains(log.String(), "login_failed")
	})
	if strings.Contains(log.String(), "secret") {
		t.Errorf("the log holds a token:\n%s", log.String())
	}
}

func TestSSHWakesASandboxAndOutlivesADrain(t *testing.T) {
	s := newSSHMesh(t)
	s.publishBox(row{"state": "paused", "wake": 1})
	resumed := make(chan struct{})
	go func() {
		defer close(resumed)
		for len(s.node.wakeRequests()) == 0 && t.Context().Err() == nil {
			time.Sleep(time.Millisecond)
		}
		_, _ = s.store.Exec(t.Context(), catalog.Statement{SQL: "UPDATE sandboxes SET state = 'running'"}) // else the login fails
	}()
	sh := s.openShell("alice", "box")
	<-resumed

	drained := make(chan error, 1)
	go func() { drained <- s.edge.Drain(t.Context()) }()
	s.eventually("the listener is closed", func() bool {
		conn, err := net.Dial("tcp", s.gateway.String())
		if err == nil {
			conn.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED)
	})
	if !sh.echoes() || len(drained) > 0 {
		t.Fatal("the drain did not wait for the session")
	}
	s.sql("UPDATE sandboxes SET ssh_keys = '[]'")
	s.wantCut(sh)
	s.ok(<-drained)
}
