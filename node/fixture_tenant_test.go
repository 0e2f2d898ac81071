package node_test

// This is what the fixtures of releases hold from v2 on.

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/catalog/secrets"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/node"
)

// receiver is the webhook's. It is down while a release is recorded.
const receiver = "127.0.0.1:9000"

var outboundAddr = netip.MustParseAddr("192.0.2.200")

func newReleaseMesh(t *testing.T) *mesh {
	m := newMesh(t)
	m.locate = func(string) netip.Addr { return outboundAddr }
	return m
}

func recordTenant(t *testing.T, home *member, release string) {
	ctx := t.Context()
	_, err := home.PutProject(ctx, client.Project{Name: "acme", Prefix: "acme-"})
	check(t, err)
	_, err = home.PutProject(ctx, client.Project{Name: "capped", Egress: &client.Egress{Default: "allow", Deny: []string{"ceiling.example"}}})
	check(t, err)
	key, err := home.CreateScopedAPIKey(ctx, client.APIKey{Name: "acme", Project: "acme", Scopes: client.ScopeRead})
	check(t, err)
	_, err = home.PutSecret(ctx, client.Secret{Name: "api", Project: "acme", Hosts: []string{"api.example"}, Header: "Authorization", Value: "sk-fixture"})
	check(t, err)
	egressCA, err := certadmin.EgressCAPEM(home.certificates().Reader, time.Now())
	check(t, err)
	_, err = home.Put(ctx, client.Sandbox{
		ID: "acme-agent", Project: "acme", Worker: "home", Target: "127.0.0.2", Network: "shop", AllowFrom: []string{"192.0.2.0/24"}, RateLimit: 5,
		Egress: &client.Egress{Default: "deny", Allow: []string{"api.example"}, Secrets: []string{"api"}},
	})
	check(t, err)

	worker := home.mesh.newMemberAt(outboundAddr, "outbound", "backhaul.mode=netstack")
	worker.Advertise, worker.OutboundOnly = netip.Addr{}, true
	check(t, worker.join(home.invite(node.InviteOptions{Roles: "worker", Project: "acme"})))
	// Joining refuses direct mode, and no other runs in virtual time.
	direct := bytes.ReplaceAll(worker.read(datadir.ConfigFile), []byte(`"netstack"`), []byte(`"direct"`))
	check(t, os.WriteFile(worker.path(datadir.ConfigFile), direct, 0o644))
	worker.up().publish("acme-billed")
	within(t, time.Minute, "the worker serves", func() bool { return home.visit("acme-billed") == "200 acme-billed" })
	_, err = worker.Delete(ctx, "acme-billed")
	check(t, err)
	time.Sleep(5 * time.Minute) // for its byte counts to settle
	worker.down()

	check(t, pack(worker.Dir, filepath.Join(release, "outbound.zip")))
	check(t, os.WriteFile(filepath.Join(release, "key.txt"), []byte(key.Key), 0o644))
	check(t, os.WriteFile(filepath.Join(release, "egress-ca.pem"), egressCA, 0o644))
}

// wantTenant takes the recorded node, and an edge of this build that has synced from it.
func wantTenant(t *testing.T, home, edge *member, release string) {
	ctx := t.Context()
	key, err := os.ReadFile(filepath.Join(release, "key.txt"))
	check(t, err)
	acme := home.remote(home, client.ServerName, string(key))
	agent, err := acme.Get(ctx, "acme-agent")
	check(t, err)
	wantText(t, fmt.Sprint(agent.Network, agent.AllowFrom, agent.RateLimit, agent.Egress.Secrets), "shop[192.0.2.0/24] 5 [api]")
	_, err = acme.Get(ctx, "web")
	wantCode(t, err, client.CodeNotFound, "web")
	_, err = acme.Delete(ctx, "acme-agent")
	wantCode(t, err, client.CodeForbidden, "scope")
	for to, allowed := range map[string]bool{"api.example:443": true, "other.example:443": false} {
		if verdict, err := edge.ExplainEgress(ctx, "acme-agent", to); err != nil || verdict.Allowed != allowed {
			t.Errorf("%s: %+v, %v", to, verdict, err)
		}
	}
	capped, err := edge.Project(ctx, "capped")
	check(t, err)
	wantText(t, capped.Egress, "Deny:[ceiling.example]")
	if usage, err := acme.Usage(ctx, "", time.UnixMilli(1)); err != nil || len(usage) != 1 || usage[0].Sandbox != "acme-billed" || usage[0].BytesOut == 0 {
		t.Errorf("the lives that have ended are %+v, %v", usage, err)
	}
	if absent, outbound := edge.sees("absent"), edge.sees("outbound"); !absent.Confined || absent.OutboundOnly || !outbound.OutboundOnly {
		t.Errorf("the workers are %+v and %+v", absent, outbound)
	}

	// Both of these were sealed before the vault key rotated.
	certificates := edge.certificates()
	keyring := vault.NewKeyring(certificates.Self, certificates.Reader)
	if secret, err := secrets.Open(certificates.Reader, keyring, "acme", "api"); err != nil || secret.Value != "sk-fixture" {
		t.Errorf("the secret does not open as it was: %v", err)
	}
	if !edge.opens(home, "egress-ca") {
		t.Error("the egress CA's key does not open")
	}
	recorded, err := os.ReadFile(filepath.Join(release, "egress-ca.pem"))
	check(t, err)
	egressCA, err := certadmin.EgressCAPEM(certificates.Reader, time.Now())
	check(t, err)
	wantText(t, string(egressCA), string(recorded))
	check(t, certificates.Reader.RequireLevel(catalog.Level2, "the fixture"))
}

func wantWorkerAndWebhook(t *testing.T, home *member, release string) {
	worker := home.mesh.newMemberAt(outboundAddr, "outbound")
	check(t, unpack(filepath.Join(release, "outbound.zip"), worker.Dir))
	worker.up().publish("acme-again")
	within(t, time.Minute, "the worker serves", func() bool { return home.visit("acme-again") == "200 acme-again" })
	wantText(t, home.row("acme-again").Project, "acme")

	var posted lockedBuffer
	home.serveMetered(receiver, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(&posted, r.Body) }) // a short one fails below
	time.Sleep(time.Minute)
	wantText(t, posted.String(), `"sandbox":"acme-billed"`)
}
