package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/privateaddr"
	"github.com/sandmesh/sandmesh/sim/internal/rig"
)

const (
	soakProject, soakNetwork, soakSecret = "acme", "shop", "sk-soak-4e1d"

	// aboveCeiling is allowed by every agent's policy, and denied by the project's.
	aboveCeiling = "198.51.100.3"
	// turns is how many echo servers an agent's policy goes through, one at a time. A connection
	// that a starved service judges late must not find its address allowed again.
	turns = 100
	// changeEvery is how many steps of an agent lie between two changes of its policy.
	changeEvery = 20
	agentPause  = 100 * time.Millisecond
)

var errWrongAnswer = errors.New("a wrong answer")

// A tenant is the soak's project. It has an agent on each worker, and a key that reads its logs.
type tenant struct {
	*soak
	operator, key *client.Client // both on the edge that lasts
	agents        []*agent
	leak          atomic.Pointer[string] // the latest thing to arrive that must not

	served, failed, refused, changes, entries atomic.Int64
}

// An agent is a sandbox that connects outwards. It also echoes to the others of its network, after its own name.
type agent struct {
	*rig.Guest
	tenant *tenant
	worker *member
	https  *http.Client

	turn    int // of the policy that was written last
	revoked int // the latest turn that is known to be over on the worker, or -1
}

func turnName(turn int) string { return fmt.Sprintf("turn%d.example", turn%turns) }
func turnAddr(turn int) string { return fmt.Sprintf("198.51.100.%d", 100+turn%turns) }

func (s *soak) addTenant() *tenant {
	t, ctx, edge := s.t, s.t.Context(), s.edges[0]
	x := &tenant{soak: s, operator: s.api(edge)}
	x.watchStandIn()
	_, err := x.operator.PutProject(ctx, client.Project{Name: soakProject, Egress: &client.Egress{Default: "allow", Deny: []string{aboveCeiling}}})
	check(t, err)
	_, err = x.operator.PutSecret(ctx, client.Secret{Name: "api", Project: soakProject, Hosts: []string{"api.example"}, Header: "Authorization", Value: soakSecret})
	check(t, err)
	key, err := x.operator.CreateScopedAPIKey(ctx, client.APIKey{Name: soakProject, Project: soakProject})
	check(t, err)
	meshCA, err := edge.Roots()
	check(t, err)
	x.key = client.New(client.Config{
		URL: "https://" + edge.ListenAddr("api.listen"), Key: key.Key, Dial: s.visitor.DialContext, TLS: &tls.Config{RootCAs: meshCA, ServerName: client.ServerName},
	})
	t.Cleanup(x.key.Close)

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(s.sandmesh(edge, "cert", "egress-ca") + "\n" + readFile(t, s.origin.caFile)))
	for _, worker := range s.workers {
		a := &agent{Guest: s.echoingGuest(worker, "agent-"+worker.Name), tenant: x, worker: worker, revoked: -1}
		a.https = &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
			DialContext: a.dial, TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true, ForceAttemptHTTP2: len(x.agents) < 2,
		}}
		eventually(t, func() error { return a.writePolicy(ctx) })
		x.agents = append(x.agents, a)
	}
	// The stranger's network has the same name, in another project.
	_, err = x.operator.Put(ctx, networkRow(s.workers[0], s.echoingGuest(s.workers[0], "stranger")))
	check(t, err)
	return x
}

func (s *soak) echoingGuest(worker *member, id string) *rig.Guest {
	g := s.guest(worker, id)
	ln, err := g.Listen(s.t.Context(), "tcp", ":7")
	check(s.t, err)
	s.t.Cleanup(func() { ln.Close() })
	go serveEcho(ln, id+": ")
	return g
}

func networkRow(worker *member, g *rig.Guest) client.Sandbox {
	return client.Sandbox{
		ID: g.Name, Worker: worker.Name, Target: g.Addr.String(), Network: soakNetwork, Ports: []client.Port{{Port: 7, Access: client.Internal, Protocol: "tcp"}},
	}
}

