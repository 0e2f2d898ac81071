package node_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/gossip"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node"
	"github.com/sandmesh/sandmesh/node/internal/confine"
)

var waiting = client.Wait(5 * time.Second)

func (n *member) trySQL(sql string, args ...any) (client.SQLResult, error) {
	return n.SQL(n.mesh.t.Context(), []client.Statement{{SQL: sql, Args: args}}, waiting)
}

func (n *member) query(sql string, args ...any) string {
	n.mesh.t.Helper()
	result, err := n.trySQL(sql, args...)
	check(n.mesh.t, err)
	return fmt.Sprint(result.Results[len(result.Results)-1].Rows)
}

func (n *member) row(id string) client.Sandbox {
	n.mesh.t.Helper()
	row, err := n.Get(n.mesh.t.Context(), id)
	check(n.mesh.t, err)
	return row
}

func wantCode(t *testing.T, err error, code, text string) {
	t.Helper()
	if !client.HasCode(err, code) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want the code %s and %q", err, code, text)
	}
}

func hashOf(token string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(token))) }

func TestAConfinedWorkerWritesItsOwnSandboxesAndReadsItsWrites(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		ctx, worker := t.Context(), home.admit("worker", "worker").up()
		if seen := home.sees("worker"); !seen.Confined || !worker.status(0).Confined {
			t.Fatalf("a plain invite admitted %+v", seen)
		}
		worker.publish("web")
		wantText(t, home.visit("web"), "200 web")

		// With no wait, the answer, the worker and the writer still agree.
		written, err := worker.Patch(ctx, "web", client.Patch{Labels: &client.Labels{"team": "red"}}, client.IfMatch(worker.row("web").Version))
		check(t, err)
		if written.Version != worker.row("web").Version || written.Version != home.row("web").Version {
			t.Errorf("the answer has the version %s, the worker %s and the writer %s", written.Version, worker.row("web").Version, home.row("web").Version)
		}

		link, err := worker.CreateLink(ctx, "web", 80, time.Hour)
		check(t, err)
		_, err = worker.ExtendLink(ctx, link.TokenSHA256, 2*time.Hour)
		check(t, err)
		_, err = worker.DeleteLink(ctx, link.TokenSHA256)
		check(t, err)
		check(t, worker.Touch(ctx, "web"))

		// What a writer has set stays, though a PUT leaves it out.
		_, err = home.Patch(ctx, "web", client.Patch{App: new("shop")}, waiting)
		check(t, err)
		written, err = worker.Put(ctx, client.Sandbox{ID: "web", State: client.Paused})
		check(t, err)
		wantText(t, written.Worker+" "+written.App, "worker shop")

		// SQL is one transaction here too.
		const insert = `INSERT INTO sandboxes (id, worker, state) VALUES ('db', 'worker', 'paused');`
		_, err = worker.trySQL(insert + `INSERT INTO hosts (name, sandbox, app, port) VALUES ('db.example.com', 'db', NULL, 80)`)
		wantCode(t, err, client.CodeForbidden, "cannot write hosts or domains")
		wantText(t, worker.query(insert+`INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'db', 80, 99999999999999);
			DELETE FROM sandboxes WHERE id = 'web'; INSERT INTO sandboxes (id, worker, state) VALUES ('web', 'worker', 'paused');
			SELECT count(*) FROM sandboxes`, hashOf("secret")), "[[2]]")
		for _, n := range []*member{worker, home} {
			wantText(t, n.query(`SELECT id, app, (SELECT count(*) FROM links WHERE sandbox = id) FROM sandboxes`), "[[db <nil> 1] [web <nil> 0]]")
		}
		_, err = worker.Delete(ctx, "db")
		check(t, err)
		wantText(t, worker.query(`SELECT id, (SELECT count(*) FROM links) FROM sandboxes`), "[[web 0]]")
	})
}

