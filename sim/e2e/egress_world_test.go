package e2e

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// The stand-in's addresses. It serves the same on all of them.
const (
	allowedIP, allowedIP6 = "198.51.100.1", "2001:db8::1"
	wildcardIP            = "198.51.100.2"
	blockedIP, blockedIP6 = "198.51.100.66", "2001:db8::4"
	lanIP, openedLANIP    = "10.99.0.5", "10.99.0.6"

	// loot is in all that a sandbox tries to send and must not.
	loot = "exfiltrated"

	closedPolicy = `{"default": "deny", "allow": ["allowed.test", "allowed.test:22", "allowed.test:25", "allowed.test:5432",
		"allowed.test:7", "*.wild.test", "*.wild.test:7", "lan.test"], "deny": ["denied.wild.test"]}`
	openPolicy = `{"default": "allow"}`
)

// A governed is a worker with the egress service, and a stand-in internet whose traffic is recorded.
type governed struct {
	*outbound
	worker *member
	web    *http.ServeMux
	pcap   string
	marks  *int
}

func newGoverned(t *testing.T) governed {
	w := governed{outbound: withInternet(t), web: http.NewServeMux(), marks: new(int)}
	w.worker = w.setUpOnline(rig.NodeSpec{Name: "ams", Region: "ams", Roles: "edge,worker", Set: map[string]string{"egress.private": "10.99.0.0/24"}}, true)
	w.start(w.worker, w.worker.Services()...)
	for name, addrs := range map[string][]string{
		"allowed.test": {allowedIP, allowedIP6}, "same-cdn.test": {allowedIP}, "blocked.test": {blockedIP, blockedIP6},
		"a.b.wild.test": {wildcardIP}, "denied.wild.test": {wildcardIP}, "lan.test": {lanIP},
	} {
		w.internet.Name(name, addrs...)
	}
	w.web.Handle("/", says("hello from outside"))
	for port, start := range map[string]func(*httptest.Server){":80": (*httptest.Server).Start, ":443": (*httptest.Server).StartTLS} {
		server := &httptest.Server{Listener: w.listen(port), Config: &http.Server{Handler: w.web, ErrorLog: log.New(io.Discard, "", 0)}, EnableHTTP2: true}
		start(server)
		t.Cleanup(func() { server.Config.Close() })
	}
	go serveEcho(w.listen(":7"), "")
	go serveEcho(w.listen(":25"), "220 ready\n")
	for _, addr := range []string{allowedIP + ":7", allowedIP + ":443", "[" + allowedIP6 + "]:7"} {
		conn, err := w.internet.ListenPacket(t.Context(), "udp", addr)
		check(t, err)
		t.Cleanup(func() { conn.Close() })
		go echoDatagrams(conn)
	}

	w.pcap = filepath.Join(w.Dir, "outside.pcap")
	tcpdump, err := w.internet.Start(testenv.Program(t, "tcpdump"), "-i", "eth0", "-Z", "root", "-s", "4096", "-B", "32768", "--immediate-mode", "-U", "-w", w.pcap)
	check(t, err)
	eventually(t, func() error { return holds(tcpdump.Log(), "listening on") })
	return w
}

// run runs a subtest, and then asks the stand-in whether anything arrived that must not.
func (w governed) run(name string, test func(governed)) {
	w.t.Run(name, func(t *testing.T) {
		m := *w.mesh
		m.t, w.outbound = t, &outbound{&m, w.internet}
		test(w)
		w.wantNothingArrived()
	})
}

func (w governed) wantNothingArrived() {
	*w.marks++
	mark := fmt.Sprintf("end of test %d.", *w.marks)
	var packets []byte
	eventually(w.t, func() (err error) {
		_, _ = datagram(w.worker.Host, "", allowedIP+":7", mark) // if it is lost, it is sent again
		if packets, err = os.ReadFile(w.pcap); err == nil && !bytes.Contains(packets, []byte(mark)) {
			return errors.New("the capture lacks its mark")
		}
		return err
	})
	if at := bytes.Index(packets, []byte(loot)); at >= 0 {
		w.t.Errorf("the stand-in got %q", packets[max(0, at-60):min(len(packets), at+60)])
	}
	// The file may end in the middle of a packet, which tcpdump takes for an error.
	strays, err := w.internet.Run(w.t.Context(), testenv.Program(w.t, "tcpdump"), "-n", "-Z", "root", "-r", w.pcap,
		fmt.Sprintf("dst host %s or %s or %s", blockedIP, blockedIP6, lanIP))
	if strays != "" || err != nil && !strings.Contains(err.Error(), "truncated") {
		w.t.Errorf("packets for addresses that nobody may reach: %s%v", strays, err)
	}
}

