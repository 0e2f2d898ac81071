package gossip

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/datagram"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/internal/identity"
	"github.com/sandmesh/sandmesh/internal/network"
)

func sendPieces(from *node, pieces []wire.Piece, to *node) {
	for _, piece := range pieces {
		datagram.Send(from.socket, wire.KindPiece, piece, to.socket.Addr())
	}
}

// cutting is a network that ends the first stream to pass a number of bytes.
type cutting struct {
	network.Network
	after int
	done  atomic.Bool
}

type cutConn struct {
	net.Conn
	net  *cutting
	read int
}

func (c *cutting) DialContext(ctx context.Context, kind, addr string) (net.Conn, error) {
	conn, err := c.Network.DialContext(ctx, kind, addr)
	if err != nil {
		return nil, err
	}
	return &cutConn{Conn: conn, net: c}, nil
}

func (c *cutConn) Read(buf []byte) (int, error) {
	if c.read > c.net.after && c.net.done.CompareAndSwap(false, true) {
		return 0, io.ErrUnexpectedEOF
	}
	n, err := c.Conn.Read(buf)
	c.read += n
	return n, err
}

// writeUnsent stops the node, writes one row to its catalog, and returns the batch that it would have pushed.
func (n *node) writeUnsent(sql string) (wire.Run, wire.Batch) {
	n.stop()
	n.db = must(catalog.Open(catalog.Config{Path: n.dbPath(), Self: n.self, Volatile: true}))
	defer n.db.Close()
	n.exec(sql)
	write := n.db.Replica().Take()[0]
	run := wire.Run{Origin: write.Stamp.Origin, First: write.Stamp.Number, Last: write.Stamp.Number}
	piece := wire.Batch{Writes: [][]byte{write.Data}}.Pieces(run, n.self.PrivateKey)[0]
	return run, must(wire.Unmarshal[wire.Batch](piece.Data))
}

func TestReadOnlyMemberCannotPassOffARoute(t *testing.T) {
	inWorld(t, "a b worker-ro", func(w *world) {
		a, ro := w.node("a"), w.node("worker-ro")
		run, batch := w.node("b").writeUnsent("INSERT INTO sandboxes (id, worker, target) VALUES ('web', 'b', '10.8.0.2')")

		sendPieces(ro, batch.Pieces(run, ro.self.PrivateKey), a)
		time.Sleep(2 * oneWay)
		if a.counted("dropped_total", "bad_signature") != 1 {
			t.Error("a batch signed by another than its origin was not dropped")
		}
		own := wire.Run{Origin: ro.replica.Head().Origin, First: 99, Last: 99}
		sendPieces(ro, batch.Pieces(own, ro.self.PrivateKey), a)
		time.Sleep(2 * oneWay)
		if a.counted("received_writes_total", "refused") != 1 {
			t.Error("a route in a read-only member's own batch was not refused")
		}
		if a.sandbox("web") != nil {
			t.Fatal("the route was taken")
		}

		sendPieces(ro, []wire.Piece{{Run: run, Count: 1, Data: wire.Marshal(batch)}}, a)
		w.within(2*oneWay, "the writer's own batch is taken, whoever relays it", func() bool { return a.sandbox("web") != nil })
	})
}

func TestNoRouteIsSyncedFromAReadOnlyMember(t *testing.T) {
	inWorld(t, "a b worker-ro", func(w *world) {
		w.partition("a", "b")
		w.node("b").publish("web")
		time.Sleep(30 * time.Second)
		if w.node("worker-ro").sandbox("web") == nil || w.node("a").sandbox("web") != nil {
			t.Error("the route did not stop at the read-only member")
		}
	})
}

func TestRemovalRotatesTheKeyWithNoOutage(t *testing.T) {
	inWorld(t, "control edge down cut gone", func(w *world) {
		control, edge, gone := w.node("control"), w.node("edge"), w.node("gone")
		gone.publish("kept")
		w.converge(time.Second)
		w.node("down").stop()
		w.partition("cut", "control edge gone")

		ctx := context.Background()
		w.check(control.db.RemoveKey(ctx, "gone", gone.self.Key))
		w.check(control.RotateKey(gone.self.Key))
		time.Sleep(oneWay - time.Millisecond) // its write arrives after the removal, and is made before it can know
		gone.publish("refused")
		for passed := time.Duration(0); passed < keyring.SpreadTime+keyring.OverlapTime+5*time.Second; passed += time.Second {
			id := "s" + passed.String()
			control.publish(id)
			time.Sleep(oneWay + 1)
			if edge.sandbox(id) == nil || !edge.Live("control") {
				t.Fatalf("%s into the rotation, the edge is out of touch", passed)
			}
			time.Sleep(time.Second)
		}
		if s := gone.Status(); !s.Removed || s.KeyEpoch != 1 || gone.sandbox("s34s") != nil {
			t.Errorf("the removed node has status %+v", s)
		}
		gone.stop()

		w.net.Heal()
		w.node("down").start()
		w.converge(15 * time.Second)
		w.wantAbsent("refused")
		w.within(0, "what it wrote before stays", w.everywhere("kept"))
		time.Sleep(20 * time.Second)
		for _, n := range w.up() {
			if s := n.Status(); s.KeyEpoch != 2 || s.Live != 4 || s.Members != 4 {
				t.Errorf("%s has status %+v", n.self.Name, s)
			}
		}

		w.enrol("gone").start() // the name, with another key
		w.converge(5 * time.Second)
	})
}

