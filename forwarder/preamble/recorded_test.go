package preamble

import (
	"bytes"
	"testing"

	"github.com/sandmesh/sandmesh/internal/fixture"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// The file holds an edge's key, and the frames of three tunnels on one connection. The second repeats the first one's route.
func TestARecordedSequenceStillReads(t *testing.T) {
	other := route
	other.Port++
	routes := []Route{route, route, other}
	edge, sender := identity.NewPrivateKey(), NewSequence(binding)
	key := edge.Public()
	now := key[:]
	for _, r := range routes {
		frame, err := sender.Append(nil, r, edge)
		if err != nil {
			t.Fatal(err)
		}
		now = append(now, frame...)
	}

	data := fixture.Bytes(t, "testdata/sequence-v1.hex", now)
	frames, receiver := bytes.NewReader(data[len(key):]), NewSequence(binding)
	for i, want := range routes {
		if got, err := receiver.Read(frames, identity.Key(data)); got != want || err != nil {
			t.Errorf("tunnel %d: %+v, %v", i+1, got, err)
		}
	}
}
