package node_test

import (
	"fmt"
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
