package node_test

import (
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

// A tenant is a project in the property test. All its names begin with its own, and all its apps answer with that.
type tenant struct {
	name   string
	keys   []*client.Client // one for each edge
	worker *member
	links  []client.NewLink
	site   ed25519.PrivateKey // signs its visitors' JWTs
}

// tenancy is two tenants who make random calls, with each other's names as often as with their own.
type tenancy struct {
	*testing.T
	*rand.Rand
	tenants []*tenant
	edges   []*member
	seen    map[string]int // what has succeeded, by kind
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
	switch x.IntN(16) {
	case 0, 1, 2, 3:
		method = oneOf(x, "PUT", "PUT", "PATCH")
		row["worker"], row["target"] = oneOf(x, me.worker.Name, me.worker.Name, x.anyName(me, "-worker"), "common"), "127.0.0.1"
		row["ports"] = []client.Port{{Port: 80, TargetPort: 8000 + x.IntN(4)}}
		row["network"] = oneOf(x, "", "net") // both tenants use the same names for networks and secrets
		row["egress"] = client.Egress{Default: "deny", Allow: []string{"api.example"}, Secrets: []string{"key"}}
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
			method, path, body = "GET", oneOf(x, path, "/v1/sandboxes", "/v1/links", "/v1/usage", "/v1/hosts", "/v1/hosts/"+x.host(me), "/v1/secrets"), nil
		}
	case 10, 11:
		method, path, body = oneOf(x, "PUT", "PUT", "PUT", "DELETE"), "/v1/secrets/key?project="+oneOf(x, "", x.anyName(me, "")), nil
		if method == "PUT" {
			body = client.Secret{Hosts: []string{"api.example"}, Header: "X-" + me.name, Value: me.name + "-value"}
		}
	case 12:
		if byKey {
			method, path, body = "GET", oneOf(x, path+"/egress?to=api.example:443", "/v1/secrets/key?project="+oneOf(x, "", x.anyName(me, ""))), nil
		}
	}
	var answer json.RawMessage
	if api.Do(x.Context(), method, path, body, &answer) != nil {
		return
	}
	x.seen["calls"]++
	if strings.HasPrefix(path, "/v1/secrets/") {
		x.seen["calls about a secret"]++
	}
	if strings.Contains(string(answer), "-value") {
		x.Fatalf("%s %s answers with a secret's value: %s", method, path, answer)
	}
	if all := fmt.Sprintf("%s %s %v %s", method, path, body, answer); strings.Contains(all, other.name) {
		x.Fatalf("%s has succeeded with %s", me.name, all)
	}
	if method == "POST" {
		var link client.NewLink
		check(x.T, json.Unmarshal(answer, &link))
		me.links = append(me.links, link)
	}
}

// sign makes a JWT for one of a tenant's names, with the audience that would open it.
func (x *tenancy) sign(by, owner *tenant, name string) string {
	audience := "app:" + oneOf(x, by, owner).name + ":" + owner.name + "-app"
	if row, err := x.edges[0].Get(x.Context(), name); err == nil && x.IntN(4) > 0 {
		audience = name + ":" + row.Life
	}
	return by.jwt(audience)
}

func (by *tenant) jwt(audience string) string {
	encode := base64.RawURLEncoding.EncodeToString
	signed := encode([]byte(`{"alg":"EdDSA"}`)) + "." + encode(fmt.Appendf(nil, `{"aud":%q,"exp":%d}`, audience, time.Now().Add(time.Hour).Unix()))
	return signed + "." + encode(ed25519.Sign(by.site, []byte(signed)))
}

// visit asks for one of a tenant's names, with a credential of its own or of the other's.
func (x *tenancy) visit(me, other *tenant) {
	name := me.name + oneOf(x, "-1", "-2", "-locked", "-locked", "-shared", "-app")
	host := oneOf(x, me.name+".example", "80-"+name+"."+domain, "80-"+name+"."+domain)
	bearer := oneOf(x, me, other)
	kind, token := "token", bearer.name+"-token"
	switch n := x.IntN(4); {
	case n < 2:
		kind, token = "JWT", x.sign(bearer, me, name)
	case n == 2 && len(bearer.links) > 0:
		kind, token = "link", oneOf(x, bearer.links...).Token
	}
	got := oneOf(x, x.edges...).fetch("https://"+host+"/?sandmesh_token="+token, "127.0.0.1:443")
	if !strings.HasPrefix(got, "200 ") {
		return
	}
	x.seen["visits"]++
	if got != "200 "+me.name || strings.Contains(host, "-locked") && bearer != me {
		x.Fatalf("%s with a %s of %s answers %s", host, kind, bearer.name, got)
	}
}

