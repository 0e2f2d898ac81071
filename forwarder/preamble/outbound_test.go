package preamble

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
)

var outbound = Outbound{
	Service: Private, Name: "db", Port: 5432,
	Sandbox: "web", Life: stamp(1), Placement: catalog.Version{Generation: 2, Stamp: stamp(2)}, Egress: stamp(3),
}

// recorded returns an exchange of version 1: a request, Pending, and a refusal.
func recorded(tb testing.TB) []byte {
	text, err := os.ReadFile("testdata/outbound-v1.hex")
	if err != nil {
		tb.Fatal(err)
	}
	data, err := hex.DecodeString(strings.Join(strings.Fields(string(text)), ""))
	if err != nil {
		tb.Fatal(err)
	}
	return data
}

func TestARecordedOutboundExchangeStillReads(t *testing.T) {
	stream := bytes.NewBuffer(append(recorded(t), "rest"...))
	if got, err := ReadOutbound(stream); got != outbound || err != nil {
		t.Errorf("ReadOutbound = %+v, %v", got, err)
	}
	for _, want := range []Answer{{Outcome: Pending}, {Refused, "paused", "the sandbox is paused"}} {
		if got, err := ReadAnswer(stream); got != want || err != nil {
			t.Errorf("ReadAnswer = %+v, %v; want %+v", got, err, want)
		}
	}
	if stream.String() != "rest" {
		t.Errorf("the frames leave %q", stream)
	}
}

func TestReadOutboundRefusesByName(t *testing.T) {
	var noPort bytes.Buffer
	if err := WriteOutbound(&noPort, Outbound{Service: Private, Name: "db", Sandbox: "web"}); err != nil {
		t.Fatal(err)
	}
	for frame, want := range map[string]error{
		"":                       io.EOF,
		"SMSH\x01\x00\x00":       ErrMalformed,
		"SMOB\x02\x00\x00":       ErrVersion,
		"SMOB\x01\x04\x01":       ErrOversize,
		"SMOB\x01\x00\x02\x80":   ErrCut,
		"SMOB\x01\x00\x01\x80":   ErrMalformed,
		noPort.String():          ErrMalformed,
		string(recorded(t)[:20]): ErrCut,
	} {
		if _, err := ReadOutbound(strings.NewReader(frame)); !errors.Is(err, want) {
			t.Errorf("%q: %v, want %v", frame, err, want)
		}
	}
}

func TestALongMessageIsShortened(t *testing.T) {
	var stream bytes.Buffer
	if err := WriteAnswer(&stream, Answer{Refused, "x", "a" + strings.Repeat("é", maxBody)}); err != nil {
		t.Fatal(err)
	}
	if got, err := ReadAnswer(&stream); got.Message != "a"+strings.Repeat("é", (maxMessage-1)/2) || err != nil {
		t.Errorf("ReadAnswer = %+v, %v", got, err)
	}
}

func FuzzReadOutbound(f *testing.F) {
	f.Add(recorded(f))
	f.Add([]byte("SMOB\x01\x00\x0b\x81\xa4life\xc6\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, _ = ReadAnswer(bytes.NewReader(data))
		got, err := ReadOutbound(bytes.NewReader(data))
		var stream bytes.Buffer
		if err != nil || WriteOutbound(&stream, got) != nil { // fields that were left out may make it too long
			return
		}
		if again, err := ReadOutbound(&stream); again != got || err != nil {
			t.Fatalf("%+v came back as %+v, %v", got, again, err)
		}
	})
}