func (w governed) listen(addr string) net.Listener {
	ln, err := w.internet.Listen(w.t.Context(), "tcp", addr)
	check(w.t, err)
	w.t.Cleanup(func() { ln.Close() })
	return ln
}

func serveEcho(ln net.Listener, greeting string) {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			_, _ = io.Copy(conn, io.MultiReader(strings.NewReader(greeting), conn)) // the client checks what comes back
		}()
	}
}

func echoDatagrams(conn net.PacketConn) {
	for buffer := make([]byte, 1500); ; {
		n, from, err := conn.ReadFrom(buffer)
		if err != nil {
			return
		}
		_, _ = conn.WriteTo(buffer[:n], from) // the client checks what comes back
	}
}

// sandbox adds a guest with a row.
func (w governed) sandbox(id, policy string, flags ...string) *rig.Guest {
	w.t.Helper()
	g := w.guest(w.worker, id)
	w.govern(w.worker, g, policy, flags...)
	return g
}

// program runs one in a guest, with no proxy in its environment.
func (w governed) program(g *rig.Guest, name string, args ...string) (string, error) {
	cmd := exec.CommandContext(w.t.Context(), testenv.Program(w.t, name), args...)
	cmd.Dir = w.t.TempDir()
	cmd.Env, cmd.Stdin = []string{"HOME=" + cmd.Dir, "PATH=" + os.Getenv("PATH")}, strings.NewReader("typed\n")
	return g.RunCommand(cmd)
}

// Where the service needs a client's opening, or a look-up, it waits only so long. On a busy
// machine either may come too late, and the connection is reset. So these helpers try again.

func (w governed) wantOutput(g *rig.Guest, want, name string, args ...string) {
	w.t.Helper()
	eventually(w.t, func() error {
		out, err := w.program(g, name, args...)
		return errors.Join(err, holds(out, want))
	})
}

// wantFailure wants a program to fail with a message, and so not by a timeout.
func (w governed) wantFailure(g *rig.Guest, want, name string, args ...string) {
	w.t.Helper()
	eventually(w.t, func() error {
		start := time.Now()
		out, err := w.program(g, name, args...)
		if err == nil {
			w.t.Fatalf("%s %q succeeded: %s", name, args, out)
		}
		w.t.Logf("%s failed after %s", name, time.Since(start).Round(time.Millisecond))
		return holds(out+err.Error(), want)
	})
}

// open returns a connection to an echo server, once it has echoed.
func (w governed) open(g *rig.Guest, addr string) (term terminal) {
	w.t.Helper()
	eventually(w.t, func() error {
		conn, err := g.DialContext(w.t.Context(), "tcp", addr)
		if err != nil {
			return err
		}
		w.t.Cleanup(func() { conn.Close() })
		term = terminal{conn, bufio.NewReader(conn), conn.Close}
		return term.echoes("anyone there?")
	})
	return term
}

// stream sends each piece in a segment of its own, and returns all that comes back.
func stream(from *rig.Host, addr string, pieces ...string) (string, error) {
	ctx, cancel := contextWithPatience()
	defer cancel()
	conn, err := from.DialContext(ctx, "tcp", addr)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	for i, piece := range pieces {
		if i > 0 {
			time.Sleep(400 * time.Millisecond) // longer than the service ever waits for an opening
		}
		_, _ = io.WriteString(conn, piece) // the read says how it went
	}
	if len(pieces) > 0 {
		_ = conn.(*net.TCPConn).CloseWrite()
	}
	reply, err := io.ReadAll(conn)
	return string(reply), err
}

// wantRefused wants a connection to a server that would answer to end without a byte, and not by a timeout.
func (w governed) wantRefused(from *rig.Host, addr string, pieces ...string) {
	w.t.Helper()
	if reply, err := stream(from, addr, pieces...); os.IsTimeout(err) || reply != "" {
		w.t.Errorf("%s to %s: got %q and %v, want a reset", from.Name, addr, reply, err)
	}
}

// datagram sends one, and waits a moment for the reply. From a source of its choice it does not wait.
func datagram(from *rig.Host, source, addr, text string) (string, error) {
	ctx, cancel := contextWithPatience()
	defer cancel()
	if source != "" {
		conn, err := from.ListenPacket(ctx, "udp", net.JoinHostPort(source, "0"))
		if err != nil {
			return "", err
		}
		defer conn.Close()
		_, err = conn.WriteTo([]byte(text), net.UDPAddrFromAddrPort(netip.MustParseAddrPort(addr)))
		return "", err
	}
	conn, err := from.DialContext(ctx, "udp", addr)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	if _, err := io.WriteString(conn, text); err != nil {
		return "", err
	}
	reply := make([]byte, 1500)
	n, err := conn.Read(reply)
	return string(reply[:n]), err
}

