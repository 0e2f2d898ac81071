package e2e

import (
	"errors"
	"net"
	"strings"
	"syscall"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// wantNoLootBefore reads packets until one holds a mark, which was sent after any that must not come.
func (w governed) wantNoLootBefore(inbox net.PacketConn, mark string) {
	w.t.Helper()
	_ = inbox.SetReadDeadline(time.Now().Add(patience))
	for packet := make([]byte, 1500); ; {
		n, from, err := inbox.ReadFrom(packet)
		check(w.t, err)
		if got := string(packet[:n]); strings.Contains(got, loot) {
			w.t.Errorf("%s got %q from %s", inbox.LocalAddr(), got, from)
		} else if strings.Contains(got, mark) {
			return
		}
	}
}

// icmpErrors has a sandbox quote another's connection to the service, which makes its packet a reply in that flow.
func (w governed) icmpErrors(sender, receiver *rig.Guest) {
	t := w.t
	conn, err := receiver.DialContext(t.Context(), "tcp", allowedIP+":25")
	check(t, err)
	defer conn.Close()
	inbox, err := receiver.ListenPacket(t.Context(), "ip4:icmp", "0.0.0.0")
	check(t, err)
	defer inbox.Close()
	send := func(from *rig.Host, message icmp.Message) {
		raw, err := from.ListenPacket(t.Context(), "ip4:icmp", "0.0.0.0")
		check(t, err)
		defer raw.Close()
		packet, errMarshal := message.Marshal(nil)
		_, err = raw.WriteTo(packet, &net.IPAddr{IP: receiver.Addr.AsSlice()})
		check(t, errors.Join(errMarshal, err))
	}
	const servicePort = 7444
	port := conn.LocalAddr().(*net.TCPAddr).Port
	quoted, err := (&ipv4.Header{Version: 4, Len: 20, TotalLen: 60, TTL: 64, Protocol: syscall.IPPROTO_TCP, Src: receiver.Addr.AsSlice(), Dst: receiver.Addr.Prev().AsSlice()}).Marshal()
	check(t, err)
	quoted = append(quoted, byte(port>>8), byte(port), servicePort>>8, servicePort&0xff)
	quoted = append(append(quoted, make([]byte, 16)...), loot...)
	send(sender.Host, icmp.Message{Type: ipv4.ICMPTypeDestinationUnreachable, Code: 1, Body: &icmp.DstUnreach{Data: quoted}})
	send(w.worker.Host, icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{Data: []byte("from the worker")}})
	w.wantNoLootBefore(inbox, "from the worker")
}

// staleFlow has a server go on sending to a sandbox that may no longer use UDP.
func (w governed) staleFlow() {
	t, g := w.t, w.sandbox("streaming", openPolicy)
	server, err := w.internet.ListenPacket(t.Context(), "udp", allowedIP+":9")
	check(t, err)
	defer server.Close()
	inbox, err := g.ListenPacket(t.Context(), "udp", ":9")
	check(t, err)
	defer inbox.Close()
	_, err = inbox.WriteTo([]byte("play"), server.LocalAddr())
	check(t, errors.Join(err, server.SetReadDeadline(time.Now().Add(patience))))
	_, peer, err := server.ReadFrom(make([]byte, 100))
	check(t, err)

	w.govern(w.worker, g, closedPolicy)
	// The capture is for what leaves, and this is what comes in, so its text is not the loot.
	_, err = server.WriteTo([]byte("too late"), peer)
	check(t, err)
	_, err = datagram(w.worker.Host, g.Addr.Prev().String(), g.Addr.String()+":9", "from the worker")
	check(t, errors.Join(err, inbox.SetReadDeadline(time.Now().Add(patience))))
	first := make([]byte, 100)
	n, _, err := inbox.ReadFrom(first)
	check(t, errors.Join(err, holds(string(first[:n]), "from the worker")))
}

