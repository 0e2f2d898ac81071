package row

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/sandmesh/sandmesh/catalog/internal/vector"
)

// A row has one encoding, on disk and on the wire:
//
//	row   = version table string(key) stamp(life) count body string(cert) string(signature)
//	body  = stamp(ended)                        when count is 0
//	      | count × (rank stamp string(value))
//	stamp = 0                                   the same as the life
//	      | number clock[8] origin[16]
//
// Numbers are unsigned varints, and a string is its length and then its bytes.
const version = 1

// The bounds of a row. Clocks and ranks stay far below overflow, and ranks exact in JSON.
const (
	MaxSize  = 64 << 10
	MaxClock = 1 << 62
	MaxRank  = 1 << 52
	maxKey   = 512
	maxParts = 16
)

// ErrMalformed means that bytes are no row, or that a row is out of bounds.
var ErrMalformed = errors.New("malformed row")

// Append encodes r.
func (r *Row) Append(b []byte) []byte {
	return AppendString(r.AppendUnsigned(b), r.Signature)
}

// AppendUnsigned encodes all of r that a signature covers.
func (r *Row) AppendUnsigned(b []byte) []byte {
	b = AppendString(append(b, version, byte(r.Table)), r.Key)
	b = AppendStamp(b, r.Life, Stamp{})
	b = binary.AppendUvarint(b, uint64(len(r.Parts)))
	if len(r.Parts) == 0 {
		b = AppendStamp(b, r.Ended, r.Life)
	}
	for _, p := range r.Parts {
		b = binary.AppendUvarint(b, p.Rank)
		b = AppendString(AppendStamp(b, p.Stamp, r.Life), p.Value)
	}
	return AppendString(b, r.Cert)
}

// AppendString encodes a length and the bytes.
func AppendString(b []byte, s string) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// AppendStamp encodes a stamp, in one byte if it is the life's own.
func AppendStamp(b []byte, s, life Stamp) []byte {
	if s == life {
		return append(b, 0)
	}
	b = binary.BigEndian.AppendUint64(binary.AppendUvarint(b, s.Number), s.Clock)
	return append(b, s.Origin[:]...)
}

// Parse decodes a row, whose strings then share data's memory.
func Parse(data string) (*Row, error) {
	if len(data) < 2 || len(data) > MaxSize {
		return nil, ErrMalformed
	}
	if data[0] != version {
		return nil, fmt.Errorf("a row has format %d and this build reads %d: upgrade sandmesh", data[0], version)
	}
	d := Decoder{Rest: data[2:]}
	r := &Row{Table: Table(data[1]), Key: d.Text(), Life: d.Stamp(Stamp{})}
	count := d.Uint(maxParts)
	if count == 0 {
		r.Ended = d.Stamp(r.Life)
	} else {
		r.Parts = make([]Part, count)
	}
	for i := range r.Parts {
		r.Parts[i] = Part{Rank: d.Uint(MaxRank), Stamp: d.Stamp(r.Life), Value: d.Text()}
	}
	r.Cert, r.Signature = d.Text(), d.Text()
	if d.Failed || d.Rest != "" || r.Life.Number == 0 || r.Key == "" || len(r.Key) > maxKey {
		return nil, ErrMalformed
	}
	return r, nil
}

// A Decoder reads values off a string. After a failure it returns zeros.
type Decoder struct {
	Rest   string
	Failed bool
}

func (d *Decoder) fail() { d.Rest, d.Failed = "", true }

func (d *Decoder) take(n uint64) string {
	if n > uint64(len(d.Rest)) {
		d.fail()
		return ""
	}
	taken := d.Rest[:n]
	d.Rest = d.Rest[n:]
	return taken
}

// Uint reads a varint of at most limit.
func (d *Decoder) Uint(limit uint64) uint64 {
	v, n := binary.Uvarint([]byte(d.Rest[:min(len(d.Rest), binary.MaxVarintLen64)]))
	if n <= 0 || v > limit {
		d.fail()
		return 0
	}
	d.Rest = d.Rest[n:]
	return v
}

// Text reverses [AppendString].
func (d *Decoder) Text() string { return d.take(d.Uint(uint64(len(d.Rest)))) }

// Stamp reverses [AppendStamp].
func (d *Decoder) Stamp(life Stamp) Stamp {
	s := Stamp{Number: d.Uint(vector.MaxNumber)}
	if s.Number == 0 {
		return life
	}
	raw := d.take(8 + uint64(len(s.Origin)))
	if d.Failed {
		return Stamp{}
	}
	copy(s.Origin[:], raw[8:])
	s.Clock = binary.BigEndian.Uint64([]byte(raw[:8]))
	if s.Clock > MaxClock {
		d.fail()
	}
	return s
}
