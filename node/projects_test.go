package node_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node"
)

const listening = "api.listen=:7901"

// remote reaches a node's api.listen by a server name, and trusts what this node has as ca.pem.
func (n *member) remote(at *member, serverName, key string) *client.Client {
	config := n.trusting(datadir.CAFile)
	config.ServerName = serverName
	c := client.New(client.Config{URL: fmt.Sprintf("https://%s:7901", at.Advertise), Key: key, TLS: config, Dial: at.host.DialContext})
	n.mesh.t.Cleanup(c.Close)
	return c
}

func TestOneCertificateIsGoodForEveryNodesAPIAndWritesAreAudited(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		worker := home.admit("worker", "worker", listening).up()
		key, err := home.CreateAPIKey(t.Context(), "ci", false)
		check(t, err)
		within(t, 10*time.Second, "the worker takes the key", func() bool {
			_, err := home.remote(worker, "worker."+client.ServerName, key.Key).Status(t.Context())
			return err == nil
		})
		_, err = home.remote(worker, client.ServerName, key.Key).Status(t.Context())
		wantText(t, err, "certificate")
		_, err = home.remote(home, client.ServerName, key.Key).Put(t.Context(), client.Sandbox{ID: "web", State: client.Paused, Token: "hush"})
		check(t, err)
		synctest.Wait()
		log := string(home.read("audit.log"))
		wantText(t, log, `"client":"socket","method":"POST","path":"/v1/apikeys","status":200,"name":"ci"`)
		wantText(t, log, `"key":"ci","project":"","method":"PUT","path":"/v1/sandboxes/web","status":200`)
		if strings.Contains(log, "hush") || strings.Contains(log, key.Key) {
			t.Errorf("the log holds a secret: %s", log)
		}
	}, listening, "api.audit_log=audit.log")
}

func TestBesideTheFirstReleaseProjectsAreRefusedByItsName(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		home := newMesh(t).newMember("home")
		check(t, unpack(filepath.Join(releases, "v1", "home.zip"), home.Dir))
		home.up()
		ctx, errs := t.Context(), map[string]error{}
		_, errs["a project"] = home.PutProject(ctx, client.Project{Name: "acme"})
		_, errs["a row in one"] = home.trySQL(`INSERT INTO sandboxes (id, state, project) VALUES ('new', 'paused', 'acme')`)
		_, errs["a domain in one"] = home.PutDomain(ctx, client.Domain{Name: "own.test", Project: "default"})
		_, errs["scopes"] = home.CreateScopedAPIKey(ctx, client.APIKey{Name: "new", Scopes: client.ScopeRead})
		_, errs["an expiry"] = home.CreateScopedAPIKey(ctx, client.APIKey{Name: "new", Expires: time.Now().Add(time.Hour).UnixMilli()})
		_, errs["allow_from"] = home.trySQL(`INSERT INTO sandboxes (id, state, allow_from) VALUES ('new', 'paused', '["192.0.2.0/24"]')`)
		_, errs["rate_limit"] = home.trySQL(`INSERT INTO sandboxes (id, state, rate_limit) VALUES ('new', 'paused', 5)`)
		for what, err := range errs {
			if !client.HasCode(err, client.CodeUpgradeRequired) || !strings.Contains(err.Error(), "absent") {
				t.Errorf("%s: %v", what, err)
			}
		}
		_, err := node.Invite(node.InviteOptions{Dir: home.Dir, Roles: "worker", Project: "default"})
		wantText(t, err, "absent")
	})
}

func TestAProjectsWorkerGetsNoNameOfAnotherAndKeepsItsPrefix(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
		home.query(`INSERT INTO projects (name, prefix, workers) VALUES ('acme', 'acme-', '[]'), ('zed', 'zed-', '["zed-*"]')`)
		home.query(`INSERT INTO sandboxes (id, state, worker) VALUES ('web', 'paused', 'expected')`)
		token := home.invite(node.InviteOptions{Roles: "worker", Project: "acme"})
		for _, name := range []string{"zed-1", "expected"} {
			wantText(t, m.newMember(name).join(token), "is another project's")
		}
		worker := m.newMember("acme-1")
		check(t, worker.join(token))
		worker.up()
		within(t, 10*time.Second, "the worker is a member", func() bool {
			return strings.Contains(home.query(`SELECT name FROM nodes`), "acme-1")
		})
		_, err := home.PutProject(t.Context(), client.Project{Name: "acme"})
		wantCode(t, err, client.CodeConflict, "acme-1")

		token = home.invite(node.InviteOptions{Roles: "worker", Project: "zed"})
		home.query(`DELETE FROM projects WHERE name = 'zed'`)
		wantText(t, m.newMember("zed-2").join(token), "has been deleted")
	})
}