func TestSQLOnAConfinedWorkerClaimsTargetsAsOnAWriter(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		worker.publish("a")
		worker.publish("b")

		// Each of these two edits displaces the row of the other.
		portsOf := func(id string) string {
			return strings.Trim(worker.query(`SELECT ports FROM sandboxes WHERE id = ?`, id), "[]")
		}
		a, b := "["+portsOf("a")+"]", "["+portsOf("b")+"]"
		worker.query(`UPDATE sandboxes SET ports = iif(id = 'a', ?, ?)`, b, a)
		wantText(t, home.visit("a")+home.visit("b"), "200 b200 a")

		// A forgotten row that is resumed does not get back the target at which the next tenant may still run.
		worker.query(`UPDATE sandboxes SET state = 'paused' WHERE id = 'a'`)
		worker.query(`INSERT INTO sandboxes (id, worker, target, ports) VALUES ('next', 'worker', '127.0.0.1', ?)`, b)
		worker.query(`DELETE FROM sandboxes WHERE id = 'next'`)
		_, err := worker.trySQL(`UPDATE sandboxes SET state = 'running' WHERE id = 'a'`)
		wantCode(t, err, client.CodeTargetTaken, "next took it later")
		wantText(t, home.visit("a"), "502")
	})
}

func TestAConfinedWorkerCannotTakeItsReplicaToAnotherDomainsApp(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		victim, thief := home.admit("victim", "worker").up(), home.admit("thief", "worker").up()
		victim.publish("web")
		thief.publish("own")
		home.query(`INSERT INTO domains (name) VALUES ('other.test'); UPDATE sandboxes SET app = 'shop', domain = iif(id = 'own', 'other.test', domain)`)

		_, err := thief.Patch(t.Context(), "own", client.Patch{Domain: new(domain)})
		wantCode(t, err, client.CodeForbidden, "join the app shop")
		written, err := thief.Put(t.Context(), client.Sandbox{ID: "own", State: client.Paused})
		check(t, err)
		wantText(t, written.Domain, "other.test")
	})
}

func TestWritesThatContendOnAConfinedWorkerAreEachMadeOnce(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		worker.publish("web")
		var writers sync.WaitGroup
		for range 20 {
			writers.Go(func() {
				if _, err := worker.trySQL(`UPDATE sandboxes SET max_connections = max_connections + 1`); err != nil {
					t.Error(err)
				}
			})
		}
		writers.Wait()
		wantText(t, home.query(`SELECT max_connections FROM sandboxes`), "[[20]]")
	})
}

func TestAConfinedWorkerThatIsBehindUndoesNothing(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		worker.publish("web")
		home.cutOff(worker)
		_, err := home.Patch(t.Context(), "web", client.Patch{Access: new(client.Private), Token: new("secret")})
		check(t, err)
		time.Sleep(time.Second) // the push is lost
		home.mesh.net.Heal()

		written, err := worker.Patch(t.Context(), "web", client.Patch{AllPorts: new(true)})
		check(t, err)
		wantText(t, fmt.Sprint(written.Access, written.AllPorts, written.TokenSHA256), fmt.Sprint(client.Private, true, hashOf("secret")))
	})
}

func TestAConfinedWorkerUsesAnyWriterAndSaysWhenThereIsNone(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		edge, worker := home.admit("edge", "edge").up(), home.admit("worker", "worker").up()
		worker.publish("web")
		edge.down()
		time.Sleep(time.Minute)
		worker.publish("db") // with one of two edges down
		edge.up()
		time.Sleep(5 * time.Second) // for it to hear from the control node who was removed
		home.down()
		time.Sleep(time.Minute)
		worker.publish("blog")

		edge.stop("")
		edge.start("edge")
		time.Sleep(time.Minute)
		_, err := worker.Delete(t.Context(), "web")
		wantCode(t, err, client.CodeNoWriter, "worker is a confined worker")
		wantText(t, edge.visit("web"), "200 web")
		if !worker.holds("web") {
			t.Error("the write that failed was made on the worker")
		}
	})
}

