package egress

import (
	"errors"
	"io"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/forwarder/egress/internal/sniff"
	"github.com/sandmesh/sandmesh/internal/socket"
)

const (
	// openingRoom holds most openings in one read.
	openingRoom = 2 << 10
	// maxOpeningReads bounds the work for a client that sends a byte at a time, as each read looks at all again.
	maxOpeningReads = 4096
	// Once an opening's reads have looked at unpacedBytes, each further one takes a turn from the sandbox's
	// rereadsPerSecond. Otherwise a packet of one byte would buy the parsing of 32 KiB, as often as it was sent.
	unpacedBytes     = sniff.MaxOpening
	rereadsPerSecond = 200
	// malformedName stands for a name that could not be read. No rule matches it.
	malformedName = "?"
)

// An opening is a client's first bytes, held until they have been judged.
type opening struct {
	sniff.Opening
	bytes  []byte
	reads  int
	looked int    // at so many bytes, by all reads
	pace   func() // waits for a turn
}

// read takes more, by [socket.Conn.Read] or [socket.Conn.Poll].
func (o *opening) read(receive func([]byte) (int, error)) error {
	if o.looked > unpacedBytes {
		o.pace()
	}
	if cap(o.bytes)-len(o.bytes) < openingRoom/4 {
		o.bytes = slices.Grow(o.bytes, openingRoom)
	}
	n, err := receive(o.bytes[len(o.bytes):min(cap(o.bytes), sniff.MaxOpening)])
	o.bytes, o.reads = o.bytes[:len(o.bytes)+n], o.reads+1
	ended := errors.Is(err, io.EOF)
	if err != nil && !ended {
		return err
	}
	o.looked += len(o.bytes)
	o.Opening = sniff.Read(o.bytes, ended || o.reads >= maxOpeningReads)
	return nil
}

// await reads for as long as the opening is incomplete, but no longer than a positive patience.
func (o *opening) await(client *socket.Conn, patience time.Duration) {
	if o.State != sniff.Incomplete {
		return
	}
	if patience > 0 {
		_ = client.SetReadDeadline(time.Now().Add(patience)) // fails only once closed, and so does the read
		defer func() { _ = client.SetReadDeadline(time.Time{}) }()
	}
	for o.State == sniff.Incomplete {
		if o.read(client.Read) != nil {
			return // if the client has failed, the next read finds that out too
		}
	}
}

// hello is the name for [policy.Conn].
func (o *opening) hello() string {
	if o.Malformed {
		return malformedName
	}
	return o.Name
}
