package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/sandmesh/sandmesh/catalog/gossip/internal/keyring"
	"github.com/sandmesh/sandmesh/catalog/gossip/internal/roster"
	"github.com/sandmesh/sandmesh/internal/fixture"
	"github.com/sandmesh/sandmesh/internal/identity"
)

var (
	someRun     = Run{Origin: [16]byte{1, 15: 2}, First: 3, Last: 300}
	someRoute   = Route{Span: roster.Span{From: 4, To: 1 << 40}, Salt: 5}
	someContact = Contact{Addr: []byte{10, 0, 0, 1}, GossipPort: 7946, PeerPort: 7947}
	someOffer   = keyring.Offer{Key: keyring.Key{Epoch: 2, Secret: []byte{6}, Barred: []identity.Key{{7}}, Signature: []byte{8}}, UseIn: -time.Second}
)

// recorded checks that a message is written as it was in version 1, but for empty fields at its end, and that this is read back.
func recorded[T any](t *testing.T, msg T, text string) {
	t.Helper()
	first, _ := hex.DecodeString(text)
	now := Marshal(msg)
	if now[0] < first[0] || !bytes.HasPrefix(now[1:], first[1:]) { // the first byte counts the fields
		t.Errorf("%T is written as %x, not %s", msg, now, text)
		return
	}
	later := slices.Concat([]byte{now[0] + 1}, now[1:], []byte{0x2a}) // one more field, as a later version might add
	for _, body := range [][]byte{first, later} {
		if again, err := Unmarshal[T](body); err != nil || !bytes.Equal(Marshal(again), now) {
			t.Errorf("%T is read as %+v, %v", msg, again, err)
		}
	}
}

func TestVersion1KeepsItsBytes(t *testing.T) {
	recorded(t, Piece{Run: someRun, Route: someRoute, Index: 1, Count: 2, Data: []byte("row")}, "9593c4100100000000000000000000000000000203cd012c929204cf0000010000000000050102c403726f77")
	recorded(t, Batch{Writes: [][]byte{{1}, {2}}, Signature: []byte{3}}, "9392c40101c40102c40103c0")
	recorded(t, Head{Origin: someRun.Origin, Number: 9, Route: someRoute, Pull: true}, "94c4100100000000000000000000000000000209929204cf000001000000000005c3")
	recorded(t, Want{Runs: []Run{someRun}}, "919193c4100100000000000000000000000000000203cd012c")
	recorded(t, Digest{Hash: [16]byte{9}, Count: 1, Floor: 2, Key: keyring.ID{Epoch: 3, Hash: 4}, Contact: someContact, News: true}, "97c41009000000000000000000000000000000010292030493c4040a000001cd1f0acd1f0bc2c3")
	recorded(t, Ping{Sent: time.Second, Count: 2, Hears: true, Clock: 5}, "94d23b9aca0002c305")
	recorded(t, Await{ID: 1, Runs: []Run{someRun}}, "92019193c4100100000000000000000000000000000203cd012c")
	recorded(t, Acted{ID: 1}, "9101")
	recorded(t, Call{Name: "sync", Key: someOffer, Request: []byte{1}}, "93a473796e63939402c4010691c4200700000000000000000000000000000000000000000000000000000000000000c40108c0d2c4653600c40101")
	recorded(t, Answer{Refusal: Busy, Contact: someContact}, "93a462757379939400c0c0c0c00093c4040a000001cd1f0acd1f0b")
	recorded(t, Vectors{Vector: []byte{1}, Floor: []byte{2}}, "93c2c40101c40102")
}

// later checks a message that is new, or has new fields, since the first release.
func later[T any](t *testing.T, name string, msg T) {
	t.Helper()
	recorded(t, msg, hex.EncodeToString(fixture.Bytes(t, "testdata/level-2/"+name+".hex", Marshal(msg))))
}

func TestRecordedMessagesOfLevel2KeepTheirBytes(t *testing.T) {
	workers := JoinIDs([]roster.ID{{1}, {2}})
	later(t, "digest", Digest{Hash: [16]byte{9}, Count: 1, Contact: someContact, Signed: 6})
	later(t, "pong", Ping{Sent: time.Second, Count: 2, Clock: 5, Hash: [16]byte{6}})
	later(t, "vouch", Vouch{Carrier: roster.ID{3}, Route: someRoute, Gone: true, Workers: workers})
	later(t, "answer", Answer{Refusal: Removed, Contact: someContact, Removal: []byte{4}})
	later(t, "vectors", Vectors{Vector: []byte{1}, Floor: []byte{2}, Ready: true})
	later(t, "held", Held{Digest: []byte{1, 15: 2}, Floor: []byte{3, 15: 4}})
	later(t, "vectors-above", Vectors{Vector: []byte{1}, Floor: []byte{2}, Above: true})
	later(t, "callback", Reached{Gossip: true})
	later(t, "copy", Uptime{Boot: 7, For: time.Minute, Contact: someContact})
	later(t, "session", Hello{Boot: 7, For: time.Minute})
	later(t, "splice", Spliced{Try: workers})
}

func TestNewerDatagramIsRefusedByName(t *testing.T) {
	if _, err := ParseDatagram([]byte{Version + 1}); !errors.Is(err, ErrVersion) {
		t.Errorf("ParseDatagram: %v", err)
	}
}

