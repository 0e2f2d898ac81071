package gossip

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A tape is a connection that reads from a recording and keeps what is written.
type tape struct {
	net.Conn
	played  io.Reader
	written bytes.Buffer
}

func (t *tape) Read(buf []byte) (int, error)     { return t.played.Read(buf) }
func (t *tape) Write(buf []byte) (int, error)    { return t.written.Write(buf) }
func (t *tape) SetReadDeadline(time.Time) error  { return nil }
func (t *tape) SetWriteDeadline(time.Time) error { return nil }

// testdata/v1 is what nodes of the first version sent, with the keys of a mesh
// made for the purpose. It must never be recorded again: a new format adds a folder.
func TestFirstVersionIsStillUnderstood(t *testing.T) {
	recorded := func(name string) []byte { return must(os.ReadFile(filepath.Join("testdata/v1", name))) }
	inWorld(t, "unrelated", func(w *world) {
		ctx := context.Background()
		old := &world{t: w.t, net: w.net, proofs: catalog.NewProofCache()}
		n := &node{w: old, self: must(identity.Load("testdata/v1")), dir: t.TempDir(), addr: w.freshAddr()}
		old.nodes = []*node{n} // it starts as a founder, since no member is left to tell it of removals
		defer n.start().stop()
		writer := must(n.self.Mesh.Member(recorded("writer.der")))

		// The frames that answered a first sync, as they are inside TLS.
		answer := wire.Stream{Conn: &tape{played: bytes.NewReader(recorded("sync-answer.bin"))}}
		must(n.keys.Take(must(wire.Receive[wire.Answer](answer)).Key, time.Now()))
		must(n.replica.Receive(ctx, writer, answer.Read))
		if s := n.Status(); !s.Ready || s.KeyEpoch != 1 || n.sandbox("synced") == nil || n.sandbox("deleted") != nil {
			t.Fatalf("after the sync: %+v", s)
		}

		// A pushed batch, as it is on the network.
		socket := must(w.net.Host(w.freshAddr()).ListenPacket(ctx, "udp", ":0"))
		must(socket.WriteTo(recorded("push.bin"), net.UDPAddrFromAddrPort(netip.AddrPortFrom(n.addr, 7946))))
		w.within(time.Second, "the push is applied", func() bool { return n.sandbox("pushed") != nil })

		// The frame that asked for that sync.
		call := &tape{played: bytes.NewReader(recorded("sync-call.bin"))}
		stream := wire.Stream{Conn: call}
		w.check(n.replica.Send(ctx, must(wire.Receive[wire.Call](stream)).Request, stream.Write))
		if !bytes.Contains(call.written.Bytes(), []byte("synced")) {
			t.Error("the call was not answered with the rows")
		}
	})
}
