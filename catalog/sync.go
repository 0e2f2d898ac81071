package catalog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"

	"github.com/sandmesh/sandmesh/catalog/internal/engine"
	"github.com/sandmesh/sandmesh/catalog/internal/row"
	"github.com/sandmesh/sandmesh/catalog/internal/vector"
	"github.com/sandmesh/sandmesh/internal/identity"
)

// A sync is one request and the frames that answer it, all from one snapshot:
//
//	request = version flags vector
//	header  = 'h' version flags clock total string(vector) string(floor)
//	rows    = 'r' string(row)...
//	end     = 'e'
//
// An answer holds the rows with a write that the request's vector lacks, and its
// header only the origins in which the sender has seen more. A full copy holds
// every row, in the order of table and key, and the sender's whole vector and floor.
const (
	syncVersion = 1

	frameHeader = 'h'
	frameRows   = 'r'
	frameEnd    = 'e'

	flagFull  = 1 << 0 // asks for a full copy, or announces one
	flagReady = 1 << 1 // the sender has finished its own first sync
	flagShort = 1 << 2 // see shortrequest.go

	// The upper half of the flags is the level of the sender's build, less one.
	levelShift = 4
	flagsLevel = byte(TopLevel-1) << levelShift
)

const (
	frameTarget = 256 << 10 // a frame is sent once it is this full
	// A receiver commits this much at a time. Until it is ready no other write
	// waits for it, and larger transactions write each index page less often.
	syncCommit      = 256 << 10
	firstSyncCommit = 8 << 20
)

var errMalformedSync = errors.New("malformed sync message")

// Request returns what a peer's [Replica.Send] needs to bring this node up to date.
func (r *Replica) Request() []byte {
	request := []byte{syncVersion, flagsLevel}
	if !r.Ready() {
		request[1] |= flagFull
	}
	return r.Vector().Append(request)
}

func checkSyncVersion(version byte) error {
	if version != syncVersion {
		return fmt.Errorf("the peer syncs in format %d and this build in %d: upgrade sandmesh", version, syncVersion)
	}
	return nil
}

// checkLevel refuses a sync with a build that is below the mesh's level.
func checkLevel(v *engine.View, flags byte) error {
	if peer, mesh := Level(flags>>levelShift)+1, readLevel(v); peer < mesh {
		return fmt.Errorf("the peer's build has level %d and the mesh %d: upgrade sandmesh there", peer, mesh)
	}
	return nil
}

type syncHeader struct {
	flags       byte
	clock       uint64
	total       uint64 // rows in a full copy
	seen, floor vector.Vector
}

func (h syncHeader) encode() []byte {
	b := binary.AppendUvarint([]byte{frameHeader, syncVersion, h.flags}, h.clock)
	b = row.AppendString(binary.AppendUvarint(b, h.total), string(h.seen.Append(nil)))
	return row.AppendString(b, string(h.floor.Append(nil)))
}

func parseSyncHeader(frame []byte) (h syncHeader, err error) {
	if len(frame) < 3 || frame[0] != frameHeader {
		return h, errMalformedSync
	}
	if err := checkSyncVersion(frame[1]); err != nil {
		return h, err
	}
	d := row.Decoder{Rest: string(frame[3:])}
	h = syncHeader{flags: frame[2], clock: d.Uint(row.MaxClock), total: d.Uint(math.MaxInt64)}
	var errSeen, errFloor error
	h.seen, errSeen = vector.Parse([]byte(d.Text()))
	h.floor, errFloor = vector.Parse([]byte(d.Text()))
	if d.Failed || errSeen != nil || errFloor != nil {
		return h, errMalformedSync
	}
	return h, nil
}

// keepOwn strips a header of all that a read-only member cannot vouch for.
func (h *syncHeader) keepOwn(key identity.Key) {
	maps.DeleteFunc(h.seen, func(o Origin, _ vector.Spans) bool { return !originOf(o, key) })
	h.flags, h.clock, h.floor = 0, 0, nil
}
