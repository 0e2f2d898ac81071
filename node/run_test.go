package node_test

import (
	"context"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/client"
	"github.com/sandmesh/sandmesh/node"
)

func TestServicesStartInAnyOrderAndServeWithoutTheNode(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		n := home.admit("both", "edge,worker")
		n.start("edge")
		n.start("forwarder")
		wantText(t, n.status(0), "not running: start it with `sandmesh run node`")
		n.start("node")
		n.awaitReady()
		n.publish("web")
		wantText(t, n.visit("web"), "200 web")

		for _, service := range []string{"node", "edge", "forwarder"} {
			wantText(t, node.Run(t.Context(), n.options(service)), service+" is already running")
		}
		n.awaitReady() // the refused copies disturbed nothing

		n.down()
		n.start("forwarder")
		n.start("edge")
		wantText(t, n.visit("web"), "200 web")
		if s := n.status(0); s.Ready || s.Services[0].Ready || !s.Services[1].Ready || !s.Services[2].Ready {
			t.Errorf("want only the node down, got %+v", s)
		}
	})
}

// The network's delay is all that passes in virtual time, so a poll would show.
func TestWriteReachesTheEdgeWithoutPolling(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge := home.admit("edge", "edge")
		edge.start("node")
		edge.start("edge")
		edge.awaitReady()
		time.Sleep(5 * time.Second)

		home.publish("web")
		start := time.Now()
		_, err := home.Patch(t.Context(), "web", client.Patch{Wake: new(true)}, waiting)
		check(t, err)
		if took := time.Since(start); took < 20*time.Millisecond || took > 30*time.Millisecond {
			t.Errorf("a write that waits took %s, where a round trip is 20ms", took)
		}
		wantText(t, edge.visit("web"), "200 web")

		edge.stop("edge")
		spread, err := home.Delete(t.Context(), "web", client.Wait(time.Second))
		check(t, err)
		wantText(t, spread.Pending, "[edge]")
	})
}

func TestMetricsCoverEveryServiceHoweverTheyAreSplit(t *testing.T) {
	inMesh(t, "control,edge,worker", func(t *testing.T, _ *mesh, home *member) {
		wantAll := func() {
			t.Helper()
			metrics := home.admin("/metrics")
			for _, want := range []string{"200 ", "\nsandmesh_catalog_", "\nsandmesh_gossip_", "\nsandmesh_edge_", "\nsandmesh_forwarder_", `sandmesh_service_ready{service="edge"} 1`} {
				wantText(t, metrics, want)
			}
		}
		wantAll()
		home.down()
		home.start("node")
		home.start("edge")
		wantText(t, home.admin("/metrics"), `sandmesh_service_up{service="forwarder"} 0`)
		wantText(t, home.admin("/readyz"), "503 forwarder: not running")
		home.start("forwarder")
		home.awaitReady()
		wantAll()
	})
}

func TestAPIListenerTakesKeysAndHidesTheHostsOwnRoutes(t *testing.T) {
	inMesh(t, "control", func(t *testing.T, m *mesh, home *member) {
		home.admit("worker", "worker").up()
		away := m.newMember("away")
		remote := func(key string) *client.Client {
			c := client.New(client.Config{
				URL: "https://" + home.Advertise.String() + ":7901", Key: key, TLS: home.trusting("api.pem"), Dial: away.host.DialContext,
			})
			t.Cleanup(c.Close)
			return c
		}
		key, err := home.CreateAPIKey(t.Context(), "orchestrator", false)
		check(t, err)
		if _, err := remote("wrong").Status(t.Context()); !client.HasCode(err, client.CodeUnauthorized) {
			t.Errorf("a wrong key got %v", err)
		}
		api := remote(key.Key)
		_, err = api.Put(t.Context(), client.Sandbox{ID: "web", State: client.Paused})
		check(t, err)
		for _, route := range [][2]string{{http.MethodDelete, "/v1/nodes/worker"}, {http.MethodPost, "/v1/link/record"}, {http.MethodGet, "/v1/link/session/edge"}} {
			if err := api.Do(t.Context(), route[0], route[1], nil, nil); !client.HasCode(err, client.CodeNotFound) {
				t.Errorf("%s got %v", route, err)
			}
		}

		// The certificate that a client pinned outlasts a restart.
		api.Close()
		home.down()
		home.up()
		nodes, err := api.Nodes(t.Context())
		if err != nil || len(nodes) != 2 {
			t.Errorf("got %v, %v", nodes, err)
		}
	}, "api.listen=:7901")
}

func TestPEMFilesMayHaveAByteOrderMark(t *testing.T) {
	inMesh(t, "control,edge", func(t *testing.T, _ *mesh, home *member) {
		trusting := home.trusting("api.pem")
		home.down()
		for to, from := range map[string]string{"api.pem": "api.pem", "api.key": "api.key", "roots.pem": "ca.pem"} {
			saved := "\ufeff" + strings.ReplaceAll(string(home.read(from)), "\n", "\r\n")
			check(t, os.WriteFile(home.path(to), []byte(saved), 0o600))
		}
		options := home.options()
		options.Environ = []string{"SANDMESH_ACME_DIRECTORY=https://127.0.0.1:14000/dir", "SANDMESH_ACME_CA_FILE=roots.pem"}
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		options.Ready = func() {
			defer stop()
			api := client.New(client.Config{URL: "https://127.0.0.1:7901", TLS: trusting, Dial: home.host.DialContext})
			defer api.Close()
			if _, err := api.Status(ctx); !client.HasCode(err, client.CodeUnauthorized) {
				t.Errorf("api.listen, asked with no key, gave %v", err)
			}
		}
		check(t, node.Run(ctx, options))
	}, "api.listen=:7901")
}

func TestCatalogAlertCanSeeAFirstFault(t *testing.T) {
	rules, err := os.ReadFile("../deploy/prometheus/alerts.yml")
	check(t, err)
	reasons := regexp.MustCompile(`sandmesh_catalog_refusals_total\{reason=~"(.+?)"`).FindStringSubmatch(string(rules))[1]
	inMesh(t, "control", func(t *testing.T, _ *mesh, home *member) {
		for reason := range strings.SplitSeq(reasons, "|") {
			wantText(t, home.admin("/metrics"), `sandmesh_catalog_refusals_total{reason="`+reason+`"} 0`)
		}
	})
}