// login leaves nothing to chance: a tenant's JWT does open its sandbox, and the other's with the same claims does not.
func (x *tenancy) login(me, other *tenant) {
	id := me.name + "-last"
	row, err := x.edges[0].Put(x.Context(), client.Sandbox{
		ID: id, Project: me.name, Worker: me.worker.Name, Target: "127.0.0.1", Ports: []client.Port{{Port: 80, TargetPort: 8000}}, Labels: client.Labels{"by": me.name},
	}, waiting)
	check(x.T, err)
	for _, edge := range x.edges {
		url := "https://80-" + id + "." + domain + "/?sandmesh_token="
		wantText(x.T, edge.fetch(url+me.jwt(id+":"+row.Life), "127.0.0.1:443"), "200 "+me.name)
		wantText(x.T, edge.fetch(url+other.jwt(id+":"+row.Life), "127.0.0.1:443"), "token_invalid")
	}
	_, err = x.edges[0].Delete(x.Context(), id, waiting)
	check(x.T, err)
}

// listen follows the events that a tenant's keys get. The function that it returns ends that, and judges them.
func (x *tenancy) listen(me, other *tenant) (judge func()) {
	var listening sync.WaitGroup
	streams, heard := make([]*client.Events, len(me.keys)), make([][]client.Event, len(me.keys))
	for i, key := range me.keys {
		var err error
		streams[i], err = key.Events(x.Context(), "")
		check(x.T, err)
		listening.Go(func() {
			for event, err := streams[i].Next(); err == nil; event, err = streams[i].Next() {
				heard[i] = append(heard[i], event)
			}
		})
		if _, err := key.FilteredEvents(x.Context(), "", client.EventFilter{Project: other.name}); !client.HasCode(err, client.CodeForbidden) {
			x.Fatalf("%s asks for the events of %s: %v", me.name, other.name, err)
		}
	}
	return func() {
		for _, stream := range streams {
			stream.Close()
		}
		listening.Wait()
		for _, event := range slices.Concat(heard...) {
			x.seen[event.Type+" events"]++
			if text, _ := json.Marshal(event); !strings.HasPrefix(event.Sandbox, me.name+"-") || strings.Contains(string(text), other.name) || strings.Contains(string(text), "token_sha256") {
				x.Errorf("%s hears %s", me.name, text)
			}
		}
	}
}

const governing = "egress.networks=127.0.0.0/8"

func (x *tenancy) addTenant(home, common *member, name string) {
	ctx, me := x.Context(), &tenant{name: name, worker: home.mesh.newMember(name+"-worker", governing)}
	public, site, err := ed25519.GenerateKey(nil)
	check(x.T, err)
	me.site = site
	_, err = home.PutProject(ctx, client.Project{
		Name: name, Prefix: name + "-", Workers: []string{name + "-*"}, Hosts: []string{name + ".example"},
		JWTKeys: fmt.Appendf(nil, `{"keys": [{"kty": "OKP", "crv": "Ed25519", "x": %q}]}`, base64.RawURLEncoding.EncodeToString(public)),
	}, waiting)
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
				x := &tenancy{T: t, Rand: rand.New(rand.NewPCG(seed, 0)), edges: []*member{home, far}, seen: map[string]int{}}
				x.addTenant(home, common, "mango")
				x.addTenant(home, common, "quince")
				judgeMango, judgeQuince := x.listen(x.tenants[0], x.tenants[1]), x.listen(x.tenants[1], x.tenants[0])
				for round := range 4 {
					if round%2 == 1 {
						for _, n := range []*member{far, x.tenants[round/2].worker} {
							n.cutOff(home, common, x.tenants[1-round/2].worker)
						}
					}
					for range 60 {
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
				x.login(x.tenants[0], x.tenants[1])
				x.login(x.tenants[1], x.tenants[0])
				time.Sleep(10 * time.Second) // for the usage events
				judgeMango()
				judgeQuince()
				t.Log(x.seen)
				for kind, least := range map[string]int{
					"calls": 30, "calls about a secret": 3, "visits": 10, "put events": 10, "delete events": 1, "usage events": 1,
				} {
					if x.seen[kind] < least {
						t.Errorf("there were only %d %s, which shows little", x.seen[kind], kind)
					}
				}
			}, listening)
		})
	}
}
