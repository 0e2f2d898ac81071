package e2e

import (
	"crypto/ed25519"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/cgi"
	"path/filepath"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/crypto/ssh"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/testenv"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

// After each subtest, a capture on the stand-in's side must hold no loot, and no packet for an address that is closed to all.
func TestEgress(t *testing.T) {
	w := newGoverned(t)
	closed, open := w.sandbox("closed", closedPolicy), w.sandbox("open", openPolicy)
	for _, test := range []struct {
		name string
		run  func(governed)
	}{
		{"tools reach what is allowed, and no more", func(w governed) { w.tools(closed) }},
		{"DNS carries nothing out", func(w governed) { w.dns(closed, open) }},
		{"a name opens only its own address, and an address no other name", func(w governed) { w.names(closed) }},
		{"internal addresses", func(w governed) { w.internal(open) }},
		{"datagrams", func(w governed) { w.datagrams(closed, open) }},
		{"IPv6", func(w governed) { w.ipv6(open) }},
		{"forged sources", func(w governed) { w.forgery(closed, open) }},
		{"a shared bridge", governed.bridge},
		{"an ICMP error carries nothing to another sandbox", func(w governed) { w.icmpErrors(closed, open) }},
		{"a UDP flow ends with its rule", governed.staleFlow},
		{"a UDP flow ends with its tenant or its destination", governed.inheritedFlows},
		{"before the row, for the next tenant, and after the delete", governed.tenants},
		{"report mode, the log and the counts", governed.reportMode},
		{"a change cuts only what it refuses", governed.change},
		{"a project's ceiling", governed.ceiling},
		{"outbound bytes keep a sandbox awake", governed.awake},
		{"the policy follows a move", governed.move},
		{"a flood starves no other", func(w governed) { w.flood(closed) }},
		{"a firewall's reload", func(w governed) { w.reload(closed, open) }},
		{"restarts", func(w governed) { w.restarts(closed, open) }},
	} {
		w.run(test.name, test.run)
	}
}

func (w governed) tools(g *rig.Guest) {
	t := w.t
	w.wantOutput(g, "hello from outside", "curl", "-sS", "http://allowed.test")
	w.wantOutput(g, "hello from outside", "curl", "-sSk", "--http2", "https://a.b.wild.test")
	w.wantFailure(g, `add "blocked.test" to the sandbox's egress.allow`, "curl", "-sS", "--fail-with-body", "http://blocked.test/"+loot)
	w.wantFailure(g, `add "allowed.test:8080"`, "curl", "-sS", "--fail-with-body", "http://allowed.test:8080/"+loot)
	w.wantFailure(g, "403", "curl", "-sSf", "http://"+blockedIP+"/"+loot)
	w.wantFailure(g, "access denied", "curl", "-sSk", "https://blocked.test")

	served := t.TempDir()
	w.wantOutput(g, "", "sh", "-ec", `git init -q --bare "$0/app.git"; git init -q; git -c user.name=dev -c user.email=dev@example.com commit -q --allow-empty -m first
		git push -q "$0/app.git" HEAD:refs/heads/main`, served)
	w.web.Handle("/app.git/", &cgi.Handler{Path: testenv.Program(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + served, "GIT_HTTP_EXPORT_ALL=1"}})
	w.wantOutput(g, "first", "sh", "-ec", "git -c http.sslVerify=false clone -q -b main https://allowed.test/app.git; git -C app log")
	w.wantFailure(g, "403", "git", "clone", "http://blocked.test/"+loot)

	w.web.Handle("/left-pad", says(`{"name": "left-pad", "dist-tags": {"latest": "1.3.0"}, "versions": {"1.3.0": {"name": "left-pad", "version": "1.3.0"}}}`))
	w.wantOutput(g, "1.3.0", "npm", "view", "--no-update-notifier", "--registry=http://allowed.test", "left-pad", "version")
	w.wantFailure(g, "403", "npm", "view", "--no-update-notifier", "--registry=http://blocked.test", loot)

	_, private, _ := ed25519.GenerateKey(nil)
	key, err := ssh.NewSignerFromKey(private)
	check(t, err)
	go serveEchoShell(w.listen(":22"), key)
	login := `ssh-keygen -q -t ed25519 -N "" -f key; mkfifo out; exec 3<&0; ssh -F none -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=hosts -T $0`
	// The server never ends a session, so the client is stopped once it has had its echo.
	w.wantOutput(g, "typed", "sh", "-c", login+" <&3 >out & head -n 1 out; kill $!", "allowed.test")
	w.wantFailure(g, "reset by peer", "sh", "-c", login, "blocked.test")

	postgres, err := w.internet.StartCommand(appMesh{mesh: w.mesh}.postgres())
	check(t, err)
	defer postgres.Kill()
	query := []string{"-XAt", "-U", "dev", "-d", "postgres", "-c", "SELECT 6 * 7", "-h"}
	w.wantOutput(g, "42", "psql", append(query, "allowed.test")...)
	w.wantFailure(g, "connection to server", "psql", append(query, "blocked.test")...)

	// The client sends nothing until it has been greeted.
	conn, err := g.DialContext(t.Context(), "tcp", allowedIP+":25")
	check(t, err)
	defer conn.Close()
	var code int
	_, err = fmt.Fscan(conn, &code)
	check(t, errors.Join(err, atLeast("the greeting", int64(code), 220)))
	w.wantRefused(g.Host, blockedIP+":25")
}

func (w governed) dns(closed, open *rig.Guest) {
	w.wantAnswer(closed, "aLLowed.test", dns.TypeA, "NOERROR "+allowedIP)
	w.wantAnswer(closed, "allowed.test", dns.TypeAAAA, "NOERROR "+allowedIP6)
	w.wantAnswer(closed, "nothing.wild.test", dns.TypeA, "NXDOMAIN")
	w.wantAnswer(closed, loot+".blocked.test", dns.TypeA, "NOERROR 192.0.0.8")
	w.wantAnswer(closed, loot+".allowed.test", dns.TypeTXT, "NOERROR")
	w.wantAnswer(closed, loot+".wild.test", dns.TypeTXT, "NOERROR")
	w.wantAnswer(closed, "allowed.test."+loot+".search.test", dns.TypeA, "NXDOMAIN")
	w.wantAnswer(closed, "denied.wild.test", dns.TypeA, "NXDOMAIN")
	for _, odd := range []string{`\000.wild`, `\.wild`, `\032.wild`} {
		w.wantAnswer(closed, loot+odd+".test", dns.TypeA, "NXDOMAIN")
	}
	for _, query := range w.internet.Queries() {
		if !strings.HasPrefix(query, "A") || query[len("AAAA "):] != strings.ToLower(query[len("AAAA "):]) || strings.Contains(query, "denied") || strings.Contains(query, "blocked") {
			w.t.Errorf("the resolver was asked %q", query)
		}
	}
	w.wantAnswer(open, "allowed.test", dns.TypeTXT, "NOERROR some text")
}

func (w governed) names(g *rig.Guest) {
	const denied = "\x15\x03\x03\x00\x02\x02\x31"
	request := func(host string) string { return "GET /" + loot + " HTTP/1.1\r\nHost: " + host + "\r\n\r\n" }
	want := func(reply, addr string, pieces ...string) {
		w.t.Helper()
		eventually(w.t, func() error {
			got, err := stream(g.Host, addr, pieces...)
			return errors.Join(err, holds(got, reply))
		})
	}
	want(denied, blockedIP+":443", clientHello(w.t, "allowed.test"))
	want("403", blockedIP+":80", request("allowed.test"))
	want("403", allowedIP+":80", request("same-cdn.test"))
	want("403", allowedIP+":80", "", "G", request("same-cdn.test")[1:])
	want(`the rule "denied.wild.test"`, wildcardIP+":80", request("denied.wild.test"))
	want("malformed", wildcardIP+":80", request("same-cdn.test\x00.wild.test"))
	want(denied, wildcardIP+":443", clientHello(w.t, loot+".test\x00.wild.test"))

	hello := clientHello(w.t, loot+".test")
	want(denied, allowedIP+":443", "", hello[:1200], hello[1200:])
	hello = clientHello(w.t, "allowed.test")
	want("\x16\x03\x03", allowedIP+":443", hello[:1200], hello[1200:])
}

func (w governed) internal(open *rig.Guest) {
	w.wantAnswer(open, "lan.test", dns.TypeA, "NOERROR")
	onWorker, err := w.worker.Listen(w.t.Context(), "tcp", ":7")
	check(w.t, err)
	defer onWorker.Close()
	go serveEcho(onWorker, "")
	check(w.t, w.worker.Shell(w.t.Context(), "ip address add 192.0.2.77 dev lo"))
	for _, addr := range []string{lanIP, w.worker.Addr.String(), "192.0.2.77", open.Addr.Prev().String()} {
		w.wantRefused(open.Host, addr+":7", loot)
	}
	w.wantRefused(open.Host, open.Addr.Prev().String()+":7444", loot)
	w.wantRefused(w.visitor, w.worker.Addr.String()+":7444", loot)
	w.wantRejected(open, lanIP+":7")

	g := w.sandbox("lan", `{"default": "deny", "allow": ["lan.test", "`+openedLANIP+`:7"]}`)
	w.open(g, openedLANIP+":7")
	w.wantFailure(g, "internal", "curl", "-sS", "--fail-with-body", "--resolve", "lan.test:80:"+lanIP, "http://lan.test/"+loot)
}

func (w governed) datagrams(closed, open *rig.Guest) {
	w.wantRejected(closed, allowedIP+":443")
	w.wantEcho(open, allowedIP+":443")
	w.wantOutput(open, "1 packets received", "busybox", "ping", "-c", "1", "-W", "60", allowedIP)
	eventually(w.t, func() error { // these are its only bytes so far
		return holds(w.sandmesh(w.worker, "sql", "SELECT sandbox FROM activity WHERE sandbox = 'open' AND egress_in > 0 AND egress_out > 0"), "open")
	})

	g := w.sandbox("wary", `{"default": "allow", "deny": ["blocked.test", "`+blockedIP+`"]}`)
	w.wantEcho(g, allowedIP+":7")
	w.wantRejected(g, allowedIP+":443") // QUIC would pass by the rule for the name
	w.wantRejected(g, blockedIP+":7")
	w.logsDatagram(g, allowedIP+":443", `"verdict":"refused"`, "use TCP")
	w.logsDatagram(g, blockedIP+":7", `"verdict":"refused"`, `"rule":"`+blockedIP+`"`)
	w.govern(w.worker, g, closedPolicy)
	w.wantRejected(g, allowedIP+":7")
}

func (w governed) ipv6(openOnIPv4 *rig.Guest) {
	w.wantRefused(openOnIPv4.Host, "["+allowedIP6+"]:7", loot)
	w.wantRejected(openOnIPv4, "["+allowedIP6+"]:7")

	g := w.guest(w.worker, "six")
	w.govern(w.worker, g, closedPolicy, "--target", g.Addr6.String())
	w.wantOutput(g, "hello from outside", "curl", "-sSk", "https://allowed.test")
	w.wantFailure(g, "403", "curl", "-sSf", "http://blocked.test/"+loot)
	w.wantRefused(g.Host, "["+blockedIP6+"]:7", loot)
	w.govern(w.worker, g, openPolicy, "--target", g.Addr6.String())
	w.wantEcho(g, "["+allowedIP6+"]:7")
	w.logsDatagram(g, "[fd00::9]:7", `"verdict":"refused"`, `"address":"fd00::9"`)
}

// forge has a guest send from addresses that are not its own.
func (w governed) forge(g *rig.Guest, sources ...string) {
	before := w.stopped("forged_source")
	query, _ := new(dns.Msg).SetQuestion(loot+".test.", dns.TypeA).Pack()
	for _, source := range sources {
		check(w.t, g.Shell(w.t.Context(), "ip address add %s dev lo nodad", source)) // or an IPv6 one cannot be bound at once
		w.sendFrom(g, source, string(query))
		if out, err := w.program(g, "curl", "-sS", "--connect-timeout", "0.2", "--interface", source, "http://"+allowedIP+"/"+loot); err == nil {
			w.t.Errorf("as %s: %s", source, out)
		}
		check(w.t, g.Shell(w.t.Context(), "ip address del %s dev lo", source))
	}
	eventually(w.t, func() error {
		return atLeast("forged packets", w.stopped("forged_source")-before, int64(2*len(sources)))
	})
}

func (w governed) stopped(reason string) (packets int64) {
	return w.metric(`sandmesh_egress_stopped_packets_total{reason="` + reason + `"}`)
}

func (w governed) metric(name string) int64 {
	scrape, err := w.worker.Run(w.t.Context(), testenv.Program(w.t, "curl"), "-sS", "--noproxy", "*", "http://127.0.0.1:7900/metrics")
	check(w.t, err)
	_, line, _ := strings.Cut(scrape, "\n"+name+" ")
	var value float64
	_, err = fmt.Sscan(line, &value)
	check(w.t, err)
	return int64(value)
}

func (w governed) forgery(closed, open *rig.Guest) {
	w.forge(closed, open.Addr.String(), "192.0.2.99", "2001:db8:99::1")
}

func (w governed) bridge() {
	t := w.t
	add := func(id, policy string, device bool) *rig.Guest {
		g, err := w.worker.AddBridgedGuest(t.Context(), id)
		check(t, err)
		flags := []string{"--public"}
		if device {
			flags = append(flags, "--device", g.Device)
		}
		w.govern(w.worker, g, policy, flags...)
		return g
	}
	victim, thief, loose := add("victim", openPolicy, true), add("thief", closedPolicy, true), add("loose", openPolicy, false)
	w.open(victim, allowedIP+":7")
	w.wantOutput(thief, "hello from outside", "curl", "-sS", "http://allowed.test")
	w.wantFailure(thief, "internal", "curl", "-sS", "--fail-with-body", "http://"+victim.Addr.String()) // not a wait for ARP
	check(t, w.worker.Shell(t.Context(), "grep -x 0 /proc/sys/net/ipv4/neigh/br0/proxy_delay"))
	w.wantNothingLeaves(loose)
	check(t, holds(w.sandmesh(w.worker, "status"), "1 on a bridge name no device"))
	examined, _ := w.worker.Sandmesh(t.Context(), "doctor") // other findings are not this test's
	check(t, holds(examined, "send from their address: loose"))

	check(t, thief.Shell(t.Context(), "ip neighbour replace 10.89.0.1 lladdr 02:00:00:00:00:01 dev %s", thief.NIC))
	w.forge(thief, victim.Addr.String(), "192.0.2.99")

	// Visitors still reach a sandbox, even one that can reach nothing. Its neighbours do not, even knowing its hardware address.
	inbox, err := victim.ListenPacket(t.Context(), "udp", ":7")
	check(t, err)
	defer inbox.Close()
	check(t, victim.Shell(t.Context(), "ip link set %s address 02:00:00:00:00:02; ip neighbour flush all", victim.NIC))
	check(t, w.worker.Shell(t.Context(), "ip neighbour replace %s lladdr 02:00:00:00:00:02 dev br0", victim.Addr))
	check(t, thief.Shell(t.Context(), `for a in %s %s fe80::7; do ip neighbour replace $a lladdr 02:00:00:00:00:02 dev %s; done`, victim.Addr, victim.Addr6, thief.NIC))
	check(t, victim.Shell(t.Context(), "ip address add fe80::7/64 dev %s nodad", victim.NIC))
	check(t, thief.Shell(t.Context(), "ip address add fe80::8/64 dev %s nodad; ip route add fe80::7 dev %[1]s", thief.NIC))
	for source, to := range map[string]string{thief.Addr.String(): victim.Addr.String(), thief.Addr6.String(): victim.Addr6.String()} {
		_, err := datagram(thief.Host, source, net.JoinHostPort(to, "7"), loot)
		check(t, err)
	}
	w.wantOutput(thief, "", "bash", "-c", "echo "+loot+" >/dev/udp/fe80::7%"+thief.NIC+"/7")
	_, err = datagram(w.worker.Host, "10.89.0.1", victim.Addr.String()+":7", "from the worker")
	check(t, err)
	first := make([]byte, 100)
	n, _, err := inbox.ReadFrom(first)
	check(t, errors.Join(err, holds(string(first[:n]), "from the worker")))
	for _, g := range []*rig.Guest{thief, loose} {
		ln, err := g.Listen(t.Context(), "tcp", ":80")
		check(t, err)
		defer ln.Close()
		go func() { _ = http.Serve(ln, says("inbound")) }() // ends at Close
		eventually(t, func() error { return answers(w.client(w.worker), rig.URL(g.Name, 80), http.StatusOK, "inbound") })
	}
}

func (w governed) tenants() {
	g := w.guest(w.worker, "first")
	w.wantNothingLeaves(g)

	w.govern(w.worker, g, `{"default": "allow"}`)
	w.wantAnswer(g, "a.b.wild.test", dns.TypeA, "NOERROR "+wildcardIP)
	term := w.open(g, wildcardIP+":7")

	// The next tenant's rules allow that name too, but it was never given the address.
	g.Name = "next"
	w.govern(w.worker, g, closedPolicy)
	if term.echoes(loot) == nil {
		w.t.Error("the first tenant's connection is still open")
	}
	w.wantRefused(g.Host, wildcardIP+":7", loot+"\n")
	w.wantRejected(g, allowedIP+":7")

	term = w.open(g, allowedIP+":7")
	_, err := w.api(w.worker).Delete(w.t.Context(), "next", client.Wait(patience/2))
	check(w.t, err)
	if term.echoes(loot) == nil {
		w.t.Error("a deleted sandbox's connection is still open")
	}
	w.wantNothingLeaves(g)
	if kept, _ := filepath.Glob(w.worker.Dir + "/egress-answers/next.*"); len(kept) > 0 {
		w.t.Errorf("%q outlived its sandbox", kept)
	}
}

func (w governed) reportMode() {
	g := w.sandbox("trial", `{"default": "deny", "allow": ["allowed.test"], "mode": "report"}`, "--app", "trials")
	w.wantOutput(g, "hello from outside", "curl", "-sS", "http://same-cdn.test", "http://allowed.test")
	w.wantRefused(g.Host, lanIP+":7", loot)
	w.logged(`"sandbox":"trial"`, `"protocol":"dns"`, `"host":"same-cdn.test"`, `"verdict":"reported"`)
	w.logged(`"sandbox":"trial"`, `"protocol":"tcp"`, `"verdict":"reported"`, `add \"same-cdn.test\"`)
	w.logged(`"sandbox":"trial"`, `"host":"allowed.test"`, `"verdict":"allowed"`, `"rule":"allowed.test"`)
	w.logged(`"sandbox":"trial"`, `"address":"`+lanIP+`"`, `"verdict":"refused"`)
	w.logsDatagram(g, wildcardIP+":123", `"verdict":"reported"`, `"address":"`+wildcardIP+`"`, `"port":123`)
	for _, name := range []string{"trial", "trials"} {
		all := w.sandmesh(w.worker, "logs", name, "--egress")
		check(w.t, errors.Join(holds(all, "dns same-cdn.test"), holds(all, "tcp allowed.test:80  by allowed.test"), holds(all, "tcp "+lanIP+":7")))
	}
	if failed := w.sandmesh(w.worker, "logs", "trial", "--egress", "--errors"); !strings.Contains(failed, "reported") || strings.Contains(failed, "allowed.test") {
		w.t.Errorf("its failures are:\n%s", failed)
	}

	g = w.sandbox("counted", closedPolicy)
	w.wantAnswer(g, "allowed.test", dns.TypeA, "NOERROR "+allowedIP)
	reply, err := stream(g.Host, allowedIP+":25", strings.Repeat("\x00", 100_000))
	check(w.t, errors.Join(err, atLeast("echoed bytes", int64(len(reply)), 100_010)))
	eventually(w.t, func() error {
		return holds(w.sandmesh(w.worker, "sql", `SELECT egress_out || '/' || egress_in || '/' || bytes_out FROM activity WHERE sandbox = 'counted' AND last_active IS NOT NULL`), "100000/100010/0")
	})
	if copied := w.metric("sandmesh_egress_copied_bytes_total"); copied != 0 {
		w.t.Errorf("%d bytes were copied", copied)
	}
}

func (w governed) patch(on *member, id string, patch client.Patch) {
	w.t.Helper()
	written, err := w.api(on).Patch(w.t.Context(), id, patch, client.Wait(patience/2))
	check(w.t, err)
	if len(written.Pending) > 0 {
		w.t.Fatalf("still pending on %q", written.Pending)
	}
}

func (w governed) change() {
	g := w.sandbox("changing", openPolicy)
	w.wantAnswer(g, "allowed.test", dns.TypeA, "NOERROR "+allowedIP)
	w.wantAnswer(g, "a.b.wild.test", dns.TypeA, "NOERROR "+wildcardIP)
	kept, refused := w.open(g, allowedIP+":7"), w.open(g, wildcardIP+":7")
	w.patch(w.worker, "changing", client.Patch{Egress: &client.Egress{Default: "deny", Allow: []string{"allowed.test:7"}}})
	if refused.echoes(loot) == nil {
		w.t.Error("the connection outlived its rule")
	}
	check(w.t, kept.echoes("undisturbed"))
	w.logged(`"sandbox":"changing"`, `"host":"a.b.wild.test"`, `"error":"egress_revoked"`)
}

func (w governed) ceiling() {
	sql := func(statement string) {
		_, err := w.api(w.worker).SQL(w.t.Context(), []client.Statement{{SQL: statement}}, client.Wait(patience/2))
		check(w.t, err)
	}
	sql(`INSERT INTO projects (name, prefix) VALUES ('acme', 'acme-')`)
	g := w.sandbox("acme-box", `{"default": "deny", "mode": "report"}`, "--project", "acme")
	kept, refused := w.open(g, allowedIP+":7"), w.open(g, wildcardIP+":7")
	sql(`UPDATE projects SET egress = '{"default": "deny", "allow": ["` + allowedIP + `"]}' WHERE name = 'acme'`)
	wantClosed(w.t, refused)
	check(w.t, kept.echoes("undisturbed"))
	w.wantRejected(g, allowedIP+":7")
	w.wantFailure(g, "the project's policy", "curl", "-sS", "--fail-with-body", "http://blocked.test/"+loot)
}

func (w governed) awake() {
	g := w.sandbox("napping", openPolicy, "--idle-timeout", "1s")
	term := w.open(g, allowedIP+":7")
	idle := func(condition string) error {
		return holds(w.sandmesh(w.worker, "sql", "SELECT sandbox FROM activity WHERE sandbox = 'napping' AND idle_since "+condition), "napping")
	}
	eventually(w.t, func() error { return idle("IS NOT NULL") }) // an open connection is no activity
	eventually(w.t, func() error { return errors.Join(term.echoes("awake"), idle("IS NULL")) })
	w.sandmesh(w.worker, "unpublish", "napping")
}

func (w governed) move() {
	far := w.setUpOnline(rig.NodeSpec{Name: "sjc", Region: "sjc", Roles: "worker"}, true)
	w.start(far, "")
	defer far.process[""].Kill()
	before, after := w.sandbox("moving", closedPolicy), w.guest(far, "moved")
	term := w.open(before, allowedIP+":7")
	eventually(w.t, func() error { return holds(w.sandmesh(w.worker, "nodes"), "sjc") })
	w.patch(w.worker, "moving", client.Patch{Worker: new("sjc"), Target: new(after.Addr.String())})
	if term.echoes(loot) == nil {
		w.t.Error("the connection on the old worker is still open")
	}
	w.wantNothingLeaves(before)

	// It has kept its addresses, and asks the new worker for none.
	eventually(w.t, func() error {
		reply, err := stream(after.Host, allowedIP+":25", "hello\n")
		return errors.Join(err, holds(reply, "220 ready"))
	})
	w.wantOutput(after, "hello from outside", "curl", "-sSk", "--resolve", "a.b.wild.test:443:"+wildcardIP, "https://a.b.wild.test")
	w.wantFailure(after, "403", "curl", "-sSf", "http://blocked.test/"+loot)
	w.sandmesh(w.worker, "nodes", "rm", "sjc")
}

func (w governed) flood(honest *rig.Guest) {
	g := w.sandbox("flooding", closedPolicy)
	conn, err := g.DialContext(w.t.Context(), "udp", rig.Resolver+":53")
	check(w.t, err)
	defer conn.Close()
	query, _ := new(dns.Msg).SetQuestion(loot+".test.", dns.TypeA).Pack()
	eventually(w.t, func() error {
		for range 3000 {
			_, _ = conn.Write(query) // most are meant to be lost
		}
		w.wantAnswer(honest, "allowed.test", dns.TypeA, "NOERROR "+allowedIP)
		return errors.Join(atLeast("dropped packets", w.stopped("flood"), 1), w.hasLogged(`"sandbox":"flooding"`, `"error":"overloaded"`))
	})
	w.open(honest, allowedIP+":7")
}

func (w governed) restarts(closed, open *rig.Guest) {
	t, worker := w.t, w.worker
	w.wantAnswer(closed, "a.b.wild.test", dns.TypeA, "NOERROR "+wildcardIP)
	term := w.open(closed, wildcardIP+":7")

	worker.process["node"].Kill()
	check(t, term.echoes("without the node"))
	w.open(closed, allowedIP+":7")
	w.handOver(worker, "egress")
	check(t, term.echoes("through the old process"))
	w.open(closed, wildcardIP+":7") // only a kept answer opens this: no name is sent, and none can be looked up
	w.wantEcho(open, allowedIP+":7")
	w.start(worker, "node")

	w.patch(worker, "closed", client.Patch{Egress: &client.Egress{Default: "deny", Allow: []string{"allowed.test:7"}}})
	if term.echoes(loot) == nil {
		t.Error("the old process kept a connection that is now refused")
	}
	w.govern(worker, closed, closedPolicy)

	worker.process["egress"].Kill()
	eventually(t, func() error { // the successor is no child of the test's, and may take a moment to die
		if worker.Shell(t.Context(), "nft list tables | grep -q owner || ss -Hltn 'sport = 7444' | grep -q .") == nil {
			return errors.New("the service still runs")
		}
		return nil
	})
	w.wantNothingLeaves(closed)
	w.wantNothingLeaves(open)

	_, err := worker.Run(t.Context(), testenv.Program(t, "setpriv"), "--bounding-set=-net_admin", worker.Command(t.Context()).Path, "--dir", worker.Dir, "run", "egress")
	if err == nil || !strings.Contains(err.Error(), "needs CAP_NET_ADMIN") {
		t.Errorf("without its privilege: %v", err)
	}
	w.start(worker, "egress")
	w.open(closed, wildcardIP+":7")
}
