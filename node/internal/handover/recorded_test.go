package handover

import (
	"errors"
	"io"
	"net"
	"testing"

	"github.com/sandmesh/sandmesh/internal/fixture"
)

func TestARecordedFailureIsStillHeard(t *testing.T) {
	const reason = "api.pem does not match its key"
	successor, predecessor := net.Pipe()
	go (&Process{predecessor: successor}).Fail(errors.New(reason))
	said, _ := io.ReadAll(predecessor) // a part of it fails below
	recorded := fixture.Bytes(t, "testdata/failed.hex", said)
	if string(said) != string(recorded) {
		t.Errorf("a successor says %q, not %q", said, recorded)
	}

	successor, predecessor = net.Pipe()
	go func() {
		defer successor.Close()
		_, _ = successor.Write(recorded) // as above
	}()
	if word, err := hear(predecessor); word != failed || err == nil || err.Error() != reason {
		t.Errorf("heard %q and %v", word, err)
	}
}
