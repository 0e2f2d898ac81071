// Package activity keeps the activity table: byte totals, and the marks that
// say a sandbox is idle or wanted awake.
//
// Each node writes what it sees into pages of a few sandboxes each, and signs a
// page anew when it has changed. Totals merge by maximum, so only a page's
// latest version matters, any node can pass it on unchanged, and a busy sandbox
// costs no more to spread than a quiet one. Pages take no write numbers, so
// they never hold up a route.
package activity

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/hashicorp/go-msgpack/v2/codec"

	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A signed page is a format byte, the msgpack of a wirePage, and the author's signature of both.
const (
	format                   = 1
	purpose identity.Purpose = "activity/1"

	// MaxSigned bounds a signed page.
	MaxSigned = 8 << 10

	// A full page of sandboxes named by UUID fits one packet.
	totalsPerPage = 14
	marksPerPage  = 6

	maxID    = 57
	maxValue = 1 << 53 // of totals, times and versions; exact as a float
)

// A Page is some of one origin's entries.
type Page struct {
	Origin  vector.Origin
	Number  int64
	Version int64
	Counter int64 // the forwarder or egress process whose totals it holds; 0 for marks and touches; even for holders
	Entries []Entry
}

// ID names a page on every node.
func (p *Page) ID() int64 { return pageID(p.Origin, p.Number) }

func pageID(origin vector.Origin, number int64) int64 {
	hash := sha256.Sum256(binary.BigEndian.AppendUint64(origin[:], uint64(number)))
	return int64(binary.BigEndian.Uint64(hash[:]) >> 1)
}

// An Entry is what an origin has seen of one life. Times are Unix milliseconds by its clock.
type Entry struct {
	Sandbox             string
	Life                row.Stamp
	BytesIn, BytesOut   int64
	LastActive          int64
	Changed             int64
	Idle, Wake          Mark
	EgressIn, EgressOut int64
}

// The wire forms are arrays, and name origins by their place in the page's list.
// A later version may add fields at the end of each.
type (
	wirePage struct {
		Origins                  [][]byte // the first is the author's
		Number, Version, Counter int64
		Time                     int64 // the entries' times count back from here
		Entries                  []wireEntry
	}
	wireEntry struct {
		Sandbox               string
		Life                  wireStamp
		BytesIn, BytesOut     int64
		ActiveAgo, ChangedAgo int64
		Idle, Wake            *wireMark
		EgressIn, EgressOut   int64
	}
	wireMark struct {
		Generation uint64
		Placement  wireStamp
		Ago        int64
		Ended      bool
	}
	wireStamp struct {
		Origin        int
		Clock, Number uint64
	}
)

var msgpack = func() *codec.MsgpackHandle {
	h := &codec.MsgpackHandle{WriteExt: true}
	h.StructToArray, h.MaxInitLen = true, totalsPerPage
	return h
}()

func (p *Page) sign(key identity.PrivateKey) []byte {
	w := wirePage{Origins: [][]byte{p.Origin[:]}, Number: p.Number, Version: p.Version, Counter: p.Counter}
	stamp := func(s row.Stamp) wireStamp {
		i := slices.IndexFunc(w.Origins, func(o []byte) bool { return vector.Origin(o) == s.Origin })
		if i < 0 {
			i, w.Origins = len(w.Origins), append(w.Origins, s.Origin[:])
		}
		return wireStamp{i, s.Clock, s.Number}
	}
	mark := func(m Mark) *wireMark {
		if m == (Mark{}) {
			return nil
		}
		return &wireMark{m.Generation, stamp(m.Placement), w.Time - m.At, m.Ended}
	}
	for _, e := range p.Entries {
		w.Time = max(w.Time, e.Changed)
	}
	for _, e := range p.Entries {
		w.Entries = append(w.Entries, wireEntry{
			e.Sandbox, stamp(e.Life), e.BytesIn, e.BytesOut, w.Time - e.LastActive, w.Time - e.Changed, mark(e.Idle), mark(e.Wake),
			e.EgressIn, e.EgressOut,
		})
	}
	var body []byte
	codec.NewEncoderBytes(&body, msgpack).MustEncode(&w)
	signed := append([]byte{format}, body...)
	return append(signed, key.Sign(purpose, signed)...)
}