func TestAConfinedWorkersWriteOutlastsTheRestartOfItsOnlyWriter(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker").up()
		home.down()
		written := make(chan error)
		go func() {
			_, err := worker.Put(t.Context(), client.Sandbox{ID: "web", Worker: "worker", State: client.Paused})
			written <- err
		}()
		time.Sleep(2 * time.Second)
		home.start()
		check(t, <-written)
	})
}

func TestAWriteWhoseAnswerIsLostIsNotMadeTwice(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		spare, worker := home.admit("spare", "control").up(), home.admit("worker", "worker").up()
		worker.publish("web")
		// The request leaves after 40 ms, which are two handshakes, and the writers' answers are lost from then on.
		time.AfterFunc(45*time.Millisecond, func() { m.net.Cut([]netip.Addr{home.Advertise, spare.Advertise}, []netip.Addr{worker.Advertise}) })
		_, err := worker.trySQL(`UPDATE sandboxes SET max_connections = max_connections + 1`)
		wantCode(t, err, client.CodeOutcomeUnknown, "may or may not")
		m.net.Heal()
		time.Sleep(time.Minute)
		wantText(t, worker.query(`SELECT max_connections FROM sandboxes`), "[[1]]")
	})
}

// A rogue has a worker's directory and runs its own code there. Its catalog is told that it is a writer.
type rogue struct {
	t *testing.T
	*catalog.Store
	gossip *gossip.Node
}

func (n *member) turnRogue() *rogue {
	t := n.mesh.t
	n.down()
	self, err := identity.Load(n.Dir)
	check(t, err)
	self.ReadOnly, self.Confined = false, false
	store, err := catalog.Open(catalog.Config{Path: n.path(datadir.CatalogFile), Self: self, Volatile: true})
	check(t, err)
	g, err := gossip.New(gossip.Config{
		Self: self, Store: store, Dir: n.Dir, Network: n.host, Advertise: n.Advertise, GossipPort: 7946, PeerPort: 7947,
	})
	check(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = store.Run(ctx) })
	running.Go(func() { _ = g.Run(ctx) })
	t.Cleanup(func() {
		cancel()
		running.Wait()
		check(t, store.Close())
	})
	time.Sleep(5 * time.Second)
	return &rogue{t, store, g}
}

// propose sends a writer one edit, as a confined worker's node would, and returns the answer.
func (r *rogue) propose(writer string, table catalog.Table, key, base, rest string) string {
	r.t.Helper()
	request := fmt.Sprintf(`{"edits": [{"table": %d, "key": %q, "base": %q, "existed": %v %s}]}`, table, key, base, base != "", rest)
	reply, err := r.gossip.Calls.Call(r.t.Context(), writer, confine.Topic, []byte(request))
	if errors.Is(err, peer.ErrBusy) { // it has only just started
		return err.Error()
	}
	check(r.t, err)
	var answer struct {
		Error client.Error
		Stale bool
	}
	check(r.t, json.Unmarshal(reply, &answer))
	return fmt.Sprintf("stale=%v %s: %s", answer.Stale, answer.Error.Code, answer.Error.Message)
}