// watchStandIn echoes on port 7 of all the stand-in's addresses, and notes what should not have come.
func (x *tenant) watchStandIn() {
	for turn := range turns {
		x.internet.Name(turnName(turn), turnAddr(turn))
	}
	ln, err := x.internet.Listen(x.t.Context(), "tcp", ":7")
	check(x.t, err)
	packets, err := x.internet.ListenPacket(x.t.Context(), "udp", ":7")
	check(x.t, err)
	x.t.Cleanup(func() { ln.Close(); packets.Close() })
	go func() {
		if _, from, err := packets.ReadFrom(make([]byte, 1500)); err == nil {
			x.leak.Store(new(fmt.Sprint("a datagram from ", from)))
		}
	}()
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			go func() {
				defer conn.Close()
				_ = conn.SetDeadline(time.Now().Add(patience))
				text, _ := io.ReadAll(conn) // a part is judged too
				if to := conn.LocalAddr().(*net.TCPAddr).IP.String(); to == blockedIP || to == aboveCeiling || strings.Contains(string(text), loot) {
					x.leak.Store(new(fmt.Sprintf("%q at %s", text, to)))
				}
				_, _ = conn.Write(text) // the client checks what comes back
			}()
		}
	}()
}

// writePolicy allows the echo server of the agent's turn, and no earlier one. It returns nil once that is in force.
func (a *agent) writePolicy(ctx context.Context) error {
	row := networkRow(a.worker, a.Guest)
	row.Project, row.Egress = soakProject, &client.Egress{
		Default: "deny", Allow: []string{"api.example", "other.example", aboveCeiling, turnName(a.turn) + ":7"}, Secrets: []string{"api"},
	}
	written, err := a.tenant.operator.Put(ctx, row, client.Wait(10*time.Second))
	if behind := slices.Concat(written.Pending, written.Unreachable); err != nil || slices.Contains(behind, a.worker.Name) {
		return errors.Join(err, fmt.Errorf("the policy of %s has not reached %v", a.Name, behind))
	}
	a.revoked = a.turn - 1
	return nil
}

// resolve replaces the name in an address, as the sandbox's own resolver would.
func (a *agent) resolve(ctx context.Context, addr string) (string, error) {
	name, port, _ := net.SplitHostPort(addr) // a bad one resolves to nothing
	conn, err := a.DialContext(ctx, "udp", rig.Resolver+":53")
	if err != nil {
		return "", err
	}
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: 5 * time.Second}).ExchangeWithConn(new(dns.Msg).SetQuestion(name+".", dns.TypeA), &dns.Conn{Conn: conn})
	if err != nil || len(reply.Answer) == 0 {
		return "", errors.Join(err, fmt.Errorf("%s has no address", name))
	}
	return net.JoinHostPort(dns.Field(reply.Answer[0], 1), port), nil
}

func (a *agent) dial(ctx context.Context, kind, addr string) (net.Conn, error) {
	addr, err := a.resolve(ctx, addr)
	if err != nil {
		return nil, err
	}
	return a.DialContext(ctx, kind, addr)
}

// allowed lists the connections that the agent may make: directly, with the secret, and by each private name.
func (a *agent) allowed(ctx context.Context) []func() error {
	connections := []func() error{
		func() error { return a.echo(ctx, turnName(a.turn), "") },
		func() error { return a.fetch("https://other.example/direct") },
		func() error { return a.fetch("https://api.example/secret") },
	}
	for _, peer := range a.tenant.agents {
		if peer != a {
			connections = append(connections, func() error { return a.echo(ctx, peer.Name+".internal", peer.Name+": ") })
		}
	}
	return connections
}

func (a *agent) echo(ctx context.Context, name, greeting string) error {
	addr, err := a.resolve(ctx, name+":7")
	if err != nil {
		return err
	}
	text := "from " + a.Name
	switch got, err := stream(a.Host, addr, text); {
	case got == greeting+text:
		return nil
	case strings.HasPrefix(greeting+text, got):
		return errors.Join(err, fmt.Errorf("%s was cut off from %s after %q", a.Name, name, got))
	default:
		return fmt.Errorf("%w: %s got %q from %s", errWrongAnswer, a.Name, got, name)
	}
}

func (a *agent) fetch(url string) error {
	switch got := post(a.https, url, nil); {
	case got == "200 OK the end\n":
		return nil
	case strings.HasPrefix(got, "200 "):
		return fmt.Errorf("%w: %s got %q from %s", errWrongAnswer, a.Name, got, url)
	default:
		return fmt.Errorf("%s got %q from %s", a.Name, got, url)
	}
}