// ErrMalformed means that bytes are no page, or a page out of bounds.
var ErrMalformed = errors.New("malformed activity page")

// A Signed is a page as it travels.
type Signed struct {
	Page
	Bytes  []byte
	Author identity.Member // set by Verify
}

// Parse decodes a page. It keeps data, and does not check the signature.
func Parse(data []byte) (*Signed, error) {
	if len(data) <= ed25519.SignatureSize || len(data) > MaxSigned {
		return nil, ErrMalformed
	}
	if data[0] != format {
		return nil, fmt.Errorf("an activity page has format %d and this build reads %d: upgrade sandmesh", data[0], format)
	}
	var w wirePage
	if err := codec.NewDecoderBytes(data[1:len(data)-ed25519.SignatureSize], msgpack).Decode(&w); err != nil {
		return nil, ErrMalformed
	}
	ok := true
	value := func(n int64) int64 {
		ok = ok && n >= 0 && n <= maxValue
		return n
	}
	stamp := func(s wireStamp) row.Stamp {
		ok = ok && s.Origin >= 0 && s.Origin < len(w.Origins) && len(w.Origins[s.Origin]) == len(vector.Origin{}) &&
			s.Clock <= row.MaxClock && s.Number > 0 && s.Number <= vector.MaxNumber
		if !ok {
			return row.Stamp{}
		}
		return row.Stamp{Clock: s.Clock, Origin: vector.Origin(w.Origins[s.Origin]), Number: s.Number}
	}
	mark := func(m *wireMark) Mark {
		if m == nil {
			return Mark{}
		}
		ok = ok && w.Counter == 0 && m.Generation <= row.MaxRank
		return Mark{m.Generation, stamp(m.Placement), value(w.Time - m.Ago), m.Ended}
	}
	p := Page{Origin: stamp(wireStamp{Number: 1}).Origin, Number: value(w.Number), Version: value(w.Version), Counter: w.Counter}
	for _, e := range w.Entries {
		ok = ok && e.Sandbox != "" && len(e.Sandbox) <= maxID
		p.Entries = append(p.Entries, Entry{
			e.Sandbox, stamp(e.Life), value(e.BytesIn), value(e.BytesOut),
			value(w.Time - e.ActiveAgo), value(w.Time - e.ChangedAgo), mark(e.Idle), mark(e.Wake),
			value(e.EgressIn), value(e.EgressOut),
		})
	}
	if !ok || p.Version == 0 {
		return nil, ErrMalformed
	}
	return &Signed{Page: p, Bytes: data}, nil
}

// originKeyBytes is how much of its node's key an origin begins with.
const originKeyBytes = 10

// Verify checks that the page is the author's own, that only a worker counts bytes, and that only a writer names holders.
func (s *Signed) Verify(author identity.Member) error {
	cut := len(s.Bytes) - ed25519.SignatureSize
	if [originKeyBytes]byte(s.Origin[:]) != [originKeyBytes]byte(author.Key[:]) || !author.Key.Verify(purpose, s.Bytes[:cut], s.Bytes[cut:]) {
		return fmt.Errorf("an activity page was not signed by %s", author.Name)
	}
	if isHolderCounter(s.Counter) && author.ReadOnly {
		return fmt.Errorf("%s says where sandboxes were placed, but is no writer", author.Name)
	}
	if s.Counter&1 != 0 && !author.Roles.Has(identity.Worker) {
		return fmt.Errorf("%s reports bytes, but is no worker", author.Name)
	}
	s.Author = author
	return nil
}
