package node_test

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/vault"
	"github.com/sandmesh/sandmesh/edge/certadmin"
	"github.com/sandmesh/sandmesh/internal/datadir"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/node/internal/ipc"
)

// certificates is what `sandmesh cert` works with on this node.
func (n *member) certificates() certadmin.Certificates {
	t := n.mesh.t
	self, err := identity.Load(n.Dir)
	check(t, err)
	reader, node := catalog.OpenReader(n.path(datadir.CatalogFile)), ipc.New(datadir.Dir(n.Dir), n.host)
	t.Cleanup(func() { node.Close(); reader.Close() })
	return certadmin.Certificates{Self: self, Reader: reader, Node: node}
}

// opensCA reports whether this node's files open the CA's key, given all of a member's catalog.
func (n *member) opensCA(source *member) bool { return n.opens(source, "ca") }

func (n *member) opens(source *member, name string) bool {
	reader := source.certificates().Reader
	record, err := reader.Record(catalog.SecretRecord, name)
	check(n.mesh.t, err)
	var value struct{ Key []byte }
	check(n.mesh.t, json.Unmarshal(record.Value, &value))
	_, err = vault.NewKeyring(n.certificates().Self, reader).Open("secret/"+name, value.Key)
	return err == nil
}

// trustedBy reports whether a client with these roots accepts this edge.
func (n *member) trustedBy(roots []byte) bool {
	conn, err := n.host.DialContext(n.mesh.t.Context(), "tcp", "127.0.0.1:443")
	check(n.mesh.t, err)
	defer conn.Close()
	config := &tls.Config{ServerName: "80-web." + domain, RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(roots)
	return tls.Client(conn, config).Handshake() == nil
}

func TestRemovedEdgeOpensNothingThatIsSealedAfterwards(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		stolen, stays, away := home.admit("stolen", "edge").up(), home.admit("stays", "edge").up(), home.admit("away", "edge").up()
		spare, worker := home.admit("spare", "control").up(), home.admit("worker", "worker").up()
		home.publish("web")
		away.down()
		if !stolen.opensCA(home) {
			t.Fatal("an edge cannot open the first CA")
		}
		for _, name := range []string{"stolen", "spare"} {
			removal, err := home.RemoveNode(t.Context(), name)
			if err != nil || removal.VaultKey != "rotated" {
				t.Fatalf("removing %s: %+v, %v", name, removal, err)
			}
		}
		rotated, err := stays.certificates().RotateCA(t.Context(), new(time.Duration(0)))
		check(t, err)
		within(t, 5*time.Second, "the control node has the new CA", func() bool { return string(home.read("ca.pem")) == rotated.CA })
		if stolen.opensCA(home) || spare.opensCA(home) || worker.opensCA(home) || !home.opensCA(home) {
			t.Error("the new CA is not open to exactly the edges and control nodes that are members")
		}

		// Neither an edge that was down nor one that has never run needs a control node for it.
		late := home.admit("late", "edge")
		time.Sleep(time.Second)
		home.down()
		for _, edge := range []*member{stays, away.up(), late.up()} {
			within(t, time.Minute, edge.Name+" signs with the new CA", func() bool { return edge.trustedBy([]byte(rotated.CA)) })
		}
	})
}

func TestClientsThatTookTheNewCABeforehandNoticeNothing(t *testing.T) {
	inMesh(t, "control,worker", func(t *testing.T, _ *mesh, home *member) {
		edge, worker := home.admit("edge", "edge").up(), home.admit("worker", "worker").up()
		if _, err := worker.certificates().RotateCA(t.Context(), nil); !errors.Is(err, vault.ErrNoVault) {
			t.Errorf("a worker's rotation: %v", err)
		}
		for range 2 { // the second begins with a successor that has taken over
			old := home.read("ca.pem")
			first, err := home.certificates().RotateCA(t.Context(), nil)
			check(t, err)
			both := home.read("ca.pem")
			time.Sleep(5 * time.Second)
			repeated, err := edge.certificates().RotateCA(t.Context(), nil)
			if check(t, err); repeated != first {
				t.Fatalf("the rotation gave %+v, and then %+v", first, repeated)
			}
			if string(both) != string(old)+first.CA || !bytes.Equal(worker.read("ca.pem"), both) {
				t.Fatalf("during the rotation ca.pem is\n%s\nand on the worker\n%s", both, worker.read("ca.pem"))
			}
			sooner, err := home.certificates().RotateCA(t.Context(), new(time.Minute))
			if check(t, err); sooner.CA != first.CA {
				t.Fatal("a change of the time changed the key")
			}

			time.Sleep(59 * time.Second)
			if !edge.trustedBy(old) || !edge.trustedBy(both) {
				t.Error("the old CA did not last its time")
			}
			time.Sleep(3 * time.Second)
			if edge.trustedBy(old) || !edge.trustedBy(both) {
				t.Fatal("the new CA has not taken over")
			}
			if file := worker.read("ca.pem"); string(file) != first.CA {
				t.Fatalf("after the rotation ca.pem is\n%s", file)
			}
		}

		// A successor that a removed edge knows must not take over.
		known, err := home.certificates().RotateCA(t.Context(), nil)
		check(t, err)
		_, err = home.RemoveNode(t.Context(), "edge")
		check(t, err)
		if fresh, err := home.certificates().RotateCA(t.Context(), nil); err != nil || fresh.CA == known.CA {
			t.Errorf("after a removal the successor stays: %v", err)
		}
	})
}
