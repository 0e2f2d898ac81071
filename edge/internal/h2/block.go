package h2

import (
	"cmp"
	"strings"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/sandmesh/sandmesh/edge/internal/budget"
	"github.com/sandmesh/sandmesh/edge/internal/httpmsg"
)

// The pseudo-headers of a request.
const (
	pseudoMethod = iota
	pseudoScheme
	pseudoAuthority
	pseudoPath
	pseudoCount
)

// A headerBlock is the head or trailer that the connection is reading.
type headerBlock struct {
	decoder *hpack.Decoder
	header  httpmsg.Header // the regular fields
	blockState
}

// A blockState is what starts afresh with each block.
type blockState struct {
	id        uint32
	endStream bool
	open      bool   // its last frame has yet to come
	pieces    []byte // of a block in several frames
	frames    int

	pseudo    [pseudoCount]string
	has       [pseudoCount]bool
	size      int // as SETTINGS_MAX_HEADER_LIST_SIZE counts it
	cookies   int
	malformed bool
	length    int64 // set by judge
}

func (b *headerBlock) init() {
	b.decoder = hpack.NewDecoder(hpackTableSize, b.take)
	b.decoder.SetMaxStringLength(maxBlock)
}

func (b *headerBlock) begin(f *http2.HeadersFrame) {
	b.blockState = blockState{id: f.StreamID, endStream: f.StreamEnded(), open: true}
	b.malformed = f.HasPriority() && f.Priority.StreamDep == f.StreamID
}

// end lets go of a block's fields, which an idle connection is not charged for.
func (b *headerBlock) end() {
	b.header.Reset()
	clear(b.pseudo[:])
}

// add takes a frame's part of the block. The block is decoded only when it is whole,
// so that an unfinished one holds no more than its own bytes.
func (b *headerBlock) add(piece []byte, last bool, hold *budget.Holder) error {
	b.frames++
	b.open = !last
	if last && b.frames == 1 {
		return b.decode(piece)
	}
	if b.frames > maxBlockFrames || len(b.pieces)+len(piece) > maxBlock {
		return errFlood
	}
	before := cap(b.pieces)
	b.pieces = append(b.pieces, piece...)
	hold.Grow(cap(b.pieces) - before)
	if !last {
		return nil
	}
	err := b.decode(b.pieces)
	hold.Shrink(cap(b.pieces))
	b.pieces = nil
	// The decoder keeps its last input alive, so it is given a small one: a field of the static table.
	b.decoder.SetEmitEnabled(false)
	_, _ = b.decoder.Write([]byte{0x82})
	_ = b.decoder.Close()
	return err
}

func (b *headerBlock) decode(whole []byte) error {
	b.decoder.SetEmitEnabled(true)
	if _, err := b.decoder.Write(whole); err != nil || b.decoder.Close() != nil {
		return http2.ConnectionError(http2.ErrCodeCompression)
	}
	return nil
}

// take checks a field by RFC 9113, section 8.2, which keeps out all that would change its meaning in HTTP/1.1.
func (b *headerBlock) take(f hpack.HeaderField) {
	// One byte can stand for an entry of 4 KiB. The rest of a list that is too long is decoded for the table's sake alone.
	b.size += int(f.Size())
	if b.size > httpmsg.MaxHead {
		b.decoder.SetEmitEnabled(false)
		return
	}
	if !httpmsg.ValidValue(f.Value) {
		b.malformed = true
	}
	if f.IsPseudo() {
		b.takePseudo(f)
		return
	}
	switch f.Name {
	case "cookie":
		b.cookies++
	case "te":
		b.malformed = b.malformed || !httpmsg.EqualFold(f.Value, "trailers")
	case "connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		b.malformed = true
	default:
		b.malformed = b.malformed || !httpmsg.ValidName(f.Name) || hasUpper(f.Name)
	}
	b.header.Add(f.Name, httpmsg.TrimSpace(f.Value))
}

func (b *headerBlock) takePseudo(f hpack.HeaderField) {
	var which int
	switch f.Name {
	case ":method":
		which = pseudoMethod
	case ":scheme":
		which = pseudoScheme
	case ":authority":
		which = pseudoAuthority
	case ":path":
		which = pseudoPath
	default:
		b.malformed = true
		return
	}
	b.malformed = b.malformed || b.has[which] || len(b.header) > 0
	b.pseudo[which], b.has[which] = f.Value, true
}

func hasUpper(s string) bool {
	for i := range len(s) {
		if 'A' <= s[i] && s[i] <= 'Z' {
			return true
		}
	}
	return false
}

func (b *headerBlock) tooLong() bool { return b.size > httpmsg.MaxHead }

// isTrailer reports whether the block is fit to follow a body.
func (b *headerBlock) isTrailer() bool {
	return b.endStream && !b.malformed && !b.tooLong() && b.has == [pseudoCount]bool{}
}

// judge checks a request's head. One that is not ok breaks HTTP/2's rules, and has its
// stream reset. One with a refusal keeps them, and is told why it is not served.
func (b *headerBlock) judge() (refusal error, ok bool) {
	if b.tooLong() {
		b.length = httpmsg.UnknownLength
		return httpmsg.ErrHeadTooLong, true
	}
	method, path := b.pseudo[pseudoMethod], b.pseudo[pseudoPath]
	var err error
	b.length, err = b.header.ContentLength()
	switch {
	case b.malformed, err != nil, b.endStream && b.length > 0, method == "", !b.settleHost():
		return nil, false
	case method == "CONNECT":
		if b.has[pseudoScheme] || b.has[pseudoPath] {
			return nil, false
		}
		path = b.pseudo[pseudoAuthority]
		b.pseudo[pseudoPath] = path
	case b.pseudo[pseudoScheme] == "", path == "":
		return nil, false
	case path[0] != '/' && path != "*":
		return httpmsg.ErrMalformed, true
	}
	if !httpmsg.ValidName(method) || !httpmsg.ValidTarget(path) {
		return httpmsg.ErrMalformed, true
	}
	return nil, true
}

// settleHost lets a Host field stand in for the authority, and reports whether the head names just one host.
func (b *headerBlock) settleHost() bool {
	var hosts int
	authority := httpmsg.TrimSpace(b.pseudo[pseudoAuthority])
	for host := range b.header.Values("host") {
		hosts++
		authority = cmp.Or(authority, host)
		if hosts > 1 || !httpmsg.EqualFold(host, authority) {
			return false
		}
	}
	b.pseudo[pseudoAuthority] = authority
	return true
}

// fill moves a head that judge has passed into r.
func (b *headerBlock) fill(r *httpmsg.Request) {
	if b.cookies > 1 {
		b.joinCookies()
	}
	r.Method, r.Target, r.Host = b.pseudo[pseudoMethod], b.pseudo[pseudoPath], b.pseudo[pseudoAuthority]
	r.Header, b.header = b.header, r.Header
	r.Length = b.length
	if b.endStream {
		r.Length = 0
	}
}

// joinCookies undoes the splitting that HTTP/2 allows, and HTTP/1.1 does not.
func (b *headerBlock) joinCookies() {
	var size int
	for crumb := range b.header.Values("cookie") {
		size += len("; ") + len(crumb)
	}
	var all strings.Builder
	all.Grow(size)
	for crumb := range b.header.Values("cookie") {
		if all.Len() > 0 && crumb != "" {
			all.WriteString("; ")
		}
		all.WriteString(crumb)
	}
	b.header.Set("cookie", all.String())
}
