package preamble

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog"
	"github.com/sandmesh/sandmesh/internal/identity"
)

func stamp(n byte) catalog.Stamp {
	return catalog.Stamp{Clock: 1<<56 | uint64(n), Origin: catalog.Origin{n, 15: n}, Number: uint64(n)}
}

var (
	binding = Binding{1, 2, 3}
	route   = Route{
		Sandbox: "web", Life: stamp(1), Worker: "sjc-worker", Target: netip.MustParseAddr("10.8.0.2"),
		Port: 3000, TargetPort: 8080, KeepsAwake: true, NoWait: true,
		Placement: catalog.Version{Generation: 2, Stamp: stamp(2)}, Access: stamp(3),
		TargetClaimed: stamp(4), PortClaimed: stamp(5),
	}
)

func frameOf(tb testing.TB, r Route, edge identity.PrivateKey) []byte {
	frame, err := Append(nil, r, edge, binding)
	if err != nil {
		tb.Fatal(err)
	}
	return frame
}

// signed frames any body, as an edge with a fault might.
func signed(edge identity.PrivateKey, body []byte) []byte {
	frame := append(binary.BigEndian.AppendUint16(append([]byte(magic), version), uint16(len(body))), body...)
	return append(frame, edge.Sign(purpose, frame)...)
}

func TestReadTakesOneFrameAndNoMore(t *testing.T) {
	edge := identity.NewPrivateKey()
	longest := route
	longest.Reuse = true
	longest.Sandbox, longest.Worker, longest.Target = strings.Repeat("a", 57), strings.Repeat("w", 253), netip.MustParseAddr("fd00::2")
	for _, want := range []Route{route, longest} {
		stream := bytes.NewBuffer(append(frameOf(t, want, edge), "GET /"...))
		got, err := Read(stream, edge.Public(), binding)
		if got != want || err != nil || stream.String() != "GET /" {
			t.Errorf("Read = %+v, %v, leaving %q", got, err, stream)
		}
	}
}

func TestReadRefusesByName(t *testing.T) {
	edge := identity.NewPrivateKey()
	good := frameOf(t, route, edge)
	changed := func(at int, to byte) []byte {
		frame := bytes.Clone(good)
		frame[at] = to
		return frame
	}
	elsewhere, _ := Append(nil, route, edge, Binding{9})
	noPort := route
	noPort.Port = 0
	for name, c := range map[string]struct {
		frame []byte
		want  error
	}{
		"nothing":            {nil, io.EOF},
		"HTTP":               {[]byte("GET / HTTP/1.1\r\n"), ErrMalformed},
		"newer version":      {changed(4, version+1), ErrVersion},
		"oversize":           {changed(5, 0x10), ErrOversize},
		"cut in the header":  {good[:3], ErrCut},
		"cut in the body":    {good[:len(good)-1], ErrCut},
		"changed body":       {changed(20, good[20]^1), ErrSignature},
		"another key":        {frameOf(t, route, identity.NewPrivateKey()), ErrSignature},
		"another connection": {elsewhere, ErrReplayed},
		"not msgpack":        {signed(edge, []byte{0xc1}), ErrMalformed},
		"no port":            {frameOf(t, noPort, edge), ErrMalformed},
	} {
		if _, err := Read(bytes.NewReader(c.frame), edge.Public(), binding); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func TestEachFrameOfASequenceIsGoodOnceAndInItsPlace(t *testing.T) {
	edge, other := identity.NewPrivateKey(), route
	other.Sandbox = "other"
	routes, sender := []Route{route, route, route, other, route}, NewSequence(binding)
	var frames [][]byte
	for i, r := range routes {
		frame, err := sender.Append(nil, r, edge)
		if short := len(frame) == headerSize+len(binding); err != nil || short != (i == 1 || i == 2) {
			t.Fatalf("frame %d has %d bytes: %v", i, len(frame), err)
		}
		frames = append(frames, frame)
	}
	receiver := NewSequence(binding)
	for place, want := range routes {
		before := receiver
		for i, frame := range frames {
			trial, stream := before, bytes.NewBuffer(append(bytes.Clone(frame), "GET /"...))
			got, err := trial.Read(stream, edge.Public())
			if (err == nil) != (i == place) || err == nil && (got != want || stream.String() != "GET /") {
				t.Fatalf("frame %d in place %d gives %+v, %v, leaving %q", i, place, got, err, stream)
			}
			if err == nil {
				receiver = trial
			}
		}
	}
}

func TestUnknownFieldsAreSkipped(t *testing.T) {
	body, _ := route.encode(binding)
	body[0]++ // one more entry in a fixmap
	body = append(body, "\xa5later\x01"...)
	if got, err := decodeRoute(body, binding); got != route || err != nil {
		t.Errorf("decodeRoute = %+v, %v", got, err)
	}
}

// The file holds an edge's key and a frame that version 1 signed with it. It must never be rewritten.
func TestAFrameOfVersion1IsStillRead(t *testing.T) {
	text, err := os.ReadFile("testdata/v1.hex")
	if err != nil {
		t.Fatal(err)
	}
	data, err := hex.DecodeString(strings.Join(strings.Fields(string(text)), ""))
	if err != nil {
		t.Fatal(err)
	}
	if got, err := Read(bytes.NewReader(data[32:]), identity.Key(data), binding); got != route || err != nil {
		t.Errorf("Read = %+v, %v", got, err)
	}
}

// FuzzRead feeds each input both as a frame and as a signed body, since a signature would stop all else.
func FuzzRead(f *testing.F) {
	edge := identity.NewPrivateKey()
	body, _ := route.encode(binding)
	f.Add(frameOf(f, route, edge))
	f.Add(body)
	f.Add(append(appendHeader(nil, 0), binding[:]...))
	f.Add([]byte("\x81\xa4life\xc6\xff\xff\xff\xff"))
	f.Add(append([]byte("\x81\xa1x"), bytes.Repeat([]byte{0x91}, 1000)...))
	f.Fuzz(func(t *testing.T, data []byte) {
		if got, err := Read(bytes.NewReader(data), edge.Public(), binding); err == nil && got != route {
			t.Fatalf("accepted %+v, which the edge never signed", got)
		}
		later := NewSequence(binding)
		later.advance(route)
		if got, err := later.Read(bytes.NewReader(data), edge.Public()); err == nil && got != route {
			t.Fatalf("accepted %+v behind another route", got)
		}
		got, err := decodeRoute(data[:min(len(data), maxBody)], binding)
		if err != nil {
			return
		}
		encoded, _ := got.encode(binding)
		if again, err := decodeRoute(encoded, binding); again != got || err != nil {
			t.Fatalf("%+v came back as %+v, %v", got, again, err)
		}
	})
}

// BenchmarkSignAndRead is what the preamble adds to each new tunnel, at both its ends.
func BenchmarkSignAndRead(b *testing.B) {
	edge := identity.NewPrivateKey()
	key := edge.Public()
	b.ReportAllocs()
	for b.Loop() {
		if _, err := Read(bytes.NewReader(frameOf(b, route, edge)), key, binding); err != nil {
			b.Fatal(err)
		}
	}
}
