package httpmsg

import (
	"io"
	"strconv"
)

const (
	// maxChunkLine bounds a chunk's size with its extensions.
	maxChunkLine = 4 << 10
	// maxChunkDigits is the most that net/http takes in a chunk's size.
	maxChunkDigits = 16
)

// AppendChunkSize appends the line that opens a chunk. Its data and a CRLF must follow.
func AppendChunkSize(dst []byte, size int) []byte {
	return append(strconv.AppendInt(dst, int64(size), 16), "\r\n"...)
}

// AppendLastChunk appends the end of a chunked body, with those fields of the trailer that are allowed there.
func AppendLastChunk(dst []byte, trailer Header) []byte {
	dst = append(dst, "0\r\n"...)
	for _, f := range trailer {
		if AllowedInTrailer(f.Name) {
			dst = AppendField(dst, f.Name, f.Value)
		}
	}
	return append(dst, "\r\n"...)
}

// A Dechunker follows the framing of a chunked body, in whatever pieces that arrives. It
// buffers nothing and never touches the data, so its caller can pass that on in place:
//
//	for {
//		used, err := d.Skip(buf) // io.EOF: the trailer is next, for HeadEnd and ParseFields
//		n := min(d.Left, len(buf[used:]))
//		... pass on buf[used:used+n], or read more if that is empty ...
//		d.Left -= n
//	}
type Dechunker struct {
	Syntax Syntax // Lenient takes lines that end in a bare LF, and white space before an extension
	Left   int64  // how much data comes next; the caller takes off what it has consumed
	Odd    bool   // Lenient has overlooked something

	state  chunkState
	sawCR  bool
	size   int64
	length int // of the line so far
}

type chunkState uint8

const (
	inSize chunkState = iota
	afterSize
	inExtension
	afterData
	afterLastChunk
)

// Skip consumes the framing at the start of buf, up to the next data or the end of buf.
// It returns io.EOF once it has consumed the line of the last chunk.
func (d *Dechunker) Skip(buf []byte) (used int, err error) {
	for d.Left == 0 && d.state != afterLastChunk && used < len(buf) {
		if !d.step(buf[used]) {
			return used, ErrBadChunk
		}
		used++
	}
	if d.state == afterLastChunk {
		return used, io.EOF
	}
	return used, nil
}

// step reports whether c may come next.
func (d *Dechunker) step(c byte) bool {
	d.length++
	digit := hexValue(c)
	switch {
	case d.length >= maxChunkLine, d.state == inSize && d.length == 1 && digit < 0:
		return false
	case c == '\n':
		ok := d.sawCR || d.overlook()
		d.endLine()
		return ok
	case d.sawCR:
		return false
	case c == '\r':
		d.sawCR = true
	case d.state == afterData:
		return false
	case d.state == inExtension:
		return c >= ' ' && c != 0x7f || c == '\t'
	case d.state == inSize && digit >= 0:
		fits := d.size>>59 == 0 && (d.length <= maxChunkDigits || d.overlook())
		d.size = d.size<<4 | digit
		return fits
	case c == ' ', c == '\t':
		d.state = afterSize
	case c == ';':
		spaced := d.state == afterSize
		d.state = inExtension
		return !spaced || d.overlook()
	default:
		return false
	}
	return true
}

func (d *Dechunker) overlook() bool {
	d.Odd = true
	return d.Syntax == Lenient
}

func (d *Dechunker) endLine() {
	switch {
	case d.state == afterData:
		d.state = inSize
	case d.size == 0:
		d.state = afterLastChunk
	default:
		d.state, d.Left = afterData, d.size
	}
	d.sawCR, d.size, d.length = false, 0, 0
}

func hexValue(c byte) int64 {
	c = lower(c)
	switch {
	case '0' <= c && c <= '9':
		return int64(c - '0')
	case 'a' <= c && c <= 'f':
		return int64(c-'a') + 10
	}
	return -1
}
