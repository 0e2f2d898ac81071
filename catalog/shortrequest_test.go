package catalog

import (
	"bytes"
	"encoding/hex"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

func TestOriginsUnderTheFloorAreNotSent(t *testing.T) {
	ams, sjc := pair(t)
	ams.ok(ams.RaiseLevel(t.Context()))
	for range 5 {
		ams.restart()
		ams.edit("web", func(c *SandboxRow) { c.IdleTimeout++ })
	}
	converge(ams, sjc)
	all := ams.Replica().Vector()
	must(sjc.Replica().Collect(t.Context(), all, all))
	sjc.publish("above")

	short := sjc.Replica().ShortRequest()
	if above := must(vector.Parse(short[2+len(vector.Digest{}):])); len(above) != 1 {
		t.Errorf("the request lists %d origins, want the one that has written since", len(above))
	}
	if _, ok := ams.Replica().WholeRequest(short); ok {
		t.Error("a node with another floor has read the request")
	}
	must(ams.Replica().Collect(t.Context(), all, all))
	if whole, _ := ams.Replica().WholeRequest(short); !bytes.Equal(whole, sjc.Replica().Request()) {
		t.Errorf("got %x, want %x", whole, sjc.Replica().Request())
	}
}

// The recorded request has seen the writes 1 to 9 of the origin 01…, of which 1 to 5 are its floor.
const (
	recordedShortRequest = "0114" + "d31bee6ae759b5f45ba9846a53d594db" + "01000000000000000000000000000000" + "010503"
	recordedWholeRequest = "0110" + "01000000000000000000000000000000" + "010008"
)

func FuzzWholeRequest(f *testing.F) {
	ams := newMesh(f).writer("ams")
	must(ams.Replica().engine.Write(f.Context(), func(t *engine.Txn) error {
		t.Vector.RaiseFloor(vector.Vector{{1}: {{First: 1, Last: 5}}})
		return nil
	}))
	recorded := must(hex.DecodeString(recordedShortRequest))
	if whole, _ := ams.Replica().WholeRequest(recorded); hex.EncodeToString(whole) != recordedWholeRequest {
		f.Errorf("the recorded request stands for %x", whole)
	}
	f.Add(recorded)
	f.Fuzz(func(t *testing.T, request []byte) {
		if whole, ok := ams.Replica().WholeRequest(request); ok && !bytes.Equal(whole, request) && !must(vector.Parse(whole[2:])).Covers(ams.Replica().Floor()) {
			t.Errorf("%x stands for less than the floor", request)
		}
	})
}
