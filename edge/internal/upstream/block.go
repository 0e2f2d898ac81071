package upstream

import (
	"fmt"
	"strconv"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// frameOverhead is counted for each frame of a block, so that empty ones cannot go on for ever.
const frameOverhead = 9

// A headerBlock gathers the fields of an HTTP/2 head or trailer from its frames.
type headerBlock struct {
	decoder   *hpack.Decoder
	encoded   int // bytes so far
	decoded   int // as HTTP/2 counts a list's size
	endStream bool

	status int // 0 if the block has none, as a trailer has not
	fields httpmsg.Header
	err    error // why the block is of no use to its stream
}

func (b *headerBlock) begin(endStream bool) {
	*b = headerBlock{decoder: b.decoder, endStream: endStream, fields: b.fields}
	b.decoder.SetEmitEnabled(true)
}

// write fails if the session cannot go on.
func (b *headerBlock) write(fragment []byte, last bool) error {
	b.encoded += frameOverhead + len(fragment)
	if b.encoded > 2*httpmsg.MaxHead {
		return errHeadTooLong
	}
	_, err := b.decoder.Write(fragment)
	if err == nil && last {
		err = b.decoder.Close()
	}
	if err != nil {
		return http2.ConnectionError(http2.ErrCodeCompression)
	}
	return nil
}

// add takes one decoded field, which must be fit to be written into an HTTP/1.1 head.
func (b *headerBlock) add(f hpack.HeaderField) {
	b.decoded += int(f.Size())
	switch {
	case b.decoded > httpmsg.MaxHead:
		b.reject(errHeadTooLong)
	case f.Name == ":status" && b.status == 0 && len(b.fields) == 0:
		status, err := strconv.ParseUint(f.Value, 10, 16)
		b.status = int(status)
		if err != nil || status < 100 || status > 999 {
			b.reject(fmt.Errorf("%w: bad status", errMalformed))
		}
	case !httpmsg.ValidName(f.Name) || !httpmsg.ValidValue(f.Value):
		b.reject(fmt.Errorf("%w: %w", errMalformed, httpmsg.ErrBadField))
	default:
		b.fields.Add(f.Name, httpmsg.TrimSpace(f.Value))
	}
}

func (b *headerBlock) reject(err error) {
	b.err = err
	b.decoder.SetEmitEnabled(false)
}
