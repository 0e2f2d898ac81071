package row

import (
	"encoding/hex"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// randomRow draws from few values, so that lives, ranks and clocks often tie.
func randomRow(random *rand.Rand) *Row {
	stamp := func() Stamp {
		return Stamp{Clock: random.Uint64N(3), Origin: vector.Origin{byte(random.IntN(2))}, Number: 1}
	}
	r := &Row{Table: 1, Key: "web", Life: Stamp{Clock: random.Uint64N(2), Number: 1}}
	if random.IntN(4) == 0 {
		r.Ended = stamp()
		return r
	}
	for range 2 + random.IntN(2) {
		s := stamp()
		r.Parts = append(r.Parts, Part{Rank: random.Uint64N(2), Stamp: s, Value: string(AppendStamp(nil, s, Stamp{}))})
	}
	return r
}

func TestMergeIgnoresOrderGroupingAndRepeats(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 5000 {
		a, b, c := randomRow(random), randomRow(random), randomRow(random)
		ab := Merge(a, b)
		switch {
		case !reflect.DeepEqual(ab, Merge(b, a)):
			t.Fatalf("order matters for %+v and %+v", a, b)
		case !reflect.DeepEqual(Merge(ab, c), Merge(a, Merge(b, c))):
			t.Fatalf("grouping matters for %+v, %+v and %+v", a, b, c)
		case Merge(ab, a) != ab || Merge(ab, b) != ab:
			t.Fatalf("a repeat of %+v or %+v counts as news", a, b)
		}
	}
}

// recorded is a row in format 1, which every later build must read.
const recorded = "01010377656203000000000000000907000000000000000000000000000000" +
	"0202000301610000040000000000000010080000000000000000000000000000000000" + "00"

func TestARecordedRowStillReads(t *testing.T) {
	life := Stamp{Clock: 9, Origin: vector.Origin{7}, Number: 3}
	want := &Row{Table: 1, Key: "web", Life: life, Parts: []Part{
		{Rank: 2, Stamp: life, Value: "\x01a\x00"},
		{Stamp: Stamp{Clock: 16, Origin: vector.Origin{8}, Number: 4}},
	}}
	data, _ := hex.DecodeString(recorded)
	if got, err := Parse(string(data)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v; the row now encodes as %x", got, err, want.Append(nil))
	}
	data[0]++
	if _, err := Parse(string(data)); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("a newer format gives %v", err)
	}
}

func TestFieldsOfALaterVersionSurviveAnEdit(t *testing.T) {
	var later []byte
	for range KnownFields + 2 {
		later = AppendString(later, "x")
	}
	f := ParseFields(string(later))
	f.At[0] = "y"
	if got, want := f.Encode(), "\x01y"+string(later[2:]); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func FuzzParse(f *testing.F) {
	random := rand.New(rand.NewPCG(2, 2))
	for range 8 {
		f.Add(randomRow(random).Append(nil))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := Parse(string(data))
		if err != nil {
			return
		}
		if again, err := Parse(string(r.Append(nil))); err != nil || !reflect.DeepEqual(r, again) {
			t.Fatalf("%+v became %+v, %v", r, again, err)
		}
		fields := r.Fields(0)
		if ParseFields(fields.Encode()) != fields {
			t.Fatalf("the fields %q do not survive", r.Parts[0].Value)
		}
	})
}