func TestLargestMessagesFitADatagram(t *testing.T) {
	run := Run{First: math.MaxUint64, Last: math.MaxUint64}
	route := Route{Span: roster.Span{From: math.MaxUint64, To: math.MaxUint64}, Salt: math.MaxUint32}
	for _, body := range [][]byte{
		Marshal(Piece{Run: run, Route: route, Index: 255, Count: 255, Data: make([]byte, PieceSize)}),
		Marshal(Await{ID: math.MaxUint64, Runs: slices.Repeat([]Run{run}, MaxRuns)}),
	} {
		if _, err := ParseDatagram(Datagram{Body: body}.Bytes()); err != nil {
			t.Error(err)
		}
	}
}

func TestBatchSurvivesReorderingButNotTampering(t *testing.T) {
	key := identity.NewPrivateKey()
	public := key.Public()
	run := Run{Origin: [16]byte(public[:16]), First: 7, Last: 8}
	pieces := Batch{Writes: [][]byte{make([]byte, 64<<10), {1}}, Cert: make([]byte, 1000)}.Pieces(run, key)
	slices.Reverse(pieces)

	var assembler Assembler
	var whole []byte
	for _, piece := range slices.Concat(pieces[1:], pieces[1:4], pieces[:1]) {
		data, err := assembler.Add(piece, time.Now())
		if err != nil || !piece.Valid() || whole != nil {
			t.Fatalf("piece %d of %d: %v", piece.Index, piece.Count, err)
		}
		whole = data
	}
	batch, err := Unmarshal[Batch](whole)
	if err != nil || !batch.Verify(run, public) {
		t.Fatalf("the batch does not verify: %v", err)
	}
	if batch.Verify(Run{run.Origin, 7, 9}, public) {
		t.Error("it verified as another run")
	}
	if batch.Writes[1][0]++; batch.Verify(run, public) {
		t.Error("it verified with another write")
	}
	foreign, _ := Unmarshal[Batch](Batch{Writes: [][]byte{{1}}}.Pieces(someRun, key)[0].Data)
	if foreign.Verify(someRun, public) {
		t.Error("a member signed for another's origin")
	}
}

func TestUnfinishedBatchesAreBoundedAndExpire(t *testing.T) {
	var assembler Assembler
	now := time.Now()
	add := func(n uint64, at time.Time) error {
		_, err := assembler.Add(Piece{Run: Run{First: n, Last: n}, Count: 2, Data: []byte{1}}, at)
		return err
	}
	for n := range uint64(maxPartial) {
		if err := add(n, now); err != nil {
			t.Fatal(err)
		}
	}
	if full, later := add(maxPartial, now), add(maxPartial, now.Add(2*partialTime)); !errors.Is(full, ErrCrowded) || later != nil {
		t.Errorf("when full: %v; later: %v", full, later)
	}
}

// stable checks that whatever decodes as a T can be written and read again unchanged.
func stable[T any](t *testing.T, body []byte) (T, bool) {
	t.Helper()
	msg, err := Unmarshal[T](body)
	if err != nil {
		return msg, false
	}
	if again, err := Unmarshal[T](Marshal(msg)); err != nil || !bytes.Equal(Marshal(again), Marshal(msg)) {
		t.Fatalf("%+v came back as %+v, %v", msg, again, err)
	}
	return msg, true
}

func FuzzDatagram(f *testing.F) {
	for _, body := range [][]byte{
		Marshal(Piece{Run: someRun, Route: someRoute, Count: 1, Data: Marshal(Batch{Writes: [][]byte{{1}}})}),
		Marshal(Head{Route: someRoute}),
		Marshal(Digest{Contact: someContact}),
		Marshal(Await{Runs: []Run{someRun}}),
		{0x91, 0xdd, 0xff, 0xff, 0xff, 0xff}, // claims four billion runs
	} {
		f.Add(Datagram{Kind: KindPiece, Body: body}.Bytes())
	}
	f.Fuzz(func(t *testing.T, buf []byte) {
		d, err := ParseDatagram(buf)
		if err != nil {
			return
		}
		if piece, ok := stable[Piece](t, d.Body); ok && piece.Valid() {
			whole, _ := new(Assembler).Add(piece, time.Time{})
			if batch, ok := stable[Batch](t, whole); ok && batch.Verify(piece.Run, identity.Key{1, 2, 3}) {
				t.Error("an unsigned batch verified")
			}
		}
		if digest, ok := stable[Digest](t, d.Body); ok {
			digest.Contact.Addrs()
		}
		stable[Head](t, d.Body)
		stable[Want](t, d.Body)
		stable[Ping](t, d.Body)
		stable[Await](t, d.Body)
		stable[Acted](t, d.Body)
	})
}

func FuzzCall(f *testing.F) {
	for _, body := range [][]byte{Marshal(Call{Name: "sync", Key: someOffer}), Marshal(Answer{Contact: someContact})} {
		f.Add(append([]byte{0, 0, 0, byte(len(body))}, body...))
	}
	f.Add([]byte{0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, stream []byte) {
		frame, err := readFrame(bytes.NewReader(stream))
		if err != nil {
			return
		}
		if !bytes.HasPrefix(stream[lengthSize:], frame) {
			t.Fatalf("read %x from %x", frame, stream)
		}
		stable[Call](t, frame)
		stable[Answer](t, frame)
		stable[Held](t, frame)
		stable[Vectors](t, frame)
		stable[Reached](t, frame)
		stable[Uptime](t, frame)
	})
}