func TestMeshesStayApartWhenAnAddressChangesHands(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		b := w.node("b")
		w.node("a").publish("ours")
		b.stop()
		*w.hosts-- // the other mesh's founder gets b's address
		other := &world{t: w.t, net: w.net, hosts: w.hosts}
		defer other.found("x y")()
		x := other.node("x")
		x.publish("theirs")
		time.Sleep(time.Minute)

		w.wantAbsent("theirs")
		other.wantAbsent("ours")
		if x.addr != b.addr || w.node("a").Live("b") || x.Status().Members != 2 {
			t.Errorf("a sees %+v, and x sees %+v", w.node("a").Members.List(), x.Members.List())
		}
		if x.counted("dropped_total", "other_mesh") == 0 {
			t.Error("the other mesh's packets were not counted")
		}
		if _, err := w.node("a").port.Dial(context.Background(), netip.AddrPortFrom(x.addr, 7947)); !errors.Is(err, identity.ErrStranger) {
			t.Errorf("a call to the other mesh: %v", err)
		}
	})
}

func TestPeerPortAdmitsStrangersOnlyToEnrol(t *testing.T) {
	inWorld(t, "a", func(w *world) {
		a := w.node("a")
		a.stop()
		a.tune = func(cfg *Config) {
			cfg.Enrol = func(_ context.Context, conn *tls.Conn) { _, _ = io.WriteString(conn, "welcome") }
		}
		a.start()
		talk := func(config *tls.Config, protocol string) string {
			raw := must(w.net.Host(w.freshAddr()).DialContext(context.Background(), "tcp", netip.AddrPortFrom(a.addr, 7947).String()))
			defer raw.Close()
			config.NextProtos = []string{protocol}
			conn := tls.Client(raw, config)
			_ = wire.Stream{Conn: conn, Timeout: time.Second}.Write(wire.Marshal(wire.Call{Name: "hello"})) // a refusal shows in what is read
			got, _ := io.ReadAll(conn)
			return string(got)
		}
		stranger := must(must(identity.NewAuthority()).Enrol(identity.Grant{Name: "x", Roles: identity.Control}))
		if got := talk(identity.JoinTLS(w.ca.Mesh.ID), peer.JoinProtocol); got != "welcome" {
			t.Errorf("a joining node read %q", got)
		}
		if got := talk(identity.JoinTLS(w.ca.Mesh.ID), wire.Protocol) + talk(stranger.PinnedTLS(a.self.Key), wire.Protocol); got != "" {
			t.Errorf("a caller that is no member read %q", got)
		}
		if a.counted("refused_total", "handshake") != 1 || a.counted("refused_total", "other_mesh") != 1 {
			t.Error("the refusals were not counted")
		}
	})
}

func TestBadDatagramsAreCountedAndHarmless(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		a, b := w.node("a"), w.node("b")
		encode := func(kind wire.Kind, body []byte) []byte {
			return wire.Datagram{Kind: kind, From: roster.IDOf(b.self.Key), Body: body}.Bytes()
		}
		for reason, buf := range map[string][]byte{
			"other_version":  {wire.Version + 1},
			"unknown_kind":   encode(255, nil),
			"malformed":      encode(wire.KindPiece, wire.Marshal(wire.Piece{Index: 3, Count: 2})),
			"unknown_sender": wire.Datagram{Kind: wire.KindPing, Body: wire.Marshal(wire.Ping{})}.Bytes(),
		} {
			before := a.counted("dropped_total", reason)
			a.socket.Deliver(buf)
			if a.counted("dropped_total", reason) != before+1 {
				t.Errorf("%s was not counted", reason)
			}
		}
		origin, all := a.replica.Head().Origin, ^uint64(0)
		for _, run := range []wire.Run{{Origin: origin, Last: all}, {Origin: origin, First: all, Last: all}, {Origin: origin, First: 9, Last: 1}, {}} {
			to := a.socket.Addr()
			datagram.Send(b.socket, wire.KindWant, wire.Want{Runs: []wire.Run{run}}, to)
			datagram.Send(b.socket, wire.KindAwait, wire.Await{ID: run.First + run.Last, Runs: []wire.Run{run}}, to)
			datagram.Send(b.socket, wire.KindHead, wire.Head{Origin: b.replica.Head().Origin, Number: run.Last}, to)
		}
		time.Sleep(time.Minute)
		b.publish("web")
		w.within(oneWay, "replication goes on", w.everywhere("web"))
	})
}

func TestTakenPortIsNamed(t *testing.T) {
	inWorld(t, "a", func(w *world) {
		cfg := w.node("a").cfg
		if _, err := New(cfg); err == nil || !strings.Contains(err.Error(), "gossip.port 7946") {
			t.Errorf("New: %v", err)
		}
		cfg.GossipPort = 0
		if _, err := New(cfg); err == nil || !strings.Contains(err.Error(), "gossip.peer_port 7947") {
			t.Errorf("New: %v", err)
		}
	})
}