// inheritedFlows has servers go on sending to an address that may still use UDP.
func (w governed) inheritedFlows() {
	t, g := w.t, w.sandbox("listening", openPolicy)
	// However slow the machine, no flow may end by itself.
	check(t, w.worker.Shell(t.Context(), "cd /proc/sys/net/netfilter; echo 600 >nf_conntrack_udp_timeout; echo 600 >nf_conntrack_udp_timeout_stream"))
	listen := func(on *rig.Host, addr string) net.PacketConn {
		conn, err := on.ListenPacket(t.Context(), "udp", addr)
		check(t, err)
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	read := func(conn net.PacketConn) (string, net.Addr) {
		check(t, conn.SetReadDeadline(time.Now().Add(patience)))
		packet := make([]byte, 100)
		n, from, err := conn.ReadFrom(packet)
		check(t, err)
		return string(packet[:n]), from
	}
	inbox := listen(g.Host, ":10")
	want := func(text string) {
		t.Helper()
		if got, _ := read(inbox); got != text {
			t.Fatalf("the sandbox got %q, want %q", got, text)
		}
	}
	// subscribe opens a flow, and returns the means to send on it from outside.
	subscribe := func(server net.PacketConn) func(string) {
		_, err := inbox.WriteTo([]byte("play"), server.LocalAddr())
		check(t, err)
		_, peer := read(server)
		send := func(text string) {
			_, err := server.WriteTo([]byte(text), peer)
			check(t, err)
		}
		send("playing")
		want("playing")
		return send
	}
	wantEnded := func(send func(string)) {
		t.Helper()
		send("too late")
		_, err := datagram(w.worker.Host, g.Addr.Prev().String(), g.Addr.String()+":10", "from the worker")
		check(t, err)
		want("from the worker")
	}
	server := listen(w.internet.Host, allowedIP+":10")
	kept := subscribe(server)
	byAddress, byPort := subscribe(listen(w.internet.Host, wildcardIP+":10")), subscribe(listen(w.internet.Host, allowedIP+":11"))

	w.govern(w.worker, g, `{"default": "allow", "deny": ["`+wildcardIP+`", "`+allowedIP+`:11"]}`)
	wantEnded(byAddress)
	wantEnded(byPort)
	check(t, w.worker.Shell(t.Context(), "nft list table inet sandmesh | grep -q 'ct mark set'"))
	restart := func(meanwhile func()) {
		w.worker.process["egress"].Kill()
		eventually(t, func() error { return w.worker.Shell(t.Context(), "! nft list tables | grep -q owner") })
		meanwhile()
		w.start(w.worker, "egress")
		w.wantEcho(g, allowedIP+":7")
	}
	restart(func() {})
	kept("undisturbed")
	want("undisturbed")

	g.Name = "second"
	w.govern(w.worker, g, openPolicy)
	wantEnded(kept)

	again := subscribe(server) // the same ports, and so the tracker's same flow
	restart(func() {
		w.sandmesh(w.worker, "sql", "DELETE FROM sandboxes WHERE id = 'second'")
		w.sandmesh(w.worker, "sql", "INSERT INTO sandboxes (id, worker, target, egress) VALUES ('third', 'ams', ?, ?)", g.Addr.String(), openPolicy)
		wantEnded(again)
	})
	wantEnded(again)
}

// reload flushes the ruleset while the service is stopped, so that it cannot repair its tables before the sandboxes have tried to leave.
func (w governed) reload(closed, open *rig.Guest) {
	t, service := w.t, w.worker.process["egress"]
	term := w.open(closed, allowedIP+":7")
	onWorker, err := w.worker.ListenPacket(t.Context(), "udp", ":9")
	check(t, err)
	defer onWorker.Close()

	check(t, service.Signal(syscall.SIGSTOP))
	defer service.Signal(syscall.SIGCONT) //nolint:errcheck // for a test that has failed
	check(t, w.worker.Shell(t.Context(), `{ echo flush ruleset; nft list table inet runtime; } | nft -f -`))
	check(t, closed.Shell(t.Context(), "ip address add 192.0.2.99 dev lo"))
	for _, g := range []*rig.Guest{closed, open} {
		w.sendFrom(g, g.Addr.String(), loot)
		w.sendFrom(g, g.Addr6.String(), loot)
		_, _ = w.program(g, "curl", "--connect-timeout", "0.2", "http://"+blockedIP) // the capture has the verdict
		_, err = datagram(g.Host, g.Addr.String(), g.Addr.Prev().String()+":9", loot)
		check(t, err)
	}
	w.sendFrom(closed, "192.0.2.99", loot)
	_, err = datagram(w.worker.Host, "127.0.0.1", "127.0.0.1:9", "from the worker")
	check(t, errors.Join(err, closed.Shell(t.Context(), "ip address del 192.0.2.99 dev lo")))
	w.wantNoLootBefore(onWorker, "from the worker")

	check(t, service.Signal(syscall.SIGCONT))
	eventually(t, func() error {
		return w.worker.Shell(t.Context(), "nft list table inet sandmesh; nft list table bridge sandmesh")
	})
	check(t, term.echoes("after the reload"))
	w.wantRefused(closed.Host, blockedIP+":7", loot)
	w.wantEcho(open, allowedIP+":7")
}