// A tenant is a project in the property test. All its names begin with its own, and all its apps answer with that.
type tenant struct {
	name   string
	keys   []*client.Client // one for each edge
	worker *member
	links  []client.NewLink
}

// tenancy is two tenants who make random calls, with each other's names as often as with their own.
type tenancy struct {
	*testing.T
	*rand.Rand
	tenants       []*tenant
	edges         []*member
	wrote, served int
}

func oneOf[T any](x *tenancy, choices ...T) T { return choices[x.IntN(len(choices))] }

// anyName is a name of the given tenant three times in four, and otherwise of the other.
func (x *tenancy) anyName(own *tenant, endings ...string) string {
	return oneOf(x, own, own, x.tenants[0], x.tenants[1]).name + oneOf(x, endings...)
}

// A sandbox whose id ends in -locked is never made public.
func (x *tenancy) id(own *tenant) string   { return x.anyName(own, "-1", "-2", "-locked", "-shared") }
func (x *tenancy) host(own *tenant) string { return x.anyName(own, ".example") }

// call makes one call as a tenant, by a key or on its worker. If that succeeds, neither it nor its answer may hold a name of the other's.
func (x *tenancy) call(me, other *tenant) {
	api, id := oneOf(x, me.keys[0], me.keys[1], me.worker.Client), x.id(me)
	byKey := api != me.worker.Client
	row := map[string]any{"token": me.name + "-token", "labels": map[string]string{"by": me.name}}
	if !strings.HasSuffix(id, "-locked") {
		row["access"] = oneOf(x, client.Public, client.Private)
	}
	method, path, body := "PATCH", "/v1/sandboxes/"+id, any(row)
	switch x.IntN(12) {
	case 0, 1, 2, 3:
		method = oneOf(x, "PUT", "PUT", "PATCH")
		row["worker"], row["target"] = oneOf(x, me.worker.Name, me.worker.Name, x.anyName(me, "-worker"), "common"), "127.0.0.1"
		row["ports"] = []client.Port{{Port: 80, TargetPort: 8000 + x.IntN(4)}}
		row["app"], row["project"] = oneOf(x, "", x.anyName(me, "-app")), oneOf(x, "", x.anyName(me, ""))
	case 4:
		method, path, body = "DELETE", oneOf(x, path, "/v1/hosts/"+x.host(me)), nil
	case 5, 6:
		method, path = "PUT", "/v1/hosts/"+x.host(me)
		port := 80
		if !byKey {
			port = 81 // on a worker, a write that would change nothing succeeds
		}
		body = oneOf(x, map[string]any{"sandbox": id, "port": port}, map[string]any{"app": x.anyName(me, "-app"), "port": port})
	case 7:
		method, path, body = "POST", "/v1/links", map[string]any{"sandbox": id, "port": 80}
	case 8:
		if len(other.links) > 0 {
			if _, err := api.DeleteLink(x.Context(), oneOf(x, other.links...).TokenSHA256); err == nil {
				x.Fatalf("%s has revoked a link of %s", me.name, other.name)
			}
		}
	case 9:
		if byKey { // a worker holds the whole catalog
			method, path, body = "GET", oneOf(x, path, "/v1/sandboxes", "/v1/links", "/v1/usage", "/v1/hosts", "/v1/hosts/"+x.host(me)), nil
		}
	}
	var answer json.RawMessage
	if api.Do(x.Context(), method, path, body, &answer) != nil {
		return
	}
	x.wrote++
	if all := fmt.Sprintf("%s %s %v %s", method, path, body, answer); strings.Contains(all, other.name) {
		x.Fatalf("%s has succeeded with %s", me.name, all)
	}
	if method == "POST" {
		var link client.NewLink
		check(x.T, json.Unmarshal(answer, &link))
		me.links = append(me.links, link)
	}
}