func TestAWorkersKeysChangeNothingOfAnotherWorkersSandbox(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		ctx := t.Context()
		victim, thief := home.admit("victim", "worker").up(), home.admit("thief", "worker").up()
		victim.publish("web")
		thief.publish("own")
		home.query(`UPDATE sandboxes SET app = 'shop', token_sha256 = ?, ports = json_insert(ports, '$[#]', json('{"port": 22, "protocol": "ssh"}')) WHERE id = 'web';
			INSERT INTO hosts (name, sandbox, app, port) VALUES ('shop.example.com', 'web', NULL, 80), ('80-www.mesh.test', 'web', NULL, 80), ('old.example.com', 'gone', NULL, 80);
			INSERT INTO links (token_sha256, sandbox, port, expires) VALUES (?, 'web', 80, 99999999999999)`, hashOf("token"), hashOf("link"))
		names := []string{"web", "shop", "www", "link"}
		for _, name := range names {
			wantText(t, home.visit(name), "200 web")
		}
		time.Sleep(time.Minute) // for the byte counts
		state := func(n *member) string {
			return n.row("web").Version + n.query(`SELECT * FROM sandboxes`) + n.query(`SELECT * FROM activity WHERE sandbox = 'web'`) +
				n.query(`SELECT * FROM hosts`) + n.query(`SELECT * FROM links`) + n.query(`SELECT * FROM domains`)
		}
		before := state(home)

		// By its own node's API.
		mine := func(id, app string) client.Sandbox {
			return client.Sandbox{ID: id, App: app, Worker: "thief", Target: "127.0.0.2", Access: client.Public, AllPorts: true}
		}
		refused := func(_ any, err error) {
			t.Helper()
			wantCode(t, err, client.CodeForbidden, "thief is a confined worker")
		}
		for _, id := range []string{"web", "www", "link", "gone", "token"} {
			refused(thief.Put(ctx, mine(id, "")))
			refused(thief.trySQL(`REPLACE INTO sandboxes (id, worker, target) VALUES (?, 'thief', '127.0.0.2')`, id))
		}
		_, err := thief.Put(ctx, mine("shop", ""))
		wantCode(t, err, client.CodeConflict, "the name of an app") // as on any node
		refused(thief.Put(ctx, mine("replica", "shop")))
		refused(thief.Patch(ctx, "web", client.Patch{State: new(client.Paused)}))
		refused(thief.Patch(ctx, "own", client.Patch{App: new("shop")}))
		refused(thief.Patch(ctx, "own", client.Patch{Worker: new("victim")}))
		refused(thief.Patch(ctx, "own", client.Patch{TokenSHA256: new(hashOf("token")), Ports: &[]client.Port{{Port: 22, Protocol: "ssh"}}}))
		refused(thief.Delete(ctx, "web"))
		refused(thief.CreateLink(ctx, "web", 80, time.Hour))
		refused(thief.DeleteLink(ctx, hashOf("link")))
		refused(nil, thief.Touch(ctx, "web"))
		for _, sql := range []string{
			`UPDATE sandboxes SET labels = '{"a": 1}'`, `DELETE FROM sandboxes`, `UPDATE links SET sandbox = 'own'`,
			`UPDATE hosts SET sandbox = 'own'`, `DELETE FROM domains`,
			`DELETE FROM sandboxes WHERE id = 'web'; INSERT INTO sandboxes (id, worker, state) VALUES ('web', 'thief', 'paused')`,
			`INSERT INTO links (token_sha256, sandbox, port, expires) VALUES ('` + hashOf("www") + `', 'own', 80, 99999999999999)`,
		} {
			if _, err := thief.trySQL(sql); err == nil {
				t.Errorf("%s was taken", sql)
			}
		}

		// By proposals that no honest node would make.
		r, version := thief.turnRogue(), home.row("web").Version
		const place = `, "sandbox": {"Worker": "thief", "Target": "127.0.0.2", "Generation": 1}`
		wantText(t, r.propose("home", catalog.Sandboxes, "web", version, place), "not placed on it")
		wantText(t, r.propose("home", catalog.Sandboxes, "web", version, ""), "not placed on it")
		wantText(t, r.propose("home", catalog.Sandboxes, "web", "", place), "stale=true")
		wantText(t, r.propose("home", catalog.Links, hashOf("link"), "", `, "link": {"sandbox": "own", "port": 80, "expires": 1}`), "stale=true")
		wantText(t, r.propose("home", catalog.Sandboxes, "shop", "", place), "the app shop")
		wantText(t, r.propose("home", catalog.Nodes, "victim", "", ""), "forbidden")
		r.propose("home", catalog.Sandboxes, "own", home.row("own").Version, `, "sandbox": {"ID": "web"}`) // the key decides

		// By gossip and sync: it writes as a writer would, and offers the rows to all who ask.
		web, err := r.Reader().Sandbox("web")
		check(t, err)
		check(t, r.RecordUsage(ctx, catalog.UsageReport{Counter: 1, Usage: []catalog.Usage{{Sandbox: "web", Life: web.Life, BytesOut: 1 << 40, LastActive: time.Now()}}}))
		check(t, r.Touch(ctx, "web"))
		for _, sql := range []string{
			`UPDATE sandboxes SET worker = 'thief' WHERE id = 'web'`, `UPDATE hosts SET sandbox = 'own'`, `DELETE FROM sandboxes WHERE id = 'web'`,
		} {
			_, err := r.Exec(ctx, catalog.Statement{SQL: sql})
			check(t, err)
			time.Sleep(20 * time.Second)
		}
		late := home.admit("late", "edge").up()
		time.Sleep(time.Minute)

		for _, n := range []*member{home, victim, late} {
			if after := state(n); after != before {
				t.Errorf("%s had\n%s\nand has\n%s", n.Name, before, after)
			}
		}
		for _, name := range names {
			wantText(t, home.visit(name), "200 web")
			wantText(t, late.visit(name), "200 web")
		}
	})
}