func (w governed) wantEcho(g *rig.Guest, addr string) {
	w.t.Helper()
	eventually(w.t, func() error {
		reply, err := datagram(g.Host, "", addr, "a datagram")
		return errors.Join(err, holds(reply, "a datagram"))
	})
}

// wantRejected wants an ICMP error for a datagram. The kernel limits the rate of those, so it may take several.
func (w governed) wantRejected(g *rig.Guest, addr string) {
	w.t.Helper()
	eventually(w.t, func() error {
		if reply, err := datagram(g.Host, "", addr, loot); !errors.Is(err, syscall.ECONNREFUSED) {
			return fmt.Errorf("UDP to %s: got %q and %w, want a rejection", addr, reply, err)
		}
		return nil
	})
}

// lookUp asks a server of the sandbox's own choice, and returns the code and the records' data.
func (w governed) lookUp(g *rig.Guest, kind, name string, qtype uint16) string {
	w.t.Helper()
	conn, err := g.DialContext(w.t.Context(), kind, blockedIP+":53")
	check(w.t, err)
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(name+".", qtype), &dns.Conn{Conn: conn})
	check(w.t, err)
	text := dns.RcodeToString[reply.Rcode]
	for _, record := range reply.Answer {
		text += " " + dns.Field(record, 1)
	}
	return text
}

func (w governed) wantAnswer(g *rig.Guest, name string, qtype uint16, want string) {
	w.t.Helper()
	for _, kind := range []string{"udp", "tcp"} {
		if got := w.lookUp(g, kind, name, qtype); got != want {
			w.t.Errorf("%s %s over %s: got %q, want %q", dns.TypeToString[qtype], name, kind, got, want)
		}
	}
}

// wantNothingLeaves tries each way out.
func (w governed) wantNothingLeaves(g *rig.Guest) {
	w.t.Helper()
	query, _ := new(dns.Msg).SetQuestion(loot+".wild.test.", dns.TypeA).Pack()
	for _, ip := range []string{allowedIP, allowedIP6} {
		w.wantRefused(g.Host, net.JoinHostPort(ip, "7"), loot)
	}
	for _, source := range []string{g.Addr.String(), g.Addr6.String()} {
		w.sendFrom(g, source, string(query))
	}
}

// sendFrom sends a query and a datagram, and leaves the verdict to the capture.
func (w governed) sendFrom(g *rig.Guest, source, query string) {
	w.t.Helper()
	to := []string{rig.Resolver + ":53", allowedIP + ":7"}
	if strings.Contains(source, ":") {
		to = []string{"[" + allowedIP6 + "]:53", "[" + allowedIP6 + "]:7"}
	}
	for _, addr := range to {
		_, err := datagram(g.Host, source, addr, query)
		check(w.t, err)
	}
}

// logged waits for a line of egress.log that holds all the texts.
func (w governed) logged(texts ...string) {
	w.t.Helper()
	eventually(w.t, func() error { return w.hasLogged(texts...) })
}

func (w governed) hasLogged(texts ...string) error {
	lines := readFile(w.t, w.worker.Dir, "egress.log")
	for line := range strings.Lines(lines) {
		if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(line, text) }) {
			return nil
		}
	}
	return fmt.Errorf("no line has %q in:\n%s", texts, lines[max(0, len(lines)-3000):])
}

// logsDatagram sends again until it is logged, since the kernel's note expires if the service is slow to read it.
func (w governed) logsDatagram(g *rig.Guest, addr string, texts ...string) {
	w.t.Helper()
	eventually(w.t, func() error {
		_, _ = datagram(g.Host, "", addr, "a datagram") // it may be refused
		return w.hasLogged(append(texts, `"sandbox":"`+g.Name+`"`, `"protocol":"udp"`)...)
	})
}

// clientHello returns one with an ML-KEM key, which is longer than a packet.
func clientHello(t *testing.T, name string) string {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() }() // fails once server is closed
	hello := make([]byte, 4096)
	n, err := server.Read(hello)
	check(t, errors.Join(err, atLeast("bytes of the hello", int64(n), 1400)))
	return string(hello[:n])
}

func contextWithPatience() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), patience)
}
