package gossip

import (
	"encoding/binary"
	"io"
	"net/netip"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/wire"
	"github.com/sandmesh/sandmesh/catalog/gossip/peer"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/fixture"
)

// age gives the mesh the origins of many earlier boots, and returns their size in a vector.
func (w *world) age(boots int) int {
	past := vector.Vector{}
	for i := range boots {
		past[vector.Origin{1, 14: byte(i >> 8), 15: byte(i)}] = vector.One(1)
	}
	seen := past.Append(nil)
	header := binary.AppendUvarint([]byte{'h', 1, 0x10, 0, 0}, uint64(len(seen)))
	for _, n := range w.nodes {
		frames := [][]byte{append(append(header[:len(header):len(header)], seen...), 0), {'e'}}
		must(n.replica.Receive(w.t.Context(), w.nodes[0].self.Member, func() (frame []byte, err error) {
			if len(frames) == 0 {
				return nil, io.EOF
			}
			frame, frames = frames[0], frames[1:]
			return frame, nil
		}))
	}
	return len(seen)
}

func TestCollectingSendsNoOriginThatIsUnderTheFloor(t *testing.T) {
	inWorld(t, "a b c-ro", func(w *world) {
		a, b := w.node("a"), w.node("b")
		w.check(a.db.RaiseLevel(w.t.Context()))
		whole := int64(w.age(8000))
		collect := func() (sent int64) {
			a.publish("web")
			a.unpublish("web")
			w.converge(5 * time.Second)
			before := w.traffic()
			w.within(2*time.Minute, "the tombstone is collected", w.collected)
			return w.traffic() - before
		}
		if sent := collect(); sent < whole {
			t.Fatalf("the first floor, of %d bytes, has spread in %d", whole, sent)
		}
		if sent := collect(); sent >= whole {
			t.Errorf("the next floor took %d bytes, and the origins under the first have %d", sent, whole)
		}

		before := w.net.PortTraffic(a.addr, 7947)
		member, _ := a.roster.Named("b")
		theirs, ready, err := a.collector.VectorOf(w.t.Context(), member)
		if sent := w.net.PortTraffic(a.addr, 7947) - before; err != nil || !ready || theirs.Digest() != b.replica.Vector().Digest() || sent >= whole {
			t.Errorf("a vector of %d origins came in %d bytes: ready %t, %v", len(theirs), sent, ready, err)
		}

		// The first release sends a bare hash or nothing, and reads only whole vectors.
		hash := b.replica.Digest()
		for name, request := range map[string][]byte{"vector": make([]byte, len(hash)), "floor": nil} {
			reply := must(peer.Ask[wire.Vectors](must(a.port.DialMember(w.t.Context(), member.Peer)), name, request))
			if must(vector.Parse(reply.Vector)).Digest() != hash {
				t.Errorf("the first release's %s call got only a part", name)
			}
		}
		if reply := must(peer.Ask[wire.Vectors](must(a.port.DialMember(w.t.Context(), member.Peer)), "vector", hash[:])); !reply.Same {
			t.Error("the first release's hash was not recognised")
		}
	})
}

func TestARecordedSyncUnderAnotherFloorIsStillAnswered(t *testing.T) {
	inWorld(t, "a b", func(w *world) {
		w.net.SetFilter(func(kind string, _, _ netip.AddrPort) bool { return kind != "udp" })
		w.node("b").publish("web")
		recorded := func(name string, now []byte) []byte { return fixture.Bytes(t, "testdata/level-2/"+name+".hex", now) }
		// Both requests have seen the writes 1 to 9 of the origin 01…, of which 1 to 5 are their floor.
		floor, above := vector.Vector{{1}: {{First: 1, Last: 5}}}, vector.Vector{{1}: {{First: 6, Last: 9}}}
		hash := floor.Digest()
		conn, err := w.node("a").open("b", "sync", recorded("sync-short", above.Append(append([]byte{1, 0x14}, hash[:]...))))
		w.check(err)
		defer conn.Close()
		if got := must(conn.Read()); string(got) != string(recorded("sync-ask-whole", got)) {
			t.Fatalf("the short request got %q", got)
		}
		w.check(conn.Write(recorded("sync-whole", vector.Union(floor, above).Append([]byte{1, 0x10}))))
		must(w.node("a").replica.Receive(w.t.Context(), conn.Peer, conn.Read))
		if w.node("a").sandbox("web") == nil {
			t.Error("the whole request did not bring the row")
		}
	})
}