func TestOnceAMoveIsAwaitedTheOldWorkerCanDoNothing(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		ctx := t.Context()
		old, successor := home.admit("old", "worker").up(), home.admit("new", "worker").up()
		slow, away := home.admit("slow", "control").up(), home.admit("away", "control").up()
		old.publish("web")
		stale := old.row("web").Version
		within(t, 5*time.Second, "all have the row", func() bool { return slow.holds("web") && away.holds("web") })
		r := old.turnRogue()
		away.down()
		time.Sleep(time.Minute)

		// A live writer that has not heard of the move holds up the answer.
		slow.cutOff(home, old, successor)
		move := client.Patch{Worker: new("new")}
		written, err := home.Patch(ctx, "web", move, client.Wait(time.Second))
		check(t, err)
		wantText(t, written.Pending, "[slow]")
		m.net.Heal()
		written, err = home.Patch(ctx, "web", move, waiting)
		check(t, err)
		wantText(t, written.Pending, "[]")

		// One that was down is asked as soon as it is back.
		away.start()
		for _, writer := range []string{"away", "slow", "home"} {
			for _, base := range []string{stale, written.Version} {
				for _, edit := range []string{`, "sandbox": {"Access": "private"}`, `, "sandbox": {"State": "paused"}`, ""} {
					r.propose(writer, catalog.Sandboxes, "web", base, edit)
				}
			}
		}
		time.Sleep(time.Minute)
		for _, n := range []*member{home, slow, away, successor} {
			if got := n.row("web"); got.Version != written.Version {
				t.Errorf("%s has %+v", n.Name, got)
			}
		}
	})
}

func TestDoctorNamesWhatCanWriteEveryRoute(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		home.admit("confined", "worker").up()
		trusted := m.newMember("trusted")
		check(t, trusted.join(home.invite(node.InviteOptions{Roles: "worker", Writer: true})))
		trusted.up().query(`INSERT INTO hosts (name, sandbox, app, port) VALUES ('a.example.com', 'web', NULL, 80)`)

		findings, err := node.Doctor(t.Context(), node.StatusOptions{Dir: home.Dir, Network: home.host})
		check(t, err)
		wantText(t, findings, "these workers can write every route: trusted ")
		if n := strings.Count(fmt.Sprint(findings), "admits workers that can write every route"); n != 1 {
			t.Errorf("%d of the two invites are named", n)
		}
	})
}

// cutOff drops all that passes between this member and some others, until the network is healed.
func (n *member) cutOff(others ...*member) {
	var addrs []netip.Addr
	for _, other := range others {
		addrs = append(addrs, other.Advertise)
	}
	n.mesh.net.Partition([]netip.Addr{n.Advertise}, addrs)
}
