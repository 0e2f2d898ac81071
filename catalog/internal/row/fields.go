package row

import (
	"encoding/binary"
	"math"
)

// KnownFields is how many fields of a part can be read or set. A version that needs more raises it.
const KnownFields = 17

// Fields is the content of a part: strings, known by their position. A later
// version adds fields at the end, and this one keeps them when it sets its own.
// A missing field is empty, which also stands for 0 and false.
type Fields struct {
	At   [KnownFields]string
	rest string
}

// ParseFields splits a part's value. What cannot be split reads as empty.
func ParseFields(value string) (f Fields) {
	d := Decoder{Rest: value}
	for i := 0; i < KnownFields && d.Rest != ""; i++ {
		f.At[i] = d.Text()
	}
	f.rest = d.Rest
	return f
}

// Fields splits one of r's parts. A row that is nil or lacks the part has empty fields.
func (r *Row) Fields(part int) Fields {
	if r == nil || part >= len(r.Parts) {
		return Fields{}
	}
	return ParseFields(r.Parts[part].Value)
}

// Encode returns the part's value. Equal fields give equal bytes.
func (f *Fields) Encode() string {
	n := KnownFields
	for f.rest == "" && n > 0 && f.At[n-1] == "" {
		n--
	}
	b := make([]byte, 0, 256)
	for _, field := range f.At[:n] {
		b = AppendString(b, field)
	}
	return string(append(b, f.rest...))
}

// Int reads a number with [DecodeInt].
func (f *Fields) Int(i int) int64 { return DecodeInt(f.At[i]) }

// SetInt sets a number that is not negative.
func (f *Fields) SetInt(i int, n int64) { f.At[i] = EncodeInt(n) }

// Bool reads a flag.
func (f *Fields) Bool(i int) bool { return f.At[i] != "" }

// SetBool sets a flag.
func (f *Fields) SetBool(i int, on bool) { f.At[i] = EncodeBool(on) }

// DecodeInt reads a field as a number. One that is malformed reads as -1, which no column allows.
func DecodeInt(field string) int64 {
	if field == "" {
		return 0
	}
	d := Decoder{Rest: field}
	if n := d.Uint(math.MaxInt64); !d.Failed {
		return int64(n)
	}
	return -1
}

// EncodeInt spells a number that is not negative as a field.
func EncodeInt(n int64) string {
	if n == 0 {
		return ""
	}
	return string(binary.AppendUvarint(make([]byte, 0, binary.MaxVarintLen64), uint64(n)))
}

// EncodeBool spells a flag as a field.
func EncodeBool(on bool) string {
	if on {
		return "\x01"
	}
	return ""
}