// visit asks for one of a tenant's names, with its token or with a credential of the other's.
func (x *tenancy) visit(me, other *tenant) {
	host := oneOf(x, me.name+".example", "80-"+me.name+oneOf(x, "-1", "-2", "-locked", "-shared", "-app")+"."+domain)
	token := oneOf(x, me, me, other).name + "-token"
	if len(other.links) > 0 && x.IntN(4) == 0 {
		token = oneOf(x, other.links...).Token
	}
	got := oneOf(x, x.edges...).fetch("https://"+host+"/?sandmesh_token="+token, "127.0.0.1:443")
	if !strings.HasPrefix(got, "200 ") {
		return
	}
	x.served++
	if got != "200 "+me.name || strings.Contains(host, "-locked") && token != me.name+"-token" {
		x.Fatalf("%s with the token %s answers %s", host, token, got)
	}
}

func (x *tenancy) addTenant(home, common *member, name string) {
	ctx, me := x.Context(), &tenant{name: name, worker: home.mesh.newMember(name + "-worker")}
	_, err := home.PutProject(ctx, client.Project{Name: name, Prefix: name + "-", Workers: []string{name + "-*"}, Hosts: []string{name + ".example"}}, waiting)
	check(x.T, err)
	key, err := home.CreateScopedAPIKey(ctx, client.APIKey{Name: name, Project: name, Scopes: client.ScopeRead | client.ScopeShare | client.ScopePlace})
	check(x.T, err)
	for _, edge := range x.edges {
		me.keys = append(me.keys, home.remote(edge, client.ServerName, key.Key))
	}
	check(x.T, me.worker.join(home.invite(node.InviteOptions{Roles: "worker", Project: name})))
	me.worker.up()
	for port := range 4 {
		me.worker.serve(name, fmt.Sprintf("127.0.0.1:%d", 8000+port))
	}
	ports := []client.Port{{Port: 80, TargetPort: common.serve(name, fmt.Sprintf("127.0.0.1:%d", 8000+len(x.tenants)))}}
	_, err = home.Put(ctx, client.Sandbox{
		ID: name + "-shared", Project: name, Worker: "common", Target: "127.0.0.1", Ports: ports, Access: client.Public, Labels: client.Labels{"by": name},
	}, waiting)
	check(x.T, err)
	x.tenants = append(x.tenants, me)
}

func TestNothingPassesBetweenProjects(t *testing.T) {
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			inMesh(t, "control,edge", func(t *testing.T, m *mesh, home *member) {
				far, common := home.admit("far", "edge", listening).up(), home.admit("common", "worker").up()
				x := &tenancy{T: t, Rand: rand.New(rand.NewPCG(seed, 0)), edges: []*member{home, far}}
				x.addTenant(home, common, "mango")
				x.addTenant(home, common, "quince")
				for round := range 4 {
					if round%2 == 1 {
						for _, n := range []*member{far, x.tenants[round/2].worker} {
							n.cutOff(home, common, x.tenants[1-round/2].worker)
						}
					}
					for range 50 {
						i := x.IntN(2)
						x.call(x.tenants[i], x.tenants[1-i])
						x.visit(x.tenants[i], x.tenants[1-i])
					}
					m.net.Heal()
					time.Sleep(20 * time.Second)
				}
				for _, edge := range x.edges {
					wantText(t, edge.query(`SELECT count(*), sum(worker = 'common') FROM sandboxes WHERE id GLOB project || '-shared'`), "[[2 2]]")
					wantText(t, edge.query(`SELECT id FROM sandboxes WHERE labels ->> 'by' IS NOT project OR id NOT GLOB project || '-*'
						UNION ALL SELECT name FROM hosts WHERE name <> project || '.example'`)+".", "[].")
				}
				if x.wrote < 30 || x.served < 10 {
					t.Errorf("only %d calls and %d visits succeeded, which shows little", x.wrote, x.served)
				}
			}, listening)
		})
	}
}
