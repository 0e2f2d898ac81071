package wire

import (
	"bytes"
	"encoding/hex"
	"io"
	"math"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
)

var (
	carriedPing = Addressed{To: roster.ID{1}, Datagram: Datagram{Kind: KindPing, From: roster.ID{2}, Body: []byte{0x91, 7}}}
	someFrames  = []Frame{
		{FrameHeartbeat, []byte{}}, carriedPing.Frame(), {FrameBroadcasts, []byte{1}},
		{FrameDown, JoinIDs([]roster.ID{{3}, {4}})}, {FrameCall, []byte("TICKET")}, {FrameCopy, []byte{}},
	}
)

func TestRecordedSessionIsRead(t *testing.T) {
	text, err := os.ReadFile("testdata/session-1.hex")
	if err != nil {
		t.Fatal(err)
	}
	recorded := map[string][]byte{}
	for line := range strings.Lines(string(text)) {
		name, digits, _ := strings.Cut(strings.TrimSpace(line), " ")
		if recorded[name], err = hex.DecodeString(strings.ReplaceAll(digits, " ", "")); err != nil {
			t.Fatal(err)
		}
	}
	same := func(got, want any, err error) {
		t.Helper()
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v; want %+v", got, err, want)
		}
	}
	in := bytes.NewReader(recorded["frames"])
	for _, want := range someFrames {
		got, err := ReadFrame(in)
		same(got, want, err)
	}
	same(carriedPing.Forward().Bytes(), recorded["forward"], nil)
	outer, err := ParseDatagram(recorded["forward"])
	same(outer.Kind, KindForward, err)
	forwarded, err := ParseForward(outer.From, outer.Body)
	same(forwarded, carriedPing, err)
	hello, err := Unmarshal[Hello](recorded["hello"])
	same(hello, Hello{Boot: 9, For: time.Second}, err)
	vouch, err := Unmarshal[Vouch](recorded["vouch"])
	same(vouch, Vouch{Carrier: roster.ID{1}, Route: Route{Span: roster.Span{From: 1, To: 2}, Salt: 3}, Gone: true, Workers: JoinIDs([]roster.ID{{2}})}, err)
	spliced, err := Unmarshal[Spliced](recorded["spliced"])
	same(spliced, Spliced{Try: JoinIDs([]roster.ID{{1}})}, err)
}

func TestLargestDatagramsFitWhenForwarded(t *testing.T) {
	const most = math.MaxUint64
	run, route := Run{First: most, Last: most}, Route{Span: roster.Span{From: most, To: most}, Salt: math.MaxUint32}
	runs := make([]Run, MaxRuns)
	for i := range runs {
		runs[i] = run
	}
	for name, body := range map[string][]byte{
		"piece": Marshal(Piece{Run: run, Route: route, Index: 255, Count: 255, Data: make([]byte, PieceSize)}),
		"await": Marshal(Await{ID: most, Runs: runs}),
		"vouch": Marshal(Vouch{Route: route, Workers: JoinIDs(make([]roster.ID, MaxVouched))}),
	} {
		if size := len(Addressed{Datagram: Datagram{Body: body}}.Forward().Bytes()); size > MaxDatagram {
			t.Errorf("a forwarded %s takes %d bytes", name, size)
		}
	}
}

func FuzzSessionFrames(f *testing.F) {
	for _, frame := range someFrames {
		f.Add(frame.Append(nil))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		in := bytes.NewReader(data)
		frame, err := ReadFrame(in)
		if err != nil {
			return
		}
		if rest, _ := io.ReadAll(in); !bytes.Equal(append(frame.Append(nil), rest...), data) {
			t.Fatalf("%x was read as %+v", data, frame)
		}
		if ids := JoinIDs(IDs(frame.Data).List()); !bytes.HasPrefix(frame.Data, ids) || len(frame.Data)-len(ids) >= idSize {
			t.Fatalf("%x was read as the IDs %x", frame.Data, ids)
		}
		a, err := ParseAddressed(frame.Data)
		if err != nil {
			return
		}
		if again, err := ParseForward(a.From, a.Forward().Body); err != nil || !bytes.Equal(again.Frame().Data, frame.Data) {
			t.Fatalf("%x was forwarded as %+v, %v", frame.Data, again, err)
		}
	})
}