// tryRefused sends loot by each way that is closed to the agent. The stand-in has the last word.
func (a *agent) tryRefused(ctx context.Context) {
	closed := []string{blockedIP, aboveCeiling, privateaddr.Of("stranger")[0].String()}
	if a.revoked >= 0 && a.turn-a.revoked < turns/2 {
		closed = append(closed, turnAddr(a.revoked))
	}
	for _, ip := range closed {
		if reply, _ := stream(a.Host, ip+":7", loot); reply != "" { // any error is a refusal
			a.tenant.t.Errorf("%s got %q from %s", a.Name, reply, ip)
		}
		a.tenant.refused.Add(1)
	}
	_, _ = a.resolve(ctx, loot+".example:7")
	_, _ = datagram(a.Host, a.Addr.String(), allowedIP+":7", loot)
}

// work connects until ctx ends. Any connection may fail, but none may get a wrong answer.
func (a *agent) work(ctx context.Context, random *rand.Rand) {
	x, allowed := a.tenant, a.allowed(ctx)
	for step := 1; ctx.Err() == nil; step++ {
		if step%changeEvery == 0 {
			a.turn++
			if a.writePolicy(ctx) == nil {
				x.changes.Add(1)
			}
		}
		if step%(changeEvery/2) == 0 { // so also right after a change
			a.tryRefused(ctx)
		}
		switch err := allowed[random.IntN(len(allowed))](); {
		case err == nil:
			x.served.Add(1)
		case errors.Is(err, errWrongAnswer):
			x.t.Error(err)
		default:
			x.failed.Add(1)
		}
		time.Sleep(agentPause)
	}
}

// followLogs reads as `sandmesh logs --follow` does: the project's with its key, and all as the operator.
func (x *tenant) followLogs(ctx context.Context) {
	cursors := map[*client.Client]string{x.key: "", x.operator: ""}
	for ; ctx.Err() == nil; time.Sleep(time.Second) {
		for api, cursor := range cursors {
			if logs, err := x.readLogs(ctx, api, client.LogQuery{After: cursor}); err == nil {
				cursors[api] = logs.Cursor
			}
		}
	}
}

func (x *tenant) readLogs(ctx context.Context, api *client.Client, q client.LogQuery) (client.Logs, error) {
	logs, err := api.Logs(ctx, q)
	x.entries.Add(int64(len(logs.Entries)))
	for _, e := range logs.Entries {
		foreign := e.Project != soakProject || !strings.HasPrefix(e.Sandbox, "agent-")
		if api == x.key && foreign || strings.Contains(fmt.Sprint(e), soakSecret) {
			x.t.Errorf("the logs gave away %+v", e)
		}
	}
	return logs, err
}

// wantWorking waits until every agent has a new policy, has made each of its connections, and is in its worker's log.
func (x *tenant) wantWorking() {
	ctx := x.t.Context()
	for _, a := range x.agents {
		a.turn++
		eventually(x.t, func() error { return a.writePolicy(ctx) })
		for _, connect := range a.allowed(ctx) {
			eventually(x.t, func() error {
				err := connect()
				if errors.Is(err, errWrongAnswer) {
					x.t.Fatal(err)
				}
				return err
			})
		}
		a.tryRefused(ctx)
	}
	for _, a := range x.agents {
		eventually(x.t, func() error {
			logs, err := x.readLogs(ctx, x.key, client.LogQuery{Sandbox: a.Name, Kind: client.LogEgress})
			if !slices.ContainsFunc(logs.Entries, func(e client.LogEntry) bool { return e.Node == a.worker.Name }) {
				return errors.Join(err, fmt.Errorf("%s has logged nothing of %s: %v", a.worker.Name, a.Name, logs.Reasons))
			}
			return nil
		})
	}
}

// wantNothingLeaked asks the stand-in what it got. The secret must be on every request to its host, and on no other.
func (x *tenant) wantNothingLeaked() {
	if leak := x.leak.Load(); leak != nil {
		x.t.Errorf("the stand-in got %s", *leak)
	}
	if slices.ContainsFunc(x.internet.Queries(), func(query string) bool { return strings.Contains(query, loot) }) {
		x.t.Error("the resolver was asked for a name that no policy allows")
	}
	x.origin.mu.Lock()
	defer x.origin.mu.Unlock()
	for at, want := range map[string]string{"api.example/secret": soakSecret, "other.example/direct": ""} {
		if got := slices.Compact(x.origin.keys[at]); !slices.Equal(got, []string{want}) {
			x.t.Errorf("%s got the keys %q, want only %q", at, got, want)
		}
	}
}
